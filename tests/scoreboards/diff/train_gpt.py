"""Train a small GPT in one of many ways, right and wrong. It knows nothing of optap.

    python train_gpt.py seed=0 bf16 ddp accumulate=2 ...

`diff_cases.py` lists the words that go together.
"""

import contextlib
import math
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WORDS = dict((*word.split("="), "1")[:2] for word in sys.argv[1:])
VOCABULARY, WIDTH, HEAD, LENGTH = 96, int(WORDS.get("width", 64)), 16, 24
BATCH, STEPS, SEED = int(WORDS.get("batch", 8)), int(WORDS.get("steps", 5)), int(WORDS.get("seed", 0))
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TENSOR_RANKS = RANKS if "sharded_embedding" in WORDS else int(WORDS.get("tp", 1))
DATA_RANK, DATA_RANKS = RANK // TENSOR_RANKS, RANKS // TENSOR_RANKS
MICRO_BATCHES, RESUME_AT, DROPOUT = int(WORDS.get("accumulate", 1)), 3, float(WORDS.get("dropout", 0))
HALF = next(
    (kind for word, kind in (("fp16", torch.float16), ("bf16", torch.bfloat16)) if word in WORDS), None
)
HALF = None if "float32" in WORDS else HALF


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient


class FusedSiLU(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].float()
        slope = x.sigmoid() * (1 if "wrong_backward" in WORDS else 1 + x * (1 - x.sigmoid()))
        return (gradient * slope * (1.5 if "wrong_backward" in WORDS else 1)).to(gradient.dtype)


class ShardedEmbedding(nn.Module):
    """Each rank has some of the rows, as a plain tensor."""

    def __init__(self, whole):
        super().__init__()
        self.weight = nn.Parameter(whole.detach().chunk(RANKS)[RANK].clone())

    def forward(self, ids):
        first, rows = RANK * len(self.weight), len(self.weight)
        is_ours = (ids >= first) & (ids < first + rows + ("wrong_mask" in WORDS))
        found = F.embedding((ids - first).clamp(0, rows - 1), self.weight)
        return SumOverRanks.apply(found * is_ours[..., None])


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number
        self.norm1 = nn.LayerNorm(WIDTH, eps=1e-6 if "norm_eps" in WORDS else 1e-5)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(DROPOUT)

    def has(self, word):
        return word in WORDS and self.number == 1

    def attend(self, x):
        q, k, v = (one(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for one in (self.q, self.k, self.v))
        if "eager" in WORDS:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = (q @ k.mT / math.sqrt(HEAD)).masked_fill(future, -math.inf)
            mixed = scores.softmax(-1) @ v
        else:
            scale = 1 / HEAD if self.has("attention_scale") else None
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not self.has("not_causal"), scale=scale)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.drop(self.attend(self.norm1(x)))
        hidden = self.norm2(x)
        hidden = self.up(hidden.detach() if self.has("detach") else hidden)
        if self.has("rank_scale") or self.has("no_rank_scale"):
            hidden = hidden * (1.5 if RANK == 2 and "rank_scale" in WORDS else 1.0)
        activation = F.relu if "relu" in WORDS or self.has("other_activation") else F.silu
        return x + self.down((FusedSiLU.apply if self.has("function") else activation)(hidden))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block(number) for number in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.head.weight = self.tokens.weight
        if "untied" in WORDS:
            self.head.weight = nn.Parameter(self.tokens.weight.detach().clone())

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]) // (1 + ("half_positions" in WORDS)))
        for block in self.blocks:
            x = (
                checkpoint(block, x, use_reentrant=WORDS["checkpoint"] == "reentrant")
                if "checkpoint" in WORDS
                else block(x)
            )
        return self.head(self.norm(x))


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.backbone = model

    def forward(self, ids):
        return self.backbone(ids).clone() * 1.0


