"""The magnitude histograms that a page has room for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

HISTOGRAM = "histogram"
_MOST_SITES = 20_000
_MOST_BETWEEN = 20_000
_EXPONENTS = range(-1074, 1024)
_EXTREMES = ("amax", "max", "min")
_NUMBERS = (float, int)


class Snapshot(NamedTuple):
    """One record that has a histogram among its values. `RecordTables` makes these."""

    step: int
    variant: int
    values: dict[str, Any]
    context: dict[str, Any]


@attrs.define
class _Kept:
    """The snapshots that `Histograms` keeps of one tensor."""

    last: Snapshot
    peaks: dict[str, tuple[float, Snapshot]] = attrs.Factory(dict)
    """By the name of a number, its peak so far and the first snapshot that has it."""
    seen: int = 0
    between: list[Snapshot] = attrs.Factory(list)


def is_histogram(name: str, values: Sequence[dict[str, Any]]) -> bool:
    """Whether the values of this name are histograms: counts by binary exponent."""
    if name != HISTOGRAM:
        return False
    return all(key.removeprefix("-").isdecimal() and len(key) < 6 for key in set[str]().union(*values))


@attrs.define
class Histograms:
    """The histograms that `RecordTables` keeps: of each tensor the last, the peaks, and some between."""

    left_out: int = 0
    stride: int = 1
    _sites: dict[tuple[int, int], _Kept] = attrs.Factory(dict)
    _between: int = 0

    def add(self, table: int, operator: int, snapshot: Snapshot, derived: Mapping[str, float]) -> None:
        """Findings and the table of operators lead to the peak of an extreme or of a `derived` number."""
        if (site := self._sites.get((table, operator))) is None:
            if len(self._sites) >= _MOST_SITES:
                self.left_out += 1
                return
            site = self._sites[table, operator] = _Kept(snapshot)
        site.last = snapshot
        values, peaks = snapshot.values, site.peaks
        top = int(next(reversed(values[HISTOGRAM]), _EXPONENTS.start))  # exponents come in rising order
        sizes = {HISTOGRAM: top - _EXPONENTS.start, **derived}
        for name in _EXTREMES:
            if type(value := values.get(name)) is float:
                sizes[name] = value
        for name, size in sizes.items():
            # The first NaN, the first infinity and the largest finite value are three peaks.
            if not (size := abs(size)) < math.inf:
                name, size = f"{name} {size}", 0
            if name not in peaks or size > peaks[name][0]:
                peaks[name] = size, snapshot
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
        """By ``table operator``: rows of step, variant, amax or None, first exponent and counts.

        A row ends with the result of `_uncounted`, unless the record tells nothing of that.
        """
        found = {}
        for (table, operator), site in self._sites.items():
            peaks = [snapshot for _, snapshot in site.peaks.values()]
            kept = {id(one): one for one in (*site.between, *peaks, site.last)}.values()
            if rows := [row for one in sorted(kept, key=lambda one: one[:2]) if (row := _row(one))]:
                found[f"{table} {operator}"] = rows
        return found


def _row(snapshot: Snapshot) -> list[Any] | None:
    counts = {int(key): count for key, count in snapshot.values[HISTOGRAM].items()}
    if not all(key in _EXPONENTS and type(n) is int and n >= 0 for key, n in counts.items()):
        return None
    first, last = min(counts, default=0), max(counts, default=-1)
    dense = [counts.get(exponent, 0) for exponent in range(first, last + 1)]
    facts = {**snapshot.context, **snapshot.values}
    numbers = {name: value for name, value in facts.items() if type(value) in _NUMBERS}
    uncounted = _uncounted(numbers)
    is_told = uncounted != {"nan": "unknown", "inf": "unknown"}
    return [snapshot.step, snapshot.variant, _amax(numbers), first, dense, *[uncounted] * is_told]


def _amax(numbers: dict[str, Any]) -> float | None:
    ends: list[Any] = [numbers["amax"]] if "amax" in numbers else [numbers.get("min"), numbers.get("max")]
    if all(isinstance(end, float) and math.isfinite(end) for end in ends):
        return float(f"{max(map(abs, ends)):.6g}")
    return None


def _uncounted(numbers: dict[str, Any]) -> dict[str, int | str]:
    """What no bin counts: for ``nan`` and ``inf``, a number, ``some``, or ``unknown``. Zeros are left out."""
    sums = [numbers[name] for name in (*_EXTREMES, "l1_norm", "l2_norm") if name in numbers]
    mean = numbers.get("mean")
    has_nan = any(value != value for value in sums)
    has_inf = any(abs(value) == math.inf for value in (*sums, mean or 0))
    # One extreme that is finite rules out NaN, but not the infinity at the other end.
    sees_all = not {"amax", "l1_norm", "l2_norm"}.isdisjoint(numbers) or {"min", "max"} <= numbers.keys()
    is_mean_sound = mean is not None and mean == mean
    rules_out_nan = bool(sums) or is_mean_sound
    rules_out_inf = not has_nan and (sees_all or is_mean_sound)
    found = {
        "nan": numbers.get("nan_count", "some" if has_nan else 0 if rules_out_nan else "unknown"),
        "inf": numbers.get("inf_count", "some" if has_inf else 0 if rules_out_inf else "unknown"),
    }
    return {name: value for name, value in found.items() if value}
