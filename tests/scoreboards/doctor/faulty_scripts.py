"""Training scripts with one planted fault each."""

from training_scripts import ADAM, EVALUATE, Case, script

STEP = "optimizer.step()"
DDP = "model = nn.parallel.DistributedDataParallel(mlp())\ntorch.manual_seed(SEED + rank + 1)"
TOKENS = "x, y = tokens()"


def middle(forward, init="pass"):
    """A `Net` whose module ``middle`` has a linear ``fc`` and this forward."""
    return f"""
        class Middle(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(32, 32)
                {init}

            def forward(self, x):
                {forward}
        model = Net(Middle())
    """


def attention(forward):
    return f"""
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qk, self.v = nn.Linear(16, 32), nn.Linear(16, 16)

            def forward(self, x):
                q, k = self.qk(x)[:, None].chunk(2, -1)
                v = self.v(x)[:, None]
                return {forward}[:, 0]
        model = Transformer(Attention())
    """


FUSED = attention("F.scaled_dot_product_attention(q, k, v, is_causal=True)")
SPELLED_OUT = attention("((q @ k.mT / 4).softmax(-1) @ v)")
# A weight decay of the wrong sign, on the queries and keys.
GROWING = """
    rest = [p for name, p in model.named_parameters() if "qk" not in name]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": model.attention.qk.parameters()}], 3e-3)
    optimizer.param_groups[1]["weight_decay"] = -10
"""
HALF_LOSS = """
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
    loss = F.cross_entropy(logits.float(), y){}
"""
FAST = "optimizer = torch.optim.AdamW(model.parameters(), 1e-2)"

