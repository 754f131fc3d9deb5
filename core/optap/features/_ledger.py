"""The records and partial results of the running step."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from optap import _torch
from optap._errors import PluginError
from optap.features._host import plain, to_host
from optap.features._site import Partial
from optap.tracing._values import map_tensors


class Key(NamedTuple):
    """The fields of a record beside its values, in their order. None is left out."""

    step: int
    feature: str
    entry: int
    model: str | None
    address: str
    tensor: str | None = None
    gemm: str | None = None
    visit: int | None = None
    output: int | None = None

    def record(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise PluginError(f"{self.feature}: a partial's result() must be a mapping, not {values!r}.")
        fields = {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}
        return {**fields, "values": plain(dict(values))}


def _own(tensor: torch.Tensor) -> torch.Tensor:
    with _torch.transforms_off():
        return _torch.untransformed(tensor).detach().clone()


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # backward may run in one thread for each device
        self._rows: list[tuple[Key, dict[str, Any]]] = []
        self._partials: dict[tuple[Key, type], Partial] = {}
        self._weights: set[tuple[Key, object]] = set()

    def __bool__(self) -> bool:
        return bool(self._rows or self._partials)

    def record(self, key: Key, values: Mapping[str, Any]) -> None:
        self._rows.append((key, map_tensors(dict(values), _own)))

    def has_weight(self, key: Key, weight: object) -> bool:
        return (key, weight) in self._weights

    def accumulate(self, key: Key, partial: Partial, weight: object = None) -> None:
        if not (hasattr(partial, "merge") and hasattr(partial, "result")):
            raise PluginError(f"{key.feature}: accumulate() takes an object with merge() and result().")
        with self._lock:
            if weight is not None:
                self._weights.add((key, weight))
            earlier = self._partials.get((key, type(partial)))
            merged = partial if earlier is None else earlier.merge(partial)
            if merged is not None:  # else merge() worked in place
                self._partials[key, type(partial)] = merged

    def settle(self) -> list[dict[str, Any]]:
        """Empty the ledger, and return its contents as records."""
        if not self:
            return []
        with self._lock:
            rows, partials = self._rows, self._partials
            self._rows, self._partials, self._weights = [], {}, set()
        values, merged = to_host(([values for _, values in rows], list(partials.values())))
        records = [key.record(row) for (key, _), row in zip(rows, values, strict=True)]
        results = ((key, partial.result()) for (key, _), partial in zip(partials, merged, strict=True))
        return records + [key.record(result) for key, result in results if result]
