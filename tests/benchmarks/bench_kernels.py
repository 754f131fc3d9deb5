"""optap-kernels beside the torch path: over one pass through memory, beside torchao, and in a training step.

The argument ``tensors`` or ``step`` runs only that part.
"""

import contextlib
import copy
import functools
import os
import sys

import torch
from bench_formats import PEERS
from timing import cpu_times, keep_freed_memory, show

import optap
from optap_plugins.features.stats.measure import summarize
from optap_plugins.kernels import Kernels

SIX = ("min", "max", "mean", "std", "l1_norm", "l2_norm")
PATHS = ("torch", "fused")


@contextlib.contextmanager
def on_path(path):
    """What is made inside keeps to that path afterwards."""
    if path == "torch":
        optap.plugins.block("optap-kernels")
    try:
        yield
    finally:
        optap.plugins.unblock("optap-kernels")


def show_paths(label, times, base, *, is_speedup=False, **target):
    for path in PATHS:
        ratios = times[base] / times[path] if is_speedup else times[path] / times[base]
        show(f"{label}, {path}", ratios, **(target if path == "fused" else {}))
    show(f"{label}, {base} alone", times[base] * 1e3, unit=" ms")


def summarizers(x, stats):
    return {
        "torch": lambda: summarize(x, stats).result(),
        "fused": functools.partial(lambda kernels: summarize(x, stats, kernels=kernels).result(), Kernels()),
    }


def rounders(x, name):
    found = {}
    for path in PATHS:
        with on_path(path):
            found[path] = functools.partial(optap.fake_quantize, x, optap.plugins.create("dtype", name))
    assert torch.equal(found["torch"](), found["fused"]())
    return found


def tensors():
    large, small = torch.randn(4096, 1024), torch.randn(128, 768)
    for label, stats, target in (("six statistics", SIX, 2), ("with histogram", (*SIX, "histogram"), 5)):
        times = cpu_times({"read": large.sum, **summarizers(large, stats)}, rounds=31, calls=2)
        show_paths(f"{label} / read", times, "read", at_most=target)
    for name, target in (("mxfp8", 2.5), ("mxfp4", 2.5), ("nvfp4", 3.5)):
        times = cpu_times({"copy": large.clone, **rounders(large, name)}, rounds=31, calls=2)
        show_paths(f"{name} / copy", times, "copy", at_most=target)
    for name in ("mxfp4", "nvfp4"):
        peer = functools.partial(PEERS[name][1], small)
        times = cpu_times({"torchao": peer, **rounders(small, name)}, rounds=31, calls=10)
        show_paths(f"torchao / {name}, small", times, "torchao", is_speedup=True, at_least=25)


ENTRIES = {
    "stats": {
        "tensors": ["activation", "weight", "output", "gradient", "wgrad"],
        "stats": ["amax", "mean", "std", "histogram"],
    },
    "quant_stats": {"formats": ["mxfp8", "nvfp4", "mxfp4"]},
}


def step(rounds):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (4, 128))

    def train(model, tap=None):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        if tap is not None:
            tap.step()

    with contextlib.ExitStack() as stack:
        contestants = {"plain": functools.partial(train, model)}
        for use, entry in ENTRIES.items():
            for path in PATHS:
                # Each tap has its own modules, and all share the parameters.
                twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
                with on_path(path):
                    tap = optap.attach(twin, {"features": [{"use": use, **entry}], "sinks": []})
                contestants[use, path] = functools.partial(train, twin, stack.enter_context(tap))
        for function in (contestants["plain"], *(contestants[use, "fused"] for use in ENTRIES)):
            function()
        times = cpu_times(contestants, rounds, warmup=0)
    for use in ENTRIES:
        of_use = {"plain": times["plain"], **{path: times[use, path] for path in PATHS}}
        show_paths(f"step with {use}", of_use, "plain", at_most=1.25)


if __name__ == "__main__":
    os.environ["OPTAP_BLOCK"] = ""
    assert Kernels(), "Install contrib/optap-kernels."
    torch.manual_seed(0)
    keep_freed_memory()
    if "step" not in sys.argv:
        tensors()
    if "tensors" not in sys.argv:
        step(rounds=7)