FAULTS = {
    "bfloat16 norm weights": Case(
        script(
            "model = Net(nn.RMSNorm(32)).bfloat16()",
            "optimizer = torch.optim.AdamW(model.parameters(), 1e-3)",
            loss="loss = F.cross_entropy(model(x.bfloat16()), y)",
        ),
        "lost_updates",
        "middle.weight",
        line=STEP,
    ),
    "bfloat16 with a small rate": Case(
        script(
            "model = mlp().bfloat16()",
            "optimizer = torch.optim.SGD(model.parameters(), 1e-4)",
            loss="loss = F.cross_entropy(model(x.bfloat16()), y)",
            steps=6,
        ),
        "lost_updates",
        line=STEP,
        says="bfloat16",
    ),
    "float16 gradients without a scaler": Case(
        script(loss=HALF_LOSS.format(" * 1e-5"), steps=6), "lost_updates", "4/linear/0", says="underflow"
    ),
    "eps in float16": Case(
        script("model = mlp().half()", loss="loss = F.cross_entropy(model(x.half()), y)", steps=4),
        "lost_updates",
        line=STEP,
        details={"option": "eps"},
    ),
    "squares in float16": Case(
        script(
            "model = mlp().half()",
            "optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4)",
            loss="loss = F.cross_entropy(model(x.half()), y) / 20",
            steps=6,
        ),
        "lost_updates",
        says="exp_avg_sq",
    ),
    "a head that was replaced": Case(
        script("model = Net(nn.Identity())", f"{ADAM}\nmodel.head = nn.Linear(32, 4)"),
        "not_optimized",
        "head.weight",
    ),
    "a parameter group that misses the norms": Case(
        script(
            "model = Net(nn.LayerNorm(32))",
            "optimizer = torch.optim.AdamW(p for n, p in model.named_parameters() if 'middle' not in n)",
            update="model.zero_grad()\nloss.backward()\noptimizer.step()",
            steps=4,
        ),
        "not_optimized",
        "middle.weight",
    ),
    "a layer that was thawed late": Case(
        script(
            "model = Net(nn.Identity())\nmodel.body.requires_grad_(False)",
            "optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)",
            after="model.body.requires_grad_(step >= 9)",
        ),
        "not_optimized",
        "body.weight",
    ),
    "layers in a plain list": Case(
        script(middle("return self.more[0](self.fc(x))", "self.more = [nn.Linear(32, 32)]"), steps=8),
        "not_optimized",
        "middle.more.0.weight",
    ),
    "a temperature outside the model": Case(
        script(
            "model, scale = mlp(), nn.Parameter(torch.ones(()))",
            loss="loss = F.cross_entropy(model(x) * scale, y)",
            steps=8,
        ),
        "not_optimized",
        says="that mul takes",
    ),
    "no step": Case(script(update="optimizer.zero_grad()\nloss.backward()"), "not_optimized", "0.weight"),
    "a detach": Case(
        script(middle("return x + self.fc(x).detach()")), "no_gradient", "middle/detach/0", line="detach()"
    ),
    "rounding without a straight-through estimator": Case(
        script(middle("return x + (self.fc(x) * 8).round() / 8")), "no_gradient", "middle/round/0"
    ),
    "a block under no_grad": Case(
        script(middle("return x + torch.no_grad()(self.fc)(x)")), "no_gradient", "middle.fc.weight"
    ),
    "a reentrant checkpoint on data": Case(
        script(middle("return x + checkpoint(self.fc, torch.ones_like(x), use_reentrant=True)")),
        "no_gradient",
        "middle.fc/linear/0",
    ),
    "a detach between two models": Case(
        script(
            "model, head = nn.Linear(16, 32), nn.Linear(32, 4)",
            "optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()])",
            loss="hidden = model(x).data\nloss = F.cross_entropy(head(hidden), y)",
        ),
        "no_gradient",
        "weight",
        line=".data",
    ),
    "a layer that is never called": Case(script(middle("return x")), "no_gradient", "middle.fc.weight"),
    "no zero_grad": Case(script(update=f"loss.backward()\n{STEP}"), "stale_gradients", "0.weight", line=STEP),
    "zero_grad on one of two optimizers": Case(
        script(
            "model = Net(nn.Identity())",
            "optimizer, other = (torch.optim.SGD(m.parameters(), 0.01) for m in (model.body, model.head))",
            update=f"optimizer.zero_grad()\nloss.backward()\n{STEP}\nother.step()",
        ),
        "stale_gradients",
        "head.weight",
        line="other.step()",
    ),
    "zero_grad once an epoch": Case(
        script(update=f"loss.backward()\n{STEP}", after="if step % 5 == 4:\n    optimizer.zero_grad()"),
        "stale_gradients",
    ),
    "a call past DDP": Case(
        script(DDP, loss="loss = F.cross_entropy(model.module(x), y)", ranks=True, steps=6),
        "replicas_differ",
        "0.weight",
        says="not reduced",
    ),
    "a rate for each rank": Case(
        script(DDP, "optimizer = torch.optim.SGD(model.parameters(), 0.1 * (rank + 1))", ranks=True, steps=6),
        "replicas_differ",
        "0.weight",
        says="gradients agree",
    ),
    "weights that were not broadcast": Case(
        script(
            "torch.manual_seed(SEED + rank)\nmodel = mlp()",
            update=(
                "optimizer.zero_grad()\nloss.backward()\n"
                f"[dist.all_reduce(p.grad) for p in model.parameters()]\n{STEP}"
            ),
            ranks=True,
            steps=6,
        ),
        "replicas_differ",
        says="before the first step",
    ),
    "one seed for the data of all ranks": Case(
        script("model = nn.parallel.DistributedDataParallel(mlp())", ranks=True, steps=6),
        "replicas_differ",
        line="model(x)",
        says="same batch",
    ),
    "functional dropout": Case(
        script(middle("return F.dropout(self.fc(x), 0.1)"), after=EVALUATE),
        "random_in_eval",
        "middle/dropout/0",
        line="F.dropout",
    ),
    "dropout in fused attention": Case(
        script(
            attention("F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)"), data=TOKENS, after=EVALUATE
        ),
        "random_in_eval",
        "attention/scaled_dot_product_attention/0",
    ),
    "batch norm that always trains": Case(
        script(
            middle(
                "return F.batch_norm(self.fc(x), self.norm.running_mean, self.norm.running_var, "
                "training=True)",
                "self.norm = nn.BatchNorm1d(32, affine=False)",
            ),
            after=EVALUATE,
        ),
        "random_in_eval",
        "middle/batch_norm/0",
    ),
    "a running mean of one's own": Case(
        script(
            middle(
                "self.running_mean.lerp_(x.detach().mean(0), 0.1); return self.fc(x - self.running_mean)",
                "self.register_buffer('running_mean', torch.zeros(32))",
            ),
            after=EVALUATE,
        ),
        "random_in_eval",
        "middle.running_mean",
    ),
    "a checkpoint that forgets the generator": Case(
        script(
            middle(
                "return checkpoint(self.block, x, use_reentrant=False, preserve_rng_state=False)",
                "self.block = nn.Sequential(self.fc, nn.Dropout(0.3), nn.Linear(32, 32))",
            ),
            steps=4,
        ),
        "recompute_differs",
        "middle.block.1/dropout/0",
    ),
    "Python's random numbers in a checkpoint": Case(
        script(
            middle(
                "return checkpoint(lambda h: self.fc(h * random.uniform(0.5, 1.5)), x, use_reentrant=True)"
            ),
            steps=4,
        ),
        "recompute_differs",
        "middle/mul/0",
        line="random.uniform",
    ),
    "rows that were not normalized": Case(
        script(
            optimizer=FAST,
            data="x, y = batch()\nif step == 40:\n    x[[3, 17]] *= -500",
            steps=44,
        ),
        "spike",
        step=40,
        details={"cause": "batch", "rows": [3, 17]},
    ),
    "wrong labels": Case(
        script(
            FUSED,
            "optimizer = torch.optim.AdamW(model.parameters(), 2e-2)",
            data=f"{TOKENS}\nif step == 50:\n    y = torch.cat([y[:4], (y[4:] + 7) % 32])",
            steps=54,
        ),
        "spike",
        step=50,
        line="cross_entropy",
        details={"cause": "batch", "rows": [4, 5, 6, 7]},
    ),
    "a rate that jumps": Case(
        script(
            "model = Net(nn.Identity())",
            FAST,
            after="optimizer.param_groups[0]['lr'] = 3.0 if step == 39 else 1e-2",
            steps=45,
        ),
        "spike",
        step=41,
        details={"cause": "update", "option": "lr"},
    ),
    "a layer that is overwritten": Case(
        script(
            "model = Net(nn.Identity())",
            FAST,
            after="if step == 39:\n    model.head.weight.data.normal_(0, 3)",
            steps=44,
        ),
        "spike",
        "head.weight",
        step=40,
        details={"cause": "update"},
    ),
    "a divisor near zero": Case(
        script(
            """
            class Scaled(nn.Sequential):
                def forward(self, x):
                    return super().forward(x / x.std(-1, keepdim=True))
            model = Scaled(*mlp())
            """,
            FAST,
            data="x, y = batch()\nif step == 40:\n    x[:4] = 1 + 1e-4 * x[:4]\n    y[:4] = torch.arange(4)",
            steps=43,
        ),
        "spike",
        "/div/0",
        step=40,
        line="x.std",
        details={"cause": "operator"},
    ),
    "a steep backward": Case(
        script(
            loss="out = model(x)\ngap = out[0, 0] - out[0, 0].detach() + (1e-9 if step == 25 else 1)\n"
            "loss = F.cross_entropy(out, y) + 0.01 * gap.sqrt()",
            steps=27,
        ),
        "spike",
        "/sqrt/0",
        step=25,
        line="gap.sqrt()",
        details={"signal": "gradient norm"},
    ),
    "logits in fused attention": Case(
        script(FUSED, GROWING, data=TOKENS, steps=100),
        "growth",
        "attention/scaled_dot_product_attention/0",
        details={"what": "attention"},
    ),
    "logits in attention that is spelled out": Case(
        script(SPELLED_OUT, GROWING, data=TOKENS, steps=100), "growth", "attention/softmax/0", line="softmax"
    ),
    "output logits that drift": Case(
        script(after="model[4].bias.data += 2", steps=90), "growth", "4/linear/0", details={"what": "logits"}
    ),
    "activations near the end of float16": Case(
        script(
            middle("return F.layer_norm(self.fc(x), (32,))"),
            loss=HALF_LOSS.format(""),
            update="optimizer.zero_grad()\nloss.backward()\nmodel.middle.fc.zero_grad()\noptimizer.step()",
            optimizer="model.middle.requires_grad_(False)\n" + ADAM,
            after="model.middle.fc.weight.data *= 1.15",
            steps=72,
        ),
        "growth",
        "middle.fc/linear/0",
        says="float16",
    ),
    "a bias that sinks": Case(script(after="model[2].bias.data -= 0.05", steps=70), "dead", "3/relu/0"),
    "channels that have died": Case(
        script(
            """
            model = nn.Sequential(
                nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)
            )
            """,
            after="if step == 9:\n    model[1].bias.data[2:] = -20",
        ),
        "dead",
        "2/relu/0",
        details={"dead": 14, "of": 16},
    ),
    "a layer that dies between two inspected steps": Case(
        script(after="if step == 44:\n    model[2].bias.data -= 9", steps=52), "dead", "3/relu/0"
    ),
    "a router that collapses": Case(
        script("model = Net(Mixture(4))", after="model.middle.offset[0] += 0.3", steps=50),
        "dead",
        "middle/topk/0",
    ),
    "the root of a negative number": Case(
        script(middle("return self.fc((x + (2 if step != 14 else 0)).sqrt())"), steps=17),
        "nan",
        "middle/sqrt/0",
        step=14,
        line=".sqrt()",
    ),
    "no valid label": Case(
        script(data="x, y = batch()\nif step == 7:\n    y[:] = -100", steps=10),
        "nan",
        "/cross_entropy/0",
        step=7,
        line="F.cross_entropy",
        says="no valid label",
    ),
    "a distance of zero": Case(
        script(
            loss=(
                "out = model(x)\ntarget = out.detach() + (step != 10)\n"
                "loss = (out - target).square().sum(-1).sqrt().mean()"
            ),
            steps=12,
        ),
        "inf",
        "/sqrt/0",
        step=10,
        line=".sqrt()",
    ),
    "an overflow under a GradScaler": Case(
        script(
            middle("return self.fc(x * (1e6 if step >= 6 else 1))"),
            f"{ADAM}\nscaler = torch.amp.GradScaler('cpu', 256)",
            loss=HALF_LOSS.format(""),
            update="optimizer.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()",
            steps=9,
        ),
        "overflow",
        "middle/mul/0",
        step=6,
    ),
    "a NaN in a reentrant checkpoint": Case(
        script(
            middle(
                "return checkpoint(lambda h: self.fc((h + 2 * (step != 4)).log()), x, use_reentrant=True)"
            ),
            steps=6,
        ),
        "nan",
        "middle/log/0",
        step=4,
    ),
    "a NaN that ends the script": Case(
        script(
            middle("return self.fc((x + 2 * (step != 7)).log())"),
            loss="loss = -torch.distributions.Categorical(logits=model(x)).log_prob(y).mean()",
        ),
        "nan",
        "middle/log/0",
        step=7,
        status=1,
    ),
    "an eps of zero": Case(
        script(
            FUSED,
            "optimizer = torch.optim.Adam(model.parameters(), eps=0)",
            data="x, y = (t % 8 for t in tokens())",
            steps=4,
        ),
        "nan",
        "embed.weight",
        step=0,
        line=STEP,
        details={"optimizer": "Adam", "option": "eps"},
    ),
    "a NaN on one rank": Case(
        script(
            DDP,
            data="x, y = batch()\nif (rank, step) == (1, 4):\n    x[0, 0] = torch.nan",
            ranks=True,
            steps=6,
        ),
        "input",
        "0/linear/0",
        step=4,
    ),
}
