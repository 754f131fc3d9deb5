"""The demo's stage on two training runs: one accumulates gradients, and gets that wrong."""

import copy

import attrs
import torch
from torch.nn import functional

import optap
from optap_plugins.analysis import diff
from optap_plugins.cli.demo.model import batches
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.files import temporary_folder


def run(demo: Demo) -> None:
    """Where do two training runs part?"""
    with temporary_folder("optap-demo-") as root:
        for micro_batches in (1, 2):
            model = copy.deepcopy(demo.model).train()
            with optap.attach(model, {"features": [{"use": "record"}]}, out=root / str(micro_batches)) as tap:
                with tap.outside():
                    _train(model, micro_batches, tap)
        found = diff(root / "1", root / "2")
    attrs.evolve(found, reference="one batch", candidate="two micro-batches").save(demo.folder / "diff")
    demo.say("Planted: one run splits each padded batch in two, and halves each loss.")
    demo.findings(found.conclusions)
    demo.hint("optap record -o a train.py, again with -o b, then optap diff a b")


def _train(model: torch.nn.Module, micro_batches: int, tap: optap.Tap) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for ids, targets in batches(3, seed=3, rows=8):
        targets[:4, 8:] = -100
        optimizer.zero_grad()
        for x, y in zip(ids.chunk(micro_batches), targets.chunk(micro_batches), strict=True):
            loss = functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
            (loss / micro_batches).backward()
        optimizer.step()
        tap.step()
