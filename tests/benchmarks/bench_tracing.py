"""What tracing costs, as time over a plain forward, beside NNCF and an empty TorchFunctionMode."""

import copy
import gc
import importlib.util

import torch
from timing import best_times, show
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


def twin(model):
    """Other modules on the same weights, so that every contestant finds them in the same cache."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def with_nncf(model, address):
    from nncf.torch.function_hook import register_post_function_hook, wrap_model

    model = wrap_model(model)
    register_post_function_hook(model, address, 0, nn.Identity())
    return model


def overhead(title, model, x, address, targets, rounds):
    plain, idle, one, every, traced = (twin(model) for _ in range(5))
    idle_tap = optap.attach(idle, {"features": [{"use": "stats", "start": 10**9}]})
    optap.attach(one).after(address, lambda call, out: None)
    optap.attach(every).after("*", lambda call, out: None)

    def idle_step():
        idle(x)
        idle_tap.step()

    def empty_mode():
        with EmptyMode():
            plain(x)

    contestants = {
        "plain": lambda: plain(x),
        "attached, nothing due": idle_step,
        "one operator hooked": lambda: one(x),
        "an empty hook on every operator": lambda: every(x),
        "empty TorchFunctionMode": empty_mode,
    }
    slow = {"trace, with source lines": lambda: optap.trace(traced, x)}
    if importlib.util.find_spec("nncf"):
        peer = with_nncf(twin(model), address)
        slow["NNCF with one hook"] = lambda: peer(x)
    print(title)
    for group, count in ((contestants, rounds), ({"plain": contestants["plain"], **slow}, rounds // 4)):
        times = best_times(group, count, twice=True)
        base = times.pop("plain")
        for name, time in times.items():
            show(f"  {name}", time / base, at_most=targets.get(name))
    show("  plain forward", base * 1e3, unit=" ms")


def growth():
    x = torch.randn(4, 32)
    times = {}
    for modules in (1_000, 10_000):
        model = Stack(modules // 5)

        def attach(model=model):
            with optap.attach(model) as tap:
                tap.after("*", lambda call, out: None).remove()

        gc.collect()
        times[modules] = best_times({"attach": attach, "trace": lambda m=model: optap.trace(m, x)}, 5, 1)
    print("Growth from 1,000 to 10,000 modules (10x is linear)")
    for name in ("attach", "trace"):
        small, large = times[1_000][name], times[10_000][name]
        show(f"  {name}: {small * 1e3:.0f} ms, then {large * 1e3:.0f} ms", large / small)


@torch.no_grad()
def main():
    names = ("attached, nothing due", "one operator hooked", "an empty hook on every operator")
    names += ("trace, with source lines",)
    targets = dict(zip(names, (1.02, 1.05, 2.0, 10), strict=True))
    overhead("Tiny-op stack", Stack(50), torch.randn(4, 32), "blocks.25.fc1/linear/0", targets, 400)
    growth()

    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    targets = dict(zip(names, (1.01, 1.02, 1.25, 3), strict=True))
    address = "model.layers.3.mlp.down_proj/linear/0"
    overhead("SmolLM2, one token", model.eval(), torch.tensor([[42]]), address, targets, 60)


if __name__ == "__main__":
    main()
