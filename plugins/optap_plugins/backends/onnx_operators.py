"""ONNX for the operators that torch's exporter cannot translate. Importing this takes a second or two."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

op: Any = opset18  # its annotations are for scripts, and these functions are traced


def translations(program: torch.export.ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """The exporter's ``custom_translation_table``. A library's operator is known by its name alone."""
    targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
    return {it: _TRANSLATIONS[str(it)] for it in targets if str(it) in _TRANSLATIONS}


def _grouped_product(rows, weights, offsets):  # type: ignore[no-untyped-def]
    """The rows up to ``offsets[i]`` times ``weights[i]``, as the experts of a mixture take their tokens.

    Each expert gets one MatMul on its own rows, so no more is computed than in PyTorch.
    """
    ends, start, axes = op.Cast(offsets, to=7), op.Constant(value_ints=[0]), op.Constant(value_ints=[0])
    products = []
    for expert in range(weights.shape[0]):
        end = op.Gather(ends, op.Constant(value_ints=[expert]))
        weight = op.Gather(weights, op.Constant(value_int=expert))
        products.append(op.MatMul(op.Slice(rows, start, end, axes), weight))
        start = end
    # Rows after the last offset belong to no expert, and get zeros.
    rest = op.Sub(op.Shape(rows, end=1), start)
    pads = op.Concat(op.Constant(value_ints=[0, 0]), rest, op.Constant(value_ints=[0]), axis=0)
    return op.Pad(op.Concat(*products, axis=0), pads)


def _grouped_mm(rows, weights, offs=None, bias=None, out_dtype: int = -1):  # type: ignore[no-untyped-def]
    if offs is None:
        result = op.MatMul(rows, weights)
    elif (len(rows.shape), len(weights.shape)) == (2, 3):
        result = _grouped_product(rows, weights, offs)  # type: ignore[no-untyped-call]
    else:
        raise NotImplementedError(
            "grouped_mm with offsets is translated for a matrix times a stack of them only."
        )
    result = result if bias is None else op.Add(result, bias)
    return result if out_dtype in (None, -1) else op.Cast(result, to=out_dtype)


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm.default": _grouped_mm,
    # What transformers exports in its place, in every dtype but bfloat16.
    "transformers.grouped_mm_fallback.default": _grouped_product,
}
