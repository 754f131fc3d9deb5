"""The arguments of a call, apart from its tensors, and the tensors in a model's result."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optap.tracing import named_tensors
from optap_plugins.analysis.comparison.tape import Scalar
from optap_plugins.capture import CapturedCall

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
FLOAT_NAMED = {str(dtype): dtype for dtype in _FLOATS}
_LIMITS = [{getattr(torch.finfo(dtype), name) for dtype in _FLOATS} for name in ("min", "max", "eps", "tiny")]


def scalar_options(captured: CapturedCall) -> dict[str, Scalar]:
    """Those of the call's options that JSON can hold, with dtypes and complex numbers as text."""
    options: dict[str, Scalar] = {}
    for path, leaf in captured.options.items():
        if leaf is None or isinstance(leaf, bool | str):
            options[path] = leaf
        elif isinstance(leaf, numbers.Real):
            options[path] = int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)
        elif isinstance(leaf, torch.dtype | complex):
            options[path] = str(leaf)
    return options


def is_same_limit(ours: Any, theirs: Any) -> bool:
    """Whether both are one constant of ``torch.finfo``, such as ``min``, perhaps of different dtypes."""
    return isinstance(ours, float) and any(ours in limit and theirs in limit for limit in _LIMITS)


def differing_options(ours: Mapping[str, Scalar], theirs: Mapping[str, Scalar]) -> list[str]:
    """The paths at which two calls differ in more than their dtypes."""
    return [
        path
        for path in {**ours, **theirs}
        if (a := ours.get(path)) != (b := theirs.get(path))
        and not (a != a and b != b)
        and not (a in FLOAT_NAMED or b in FLOAT_NAMED or is_same_limit(a, b))
    ]


def named_outputs(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a model's result, under names such as ``logits`` and ``hidden_states.3``."""
    return ((name or "output", tensor) for name, tensor in named_tensors(result))
