"""The records and partial results of the running step, on this rank."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from optap import _torch
from optap._devices import is_capturing_graph
from optap._errors import PluginError
from optap.features.results import _shards
from optap.features.results._replicas import ReplicaKey, digest
from optap.features.results._shards import Peers
from optap.features.results._step_results import Partial, RecordKey, ReplicaLabel, StepResults, merged
from optap.features.results._to_host import to_host
from optap.tracing._tensor_tree import map_tensors


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    with _torch.transforms_off():
        return _shards.local_part(_torch.untransformed(tensor))[0].clone()


@attrs.define(eq=False)
class _Accumulated:
    """The merged partial of one site, kept apart for each weight and each set of ranks that may hold
    copies.
    """

    partial: Partial
    checksums: list[torch.Tensor] = attrs.Factory(list)


class StepBuffer:
    """Collects what the features record during a step, with tensors left on their devices.

    A tap has one, and its reducer drains it when the step ends.
    """

    def __init__(self, rank: int | None = None, merges_with: Peers = ()) -> None:
        """`rank` is None outside a job of many ranks. Without `merges_with`, all records are this rank's."""
        self.rank = rank
        self._merges_with = frozenset(merges_with)
        self._lock = threading.Lock()  # backward may run in one thread for each device
        # Held while a weight is inspected, so that only the first of several threads counts it.
        self.weight_lock = threading.RLock()
        self.shared: dict[int, dict[Any, Any]] = {}  # by entry, for its instances on the tap's models
        self._operators: list[dict[str, Any]] = []
        self._rows: list[tuple[RecordKey, dict[str, Any]]] = []
        self._accumulated: dict[tuple[RecordKey, type, tuple[Any, ...] | None, object], _Accumulated] = {}
        self._weights: set[tuple[RecordKey, object]] = set()
        self._same_batch: dict[int, Peers] = {}

    def __bool__(self) -> bool:
        return bool(self._rows or self._accumulated)

    def record(self, key: RecordKey, values: Mapping[str, Any]) -> None:
        if not is_capturing_graph():  # under which tensors hold no values
            self._rows.append((key, map_tensors(dict(values), _snapshot)))

    def note_operator(self, model: str | None, address: str, source: str | None) -> None:
        """Note an operator that features work on for the first time, for the run folder's list."""
        self._operators.append({"model": model, "address": address, "source": source})

    def take_operators(self) -> list[dict[str, Any]]:
        operators, self._operators = self._operators, []
        return operators

    def has_weight(self, key: RecordKey, weight: object) -> bool:
        return (key, weight) in self._weights

    def replica_key(self, model: nn.Module, name: str, tensor: torch.Tensor) -> ReplicaKey | None:
        """A key for values that other ranks may see too. None if none does, so that all results add up."""
        if not self._merges_with:
            return None
        distributed = _shards.is_distributed(tensor)
        if name == "weight":
            # Nothing but the values tells a replica from another stage's or expert's weight.
            return ReplicaKey(
                None, _shards.part_of(tensor) if distributed else (), _shards.local_part(tensor)[0]
            )
        if distributed:
            peers = self._among_merged(_shards.replicas_of(tensor))
            return ReplicaKey(peers) if peers else None
        if id(model) not in self._same_batch:  # anew in each step, as the model may be parallelized later
            self._same_batch[id(model)] = self._among_merged(_shards.tensor_parallel_ranks(model))
        # Between tensor-parallel layers, replicas and shards both travel as plain tensors.
        peers = self._same_batch[id(model)]
        return ReplicaKey(peers, (), _shards.local_part(tensor)[0]) if peers else None

    def _among_merged(self, ranks: Peers) -> Peers:
        ours = tuple(rank for rank in ranks if rank in self._merges_with)
        return ours if len(ours) > 1 else ()

    def accumulate(
        self,
        key: RecordKey,
        partial: Partial,
        weight: object = None,
        replicas: ReplicaKey | None = None,
        device: torch.device | None = None,
    ) -> None:
        """Merge `partial` into the site's. Those of different devices meet only on the host, in `drain`."""
        if not (hasattr(partial, "merge") and hasattr(partial, "result")):
            raise PluginError(f"{key.feature}: accumulate() takes an object with merge() and result().")
        if is_capturing_graph():
            return
        checksum = None if replicas is None else replicas.checksum()
        holders = None if replicas is None else (replicas.peers, replicas.part, weight)
        slot = key, type(partial), holders, device
        with self._lock:
            if weight is not None:
                self._weights.add((key, weight))
            if (item := self._accumulated.get(slot)) is None:
                item = self._accumulated[slot] = _Accumulated(partial)
            else:
                item.partial = merged(item.partial, partial)
            if checksum is not None:
                item.checksums.append(checksum)

    def drain(self, step: int) -> StepResults:
        """Empty the buffer. What is not to be merged with other ranks comes back as records."""
        with self._lock:
            rows, accumulated = self._rows, self._accumulated
            self._rows, self._accumulated, self._weights, self._same_batch = [], {}, set(), {}
        results = StepResults(step, {self.rank or 0})
        if not (rows or accumulated):
            return results
        values, moved = to_host(([values for _, values in rows], list(accumulated.values())))
        for item in moved if self._merges_with else ():
            if hasattr(item.partial, "on_host"):
                item.partial = item.partial.on_host()
        mine = {} if self.rank is None else {"rank": self.rank}
        results.records = [key.record(row, **mine) for (key, _), row in zip(rows, values, strict=True)]
        repeats: Counter[object] = Counter()  # two weights of one rank count twice, even if they are equal
        for (key, kind, holders, _), item in zip(accumulated, moved, strict=True):
            label: ReplicaLabel = None
            if holders is not None:
                content = holders[1], digest(item.checksums)
                label = holders[0], (*content, repeats[key, kind, holders[0], content])
                repeats[key, kind, holders[0], content] += 1
            pieces = results.partials.setdefault((key, kind), {})
            pieces[label] = merged(pieces.get(label), item.partial)
        if not self._merges_with:
            results.records += results.partial_records(**mine)
            results.partials = {}
        return results
