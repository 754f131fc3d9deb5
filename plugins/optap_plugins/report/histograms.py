"""The magnitude histograms that a page has room for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

_MOST_SITES = 20_000
_MOST_BETWEEN = 12_000
_EXPONENTS = range(-1074, 1024)


class Snapshot(NamedTuple):
    """One record's histogram, with all of the record's values. `RecordTables` makes these."""

    step: int
    variant: int
    counts: dict[str, Any]
    values: dict[str, Any]


@attrs.define
class _Kept:
    """The snapshots that `Histograms` keeps of one tensor. `top` is the highest exponent among them."""

    top: int
    peak: Snapshot
    last: Snapshot
    seen: int = 0
    between: list[Snapshot] = attrs.Factory(list)


def is_histogram(name: str, values: Sequence[dict[str, Any]]) -> bool:
    """Whether the values of this name are histograms: counts by binary exponent."""
    if name != "histogram":
        return False
    return all(key.removeprefix("-").isdecimal() and len(key) < 6 for key in set[str]().union(*values))


@attrs.define
class Histograms:
    """The histograms that `RecordTables` keeps: of each tensor the last, the highest, and some between."""

    left_out: int = 0
    stride: int = 1
    _sites: dict[tuple[int, int], _Kept] = attrs.Factory(dict)
    _between: int = 0

    def add(self, table: int, operator: int, snapshot: Snapshot) -> None:
        top = int(next(reversed(snapshot.counts), _EXPONENTS.start))  # exponents come in rising order
        if (site := self._sites.get((table, operator))) is None:
            if len(self._sites) >= _MOST_SITES:
                self.left_out += 1
                return
            site = self._sites[table, operator] = _Kept(top, snapshot, snapshot)
        site.last = snapshot
        if top > site.top:
            site.top, site.peak = top, snapshot
        if site.seen % self.stride == 0:
            site.between.append(snapshot)
            self._between += bool(site.seen)
            if self._between > _MOST_BETWEEN:
                self._halve()
        site.seen += 1

    def _halve(self) -> None:
        self.stride *= 2
        for site in self._sites.values():
            del site.between[1::2]
        self._between = sum(len(site.between[1:]) for site in self._sites.values())

    def data(self) -> dict[str, list[list[Any]]]:
        """By ``table operator``: rows of step, variant, amax or None, first exponent and counts."""
        found = {}
        for (table, operator), site in self._sites.items():
            kept = {id(one): one for one in (*site.between, site.peak, site.last)}.values()
            if rows := [row for one in sorted(kept, key=lambda one: one[:2]) if (row := _row(one))]:
                found[f"{table} {operator}"] = rows
        return found


def _row(snapshot: Snapshot) -> list[Any] | None:
    counts = {int(key): count for key, count in snapshot.counts.items()}
    if not all(key in _EXPONENTS and type(n) is int and n >= 0 for key, n in counts.items()):
        return None
    first, last = min(counts, default=0), max(counts, default=-1)
    dense = [counts.get(exponent, 0) for exponent in range(first, last + 1)]
    return [snapshot.step, snapshot.variant, _amax(snapshot.values), first, dense]


def _amax(values: dict[str, Any]) -> float | None:
    ends: list[Any] = [values["amax"]] if "amax" in values else [values.get("min"), values.get("max")]
    if all(isinstance(end, float) and math.isfinite(end) for end in ends):
        return float(f"{max(map(abs, ends)):.6g}")
    return None
