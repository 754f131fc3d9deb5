"""What ``optap doctor`` adds to 200 steps of training: ``bench_doctor.py [MODEL]... [--rounds N]``.

Two forks train the same model, one of them as the command runs it. They take turns step by step, so that
both meet the same load, and each counts its own CPU time. The doctor's includes attaching and detaching.
"""

import argparse
import contextlib
import gc
import multiprocessing
import time
from functools import partial

import numpy as np
import torch
from timing import show
from torch import nn

from optap_plugins.cli.run import Job
from optap_plugins.cli.script import Script

CONFIG = {"features": [{"use": "doctor", "curves": False, "action": "print"}]}
INSPECTED = (0, 1, 2, 3, 5, 8, 12, 18, 27, 41, 61, 81, 101, 121, 141, 161, 181)


def mlp(rows):
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

    def loss():
        return nn.functional.cross_entropy(model(torch.randn(rows, 784)), torch.randint(10, (rows,)))

    return model, loss


def distilgpt2(rows, tokens):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss():
        ids = torch.randint(1000, (rows, tokens))
        return model(ids, labels=ids).loss

    return model, loss


# Each with its target. Most of what doctor adds does not shrink with the batch, so a small one is harder.
MODELS = {
    "mlp": (partial(mlp, 64), 1.3),
    "mlp_256": (partial(mlp, 256), 1.3),
    "distilgpt2": (partial(distilgpt2, 1, 128), 1.03),
}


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


def run_both(make, steps):
    """The times of the plain run and of the tapped one: the whole, and an array of the steps'."""
    context = multiprocessing.get_context("fork")
    turns, results, ready = [context.Semaphore(1), context.Semaphore(0)], context.Queue(), context.Barrier(2)
    for is_tapped in (False, True):
        arguments = is_tapped, results, ready, make, steps, turns[is_tapped], turns[not is_tapped]
        context.Process(target=contestant, args=arguments).start()
    found = dict(results.get() for _ in range(2))
    for process in multiprocessing.active_children():
        process.join()
    return found[False], found[True]


def measure(name, steps, rounds):
    make, target = MODELS[name]
    runs = [run_both(make, steps) for _ in range(rounds)]
    plain, tapped = (np.array([run[side][0] for run in runs]) for side in (0, 1))
    plain_steps, tapped_steps = (np.array([run[side][1] for run in runs]) for side in (0, 1))
    show(f"{name}: a plain step", plain_steps.ravel() * 1e3, unit="ms")
    show(f"{name}: {steps} steps under doctor, against plain", tapped / plain, at_most=target)
    ratios, is_inspected = (tapped_steps / plain_steps)[:, 1:], np.isin(range(1, steps), INSPECTED)
    show(f"{name}: an inspected step", ratios[:, is_inspected].ravel())
    show(f"{name}: any other step", ratios[:, ~is_inspected].ravel())
    once = tapped - plain - (tapped_steps - plain_steps)[:, 1:].sum(1)
    show(f"{name}: added once, by the first step and by detaching", once * 1e3, unit="ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"among {', '.join(MODELS)}")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, help="default: 5, and 1 for distilgpt2")
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.steps, options.rounds or (1 if name == "distilgpt2" else 5))
