"""Bring a step's results to the host, with one transfer for each device."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_PLAIN = frozenset({str, int, float, bool, type(None)})


def to_host(value: _T, *, moves: Callable[[torch.Tensor], bool] | None = None) -> _T:
    """`value` with the tensors in its containers and attributes on the CPU. Objects change in place."""
    if moves is None:
        if not torch.accelerator.is_available():
            return value
        moves = _on_accelerator
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if moves(tensor):
            by_device.setdefault(tensor.device, {})[id(tensor)] = tensor
        return tensor

    _walk(value, note, set())
    moved: dict[int, torch.Tensor] = {}
    for tensors in by_device.values():
        # Wide elements first, so that each part stays aligned.
        order = sorted(tensors.values(), key=lambda tensor: -tensor.element_size())
        parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in order]
        pieces = torch.cat(parts).cpu().split([part.numel() for part in parts])
        for tensor, piece in zip(order, pieces, strict=True):
            # A copy, because pickling a view takes all of its storage along.
            moved[id(tensor)] = piece.view(tensor.dtype).view(tensor.shape).clone()
    result: _T = _walk(value, lambda tensor: moved.get(id(tensor), tensor), set()) if moved else value
    return result


def _on_accelerator(tensor: torch.Tensor) -> bool:
    return tensor.device.type not in ("cpu", "meta")


def _walk(value: Any, function: Callable[[torch.Tensor], torch.Tensor], seen: set[int]) -> Any:
    if type(value) in _PLAIN or isinstance(value, type | ModuleType | torch.nn.Module):
        return value
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [_walk(item, function, seen) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if id(value) in seen or callable(value):
        return value
    seen.add(id(value))
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _walk(value[key], function, seen)
        return value
    slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
    for name in (*getattr(value, "__dict__", ()), *(name for name in slots if not name.startswith("__"))):
        old = getattr(value, name, None)
        if (new := _walk(old, function, seen)) is not old:
            object.__setattr__(value, name, new)
    return value


def plain(value: Any) -> Any:
    """Tensors and arrays as Python numbers and lists."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
