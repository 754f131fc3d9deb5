"""What stands out in the records of ``stats`` and ``quant_stats``."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optap_plugins.report.findings import Finding, Level, Mention, Names, figure
from optap_plugins.report.runs import Run
from optap_plugins.report.tables import Column, Table
from optap_plugins.report.thinning import changes

_FORWARD = ("weight", "activation", "other", "output")
_MAGNITUDES = ("amax", "max", "min")
_FP16_LARGEST = 65504
_MASKS = (1e9, _FP16_LARGEST)  # what attention masks are filled with, beside the ends of wider types
_GROWTH = 10
_MUCH_LOST = {"underflows%": 10, "overflows%": 1}


class _Place(NamedTuple):
    table: Table
    name: str
    point: Any

    @property
    def value(self) -> float:
        return float(self.point["value"])

    def words(self, names: Names) -> tuple[str | Mention, ...]:
        aside = f" in {self.table.gemm}" * bool(self.table.gemm) + names.aside(self.point["variant"])
        return f"the {self.table.tensor or 'tensor'} of ", names.mention(self.point["operator"]), aside

    def finding(self, level: Level, title: str, *words: str | Mention, advice: str = "") -> Finding:
        return Finding(level, title, self.table.run, words, advice, (self.table.number, self.name))


def stats_findings(run: Run, tables: Iterable[Table], names: Names, *, has_birth: bool) -> list[Finding]:
    """`has_birth` says that ``nonfinite`` has named a birthplace, which beats a first sighting."""
    columns = [(t, name, column) for t in tables if t.run is run for name, column in t.columns.items()]
    plain = [one for one in columns if one[0].feature == "stats"]
    rounded = [one for one in columns if one[0].feature == "quant_stats"]
    found = [
        None if has_birth else _first_nonfinite(plain, names),
        _worst_loss(rounded, names, "underflows%"),
        _worst_loss(rounded, names, "overflows%"),
        _largest(plain, names),
        _growth(plain, names),
    ]
    return [finding for finding in found if finding is not None]


_Columns = list[tuple[Table, str, Column]]


def _first_nonfinite(columns: _Columns, names: Names) -> Finding | None:
    def sightings(kind: str, stats: Iterable[str]) -> list[_Place]:
        return [
            _Place(table, name, point)
            for table, name, column in columns
            if name in stats
            for point in column.onsets.get(kind, ())
        ]

    def when(place: _Place) -> tuple[int, ...]:
        step, operator, tensor = int(place.point["step"]), int(place.point["operator"]), place.table.tensor
        if tensor in _FORWARD:
            return step, 0, operator, _FORWARD.index(tensor)
        return step, 1, -operator, tensor != "gradient"

    # The mean of both infinities is NaN, and so is the std of one element: neither proves a NaN.
    sums = (*_MAGNITUDES, "l1_norm", "l2_norm")
    nans = sightings("nan", sums) + sightings("positive", ["nan_count"])
    others = sightings("inf", (*sums, "mean")) + sightings("positive", ["inf_count"])
    others += sightings("nan", ["mean"])
    if not nans and not others:
        return None
    first = min(nans or others, key=when)
    start = (
        f"{'NaN' if nans else 'A value that is not finite'} first shows at step {first.point['step']}, in "
    )
    advice = "It may be born in an operator or step without statistics. optap nan finds out where."
    if nans:
        return first.finding("fault", "First NaN", start, *first.words(names), ".", advice=advice)
    advice = "A mask of -inf is harmless. optap nan tells that from an overflow."
    return first.finding("warning", "Not finite", start, *first.words(names), ".", advice=advice)


def _peaks(columns: Iterable[tuple[Table, str, Column]]) -> Iterator[_Place]:
    """The largest finite magnitude of each column. Thinning keeps it."""
    for table, name, column in columns:
        sizes = _sizes(column)
        if sizes.any():
            yield _Place(table, name, column.points[sizes.argmax()])


def _sizes(column: Column) -> NDArray[np.float64]:
    """The magnitudes, with 0 for those that are not finite or are a mask's."""
    sizes = np.abs(column.points["value"])
    is_mask = np.isin(sizes, _MASKS) | ((sizes > 3.38e38) & (sizes < 3.41e38))
    return np.where(np.isfinite(sizes) & ~is_mask, sizes, 0)


