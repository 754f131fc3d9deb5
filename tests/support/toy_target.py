"""A target in plain PyTorch, for the tests of what ``tune`` does with any target."""

import copy
import time

import attrs
import safetensors.torch
import torch
from torch import nn

from optap_plugins.targets import Offer, QuantizedModel


def rounded(weight, bits):
    scale = weight.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (weight / scale).round() * scale


def with_bits(model, bits):
    """A copy of `model` in which each weight that `bits` names is rounded to so many."""
    model = copy.deepcopy(model)
    for name, count in bits.items():
        weight = model.get_parameter(name)
        weight.data = rounded(weight.detach(), count)
    return model


@attrs.frozen
class Toy:
    """Rounds weights in place, and counts the bytes that they would take.

    Options:
        lost_bits: How many bits the real model has fewer than its offers say.
        delay: Seconds that a model with anything quantized waits in each call.
    """

    formats = ("int4", "int8")

    lost_bits: int = 0
    delay: float = 0.0

    def prepare(self, model, weights, batches):
        return ToyQuantizer(self, model)


@attrs.frozen
class ToyQuantizer:
    target: Toy
    model: nn.Module

    def offers(self, weight):
        sizes = {bits: weight.tensor.numel() * bits // 8 for bits in (4, 8) if "conv1d" not in weight.ops}
        return [Offer(f"int{bits}", size, f"int{bits}(scaling=row)") for bits, size in sizes.items()]

    def build(self, formats):
        bits = {name: int(format[3:]) for name, format in formats.items()}
        model = with_bits(self.model, {name: count - self.target.lost_bits for name, count in bits.items()})
        if bits and self.target.delay:
            model.register_forward_pre_hook(lambda *_: time.sleep(self.target.delay))
        nbytes = sum(it.numel() * bits.get(name, 32) // 8 for name, it in model.named_parameters())
        return QuantizedModel(model, nbytes, lambda path: safetensors.torch.save_model(model, path), bits)


class Branches(nn.Module):
    """`large` has most of the weights and little effect, and `small` the reverse."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(32, 16, bias=False), nn.Linear(32, 256, bias=False)
        self.head = nn.Linear(16, 16, bias=False)

    def forward(self, x):
        return self.head(self.small(x) + 0.2 * self.large(x).view(-1, 16, 16).mean(1))


def branches():
    torch.manual_seed(0)
    model, batches = Branches().eval(), [torch.randn(32, 32) for _ in range(4)]
    return model, batches[0], batches


class Tied(nn.Module):
    """A language model whose table is also its output layer, with a layer in GPT-2's form."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(512, 64), nn.Linear(64, 512, bias=False)
        self.head.weight = self.table.weight
        self.query, self.key = nn.Linear(64, 64), nn.Linear(64, 64)
        self.matrix, self.bias = nn.Parameter(torch.randn(64, 64) / 8), nn.Parameter(torch.randn(64) / 8)

    def forward(self, ids):
        x = self.table(ids)
        x = self.query(x) + self.key(x).tanh()
        return {"logits": self.head(torch.addmm(self.bias, x.flatten(0, 1), self.matrix).view_as(x)) / 8}


def tied():
    torch.manual_seed(0)
    return Tied().eval(), [torch.randint(512, shape) for shape in ((4, 16), (1, 9))]


def relative_error(got, expected):
    got, expected = (torch.cat([it.detach().flatten() for it in each]).double() for each in (got, expected))
    return float((got - expected).norm() / expected.norm())
