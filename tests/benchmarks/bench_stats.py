"""Six statistics beside the six torch calls that give them, and memory over a long run."""

import gc
import tempfile
import tracemalloc
from pathlib import Path
from typing import get_args

import torch
from timing import cpu_times, show

import optap
from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.summary import Stat

SIX = ("min", "max", "mean", "std", "l1_norm", "l2_norm")


def six_calls(x):
    return x.min(), x.max(), x.mean(), x.std(), x.norm(1), x.norm(2)


def speed(shape, target, dtype=torch.float32):
    x = torch.randn(shape).to(dtype)
    contestants = {
        "torch": lambda: six_calls(x),
        "six": lambda: summarize(x, SIX).result(),
        "all": lambda: summarize(x, get_args(Stat)).result(),
    }
    times = cpu_times(contestants, calls=1 if x.numel() > 1e6 else 10)
    label = f"{shape[0]} x {shape[1]}, {str(dtype).removeprefix('torch.')}"
    show(f"{label}: six statistics", times["six"] * 1e3, unit="ms")
    show(f"{label}: six torch calls / six statistics", times["torch"] / times["six"], at_least=target)
    show(f"{label}: all thirteen statistics", times["all"] * 1e3, unit="ms")


def resident_mb():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1e3


def memory():
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    entry = {"use": "stats", "tensors": ["activation", "weight", "gradient", "wgrad"], "stats": list(SIX)}
    seen = {}
    gc.disable()  # Memory that only a collection frees counts as growth.
    tracemalloc.start()
    with (
        tempfile.TemporaryDirectory() as folder,
        optap.attach(model, {"features": [entry]}, out=folder) as tap,
    ):
        for step in range(1, 2001):
            optimizer.zero_grad()
            model(torch.randn(256, 64)).square().mean().backward()
            optimizer.step()
            tap.step()
            if step in (200, 2000):
                seen[step] = resident_mb(), tracemalloc.get_traced_memory()[0] / 1e6
    show("resident memory, step 2,000 / step 200", seen[2000][0] / seen[200][0], at_most=1.02)
    show("growth of Python's heap from step 200 to 2,000", seen[2000][1] - seen[200][1], unit="MB")


if __name__ == "__main__":
    speed((4096, 1024), 2)
    speed((128, 768), 1)
    speed((4096, 1024), None, torch.bfloat16)
    memory()
