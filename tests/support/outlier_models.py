"""Small models with a huge channel that the next weight makes small again, which smoothing can undo."""

import torch
from torch import nn

LARGE = 1024.0


class Gated(nn.Module):
    """A norm, a gated MLP and a head. The norm's channel 3 and the MLP's channel 5 are outliers."""

    def __init__(self, width=16):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        nn.init.normal_(self.norm.bias, std=0.2)
        enlarge([self.norm.weight, self.norm.bias], [self.gate.weight, self.up.weight], 3)
        enlarge([self.up.bias], [self.down.weight], 5)

    def forward(self, x):
        hidden = self.norm(x)
        return self.head(x + self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden)))


@torch.no_grad()
def enlarge(makers, readers, channel, factor=LARGE):
    for parameter in makers:
        parameter[channel] *= factor
    for weight in readers:
        weight[:, channel] /= factor