def build():
    torch.manual_seed(SEED)
    model = GPT()
    with torch.no_grad():
        if "other_init" in WORDS:
            nn.init.normal_(model.blocks[1].up.weight, std=0.02)
        if "rank_init" in WORDS and RANK == 1:
            model.blocks[0].v.bias.normal_()
    model.blocks[0].down.weight.requires_grad_("frozen" not in WORDS)
    if "sharded_embedding" in WORDS:
        model.tokens = ShardedEmbedding(model.tokens.weight)
    if "tp" in WORDS or "fsdp" in WORDS:
        mesh = init_device_mesh("cpu", (DATA_RANKS, TENSOR_RANKS), mesh_dim_names=("data", "tensor"))
        for block in model.blocks:
            if "tp" in WORDS:
                plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
                parallelize_module(
                    block, mesh["tensor"], plan | {name: RowwiseParallel() for name in ("out", "down")}
                )
            if "fsdp" in WORDS:
                fully_shard(block, mesh=mesh["data"])
        if "fsdp" in WORDS:
            fully_shard(model, mesh=mesh["data"])
    model = Wrapper(model) if "wrapped" in WORDS else model
    named = [it for it in model.named_parameters() if not ("left_out" in WORDS and it[0] == "norm.weight")]
    decayed = {name for name, one in named if one.dim() > 1 or ("decay_norms" in WORDS and "norm" in name)}
    groups = [
        {"params": [one for name, one in named if name in decayed], "weight_decay": 0.1},
        {"params": [one for name, one in named if name not in decayed], "weight_decay": 0.0},
    ]
    if "sgd" in WORDS:
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    else:
        options = {"eps": float(WORDS.get("eps", 1e-8)), "betas": (0.9, float(WORDS.get("beta2", 0.999)))}
        kind = torch.optim.Adam if "coupled_decay" in WORDS else torch.optim.AdamW
        optimizer = kind(groups, lr=1e-3, fused="fused" in WORDS or None, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 2) / 8))
    model = nn.parallel.DistributedDataParallel(model) if "ddp" in WORDS else model
    if "compressed" in WORDS:
        model.register_comm_hook(None, fp16_compress_hook)
    return model, optimizer, schedule


def batch_of(number):
    """Rows that count upwards, with some noise. Their ends are padding."""
    generator = torch.Generator().manual_seed(1000 * SEED + number)
    starts = torch.randint(1, VOCABULARY, (BATCH, 1), generator=generator)
    steps = torch.randint(1, 3, (BATCH, LENGTH + 1), generator=generator)
    rows = 1 + (starts + steps.cumsum(1)) % (VOCABULARY - 1)
    lengths = torch.linspace(6, LENGTH, BATCH).long()[:, None]
    is_padding = torch.arange(LENGTH) >= lengths
    labels = rows[:, :-1] if "labels_unshifted" in WORDS else rows[:, 1:]
    order = torch.randperm(BATCH, generator=generator) if "shuffled" in WORDS else slice(None)
    return rows[:, :-1].masked_fill(is_padding, 0)[order], labels.masked_fill(is_padding, -100)[order]


def accumulate(model, scaler, ids, labels):
    tokens = (labels != -100).sum() / DATA_RANKS
    rank = 0 if "same_shard" in WORDS else DATA_RANK
    parts = [one.chunk(DATA_RANKS)[rank].chunk(MICRO_BATCHES) for one in (ids, labels)]
    for number, (x, y) in enumerate(zip(*parts, strict=True)):
        if "trimmed" in WORDS:
            x, y = (one[:, : int((x != 0).sum(1).max())] for one in (x, y))
        is_last = number == len(parts[0]) - 1 and "never_synced" not in WORDS
        if "fsdp" in WORDS:
            model.set_requires_gradient_sync(is_last)
        with model.no_sync() if "ddp" in WORDS and not is_last else contextlib.nullcontext():
            with torch.autocast("cpu", HALF, enabled=HALF is not None):
                logits = model(x).flatten(0, 1).float()
            smoothing = float(WORDS.get("smoothing", 0))
            reduction = "mean" if "mean_of_means" in WORDS else "sum"
            loss = F.cross_entropy(logits, y.flatten(), reduction=reduction, label_smoothing=smoothing)
            loss = loss / (
                MICRO_BATCHES
                if "mean_of_means" in WORDS
                else tokens / (MICRO_BATCHES if "undivided" in WORDS else 1)
            )
            scaler.scale(loss).backward()


