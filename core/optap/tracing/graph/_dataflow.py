"""Track which nodes made the data in each tensor, through views and in-place writes."""

import itertools
import weakref
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from optap import _torch

Origin: TypeAlias = tuple[str, int]  # a node's or an input's id, and which of its outputs

_EXACT_UP_TO = 1 << 20  # bytes of storage in which interleaved views are told apart


class _Region(NamedTuple):
    """Where a tensor lies in its storage, in bytes. `Dataflow` uses it to see whom a write affects."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Region":
        size = tensor.element_size()
        strides = (*(stride * size for stride in tensor.stride()), 1)
        return cls(int(tensor.storage_offset()) * size, (*tensor.shape, size), strides)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    def overlaps(self, other: "_Region") -> bool:
        if 0 in self.shape or 0 in other.shape or self.end <= other.offset or other.end <= self.offset:
            return False
        end = max(self.end, other.end)
        if self == other or end > _EXACT_UP_TO:
            return True
        marks = torch.zeros(end, dtype=torch.bool, device="cpu")
        marks.as_strided(self.shape, self.strides, self.offset).fill_(True)
        return bool(marks.as_strided(other.shape, other.strides, other.offset).any())


def _storage(tensor: torch.Tensor) -> Any:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (
        tensor.untyped_storage() if plain and not tensor.is_nested and not _torch.is_transformed() else None
    )


class Dataflow:
    """The origins of the tensors of one traced call, for `GraphBuilder`. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        # By a tensor's id: the tensor, the time at which it was made, and its origins.
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], int, tuple[Origin, ...]]] = {}
        # By a storage's id: the storage, and the time, region and origins of each write to it.
        self._writes: dict[int, tuple[weakref.ref[Any], list[tuple[int, _Region, tuple[Origin, ...]]]]] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        made = self._made.get(id(tensor))
        return made is not None and made[0]() is tensor

    def origins(self, tensor: torch.Tensor) -> tuple[Origin, ...]:
        """The node that made `tensor`, and those that have written to any of its memory since."""
        made = self._made.get(id(tensor))
        _, since, found = made if made is not None and made[0]() is tensor else (None, -1, ())
        if self._writes and (storage := _storage(tensor)) is not None:
            reference, writes = self._writes.get(id(storage), (None, ()))
            if reference is not None and reference() is storage:
                region = _Region.of(tensor)
                for time, written, origins in reversed(writes):
                    if time <= since:
                        break
                    if written.overlaps(region):
                        found = (*found, *origins)
        return found

    def made(self, tensor: torch.Tensor, origins: tuple[Origin, ...], written: bool = False) -> None:
        """Note where `tensor` comes from. If it was `written` in place, that affects its other views too."""
        time = next(self._clock)
        self._made[id(tensor)] = weakref.ref(tensor), time, origins
        if written and (storage := _storage(tensor)) is not None:
            known = self._writes.get(id(storage))
            if known is None or known[0]() is not storage:
                known = self._writes[id(storage)] = weakref.ref(storage), []
            known[1].append((time, _Region.of(tensor), origins))
