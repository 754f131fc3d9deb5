"""What ``optap doctor`` adds to 200 steps of training: ``bench_doctor.py [MODEL]... [--steps N]``.

Two forks train the same model, one of them as the command runs it. They take turns step by step, so that
both meet the same load, and each counts its own CPU time. The doctor's includes attaching and detaching.
"""

import argparse
import contextlib
import gc
import multiprocessing
import statistics
import time

import torch
from timing import show
from torch import nn

from optap_plugins.cli.run import Job
from optap_plugins.cli.script import Script

CONFIG = {"features": [{"use": "doctor", "curves": False, "action": "print"}]}
INSPECTED = {0, 1, 2, 3, 5, 8, 12, 18, 27, 41, 62, 93, 140}


def mlp():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, lambda: nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))


def distilgpt2(rows=4, tokens=128):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss():
        ids = torch.randint(1000, (rows, tokens))
        return model(ids, labels=ids).loss

    return model, loss


def distilgpt2_short():
    """A quarter of the time, and a harder case: most of what doctor adds does not shrink with the batch."""
    return distilgpt2(1, 32)


def train(model, loss, steps, turn, next_turn):
    """The CPU time of each step."""
    optimizer, times = torch.optim.AdamW(model.parameters(), 5e-5), []
    for _ in range(steps):
        turn.acquire()
        start = time.process_time()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        times.append(time.process_time() - start)
        next_turn.release()
    return times


def contestant(is_tapped, results, ready, make, *arguments):
    gc.collect()  # a fork copies each page of Python's heap as it is first touched, which is no part of a run
    if is_tapped:
        gc.freeze()  # as the command does before the script begins
    # What is imported once in a process is no part of the steps.
    warm = nn.Linear(1, 1)
    with Job(Script(__file__)).tapped(CONFIG):
        warm(torch.ones(1)).backward()
        torch.optim.AdamW(warm.parameters()).step()
    del warm
    torch.manual_seed(0)
    model, loss = make()
    gc.collect()
    ready.wait()
    start = time.process_time()
    with Job(Script(__file__)).tapped(CONFIG) if is_tapped else contextlib.nullcontext():
        times = train(model, loss, *arguments)
    results.put((is_tapped, (time.process_time() - start, times)))


def measure(make, steps, target):
    context = multiprocessing.get_context("fork")
    turns, results, ready = [context.Semaphore(1), context.Semaphore(0)], context.Queue(), context.Barrier(2)
    for is_tapped in (False, True):
        arguments = is_tapped, results, ready, make, steps, turns[is_tapped], turns[not is_tapped]
        context.Process(target=contestant, args=arguments).start()
    found = dict(results.get() for _ in range(2))
    (plain, plain_steps), (tapped, tapped_steps) = found[False], found[True]
    name = make.__name__
    show(f"{name}: a plain step", sum(plain_steps) / steps * 1e3, unit="ms")
    show(f"{name}: {steps} steps under doctor, against plain", tapped / plain, at_most=target)
    ratios = [ours / theirs for ours, theirs in zip(tapped_steps, plain_steps, strict=True)]
    for label, is_inspected in (("an inspected step", True), ("any other step", False)):
        some = [ratio for step, ratio in enumerate(ratios) if step and (step in INSPECTED) == is_inspected]
        show(f"{name}: {label}, the median of {len(some)}", statistics.median(some))
    once = tapped - plain - sum(tapped_steps[1:]) + sum(plain_steps[1:])
    show(f"{name}: added once, by the first step and by detaching", once, unit="s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=["mlp", "distilgpt2_short"], help="or distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    for name in options.models:
        measure(globals()[name], options.steps, {"mlp": 1.3}.get(name, 1.03))
