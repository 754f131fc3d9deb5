"""Helpers for the tests of the ``nonfinite`` feature."""

from pathlib import Path

import pytest
from torch import nn

import optap
from optap_plugins.features.nonfinite import calls


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(params=["host", "deferred"])
def either_path(request, monkeypatch):
    """Run a test twice: once as on the CPU, and once with calls waiting, as on an accelerator."""
    if request.param == "deferred":
        monkeypatch.setattr(calls, "waits", lambda tensor: True)


def config(**options):
    return {"features": [{"use": "nonfinite", "action": "record", **options}]}


def run(function, *args, backward=False, **options):
    """The records for one call of a function or a model."""
    model = function if isinstance(function, nn.Module) else Apply(function)
    with optap.attach(model, config(**options)) as tap:
        output = model(*args)
        if backward:
            output.sum().backward()
    return tap.records


def brief(records):
    return [(r["address"], r["values"]["kind"], r["values"]["phase"]) for r in records]


def line_at(source):
    """The text of a ``file:line``."""
    file, _, line = source.rpartition(":")
    return Path(file).read_text().splitlines()[int(line) - 1].strip()