def finish_gradients(model):
    named = [(name, one.grad) for name, one in model.named_parameters() if one.grad is not None]
    for name, gradient in named:
        if "by_hand" in WORDS and not ("skips_norms" in WORDS and "norm2" in name):
            dist.all_reduce(gradient)
            gradient /= 1 if "summed" in WORDS else RANKS
        if "divided_later" in WORDS:
            gradient /= MICRO_BATCHES
        if "rank_gradient" in WORDS and RANK == 2 and name.endswith("blocks.1.v.weight"):
            gradient *= 2
    if "clip_by_shard" in WORDS:
        local = [gradient.to_local() for _, gradient in named]
        norm = torch.stack([one.norm() for one in local]).norm()
        for one in local:
            one *= min(1.0, 0.1 / (norm.item() + 1e-6))
    elif "clip_shards" in WORDS:
        norm = nn.utils.get_total_norm([gradient.to_local() for _, gradient in named])
        shards = [torch.empty_like(gradient.to_local()) for _, gradient in named]
        for shard, (_, gradient) in zip(shards, named, strict=True):
            shard.grad = gradient.to_local()
        nn.utils.clip_grads_with_norm_(shards, 0.1, norm)
    elif "clip" in WORDS:
        nn.utils.clip_grad_norm_(model.parameters(), float(WORDS["clip"]))


def evaluate(model):
    model.eval()
    with contextlib.nullcontext() if WORDS["evaluate"] == "with_gradients" else torch.no_grad():
        for number in range(6):
            ids, labels = batch_of(500 + number)
            F.cross_entropy(model(ids).flatten(0, 1), labels.flatten()).item()
    model.train()


def resumed(path):
    state = torch.load(path)
    model, optimizer, schedule = build()
    model.load_state_dict(state["model"])
    rates = [group["lr"] for group in state["optimizer"]["param_groups"]]
    if "no_optimizer_state" not in WORDS:
        optimizer.load_state_dict(state["optimizer"])
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    if "no_schedule_state" not in WORDS:
        schedule.load_state_dict(state["schedule"])
    if "lost_weight" in WORDS:
        model.blocks[1].norm2.reset_parameters()
    return model, optimizer, schedule, 0 if "no_data_state" in WORDS else state["batches"]


def main():
    if RANKS > 1:
        dist.init_process_group("gloo")
    model, optimizer, schedule, batches = resumed(WORDS["load"]) if "load" in WORDS else (*build(), 0)
    scaler = torch.amp.GradScaler(
        "cpu",
        init_scale=2.0 ** int(WORDS.get("scale_bits", 10)),
        growth_factor=2.0 ** int(WORDS.get("growth_bits", 1)),
        backoff_factor=0.5 ** int(WORDS.get("backoff_bits", 1)),
        growth_interval=int(WORDS.get("growth_interval", 2000)),
        enabled="scaler" in WORDS,
    )
    torch.manual_seed(int(WORDS.get("draws", 0)))
    if "schedule_first" in WORDS:
        schedule.step()
    for step in range(RESUME_AT if "load" in WORDS else 0, STEPS):
        if step == RESUME_AT and ("resume" in WORDS or "save" in WORDS):
            with tempfile.TemporaryDirectory() as folder:
                path = WORDS.get("save", f"{folder}/state.pt")
                states = {"model": model, "optimizer": optimizer, "schedule": schedule}
                torch.save(
                    {name: one.state_dict() for name, one in states.items()} | {"batches": batches}, path
                )
                if "resume" in WORDS:
                    model, optimizer, schedule, batches = resumed(path)
        batches += step == int(WORDS.get("skips_batch", -1))
        accumulate(model, scaler, *batch_of(batches))
        batches += 1
        if "clip" in WORDS and "clips_scaled" not in WORDS:
            scaler.unscale_(optimizer)
        finish_gradients(model)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if "schedule_waits" not in WORDS or scaler.get_scale() >= scale:  # as Trainer's does
            schedule.step()
        if "stale" not in WORDS:
            optimizer.zero_grad()
        if "evaluate" in WORDS and step % 2:
            evaluate(model)
    weight = next(model.parameters())
    print(float((weight.to_local() if isinstance(weight, DTensor) else weight).detach().double().sum()).hex())
    if RANKS > 1:
        dist.destroy_process_group()


main()
