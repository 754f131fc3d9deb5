import importlib.util

import numpy as np
import pytest
import torch
from torch import nn

import optap
from optap import testing
from optap_plugins.dtypes.affine import AffineTensor
from optap_plugins.dtypes.external import Opaque


def suites(base, cases):
    for number, (name, members) in enumerate(cases):
        globals()[f"Test_{base.kind}_{name}_{number}"] = type(name, (base,), {"name": name, **members})
        COVERED.add((base.kind, name))


def values(make):
    return {"values": lambda self: make()}


def _layers(self):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.back = nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 3, 2)
            self.norm, self.attention = nn.BatchNorm1d(3), nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            x = self.norm(self.back(self.conv(x)))
            x = self.attention(x, x, x, need_weights=False)[0]
            x = torch.einsum("bti,ij->btj", x, self.attention.out_proj.weight)
            return torch.addmm(x[0], x[0], x[1].T @ x[1]) @ x[0, 0]

    return Layers(), (torch.randn(2, 3, 8),)


COVERED = set()
FORMATS = [
    name for name in optap.plugins.names("dtype") if hasattr(optap.plugins.get("dtype", name), "round_trip")
]
FLOAT = {"options": {"exponent_bits": 4, "mantissa_bits": 2}}
SCALES = {"block.up.weight:0": "40x0.5", "block.up.bias:0": "40x0.5", "block.down.weight:1": "40x2"}
QUANTIZED = {"alongside": [{"use": "fake_quant", "format": "int8"}]}

suites(
    testing.FeatureSuite,
    [
        ("stats", {}),
        ("stats", {"options": {"stats": ["histogram", "max_blockwise_dynamic_range", "std"]}}),
        ("dump", {}),
        ("probe", {}),
        ("training", {}),
        ("record", {}),
        ("doctor", {"options": {"action": "record"}}),
        ("nonfinite", {"options": {"action": "record"}}),
        ("fake_quant", {"options": {"format": "mxfp8"}}),
        ("fake_quant", {"options": {"format": {"name": "int8", "rounding": "stochastic"}}}),
        ("fake_quant", {"options": {"format": {"name": "fp8_e4m3", "scaling": "delayed"}}}),
        ("keep_precision", QUANTIZED),
        # Its scales are for the sample model, so it cannot go on the model of one clone.
        ("smooth", {"options": {"scales": SCALES}, "test_it_takes_every_shape_layout_dtype_and_value": None}),
        ("quant_stats", {"options": {"formats": ["nvfp4", "int8"]}}),
    ],
)
suites(
    testing.DtypeSuite,
    [
        *((name, FLOAT if name == "float" else {}) for name in FORMATS),
        ("mxfp4", {"options": {"rounding": "stochastic"}}),
        ("dense", values(lambda: [torch.ones(2, 3).T, torch.ones(2, dtype=torch.bfloat16)])),
        ("numpy", values(lambda: [np.ones((2, 3)).T])),
        ("dlpack", values(lambda: [np.ones((2, 3))])),
        ("affine", values(lambda: [AffineTensor(torch.ones(2, 3, dtype=torch.int8), 0.5, 1)])),
        ("torch_quantized", values(lambda: [torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)])),
        ("external", values(lambda: [Opaque(object())])),
        ("encoded", values(lambda: [optap.plugins.create("dtype", "int8").encode(torch.ones(2, 3))])),
    ],
)
suites(testing.BackendSuite, [("eager", {}), ("eager", {"options": {"dynamic_shapes": False}})])
NEEDS_EXTRA = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the onnx extra")
suites(testing.BackendSuite, [("onnxruntime", {"pytestmark": NEEDS_EXTRA})])
suites(testing.BatchStrategySuite, [(name, {}) for name in ("dynamic", "bucket", "pad", "strict")])
suites(
    testing.SinkSuite,
    [("jsonl", {"options": {"path": "copy.jsonl"}}), ("csv", {}), ("console", {}), ("structlog", {})],
)
suites(
    testing.OperatorRulesSuite,
    [(name, {"model": _layers}) for name in ("roles", "gemms", "einsum", "attention", "modules")],
)


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in COVERED}))
def test_no_built_in_is_left_out(kind):
    ours = (row for row in optap.plugins.status() if row.distribution == "optap" and row.status == "ok")
    assert {(row.kind, row.name) for row in ours if row.kind == kind} <= COVERED
