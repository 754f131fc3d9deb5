"""Small models for the tests of `compare`."""

import copy

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """A model that is one function."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.ones(()))  # gives it a dtype

    def forward(self, *args):
        return self.function(*args)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fused, self.scale = True, (width // 2) ** -0.5

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
            scores = query @ key.transpose(-1, -2) * self.scale
            scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
            mixed = scores.softmax(-1, dtype=torch.float32).to(x.dtype) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(width), Attention(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.down(functional.gelu(self.up(x)))


def transformer():
    return nn.Sequential(Block(32), Block(32)).eval(), 3 * torch.randn(2, 12, 32)


def cast(model, dtype=torch.float32):
    return copy.deepcopy(model).to(dtype)


def blamed(result):
    return [(row.address, row.reason) for row in result.suspects]


@torch.no_grad()
def relative(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())
