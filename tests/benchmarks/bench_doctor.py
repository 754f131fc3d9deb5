"""What ``optap doctor`` adds to 200 steps of training: ``bench_doctor.py [mlp] [distilgpt2] [--steps N]``.

Two forks train the same model, one of them as the command runs it. They take turns step by step, so that
both meet the same load, and each counts its own CPU time. The doctor's includes attaching and detaching.
"""

import argparse
import gc
import multiprocessing
import time

import torch
from timing import show
from torch import nn

from optap_plugins.cli.run import Job
from optap_plugins.cli.script import Script

CONFIG = {"features": [{"use": "doctor", "curves": False, "action": "print"}]}


def mlp():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, lambda: nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))


def distilgpt2():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss():
        ids = torch.randint(1000, (4, 128))
        return model(ids, labels=ids).loss

    return model, loss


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


def contestant(is_tapped, results, *arguments):
    start = time.process_time()
    if is_tapped:
        with Job(Script(__file__)).tapped(CONFIG):
            times = train(*arguments)
    else:
        times = train(*arguments)
    results.put((is_tapped, (time.process_time() - start, times)))


def measure(make, steps, target):
    torch.manual_seed(0)
    model, loss = make()
    # What is imported once in a process is no part of the steps.
    warm = nn.Linear(1, 1)
    with Job(Script(__file__)).tapped(CONFIG):
        warm(torch.ones(1)).backward()
        torch.optim.AdamW(warm.parameters()).step()
    del warm
    gc.collect()
    context = multiprocessing.get_context("fork")
    turns, results = [context.Semaphore(1), context.Semaphore(0)], context.Queue()
    for is_tapped in (False, True):
        arguments = is_tapped, results, model, loss, steps, turns[is_tapped], turns[not is_tapped]
        context.Process(target=contestant, args=arguments).start()
    found = dict(results.get() for _ in range(2))
    (plain, plain_steps), (tapped, tapped_steps) = found[False], found[True]
    name = make.__name__
    show(f"{name}: a plain step", sum(plain_steps) / steps * 1e3, unit="ms")
    show(f"{name}: {steps} steps under doctor, against plain", tapped / plain, at_most=target)
    ratios = sorted(ours / theirs for ours, theirs in zip(tapped_steps, plain_steps, strict=True))
    show(f"{name}: the median step", ratios[steps // 2])
    show(
        f"{name}: the first step, which scans the heap, takes longer by",
        tapped_steps[0] - plain_steps[0],
        unit="s",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=["mlp", "distilgpt2"])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    for name in options.models:
        measure(globals()[name], options.steps, {"mlp": 1.3, "distilgpt2": 1.03}[name])
