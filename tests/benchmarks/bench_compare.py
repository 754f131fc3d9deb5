"""What `compare` costs: time in plain forwards, its growth with the calls, and memory in largest tensors."""

import copy
import os
import resource
import statistics
import sys
import time
from functools import partial

import torch
from timing import show
from torch import nn

from optap_plugins.analysis import compare

MEMORY_MB = 100


def ratios(contestants, rounds):
    """For each round, the CPU time of each contestant, taken in turns. The first round warms up."""
    found = []
    for _ in range(rounds + 1):
        found.append({})
        for name, function in contestants.items():
            start = time.process_time()
            function()
            found[-1][name] = time.process_time() - start
    return found[1:]


def show_median(label, values, at_most):
    show(f"{label} ({min(values):.1f} to {max(values):.1f})", statistics.median(values), at_most=at_most)


def time_in_forwards():
    """A forward is the mean of the two models', as a CPU may take several times as long for bfloat16."""
    import transformers

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    for dtype in (torch.float32, torch.bfloat16):
        healthy, faulty = copy.deepcopy(model).to(dtype), copy.deepcopy(model).to(dtype)
        faulty.encoder.layer[2].intermediate.dense.weight.data *= 1.5
        for rows, tokens in ((1, 32), (4, 128)):
            ids = torch.randint(1000, 20000, (rows, tokens), generator=torch.Generator().manual_seed(0))
            example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            contestants = {
                "reference": partial(torch.no_grad()(model), **example),
                "candidate": partial(torch.no_grad()(healthy), **example),
                "healthy": partial(compare, model, healthy, example, progress=False),
                "faulty": partial(compare, model, faulty, example, progress=False),
            }
            rounds = ratios(contestants, 3)
            for name, target in (("healthy", 15), ("faulty", 40)):
                values = [2 * it[name] / (it["reference"] + it["candidate"]) for it in rounds]
                show_median(f"MiniLM, {name}, {dtype}, {rows} x {tokens}", values, target)
            show(
                "  the candidate's forward over the reference's",
                rounds[-1]["candidate"] / rounds[-1]["reference"],
            )


class Scan(nn.Module):
    def __init__(self, is_port):
        super().__init__()
        self.decay, self.is_port = nn.Parameter(torch.full((8,), 0.9)), is_port

    def forward(self, x):
        state = torch.zeros_like(x[0])
        for turn in range(len(x)):
            state = state * self.decay + x[turn]
            state = state.view(2, 4).flatten() if self.is_port else state
        return state


def growth():
    run = partial(compare, Scan(False), Scan(True), progress=False)
    rounds = ratios({turns: partial(run, torch.randn(turns, 8)) for turns in (200, 800)}, 3)
    show_median("800 turns of a loop over 200", [it[800] / it[200] for it in rounds], 5)


def memory(label, width, tokens, *, fault, gradients):
    """In a process of its own, whose peak is then this comparison's. The largest tensor has 128 MiB."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    compare(nn.Tanh(), nn.Tanh(), torch.ones(2), gradients=True)
    model = nn.Sequential(nn.Embedding(65536, width), nn.Linear(width, 65536, bias=False))
    port = copy.deepcopy(model).bfloat16()
    port[1].weight.data *= 1.1 if fault else 1.0
    with open("/proc/self/statm") as file:  # noqa: PTH123
        before = int(file.read().split()[1]) * resource.getpagesize()
    compare(model, port, torch.randint(65536, (1, tokens)), gradients=gradients, memory_mb=MEMORY_MB)
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - MEMORY_MB * 1e6
    kind = f"{'faulty' if fault else 'healthy'}{', gradients' if gradients else ''}"
    show(f"memory over the largest tensor, {label}, {kind}", extra / 2**27, at_most=4)
    os._exit(0)


def main():
    for label, width, tokens in (
        (("a weight", 512, 16), ("the logits", 16, 512)) if sys.platform == "linux" else ()
    ):
        for fault in (False, True):
            for gradients in (False, True):
                memory(label, width, tokens, fault=fault, gradients=gradients)
    growth()
    time_in_forwards()


if __name__ == "__main__":
    main()
