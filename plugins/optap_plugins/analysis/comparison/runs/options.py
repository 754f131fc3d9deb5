"""The options of a call: its arguments that are no tensors."""

import numbers
from typing import Any

import torch

from optap_plugins.analysis.comparison.runs import _torch
from optap_plugins.analysis.comparison.runs.tape import Scalar, TapeCall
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


def differing_options(ours: TapeCall, theirs: TapeCall) -> dict[str, tuple[Scalar, Scalar]]:
    """Both sides' values of the options that differ in more than a dtype or a device, by name.

    An option that only one side spells out has its default on the other, or None if that is not known.
    """
    if ours.options == theirs.options:
        return {}
    left, right = dict(ours.options), dict(theirs.options)
    for path in left.keys() ^ right.keys():
        given, other = (left, right) if path in left else (right, left)
        name, position, default = _torch.parameter_of(ours.op.removesuffix("_"), path)
        # The other side may give it by position where this one uses the keyword, or the reverse.
        alias = next((it for it in (name, position) if it in other and it not in given), None)
        if path in given:
            other[path] = default if alias is None else other.pop(alias)
    return {
        path: (a, b)
        for path in {**left, **right}
        if (a := left.get(path)) != (b := right.get(path))
        and not (a != a and b != b)
        and not (a in FLOAT_NAMED or b in FLOAT_NAMED or is_same_limit(a, b) or path == "device")
    }
