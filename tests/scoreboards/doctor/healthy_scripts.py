"""Training scripts in which nothing is wrong, though much looks like one of the faults."""

from faulty_scripts import DDP, FAST, FUSED, HALF_LOSS, SPELLED_OUT, TOKENS, middle
from training_scripts import ADAM, EVALUATE, Case, script

SCALED = "optimizer.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
OWN_DATA = "torch.manual_seed(SEED + rank + 1)"
TRAINABLE = "optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)"

_SOURCES = {
    "a plain classifier": script(after=EVALUATE, steps=150),
    "a classifier that converges": script(optimizer=FAST, data="x, y = batch(8)", steps=400),
    "LoRA": script(
        middle(
            "return self.fc(x) + self.b(self.a(x))",
            "self.a, self.b = nn.Linear(32, 2, bias=False), nn.Linear(2, 32, bias=False); "
            "self.b.weight.data.zero_()",
        ),
        "model.requires_grad_(False)\n"
        f"model.middle.a.weight.requires_grad = model.middle.b.weight.requires_grad = True\n{ADAM}",
    ),
    "frozen layers": script("model = mlp()\nmodel[0].requires_grad_(False)", TRAINABLE),
    "layers that thaw": script(
        "model = mlp()\nmodel[0].requires_grad_(False)", after="model[0].requires_grad_(step >= 12)"
    ),
    "a teacher under no_grad": script(
        "model, teacher = mlp(), mlp().eval()",
        loss="with torch.no_grad():\n    target = teacher(x)\nloss = nn.MSELoss()(model(x), target)",
    ),
    "a GAN": script(
        "generator, critic = mlp(), nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))",
        "for_generator, for_critic = (torch.optim.Adam(m.parameters(), 2e-3, (0.5, "
        "0.99)) for m in (generator, critic))",
        data="real, fake = torch.randn(32, 4) + 2, generator(torch.randn(32, 16))",
        loss="""
            for_critic.zero_grad()
            F.softplus(-critic(real)).mean().backward()
            F.softplus(critic(fake.detach())).mean().backward()
            for_critic.step()
            loss = F.softplus(-critic(fake)).mean()
        """,
        update="for_generator.zero_grad()\nloss.backward()\nfor_generator.step()",
        steps=200,
    ),
    "a mixture with idle experts": script("model = Net(Mixture(16))", data="x, y = batch(4)", steps=100),
    "a mixture with an expert that is never chosen": script(
        "model = Net(Mixture(4))\nmodel.middle.offset[3] = -100", steps=60
    ),
    "accumulation": script(
        loss="loss = F.cross_entropy(model(x), y) / 4",
        update=(
            "loss.backward()\nif step % 4 == 3:\n    optimizer.step()\n"
            "    optimizer.zero_grad(set_to_none=False)"
        ),
        steps=100,
    ),
    "a GradScaler that skips steps": script(
        optimizer=f"{ADAM}\nscaler = torch.amp.GradScaler('cpu', 2.0**26)",
        loss=HALF_LOSS.format(""),
        update=SCALED,
    ),
    "a GradScaler with a fused optimizer": script(
        optimizer=(
            "optimizer = torch.optim.AdamW(model.parameters(), fused=True)\n"
            "scaler = torch.amp.GradScaler('cpu', 2.0**26)"
        ),
        loss=HALF_LOSS.format(""),
        update=SCALED,
    ),
    "warm-up from zero, and clipping": script(
        FUSED,
        f"{FAST}\nschedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min(at / 40, "
        "(120 - at) / 80))",
        data=TOKENS,
        update=(
            "loss.backward()\nnn.utils.clip_grad_norm_(model.parameters(), 1)\noptimizer.step()\n"
            "model.zero_grad()"
        ),
        after="schedule.step()",
        steps=120,
    ),
    "EMA": script(
        "model = Net(nn.BatchNorm1d(32))",
        f"{ADAM}\naverage = torch.optim.swa_utils.AveragedModel(model, use_buffers=True).eval()",
        after="average.update_parameters(model)\nif step % 5 == 0:\n    log(average(x).sum())",
    ),
    "sparse embeddings": script(
        "model = nn.Sequential(nn.EmbeddingBag(5000, 8, sparse=True), nn.Linear(8, 4))",
        "optimizer, dense = torch.optim.SparseAdam(model[0].parameters()), "
        "torch.optim.Adam(model[1].parameters())",
        data="x, y = torch.randint(5000, (8, 3)), torch.randint(4, (8,))",
        update="model.zero_grad()\nloss.backward()\noptimizer.step()\ndense.step()",
    ),
    "bfloat16 autocast": script(
        SPELLED_OUT,
        data=TOKENS,
        loss="with torch.autocast('cpu'):\n    loss = F.cross_entropy(model(x), y)",
        steps=60,
    ),
    "bfloat16 with master weights": script(
        "model = Net(nn.RMSNorm(32)).bfloat16()",
        "masters = [p.detach().float() for p in model.parameters()]\n"
        "optimizer = torch.optim.AdamW(masters, 3e-3)",
        loss="loss = F.cross_entropy(model(x.bfloat16()), y)",
        update="""
            model.zero_grad()
            loss.backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.float()
            optimizer.step()
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master)
        """,
    ),
    "a noisy loss": script(
        "model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))",
        data="x = torch.randn(2, 16)\ny = x @ RULE[:, :1] + 3 * torch.randn(2, 1)",
        loss="loss = F.mse_loss(model(x), y)",
        steps=300,
    ),
    "a short last batch": script(
        optimizer=FAST, data="x, y = batch(1 if step % 25 == 24 else 64)", steps=150
    ),
    "a regression on large targets": script(
        "model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))",
        "optimizer = torch.optim.Adam(model.parameters(), 0.3)",
        loss="loss = F.mse_loss(model(x), 5000 + 100 * x[:, :1])",
        steps=150,
    ),
    "checkpoints with dropout and batch norm": script(
        middle(
            "return checkpoint(self.block, checkpoint(self.block, x, use_reentrant=True), "
            "use_reentrant=False)",
            "self.block = nn.Sequential(self.fc, nn.BatchNorm1d(32), nn.Dropout(0.2))",
        ),
        after=EVALUATE,
    ),
    "torch's transformer": script(
        "model = Transformer(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))",
        data=TOKENS,
        after=EVALUATE,
    ),
    "a straight-through estimator": script(middle("h = self.fc(x); return h + (h.round() - h).detach()")),
    "a temperature in the optimizer, and a list of layers that are registered": script(
        "model, scale = mlp(), nn.Parameter(torch.ones(()))\nmodel.linears = [model[0], model[2]]",
        "optimizer = torch.optim.AdamW([*model.parameters(), scale])",
        loss="loss = F.cross_entropy(model(x) * scale, y)",
    ),
    "a term of the loss that is turned up": script(
        loss="loss = F.cross_entropy(model(x), y) + min(step, 40) / 8", data="x, y = batch(512)", steps=60
    ),
    "warm restarts": script(
        optimizer=f"{FAST}\nschedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 30)",
        after="schedule.step()",
        steps=130,
    ),
    "a policy gradient": script(
        loss="""
            policy = torch.distributions.Categorical(logits=model(x))
            action = policy.sample()
            reward = (action == y).float()
            loss = -(policy.log_prob(action) * (reward - reward.mean())).mean()
        """,
        steps=200,
    ),
    "a convolutional net with a high rate": script(
        """
        layers = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 4))
        """,
        "optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)",
        after=EVALUATE,
        steps=120,
    ),
    "a recurrent net that keeps its state": script(
        "model, head, state = nn.GRU(16, 16), nn.Linear(16, 4), None",
        "optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 1e-2)",
        loss="out, state = model(x, state)\nstate = state.detach()\nloss = F.cross_entropy(head(out), y)",
    ),
    "a gradient penalty": script(
        loss="""
            out = model(x.requires_grad_())
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            loss = F.cross_entropy(out, y) + 0.1 * slope.square().mean()
        """
    ),
    "a new optimizer for each phase": script(
        after="if step % 12 == 11:\n    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)", steps=60
    ),
    "L-BFGS": script(
        "model = Net(nn.Identity())",
        "optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)\nx, y = batch(256)",
        data=(
            "def closure():\n    optimizer.zero_grad()\n    loss = F.cross_entropy(model(x), y)\n"
            "    loss.backward()\n    return loss"
        ),
        loss="loss = optimizer.step(closure)",
        update="",
        steps=10,
    ),
    "DDP": script(DDP, ranks=True, steps=14),
    "FSDP2": script(
        "from torch.distributed.fsdp import fully_shard\nmodel = mlp()\nfully_shard(model[2])\n"
        f"fully_shard(model)\n{OWN_DATA}",
        ranks=True,
        steps=14,
    ),
    "tensor parallelism": script(
        """
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        model = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        """,
        ranks=True,
        steps=6,
    ),
}

HEALTHY = {name: Case(source) for name, source in _SOURCES.items()}
HEALTHY["a compiled model, loss and optimizer"] = Case(
    script(
        "model = torch.compile(mlp(), backend='aot_eager')",
        f"{ADAM}\ncriterion, update = (torch.compile(f, backend='aot_eager') for f in (F.cross_entropy, "
        "lambda: optimizer.step()))",
        loss="loss = criterion(model(x), y)",
        update="optimizer.zero_grad()\nloss.backward()\nupdate()",
        steps=8,
    ),
    is_bitwise=False,
)
