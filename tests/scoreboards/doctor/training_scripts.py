"""The parts from which the scoreboard's training scripts are written. None of them knows of optap."""

import textwrap

import attrs

PRELUDE = """
import copy, os, random, sys
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SEED = int(sys.argv[1])
torch.manual_seed(SEED)
random.seed(SEED)
RULE = torch.randn(16, 4)


def batch(rows=32):
    x = torch.randn(rows, 16)
    return x, (x @ RULE).argmax(-1)


def tokens(rows=8):
    ids = (torch.randint(32, (rows, 1)) + torch.arange(13)) % 32
    return ids[:, :-1], ids[:, 1:]


def log(loss):
    with open(f"losses{dist.get_rank() if dist.is_initialized() else ''}.txt", "a") as file:
        print(loss.item().hex(), file=file)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body, self.middle, self.head = nn.Linear(16, 32), middle, nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.middle(self.body(x).tanh()))


class Transformer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embed, self.norm = nn.Embedding(32, 16), nn.LayerNorm(16)
        self.attention, self.head = attention, nn.Linear(16, 32)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.attention(self.norm(x))).transpose(1, 2)


class Mixture(nn.Module):
    def __init__(self, experts=8):
        super().__init__()
        self.router = nn.Linear(32, experts)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(experts))
        self.register_buffer("offset", torch.zeros(experts))

    def forward(self, x):
        weights, chosen = (self.router(x) + self.offset).softmax(-1).topk(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen[:, 0] == number).nonzero()[:, 0]
            if len(rows):
                out = out.index_add(0, rows, weights[rows] * expert(x[rows]))
        return x + out
"""

_LOOP = """
{setup}
for step in range({steps}):
{body}
"""
_RANKS = """
def main(rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
{loop}
    dist.barrier()
    globals().update(locals())  # gloo can deadlock if the group is freed while a thread of it is busy

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""

ADAM = "optimizer = torch.optim.AdamW(model.parameters(), 3e-3)"
DATA = "x, y = batch()"
LOSS = "loss = F.cross_entropy(model(x), y)"
UPDATE = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()"
EVALUATE = (
    "if step % 10 == 9:\n    model.eval()\n    with torch.no_grad():\n        log(model(x).sum())\n"
    "    model.train()"
)


def _joined(*parts):
    return "\n".join(textwrap.dedent(part).strip("\n") for part in parts if part)


def script(
    model="model = mlp()", optimizer=ADAM, *, data=DATA, loss=LOSS, update=UPDATE, after="", **options
):
    """A training loop of these parts. With ``ranks=True`` it runs on two ranks, which it starts itself."""
    body = textwrap.indent(_joined(data, loss, update, "log(loss)", after), "    ")
    loop = _LOOP.format(setup=_joined(model, optimizer), steps=options.get("steps", 30), body=body)
    return PRELUDE + (_RANKS.format(loop=textwrap.indent(loop, "    ")) if options.get("ranks") else loop)


@attrs.frozen
class Case:
    """A script, and the one finding that it should give. A healthy one has no `kind`."""

    source: str
    kind: str | None = None
    place: str | None = None
    """The parameter or the address."""
    line: str | None = attrs.field(default=None, kw_only=True)
    """A part of the source line."""
    step: int | None = attrs.field(default=None, kw_only=True)
    details: dict = attrs.field(factory=dict, kw_only=True)
    says: str = attrs.field(default="", kw_only=True)
    """A part of the message."""
    foretold_by: str | None = attrs.field(default=None, kw_only=True)
    """The kind of a warning that comes steps before the finding."""
    status: int = attrs.field(default=0, kw_only=True)
    """The script's own."""
    is_bitwise: bool = attrs.field(default=True, kw_only=True)
    """Whether its losses must be those of the plain run. A compiled model's are not, on the tapped steps."""
