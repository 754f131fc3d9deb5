"""The models whose run and calls are stored in saved_run/ and saved_calls/."""

import math

import torch
from torch.nn import functional

X = torch.tensor([[1.0, -2.0, 0.5], [0.0, 4.0, -1.0]])


class Model(torch.nn.Module):
    """The saved run has eps=0.5 and gradients."""

    def __init__(self, eps=1e-5):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear(3, 3, bias=False), torch.nn.LayerNorm(3, eps=eps)
        self.fc.load_state_dict({"weight": torch.tensor([[1.0, 2, 0], [0, 1, 3], [-1, 0, 2]])})
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        hidden = self.fc(x).t().clamp(min=-math.inf).t()[..., 0:3] * self.scale
        spectrum = torch.fft.rfft(hidden).abs()
        return {"normed": self.norm(hidden), "rest": (spectrum, hidden.to(torch.float64))}


class Faults(torch.nn.Module):
    """Each line has a fault of its own, the last one in backward."""

    def forward(self, x):
        functional.linear(x.detach() * 2e4, torch.full((1, 3), 0.5, dtype=torch.float32) * 4)
        torch.full((2, 2), 6e4).sum((0, -1), keepdim=True, dtype=torch.float16)
        torch.div(x.detach(), 0.0, rounding_mode=None)
        torch.full((2,), 1e5).to(torch.device("cpu"), torch.float16, memory_format=torch.contiguous_format)
        torch.zeros(2, 3, dtype=torch.float16)[..., 1:3] = torch.full((2, 2), 1e5)
        return x.square().sqrt()
