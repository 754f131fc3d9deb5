"""What tune must find, worked out in plain PyTorch, and small models in which the answer is planted."""

import contextlib

import torch
from torch import nn


def to_int(tensor, bits=8):
    largest = 2 ** (bits - 1) - 1
    scale = tensor.abs().max() / largest
    return (tensor / scale).round().clamp(-largest, largest) * scale if scale else tensor


@contextlib.contextmanager
def rounded(model, bits_by_path, *, activations=True):
    """Inside, these linears or convolutions work on integers with one scale for each tensor."""
    with contextlib.ExitStack() as undo:
        for path, bits in bits_by_path.items():
            module = model.get_submodule(path)
            undo.callback(setattr, module, "weight", module.weight)
            module.weight = nn.Parameter(to_int(module.weight.detach(), bits))
            if activations:
                hook = module.register_forward_pre_hook(lambda _, args, bits=bits: to_int(args[0], bits))
                undo.callback(hook.remove)
        yield


def kl(output, reference):
    new, old = output.double().log_softmax(-1), reference.double().log_softmax(-1)
    return float(nn.functional.kl_div(new, old, log_target=True, reduction="none").sum(-1).mean())


def relative_error(output, reference):
    return float((output.double() - reference.double()).norm() / reference.double().norm())


@torch.no_grad()
def figure(model, batches, bits_by_path, metric=kl, run=lambda model, batch: model(batch), **options):
    reference = torch.cat([run(model, batch) for batch in batches])
    with rounded(model, bits_by_path, **options):
        return metric(torch.cat([run(model, batch) for batch in batches]), reference)


def path_of(address):
    return address.partition("/")[0]


def bits_of(plan):
    """The plan's formats as `rounded` takes them."""
    return {path_of(op.address): int(op.format.removeprefix("int")) for op in plan.operators if op.format}


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh() + self.up.bias)


class Planted(nn.Module):
    """Residual blocks and a head. In the `spoiled` blocks, ``down`` gets a huge input that it ignores."""

    def __init__(self, blocks=4, spoiled=(1, 3), width=16):
        super().__init__()
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(blocks)))
        self.head = nn.Linear(width, 10)
        with torch.no_grad():
            for number in spoiled:
                self.blocks[number].up.bias[0] = 500.0
                self.blocks[number].down.weight[:, 0] = 0.0

    def forward(self, x):
        return self.head(self.blocks(x))


def inputs(count, shape=(4, 12, 16)):
    return [torch.randn(shape) for _ in range(count)]
