"""`optap report` on a million records: the page's size, and the whole command's time and memory."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import show

from optap.features import RunFolder

PLAIN = ("min", "max", "mean", "std")
RICH = (*PLAIN, "amax", "dynamic_range")
SPIKE = 54_321.0
# Operators, ranks and steps, which multiply to a million; the statistics; whether with histograms.
SHAPES = {
    "1,000 operators, 1,000 steps": (1000, 1, 1000, PLAIN, False),
    "10 operators, 100,000 steps": (10, 1, 100_000, PLAIN, False),
    "50,000 operators, 20 steps": (50_000, 1, 20, PLAIN, False),
    "100 operators, 1,000 ranks, 10 steps": (100, 1000, 10, PLAIN, False),
    "1,000 operators, 1,000 steps, histograms": (1000, 1, 1000, RICH, True),
}


def write(folder, operators, ranks, steps, stats, has_histograms):
    """Pure noise, which compresses worst, and one spike."""
    random = np.random.default_rng(0)
    addresses = [f"model.layers.{n // 10}.experts.{n % 10}.down_proj/linear/0" for n in range(operators)]
    places = [
        {"feature": "stats", "entry": 0, "address": address, "tensor": "activation"}
        | ({"rank": rank} if ranks > 1 else {})
        for address, rank in itertools.product(addresses, range(ranks))
    ]
    exponents = [str(exponent) for exponent in range(-18, 4)]
    with RunFolder.create(folder) as run:
        run.add_operators({"address": address, "source": "model.py:1"} for address in addresses)
        for step in range(steps):
            noise = random.lognormal(size=(len(places), len(stats))).tolist()
            values = [dict(zip(stats, row, strict=True)) for row in noise]
            if has_histograms:
                counts = random.integers(1, 10_000, (len(places), len(exponents))).tolist()
                for one, row in zip(values, counts, strict=True):
                    one["histogram"] = dict(zip(exponents, row, strict=True))
            if step == steps // 3:
                values[len(places) // 3]["max"] = SPIKE
            run.write(step, [{**place, "values": one} for place, one in zip(places, values, strict=True)])


def measure(*arguments):
    """The output, seconds, CPU seconds and peak bytes of a new Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


for label, shape in SHAPES.items():
    if not all(word in label for word in sys.argv[1:]):
        continue
    with tempfile.TemporaryDirectory() as name:
        write(name, *shape)
        reading = f"import collections, optap; collections.deque(optap.read_records({name!r}), 0)"
        _, _, floor, _ = measure("-c", reading)
        output, seconds, cpu, peak = measure("-m", "optap", "report", name)
        assert f"{SPIKE:,.0f}" in output
        print(f"{label} ({Path(name, 'records.jsonl').stat().st_size / 1e6:.0f} MB of records)")
        show("  page", Path(name, "report.html").stat().st_size / 1e6, at_most=10, unit=" MB")
        show("  time", seconds, at_most=30, unit=" s")
        show("  CPU time", cpu, unit=" s")
        show("  against a process that only reads the records", cpu / floor)
        show("  peak memory", peak / 1e9, at_most=1, unit=" GB")
