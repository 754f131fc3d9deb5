"""The arguments of a call, apart from its tensors, and the tensors in a model's result."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from optap_plugins.analysis.comparison.tape import Scalar

HOLE = object()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
FLOAT_NAMED = {str(dtype): dtype for dtype in _FLOATS}
_LIMITS = [{getattr(torch.finfo(dtype), name) for dtype in _FLOATS} for name in ("min", "max", "eps", "tiny")]


def rebuild(arguments: Arguments, function: Callable[[str, Any], Any]) -> Arguments:
    """Replace each leaf by ``function(path, leaf)``. Tensors come in the order of ``call.tensors``."""
    args, kwargs = arguments
    return (
        tuple([_visit(str(at), value, function) for at, value in enumerate(args)]),
        {key: _visit(key, value, function) for key, value in kwargs.items()},
    )


def _visit(path: str, value: Any, function: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        items = [_visit(f"{path}.{at}", item, function) for at, item in enumerate(value)]
        if hasattr(value, "_make"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _visit(f"{path}.{key}", item, function) for key, item in value.items()}
    if isinstance(value, slice):
        # A bound that is a tensor is no input of the call.
        bounds = {"start": value.start, "stop": value.stop, "step": value.step}
        return slice(*(None if it is None else function(f"{path}.{n}", int(it)) for n, it in bounds.items()))
    return function(path, value)


def take_apart(arguments: Arguments) -> tuple[Arguments, list[torch.Tensor], dict[str, Scalar]]:
    """The arguments with holes, the tensors that were there, and the other leaves as JSON has them."""
    tensors: list[torch.Tensor] = []
    options: dict[str, Scalar] = {}

    def take(path: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            return HOLE
        if leaf is None or isinstance(leaf, bool | str):
            options[path] = leaf
        elif isinstance(leaf, numbers.Real):
            options[path] = int(leaf) if isinstance(leaf, numbers.Integral) else float(leaf)
        elif isinstance(leaf, torch.dtype | complex):
            options[path] = str(leaf)
        return leaf

    return rebuild(arguments, take), tensors, options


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


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a model's result, under names such as ``logits`` and ``hidden_states.3``."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    for key, item in items:
        yield from named_tensors(item, f"{name}.{key}" if name else str(key))
