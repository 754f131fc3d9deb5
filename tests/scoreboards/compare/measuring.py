"""Measures in plain PyTorch how far a candidate is from its reference."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Float64Only(TorchDispatchMode):
    """Turns a model's own casts to float32 into casts to float64, for the runs that count as exact."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") == torch.float32:
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _tensors(result):
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def loss(result):
    """A fixed random projection of all results. `compare` is given the same loss."""
    generator = torch.Generator().manual_seed(0)
    return sum(
        (
            value
            * torch.randn(value.shape, generator=generator, dtype=torch.bfloat16).float().to(value.device)
        ).sum()
        for value in _tensors(result).values()
    )


def in_dtype(example, dtype):
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in example.items()}


def run(model, example, dtype, parameters, autocast=False):
    """The results by name, and the gradients of `parameters`, a dict that may be empty."""
    exact = Float64Only() if dtype == torch.float64 else contextlib.nullcontext()
    with exact, torch.set_grad_enabled(bool(parameters)):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            result = model(**in_dtype(example, dtype))
        values = _tensors(result)
        if parameters:
            total, leaves = loss(result), list(parameters.values())
            if total.requires_grad:
                gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
            else:
                gradients = map(torch.zeros_like, leaves)
            values |= {f"gradient of {name}": it for name, it in zip(parameters, gradients, strict=True)}
    return {name: value.detach().double() for name, value in values.items()}


def distances(values, expected):
    """The norm of the difference for each name that both have. It is infinite for NaN."""
    return {
        name: (values[name] - expected[name]).norm().nan_to_num(torch.inf).item()
        for name in values
        if name in expected
    }


def relative(norms, expected):
    """The largest relative size among the results, or that of all gradients as one vector."""
    gradients = [name for name in norms if name.startswith("gradient of")]
    groups = [[name] for name in norms if name not in gradients] + ([gradients] if gradients else [])
    return max(
        sum(norms[name] ** 2 for name in group) ** 0.5
        / sum(expected[name].square().sum().item() for name in group) ** 0.5
        for group in groups
    )


def times_the_noise(effect, noise, expected):
    """The largest ratio of effect to noise among the results and gradients.

    One small tensor can be rounded luckily, so none has less noise than the run as a whole, for its size.
    """
    level = relative(noise, expected)
    floors = {
        name: max(noise[name], level * expected[name].norm().item()) for name in effect if name in noise
    }
    return max(effect[name] / floor for name, floor in floors.items() if floor)
