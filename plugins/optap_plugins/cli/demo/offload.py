"""The demo's stage on another runtime."""

from functools import partial

import torch

import optap
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.cli.offload import COLUMNS, measure, with_rows
from optap_plugins.examples import Example, call_model

_MAX_BATCH = 16


def run(demo: Demo) -> None:
    """Run the model on another runtime."""
    show(demo.model, demo.example, demo)


def show(model: torch.nn.Module, example: Example, console: Demo) -> None:
    """Offload `model`, and print its error and speed by batch size."""
    try:
        optap.plugins.create("backend", backend := "onnxruntime")
    except optap.PluginError as error:
        backend = "eager"
        console.say(str(error))
        console.say("For now, PyTorch stands in for it.")
    fast = optap.offload(model, example, backend=backend, max_batch=_MAX_BATCH, cache=False)
    console.say(f"One graph on {backend} serves every batch size. A batch above {_MAX_BATCH} is split.")
    rows = []
    for size in (1, 4, _MAX_BATCH, _MAX_BATCH + 1):
        eager, offloaded = (partial(call_model, it, with_rows(example, size, 0)) for it in (model, fast))
        rows.append(measure(size, eager, offloaded, repeats=10).cells())
    console.table(COLUMNS, rows, left=0)
    console.hint("optap offload model.py:factory")
