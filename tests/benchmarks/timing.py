"""The method that all benchmarks share: one thread, contestants interleaved, best of N."""

import os
import time

import torch

# OpenVINO and NNCF send usage data unless they believe that they run in CI.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
# The figures are of the torch path. With an empty OPTAP_BLOCK they use optap-kernels, if it is installed.
os.environ.setdefault("OPTAP_BLOCK", "optap-kernels")
torch.set_num_threads(1)


def best_times(contestants, rounds=30, warmup=2):
    """The shortest time in seconds of each ``name: function``, taken in turns."""
    best = dict.fromkeys(contestants, float("inf"))
    for turn in range(warmup + rounds):
        for name, function in contestants.items():
            start = time.perf_counter()
            function()
            if turn >= warmup:
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def show(label, value, *, at_most=None, at_least=None, unit="x"):
    """Print one figure beside its target."""
    target = ""
    if at_most is not None:
        target = f"target <= {at_most}{unit}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"target >= {at_least}{unit}: {'met' if value >= at_least else 'MISSED'}"
    print(f"{label:<64}{value:>10.3f}{unit:<4}{target}", flush=True)