def _percent(value: float) -> str:
    """Nearly all is not all."""
    return f"{math.floor(100 * value) / 100:g}%" if value > 99 else f"{figure(value)}%"


def _worst_loss(columns: _Columns, names: Names, stat: str) -> Finding | None:
    peaks = list(_peaks(one for one in columns if one[1].endswith(stat)))
    if not peaks:
        return None
    worst, *rest = sorted(peaks, key=lambda place: -place.value)
    format, others = _format_of(worst), dict[str, float]()
    for place in rest:
        others.setdefault(_format_of(place), place.value)
    listed = [f"{_percent(value)} in {name}" for name, value in others.items() if name and name != format]
    is_under = stat == "underflows%"
    advice = "Try finer scales or a wider format there. optap tune tells whether it harms the output."
    is_much = worst.value >= _MUCH_LOST[stat]
    return worst.finding(
        "warning" if is_much else "note",
        "Worst underflow" if is_under else "Worst overflow",
        f"{f'In {format}, ' if format else ''}{_percent(worst.value)} of ",
        *worst.words(names),
        f" {'rounds to zero' if is_under else 'is clipped'} at step {worst.point['step']}.",
        f" In other formats, the worst is {', '.join(listed[:4])}." if listed else "",
        advice=advice * is_much,
    )


def _format_of(place: _Place) -> str:
    if tried := place.name.rpartition(".")[0]:
        return tried
    if in_use := place.table.texts.get(int(place.point["operator"]), {}).get("format"):
        return str(in_use[2])
    entries, entry = place.table.run.entries, place.table.entry
    spec = entries[entry].get("default_format") if isinstance(entry, int) and entry < len(entries) else None
    return str((spec.get("name") if isinstance(spec, dict) else spec) or "")


def _largest(columns: _Columns, names: Names) -> Finding | None:
    columns = [one for one in columns if one[1] in _MAGNITUDES]
    top = max(_peaks(columns), key=lambda place: (abs(place.value), place.name == "amax"), default=None)
    if top is None:
        return None
    size = abs(top.value)
    room = f" That is {size / _FP16_LARGEST:.0%} of fp16's largest number." * (size > _FP16_LARGEST / 10)
    if size > _FP16_LARGEST:
        room = f" That is beyond fp16, which ends at {_FP16_LARGEST:,}."
    is_beaten = any((np.abs(column.points["value"]) > size).any() for _, _, column in columns)
    return top.finding(
        "warning" if size > _FP16_LARGEST else "note",
        "Largest value",
        f"The largest magnitude{', masks and infinities aside,' * is_beaten} is {figure(size)}, in ",
        *top.words(names),
        f" at step {top.point['step']}.{room}",
    )


def _growth(columns: _Columns, names: Names) -> Finding | None:
    best: tuple[float, Any, _Place] | None = None
    for table, name, column in columns:
        if name != "amax":
            continue
        points = column.points[_sizes(column) > 0]
        if not len(points):
            continue
        points = points[np.lexsort((points["step"], points["variant"], points["operator"]))]
        new = changes(points["operator"]) | changes(points["variant"])
        firsts = points[new][np.cumsum(new) - 1]
        with np.errstate(over="ignore"):
            ratios = points["value"] / firsts["value"]
        at = ratios.argmax()
        if ratios[at] >= (best[0] if best else _GROWTH):
            best = float(ratios[at]), firsts[at], _Place(table, name, points[at])
    if best is None:
        return None
    ratio, first, peak = best
    return peak.finding(
        "warning" if ratio >= _GROWTH**2 else "note",
        "Steepest rise",
        "The amax of ",
        *peak.words(names),
        f" rises {figure(ratio)}-fold, from {figure(first['value'])} at step {first['step']}"
        f" to {figure(peak.value)} at step {peak.point['step']}.",
    )
