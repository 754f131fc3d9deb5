"""Find, name and replace the tensors in nested arguments and results."""

import copy
import dataclasses
import enum
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

_CONTAINERS = (tuple, list, dict)
PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SCALARS = {int, float, bool, str, type(None)}
_OBJECT_DEPTH = 6  # an ordinary object may lead to much of the heap, so one nested deeper is not opened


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


def named_tensors(
    value: Any, prefix: str = "", *, objects: bool = False, subscripts: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested mappings, tuples, lists and dataclasses, each with its path.

    A path joins keys, positions and field names with dots, as in ``hidden_states.3``.

    Args:
        value: What to search, such as a model's argument or result.
        prefix: The start of every path, and the whole path if `value` is itself a tensor.
        objects: Also search the attributes of other objects, such as a key-value cache, unless they are
            callable (as modules are) or lie six or more levels deep.
        subscripts: Write keys and positions as Python does, as in ``output['hidden_states'][3]``.
    """

    def search(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            yield path, value
            return
        if id(value) in parents:  # it contains itself
            return
        is_container = isinstance(value, Mapping | tuple | list)
        if is_container:
            children = _items(value, field_names=not subscripts)
        else:
            children = _attributes(value, any_object=objects and len(parents) < _OBJECT_DEPTH)
        for key, child in children:
            if type(child) in _SCALARS:
                continue
            if is_container and subscripts:
                child_path = f"{path}[{key!r}]"
            else:
                child_path = f"{path}.{key}" if path else str(key)
            yield from search(child, child_path, (*parents, id(value)))

    return search(value, prefix, ())


def _items(container: Any, *, field_names: bool) -> Iterable[tuple[object, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    if field_names and hasattr(container, "_fields"):
        return zip(container._fields, container, strict=False)
    return enumerate(container)


def _attributes(value: Any, *, any_object: bool) -> Iterable[tuple[object, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif not any_object or callable(value) or isinstance(value, enum.Enum | types.ModuleType):
        names = []
    elif attrs.has(type(value)) and not hasattr(value, "__dict__"):
        names = [field.name for field in attrs.fields(type(value))]
    else:
        return list(getattr(value, "__dict__", {}).items())
    return [(name, getattr(value, name, None)) for name in names]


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
    """`value` with some tensors replaced. The keys of `replacements` are positions in `tensors_in`."""
    places = itertools.count()
    return map_tensors(value, lambda tensor: replacements.get(next(places), tensor))
