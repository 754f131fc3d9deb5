"""What a step of distilgpt2 (4 x 128, AdamW) costs under ``optap record``, beside torch's DebugMode.

    python tests/benchmarks/bench_record.py [--steps N] [--keep-memory]

Four forks train the same model. They take turns step by step, so that all meet the same load, and each
counts its own CPU time. The first step, in which the optimizer makes its state, is left out. It needs
optap-kernels.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers
from timing import keep_freed_memory, show
from torch.utils._debug_mode import DebugMode

from optap_plugins.analysis import diff
from optap_plugins.cli.run import Job
from optap_plugins.cli.script import Script
from optap_plugins.kernels import Kernels

PATHS = ("fused", "torch")


@contextlib.contextmanager
def hashing():
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def contestant(name, model, steps, folder, turn, next_turn, results):
    config = {"features": [{"use": "record", "full": [(0, None)]}]}
    config["block"] = [] if name == "fused" else ["optap-kernels"]
    job, times = Job(Script(__file__), folder / name), []
    with job.tapped(config, outside=True, eager=True) if name in PATHS else contextlib.nullcontext():
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        for _ in range(steps + 1):
            turn.acquire()
            start = time.process_time()
            with hashing() if name == "DebugMode" else contextlib.nullcontext():
                ids = torch.randint(1000, (4, 128))
                optimizer.zero_grad()
                model(ids, labels=ids).loss.backward()
                optimizer.step()
            times.append(time.process_time() - start)
            next_turn.release()
    results.put((name, times[1:]))


def measure(steps, keeps_memory, folder):
    if keeps_memory:
        keep_freed_memory()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    context, names = multiprocessing.get_context("fork"), ("plain", *PATHS, "DebugMode")
    turns, results = [context.Semaphore(name == "plain") for name in names], context.Queue()
    for place, name in enumerate(names):
        arguments = name, model, steps, folder, turns[place], turns[(place + 1) % len(names)], results
        context.Process(target=contestant, args=arguments).start()
    times = dict(results.get() for _ in names)
    show("a plain step", times["plain"], unit="s")
    for name, target in (("fused", 1.25), ("torch", 1.25), ("DebugMode", None)):
        ratios = [ours / plain for ours, plain in zip(times[name], times["plain"], strict=True)]
        show(f"{name}, against plain", ratios, at_most=target)
    folder /= "fused"
    size = sum(file.stat().st_size for file in folder.iterdir()) / (steps + 1)
    show("the run folder, for each step", size / 1e3, at_most=300, unit="kB")
    start = time.process_time()
    diff(folder, folder)
    show("diff, for each step", (time.process_time() - start) / (steps + 1), unit="s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--keep-memory", action="store_true", help="have malloc keep what is freed")
    options = parser.parse_args()
    os.environ["OPTAP_BLOCK"] = ""
    assert Kernels(), "Install contrib/optap-kernels."
    with tempfile.TemporaryDirectory() as root:
        measure(options.steps, options.keep_memory, Path(root))
