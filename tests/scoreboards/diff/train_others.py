"""Train models that are no GPT, in the ways that `diff_cases.py` lists. It knows nothing of optap."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

WORDS = dict((*word.split("="), "1")[:2] for word in sys.argv[1:])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PARTS, KIND = int(WORDS.get("accumulate", 1)), WORDS["model"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        make = (lambda: nn.GroupNorm(4, 16)) if "group_norm" in WORDS else (lambda: nn.BatchNorm2d(16))
        self.norms, self.relu = nn.ModuleList([make(), make()]), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norms[1](self.convs[1](self.relu(self.norms[0](self.convs[0](x)))))
        out += x
        return self.relu(out)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x, dtype=torch.float32)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            out.index_add_(0, rows, (expert(x[rows]) * shares[rows, places, None]).float())
        return x + out


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(8, 32), nn.Linear(32, 10)

    def forward(self, x):
        state = x.new_zeros(len(x), 32)
        for row in x.unbind(1):
            state = self.cell(row, state)
        return self.head(state)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(32, 32).requires_grad_(False)
        self.a, self.b = nn.Linear(32, 4, bias=False), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x)) * float(WORDS.get("alpha", 2))


def around(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), *middle, nn.Linear(32, 10))


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(8, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(256, 10))


def convnet():
    head = nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 16, 3, padding=1), Residual(), Residual(), *head
    )


MODELS = {
    "mlp": lambda: around(nn.ReLU(), nn.Linear(32, 32), nn.ReLU()),
    "experts": lambda: around(Experts(), nn.LayerNorm(32), Experts()),
    "lora": lambda: around(LoRA(), nn.GELU(), LoRA()),
    "recurrent": Recurrent,
    "encoder": encoder,
    "convnet": convnet,
}

if RANKS > 1:
    dist.init_process_group("gloo")
torch.manual_seed(int(WORDS.get("seed", 0)))
model, truth = MODELS[KIND](), torch.randn(64, 10)
dtype = torch.bfloat16 if "narrow_weights" in WORDS else torch.float32
model.to(dtype=dtype, **({"memory_format": torch.channels_last} if "channels_last" in WORDS else {}))
teacher = copy.deepcopy(model).requires_grad_(False) if "teacher" in WORDS else None
trained = [one for one in model.parameters() if one.requires_grad]
if "muon" in WORDS:
    optimizers = [
        torch.optim.Muon([one for one in trained if one.dim() == 2], lr=0.01),
        torch.optim.AdamW([one for one in trained if one.dim() != 2], lr=float(WORDS.get("lr", 1e-3))),
    ]
else:
    optimizers = [torch.optim.SGD(trained, 0.05, 0.9) if "sgd" in WORDS else torch.optim.Adam(trained, 3e-3)]
call = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
for _ in range(int(WORDS.get("steps", 6))):
    inputs = torch.randn(32, 8, 8)
    labels = (inputs.flatten(1) @ truth).argmax(1)
    for x, y in zip(
        *(one.chunk(RANKS)[RANK].chunk(PARTS) for one in (inputs.to(dtype), labels)), strict=True
    ):
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in WORDS and "float32" not in WORDS):
            logits = call(x).float()
            loss = F.cross_entropy(logits, y.flip(0) if "flipped_labels" in WORDS else y)
            if teacher is not None:
                with torch.no_grad():
                    target = teacher(x * 1.1).float()
                loss = loss + F.mse_loss(logits, target)
        if "penalty" in WORDS:
            loss = loss + float(WORDS["penalty"]) * sum(one.square().sum() for one in trained)
        (loss / PARTS).backward()
    if "clip_values" in WORDS:
        nn.utils.clip_grad_value_(trained, 0.01)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    if teacher is not None:
        with torch.no_grad():
            for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
                old.lerp_(new, float(WORDS["teacher"]))
if RANKS > 1:
    dist.destroy_process_group()
