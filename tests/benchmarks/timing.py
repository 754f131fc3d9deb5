"""The method that all benchmarks share: one thread, contestants in turns, and the median of the rounds."""

import ctypes
import os
import sys
import time

import numpy as np
import torch

# OpenVINO and NNCF send usage data unless they believe that they run in CI.
os.environ["CI"] = "true"
os.environ["NNCF_CI"] = "1"
# The figures are of the torch path. With an empty OPTAP_BLOCK they use optap-kernels, if it is installed.
os.environ.setdefault("OPTAP_BLOCK", "optap-kernels")
torch.set_num_threads(1)


def keep_freed_memory():
    """Else glibc gives some results' pages back to the system, and their faults cost more than a copy.

    Which ones depends on the holes in the heap, so a step's time would vary by a quarter.
    """
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def cpu_times(contestants, rounds=31, calls=1, warmup=1):
    """Seconds of CPU time for one call of each ``name: function``, as an array with one for each round.

    In each round, a function first runs `warmup` times, to fill the caches.
    """
    times = {name: np.empty(rounds) for name in contestants}
    for turn in range(rounds):
        for name, function in contestants.items():
            for _ in range(warmup):
                function()
            start = time.process_time()
            for _ in range(calls):
                function()
            times[name][turn] = (time.process_time() - start) / calls
    return times


def show(label, value, *, at_most=None, at_least=None, unit="x"):
    """Print one figure beside its target. Of several rounds' values, print the median and the quartiles."""
    spread = target = ""
    if np.ndim(value):
        low, value, high = np.percentile(value, [25, 50, 75])
        spread = f"({low:.3f} to {high:.3f})  "
    if at_most is not None:
        target = f"target <= {at_most}{unit}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"target >= {at_least}{unit}: {'met' if value >= at_least else 'MISSED'}"
    print(f"{label:<64}{value:>10.3f}{unit:<4}{spread}{target}", flush=True)
