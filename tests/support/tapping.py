"""Small models and checks that the tracing and feature tests share."""

import torch
from torch import nn

import optap


class Lambda(nn.Module):
    """A module whose forward is ``function(module, *args)``, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.fc = nn.Linear(width, width)
        self.act = nn.Tanh()

    def forward(self, x):
        return x + self.act(self.fc(x)) * 0.5


class Net(nn.Module):
    ADDRESSES = (
        *("a.fc/linear/0", "a.act/tanh/0", "a/mul/0", "a/add/0"),
        *("b.fc/linear/0", "b.act/tanh/0", "b/mul/0", "b/add/0"),
        "/mul/0",
    )

    def __init__(self):
        super().__init__()
        self.a, self.b = Block(), Block()

    def forward(self, x):
        return self.b(self.a(x)) * 2


def watch(tap, selector="*", visits=False):
    """A list that gets the address of each selected call."""
    seen = []
    tap.after(selector, lambda call, out: seen.append((call.address, call.visit) if visits else call.address))
    return seen


def addresses(model, *args, selector="*", visits=False, config=None, **kwargs):
    with optap.attach(model, config) as tap:
        seen = watch(tap, selector, visits)
        model(*args, **kwargs)
    return seen


def results(model, x, seed=0):
    """The output, and the gradients of the input and the parameters."""
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.detach().clone().requires_grad_()
    out = model(x)
    out.float().square().sum().backward()
    return [out.detach(), x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def assert_nothing_left():
    assert not optap.is_tracing()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def keeper(register, **config):
    """Register a feature that keeps each tensor. Returns its config and ``{(address, tensor): [values]}``."""
    kept = {}

    class Keep:
        def inspect_tensor(self, site, tensor):
            kept.setdefault((site.address, site.tensor), []).append(tensor.clone())

    register("features", keep=Keep)
    return {"features": [{"use": "keep", "tensors": list(optap.features.TENSORS), **config}]}, kept
