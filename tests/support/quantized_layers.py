"""Quantized layers as people write them by hand, in plain PyTorch, for the tests of `compare`."""

import copy

import torch
from torch import nn
from torch.nn import functional as F


def replaced(model, make, kind=nn.Linear):
    """A copy of `model` with ``make(layer)`` for each layer of this kind."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is kind:
                setattr(parent, name, make(child))
    return model


class Int8(nn.Module):
    """Integers of `bits` bits in an int8 buffer, with a scale for each row."""

    def __init__(self, layer, bits=8):
        super().__init__()
        weight, self.bias = layer.weight.detach().float(), getattr(layer, "bias", None)
        largest = 2 ** (bits - 1) - 1
        scale = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-12) / largest
        self.register_buffer("codes", (weight / scale).round().to(torch.int8))
        self.register_buffer("scale", scale.to(layer.weight.dtype))

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype) * self.scale, self.bias)


class ScaledAfter(Int8):
    def forward(self, x):
        y = F.linear(x, self.codes.to(x.dtype)) * self.scale.flatten()
        return y if self.bias is None else y + self.bias


class ByMatmul(Int8):
    def forward(self, x):
        y = x @ (self.codes * self.scale).T
        return y if self.bias is None else y + self.bias


class WithActivations(Int8):
    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True) / 127
        codes = (x / step).round().clamp(-127, 127).to(torch.int8)
        y = torch._int_mm(codes.flatten(0, -2), self.codes.T).view(*x.shape[:-1], -1)
        y = (y * step.float() * self.scale.flatten()).to(x.dtype)
        return y if self.bias is None else y + self.bias


class Convolution(Int8):
    def forward(self, x):
        return F.conv2d(x, self.codes.float() * self.scale, self.bias)


class Table(Int8):
    def forward(self, ids):
        return self.codes[ids].float() * self.scale[ids]


class Float8(nn.Module):
    """One scale for the tensor. The codes are a parameter, as in checkpoints for fp8."""

    def __init__(self, layer):
        super().__init__()
        weight, self.bias = layer.weight.detach().float(), layer.bias
        self.register_buffer("scale", weight.abs().max() / 448)
        self.codes = nn.Parameter((weight / self.scale).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x):
        return F.linear(x, (self.codes.float() * self.scale).to(x.dtype), self.bias)


class Packed(nn.Module):
    """Two 4-bit codes in each byte, with a scale and a zero point for each 32."""

    def __init__(self, layer):
        super().__init__()
        groups, self.bias = layer.weight.detach().float().unflatten(1, (-1, 32)), layer.bias
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        self.register_buffer("scale", (high - low) / 15)
        self.register_buffer("zero", (-low / self.scale).round())
        codes = (groups / self.scale + self.zero).round().clamp(0, 15).to(torch.uint8).flatten(1)
        self.register_buffer("codes", codes[:, ::2] | codes[:, 1::2] << 4)
        self.is_swapped = False

    def unpacked(self):
        halves = [self.codes & 15, self.codes >> 4]
        return torch.stack(halves[::-1] if self.is_swapped else halves, -1).view(len(self.codes), -1, 32)

    def forward(self, x):
        weight = (self.unpacked().float() - self.zero) * self.scale
        return F.linear(x, weight.flatten(1).to(x.dtype), self.bias)


class Codebook(nn.Module):
    """Each byte picks one of 16 quantiles of the weight, which is a format that optap does not read."""

    def __init__(self, layer):
        super().__init__()
        weight, self.bias = layer.weight.detach(), layer.bias
        self.register_buffer("table", weight.quantile((torch.arange(16) + 0.5) / 16))
        self.register_buffer("codes", (weight[..., None] - self.table).abs().argmin(-1).to(torch.uint8))

    def forward(self, x):
        return F.linear(x, self.table[self.codes.long()], self.bias)


def gptq(layer, inputs):
    """An `Int8` of 4 bits whose later columns make up for the rounding of the earlier ones."""
    result, weight = Int8(layer, 4), layer.weight.detach().clone()
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True).float()
    scale = result.scale.flatten()
    for at in range(weight.shape[1]):
        result.codes[:, at] = (weight[:, at] / scale).round().clamp(-8, 7)
        error = (weight[:, at] - result.codes[:, at] * scale) / inverse[at, at]
        weight[:, at:] -= error[:, None] * inverse[at, at:]
    return result


def clipped(layer, ratio):
    """An `Int8` of 4 bits whose range ends at `ratio` times each row's largest weight."""
    result = Int8(layer, 4)
    result.scale *= ratio
    result.codes.copy_((layer.weight.detach() / result.scale).round().clamp(-8, 7))
    return result
