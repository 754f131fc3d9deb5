"""The demo's stage on another runtime."""

from functools import partial

import torch

import optap
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.cli.offload import COLUMNS, measure, with_rows
from optap_plugins.examples import Example, call_model

_MAX_BATCH = 16


def run(demo: Demo) -> None:
    """Does it run right on another runtime?"""
    try:
        optap.plugins.create("backend", "onnxruntime")
    except optap.PluginError as error:
        demo.say(f"Skipped: {error}")
    else:
        show(demo.model, demo.example, demo, "onnxruntime")
    demo.hint("optap offload model.py:factory")


def show(model: torch.nn.Module, example: Example, console: Demo, backend: str) -> None:
    """Offload `model`, and print its error and speed by batch size."""
    fast = optap.offload(model, example, backend=backend, max_batch=_MAX_BATCH, cache=False)
    console.say(f"One graph on {backend} serves every batch size. A batch above {_MAX_BATCH} is split.")
    rows = []
    for size in (1, 4, _MAX_BATCH, _MAX_BATCH + 1):
        eager, offloaded = (partial(call_model, it, with_rows(example, size, 0)) for it in (model, fast))
        rows.append(measure(size, eager, offloaded, repeats=10).cells())
    console.table(COLUMNS, rows, left=0)
