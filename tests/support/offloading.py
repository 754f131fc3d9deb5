"""Small modules and backends for the tests of offloading."""

import importlib.util

import attrs
import pytest
import torch
from torch import nn

HAS_ONNX = all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript")))
needs_onnx = pytest.mark.skipif(not HAS_ONNX, reason="needs the onnx extra")
ONNX = pytest.param("onnxruntime", marks=needs_onnx)
BACKENDS = ["eager", ONNX]


class Computing(nn.Module):
    """``function(self, *args, **kwargs)`` as a module, with a linear layer ``fc`` to use."""

    def __init__(self, function, width=4):
        super().__init__()
        self.fc = nn.Linear(width, width)
        self.function = function
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def same(got, expected):
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@attrs.define(eq=False)
class Spy:
    """A backend that writes into the runtime's buffers, as a real one does, and records what it is given."""

    dynamic_shapes: bool = True
    before_run: object = None
    graphs: list = attrs.field(factory=list, init=False)
    weights: list = attrs.field(factory=list, init=False)
    runs: list = attrs.field(factory=list, init=False)

    def compile(self, graph, weights):
        self.graphs.append(graph)
        self.weights = list(weights)
        return _SpyExecutable(self, graph.function)

    @property
    def sizes(self):
        return [inputs[0].shape[0] for inputs, _ in self.runs]


@attrs.frozen
class _SpyExecutable:
    spy: Spy
    function: object

    def run(self, inputs, outputs, cancel):
        self.spy.runs.append((inputs, outputs))
        if self.spy.before_run:
            self.spy.before_run(cancel)
        results = self.function(inputs)
        if outputs is None:
            return results
        for output, result in zip(outputs, results, strict=True):
            for target, source in zip(output.parts(), result.parts(), strict=True):
                target.to_tensor().copy_(source.to_tensor())
        return None
