"""The records and partial results of the running step, on this rank."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from optap import _torch
from optap._errors import PluginError
from optap.features import _shards
from optap.features._copies import Copies, digest
from optap.features._host import to_host
from optap.features._parcel import Key, Label, Parcel, merged
from optap.features._shards import Peers
from optap.features._site import Partial
from optap.tracing._tensor_tree import map_tensors


def _own(tensor: torch.Tensor) -> torch.Tensor:
    with _torch.transforms_off():
        return _shards.local_part(_torch.untransformed(tensor))[0].clone()


@attrs.define(eq=False)
class _Share:
    """What a site has accumulated of one weight, or of tensors that the same ranks may hold too."""

    partial: Partial
    marks: list[torch.Tensor] = attrs.Factory(list)


class Ledger:
    def __init__(self, rank: int | None = None, merges_with: Peers = ()) -> None:
        """`rank` is None outside a job of many ranks. Without `merges_with`, all records are this rank's."""
        self.rank = rank
        self._team = frozenset(merges_with)
        self._lock = threading.Lock()  # backward may run in one thread for each device
        self.shared: dict[int, dict[Any, Any]] = {}  # by entry, for its instances on the tap's models
        self._rows: list[tuple[Key, dict[str, Any]]] = []
        self._shares: dict[tuple[Key, type, tuple[Any, ...] | None], _Share] = {}
        self._weights: set[tuple[Key, object]] = set()
        self._same_batch: dict[int, Peers] = {}

    def __bool__(self) -> bool:
        return bool(self._rows or self._shares)

    def record(self, key: Key, values: Mapping[str, Any]) -> None:
        self._rows.append((key, map_tensors(dict(values), _own)))

    def has_weight(self, key: Key, weight: object) -> bool:
        return (key, weight) in self._weights

    def copies(self, model: nn.Module, name: str, tensor: torch.Tensor) -> Copies | None:
        """Who else may see these values. None if nobody does, so that the ranks' results add up."""
        if not self._team:
            return None
        distributed = _shards.is_distributed(tensor)
        if name == "weight":
            # Nothing but the values tells a replica from another stage's or expert's weight.
            return Copies(None, _shards.part_of(tensor) if distributed else (), _shards.local_part(tensor)[0])
        if distributed:
            peers = self._ours(_shards.replicas_of(tensor))
            return Copies(peers) if peers else None
        if id(model) not in self._same_batch:  # anew in each step, as the model may be parallelized later
            self._same_batch[id(model)] = self._ours(_shards.tensor_parallel_ranks(model))
        # Between tensor-parallel layers, replicas and shards both travel as plain tensors.
        peers = self._same_batch[id(model)]
        return Copies(peers, (), _shards.local_part(tensor)[0]) if peers else None

    def _ours(self, ranks: Peers) -> Peers:
        ours = tuple(rank for rank in ranks if rank in self._team)
        return ours if len(ours) > 1 else ()

    def accumulate(
        self, key: Key, partial: Partial, weight: object = None, copies: Copies | None = None
    ) -> None:
        if not (hasattr(partial, "merge") and hasattr(partial, "result")):
            raise PluginError(f"{key.feature}: accumulate() takes an object with merge() and result().")
        mark = None if copies is None else copies.mark()
        slot = key, type(partial), None if copies is None else (copies.peers, copies.part, weight)
        with self._lock:
            if weight is not None:
                self._weights.add((key, weight))
            if (share := self._shares.get(slot)) is None:
                share = self._shares[slot] = _Share(partial)
            else:
                share.partial = merged(share.partial, partial)
            if mark is not None:
                share.marks.append(mark)

    def settle(self, step: int) -> Parcel:
        """Empty the ledger. What is not to be merged with other ranks comes back as records."""
        with self._lock:
            rows, shares = self._rows, self._shares
            self._rows, self._shares, self._weights, self._same_batch = [], {}, set(), {}
        parcel = Parcel(step, {self.rank or 0})
        if not (rows or shares):
            return parcel
        values, moved = to_host(([values for _, values in rows], list(shares.values())))
        mine = {} if self.rank is None else {"rank": self.rank}
        parcel.records = [key.record(row, **mine) for (key, _), row in zip(rows, values, strict=True)]
        twins: Counter[object] = Counter()  # two weights of one rank count twice, even if they are equal
        for (key, kind, holders), share in zip(shares, moved, strict=True):
            label: Label = None
            if holders is not None:
                content = holders[1], digest(share.marks)
                label = holders[0], (*content, twins[key, kind, holders[0], content])
                twins[key, kind, holders[0], content] += 1
            parcel.partials.setdefault((key, kind), {})[label] = share.partial
        if not self._team:
            parcel.records += parcel.results(**mine)
            parcel.partials = {}
        return parcel
