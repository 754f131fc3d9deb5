"""What optap costs on a GPU, in wall time: ``bench_cuda.py [tensors] [steps] [doctor]``.

The model is distilgpt2's architecture with random weights, trained with fused AdamW under bfloat16 autocast.
"""

import contextlib
import functools
import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import show
from torch.utils._debug_mode import DebugMode

import optap
from optap_plugins.cli.run import Job
from optap_plugins.cli.script import Script
from optap_plugins.features.stats.measure import summarize

DEVICE, BATCHES, DOCTOR_STEPS, ROUNDS = "cuda", ((4, 128), (16, 1024)), 200, 3
TENSORS = ["activation", "weight", "output", "gradient", "wgrad"]


def seconds(function):
    torch.accelerator.synchronize()
    start = time.perf_counter()
    function()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def tensors():
    x = torch.randn(8192, 8192, device=DEVICE)
    contestants = {"read": x.sum, "copy": x.clone}
    contestants["statistics"] = lambda: summarize(x, ("min", "max", "mean", "std")).result()
    for name in ("mxfp8", "mxfp4", "nvfp4"):
        contestants[name] = functools.partial(optap.fake_quantize, x, optap.plugins.create("dtype", name))
    rounds = np.array([[seconds(function) for function in contestants.values()] for _ in range(22)])[1:]
    times = dict(zip(contestants, rounds.T, strict=True))
    for name in contestants:
        base = "read" if name == "statistics" else "copy"
        if name in ("read", "copy"):
            show(f"8192 x 8192: one {name}", times[name] * 1e3, unit="ms")
        else:
            show(f"8192 x 8192: {name}, over one {base}", times[name] / times[base])


@contextlib.contextmanager
def hashing():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


@contextlib.contextmanager
def tapped(entry, **options):
    with tempfile.TemporaryDirectory() as folder:
        with Job(Script(__file__), Path(folder, "run")).tapped({"features": [entry]}, **options):
            yield


@functools.cache
def trainer(batch):
    with torch.device(DEVICE):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def step():
        ids = torch.randint(1000, batch, device=DEVICE)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()

    for _ in range(3):
        step()
    return step


def steps(batch):
    """Each contestant runs five steps at a turn, of which the first is left out."""
    step, times = trainer(batch), {}
    contestants = {
        "plain": contextlib.nullcontext,
        "stats": lambda: tapped({"use": "stats", "tensors": TENSORS}),
        "nan": lambda: tapped({"use": "nonfinite"}, outside=True, eager=True),
        "record": lambda: tapped({"use": "record"}, outside=True, eager=True),
        "DebugMode": hashing,
    }
    for _ in range(ROUNDS):
        for name, block in contestants.items():
            with block():
                times.setdefault(name, []).extend([seconds(step) for _ in range(5)][1:])
    plain = np.array(times.pop("plain"))
    show(f"{batch}: a plain step", plain * 1e3, unit="ms")
    for name, ours in times.items():
        show(f"{batch}: a step under {name}, against plain", ours / plain)


def doctor(batch):
    """The host may run ahead of the device, so only the whole run is timed."""
    step = trainer(batch)

    def run(block, steps=DOCTOR_STEPS):
        with block:
            for _ in range(steps):
                step()

    entry, ratios = {"use": "doctor", "curves": False, "action": "print"}, []
    run(tapped(entry), 2)  # what is imported once is no part of a run
    gc.freeze()  # as the command does before the script begins
    for _ in range(ROUNDS):
        plain = seconds(lambda: run(contextlib.nullcontext()))
        ratios.append(seconds(lambda: run(tapped(entry))) / plain)
    show(f"{batch}: {DOCTOR_STEPS} steps under doctor, against plain", ratios)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["tensors", "steps", "doctor"]
    print(torch.cuda.get_device_name(), torch.__version__)
    if "tensors" in parts:
        tensors()
    for measure in (steps, doctor):
        for batch in BATCHES * (measure.__name__ in parts):
            measure(batch)
