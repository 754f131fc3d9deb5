"""A call's arguments without its tensors: how they are copied, visited, and written as JSON."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import attrs
import torch

_SCALARS = frozenset({int, float, bool, str, type(None)})
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


@attrs.frozen
class TensorSlot:
    """Stands for a tensor in the arguments of a `CapturedCall`."""

    place: int
    """Among the tensors that are given to `CapturedCall.replay`."""


def without_tensors(value: Any, found: list[torch.Tensor]) -> Any:
    """A copy of nested containers with a slot for each tensor. The tensors are appended to `found`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        found.append(value)
        return TensorSlot(len(found) - 1)
    if isinstance(value, tuple | list):
        return _like(value, [without_tensors(item, found) for item in value])
    if isinstance(value, dict):
        return {key: without_tensors(item, found) for key, item in value.items()}
    if isinstance(value, slice):  # a bound that is a tensor is not among `Call.tensors`
        bounds = value.start, value.stop, value.step
        return slice(*(operator.index(it) if hasattr(it, "__index__") else it for it in bounds))
    return value


def map_leaves(value: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    """`value` with each leaf replaced by ``function(path, leaf)``. A path looks like ``1.0`` or ``eps``."""
    prefix = path and f"{path}."
    if isinstance(value, tuple | list):
        return _like(value, [map_leaves(item, f"{prefix}{at}", function) for at, item in enumerate(value)])
    if isinstance(value, dict):
        return {key: map_leaves(item, f"{prefix}{key}", function) for key, item in value.items()}
    if isinstance(value, slice):
        bounds = {"start": value.start, "stop": value.stop, "step": value.step}
        return slice(*(None if it is None else function(prefix + name, it) for name, it in bounds.items()))
    return function(path, value)


def _like(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_make"):
        return type(sequence)(*items)
    return items if isinstance(sequence, list) else tuple(items)


def encode(value: Any) -> Any:
    """`value` in JSON's types. What has no such form becomes ``{"unsaved": its type's name}``."""
    match value:
        case TensorSlot():
            return {"tensor": value.place}
        case None | bool() | str():
            return value
        case numbers.Integral():
            return int(value)
        case numbers.Real():  # as text, since JSON has no infinity
            return {"float": repr(float(value))}
        case complex():
            return {"complex": repr(complex(value))}
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step])}
        case torch.device():
            return {"device": str(value)}
        case torch.Generator():  # the default generator takes its place
            return None
        case _ if isinstance(value, _TORCH_CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
    return {"ellipsis": None} if value is ... else {"unsaved": type(value).__name__}


def decode(value: Any) -> Any:
    """The inverse of `encode`. It raises `ValueError` for anything that `encode` could not save."""
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tensor": int(place)} if place >= 0:
            return TensorSlot(place)
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"tuple": list(items)}:
            return tuple(decode(items))
        case {"slice": list(items)}:
            return slice(*decode(items))
        case {"torch": str(name)} if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return getattr(torch, name)
        case {"device": str(name)}:
            return torch.device(name)
        case {"ellipsis": _}:
            return ...
        case dict():
            raise ValueError(f"an argument could not be saved: {value}")
    return value
