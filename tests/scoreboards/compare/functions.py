"""Custom `autograd.Function`s, right or with a flaw. The opaque ones compute in numpy, which no tap sees."""

import math

import numpy
import torch
from editing import activation_name, extend_class

_TANH_SCALE = math.sqrt(2 / math.pi)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _gate(name, x, library):
    """Every activation here is x * gate(x). Returns the gate and its derivative, in torch or numpy."""
    if name == "relu":
        return (x > 0) * library.ones_like(x), 0
    if name == "silu":
        gate = 1 / (1 + library.exp(-x))
        return gate, gate * (1 - gate)
    if name == "gelu":
        erf = torch.erf if library is torch else numpy.vectorize(math.erf, otypes=[x.dtype])
        return (1 + erf(x / math.sqrt(2))) / 2, library.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    tanh = library.tanh(_TANH_SCALE * (x + 0.044715 * x**3))
    return (1 + tanh) / 2, (1 - tanh * tanh) * _TANH_SCALE * (1 + 3 * 0.044715 * x * x) / 2


def _activation_gradient(ctx, x, gradient, library):
    gate, slope = _gate(ctx.activation, x, library)
    if ctx.flaw == "straight through":
        return gradient * 1
    if ctx.flaw == "term missing" and ctx.activation != "relu":
        return gradient * gate
    return gradient * (gate + x * slope) * (1.25 if ctx.flaw in ("scaled", "term missing") else 1)


class FusedActivation(torch.autograd.Function):
    """An activation with a hand-written backward, in torch operators."""

    @staticmethod
    def forward(ctx, x, activation, flaw):
        ctx.save_for_backward(x)
        ctx.activation, ctx.flaw = activation, flaw
        return (_wide(x) * _gate(activation, _wide(x), torch)[0]).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return _activation_gradient(ctx, _wide(x), _wide(gradient), torch).to(x.dtype), None, None


class OpaqueActivation(torch.autograd.Function):
    """An activation whose forward and backward are foreign kernels."""

    @staticmethod
    def forward(ctx, x, activation, flaw):
        ctx.x, ctx.activation, ctx.flaw = _wide(x.detach()).numpy().copy(), activation, flaw
        gate = _gate(activation, ctx.x, numpy)[0]
        if flaw == "coarse gate":
            gate = numpy.round(gate * 8) / 8 if activation != "relu" else gate * (ctx.x > 0.25)
        return torch.from_numpy(ctx.x * gate).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        result = _activation_gradient(ctx, ctx.x, _wide(gradient.detach()).numpy(), numpy)
        return torch.from_numpy(result).to(gradient.dtype), None, None


def _linear_gradients(flaw, x, weight, gradient):
    """The gradients of the input, the weight and the bias, from torch tensors or numpy arrays."""
    rows, inputs = gradient.reshape(-1, weight.shape[0]), x.reshape(-1, weight.shape[1])
    used = len(rows) * 3 // 4 if flaw == "rows missing" else len(rows)
    input_gradient = gradient @ weight
    if flaw == "scaled":
        input_gradient = input_gradient * 1.25
    return input_gradient, rows[:used].T @ inputs[:used], rows.sum(0)


class FusedLinear(torch.autograd.Function):
    """A linear layer with a hand-written backward, in torch operators."""

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, gradient):
        *gradients, of_bias = _linear_gradients(ctx.flaw, *ctx.saved_tensors, gradient)
        return *gradients, of_bias if ctx.needs_input_grad[2] else None, None


class OpaqueLinear(torch.autograd.Function):
    """A linear layer whose forward and backward are foreign kernels."""

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        ctx.x, ctx.weight = (_wide(tensor.detach()).numpy().copy() for tensor in (x, weight))
        ctx.flaw = flaw
        width = weight.shape[1] - (flaw == "last column missing")
        result = ctx.x[..., :width] @ ctx.weight[:, :width].T
        if bias is not None:
            result = result + _wide(bias.detach()).numpy()
        return torch.from_numpy(result).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        arrays = _linear_gradients(ctx.flaw, ctx.x, ctx.weight, _wide(gradient.detach()).numpy())
        *gradients, of_bias = (torch.from_numpy(array).to(gradient.dtype) for array in arrays)
        return *gradients, of_bias if ctx.needs_input_grad[2] else None, None


def use_function(module, function, flaw=None):
    """Make an `nn.Linear` or an activation module compute with one of the functions above."""
    if activation := activation_name(module):
        extend_class(module, forward=lambda self, x: function.apply(x, activation, flaw))
    else:
        extend_class(module, forward=lambda self, x: function.apply(x, self.weight, self.bias, flaw))
