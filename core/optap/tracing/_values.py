"""Find and replace the tensors in nested arguments."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch

_CONTAINERS = (tuple, list, dict)
PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SCALARS = {int, float, bool, str, type(None)}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts, in order."""
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, torch.Tensor) else []
    found: list[torch.Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        # isinstance is slow to say no for torch.Tensor, so the usual types go by name.
        if type(item) in PLAIN_TENSORS:
            found.append(item)
        elif type(item) not in _SCALARS:
            found += tensors_in(item)
    return found


def map_leaves(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value` with each `kind` in it replaced. Containers keep their types; unchanged ones are reused."""
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, _CONTAINERS):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_leaves(item, kind, function) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        items = dict(zip(value, new, strict=True))
        return items if type(value) is dict else _refill(value, items)
    return type(value)(*new) if hasattr(value, "_make") else type(value)(new)


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    result = copy.copy(mapping)
    for key, item in items.items():
        result[key] = item
    return result


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with each tensor replaced by what `function` makes of it, in the order of `tensors_in`."""
    return map_leaves(value, torch.Tensor, function)


def replace_at(value: Any, replacements: dict[int, torch.Tensor]) -> Any:
    """`value` with tensors replaced by their places in `tensors_in`."""
    places = itertools.count()
    return map_tensors(value, lambda tensor: replacements.get(next(places), tensor))
