"""tune's peak memory against the number of tokens, at a vocabulary of 131,072.

The peer is the same code with all references held in memory. Each case runs in a process of its own.
"""

import math
import multiprocessing
import resource
import sys

import torch
from timing import show
from torch import nn

from optap_plugins.analysis import tune
from optap_plugins.analysis.tuning import references

VOCABULARY, LENGTH, TOKENS = 131_072, 64, (1024, 3072)


def peak_mb(tokens, on_disk):
    if not on_disk:
        references.MEMORY_MB = math.inf
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, VOCABULARY))
    batches = list(torch.randint(VOCABULARY, (tokens // LENGTH, 1, LENGTH)))
    tune(model, batches, format="int8", max_kl=1, draws=1, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, on_disk in (("tune", True), ("with all references in memory", False)):
            few, many = (pool.apply(peak_mb, (tokens, on_disk)) for tokens in TOKENS)
            label = f"{name}: from {few:,.0f} to {many:,.0f} MB; for each token"
            show(label, (many - few) / (TOKENS[1] - TOKENS[0]), unit="MB")


if __name__ == "__main__":
    main()
