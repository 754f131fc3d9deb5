"""What tracing costs, as time over a plain forward, beside NNCF and an empty TorchFunctionMode."""

import contextlib
import copy
import functools
import gc
import importlib.util
import warnings

import numpy as np
import torch
from timing import cpu_times, show
from torch import nn
from torch.overrides import TorchFunctionMode

import optap


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.relu = nn.LayerNorm(width), nn.ReLU()
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.fc2(self.relu(self.fc1(self.norm(x)))) * 0.5


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Stack(nn.Module):  # NNCF cannot wrap a root nn.Sequential
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))

    def forward(self, x):
        return self.blocks(x)


def nncf_twin(model, address):
    """NNCF cannot be detached, so it gets other modules on the same weights."""
    from nncf.torch.function_hook import register_post_function_hook, wrap_model

    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    model = wrap_model(copy.deepcopy(model, shared))
    register_post_function_hook(model, address, 0, nn.Identity())
    return model


def overhead(title, model, x, address, targets, rounds):
    """All contestants run the same modules: two copies differ by more than the smallest target."""

    @contextlib.contextmanager
    def idle():
        tap = optap.attach(model, {"features": [{"use": "stats", "start": 10**9}]})
        yield lambda: (model(x), tap.step())
        with warnings.catch_warnings(action="ignore"):  # that the entry never fired
            tap.detach()

    @contextlib.contextmanager
    def hooked(selector):
        with optap.attach(model) as tap:
            tap.after(selector, lambda call, out: None)
            yield lambda: model(x)

    def empty_mode():
        with EmptyMode():
            model(x)

    def as_it_is(function):
        return lambda: contextlib.nullcontext(function)

    contestants = {
        "plain": as_it_is(lambda: model(x)),
        "attached, nothing due": idle,
        "one operator hooked": lambda: hooked(address),
        "an empty hook on every operator": lambda: hooked("*"),
        "trace, with source lines": as_it_is(lambda: optap.trace(model, x)),
        "empty TorchFunctionMode": as_it_is(empty_mode),
    }
    if importlib.util.find_spec("nncf"):
        peer = nncf_twin(model, address)
        contestants["NNCF with one hook"] = as_it_is(lambda: peer(x))
    times = {name: np.empty(rounds) for name in contestants}
    for turn in range(rounds):
        for name, contestant in contestants.items():
            with contestant() as function:
                [times[name][turn]] = cpu_times({name: function}, rounds=1, calls=3)[name]
    plain = times.pop("plain")
    show(title, plain * 1e3, unit=" ms")
    for name, time in times.items():
        show(f"  {name}", time / plain, at_most=targets.get(name))


def growth():
    """A full collection walks the whole heap, torch included. The small size can slip between two."""
    x = torch.randn(4, 32)
    models = [Stack(modules // 5) for modules in (1_000, 10_000)]

    def attach(model):
        with optap.attach(model) as tap:
            tap.after("*", lambda call, out: None).remove()

    work = {"plain forward": lambda model: model(x), "attach": attach, "trace": lambda m: optap.trace(m, x)}
    for switch, label in ((gc.enable, "on"), (gc.disable, "off")):
        print(f"Growth from 1,000 to 10,000 modules (10x is linear), garbage collector {label}")
        switch()
        for name, function in work.items():
            gc.collect()
            small, large = cpu_times({m: functools.partial(function, m) for m in models}, 5).values()
            show(f"  {name}, {np.median(small) * 1e3:.0f} ms at first", large / small)
    gc.enable()


@torch.no_grad()
def main():
    names = ("attached, nothing due", "one operator hooked", "an empty hook on every operator")
    names += ("trace, with source lines",)
    targets = dict(zip(names, (1.02, 1.05, 2.0, 10), strict=True))
    overhead("Tiny-op stack", Stack(50), torch.randn(4, 32), "blocks.25.fc1/linear/0", targets, 101)
    growth()

    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    targets = dict(zip(names, (1.01, 1.02, 1.25, 3), strict=True))
    address = "model.layers.3.mlp.down_proj/linear/0"
    overhead("SmolLM2, one token", model.eval(), torch.tensor([[42]]), address, targets, 21)


if __name__ == "__main__":
    main()
