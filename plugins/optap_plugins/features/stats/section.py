"""The report section for the records of ``stats``."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from optap import Finding
from optap_plugins.features.stats.peaks import FP16_LARGEST, RecordedValue, magnitudes, peaks
from optap_plugins.report import Column, RunData
from optap_plugins.wording import figure

_FORWARD = ("weight", "activation", "other", "output")
_MAGNITUDES = ("amax", "max", "min")
_GROWTH = 10


@attrs.define
class StatsSection:
    """Names in the report the first NaN, the largest value and the steepest rise among the statistics."""

    _run: RunData = attrs.field(init=False)

    def open(self, run: RunData) -> None:
        self._run = run

    def findings(self) -> list[Finding]:
        columns = list(self._run.columns("stats"))
        # Where a NaN is born says more than where it first shows.
        has_birthplace = any(
            one.feature == "nonfinite" and one.level == "fault" for one in self._run.findings
        )
        found = [None if has_birthplace else _first_nonfinite(columns), _largest(columns), _growth(columns)]
        return [finding for finding in found if finding is not None]


def _first_nonfinite(columns: Sequence[Column]) -> Finding | None:
    def onsets(condition: str, names: Iterable[str]) -> list[RecordedValue]:
        named = (column for column in columns if column.name in names)
        return [RecordedValue(column, point) for column in named for point in column.onset(condition)]

    def when(one: RecordedValue) -> tuple[int, ...]:
        operator, tensor = int(one.point["operator"]), one.record.get("tensor")
        if tensor in _FORWARD:
            return one.step, 0, operator, _FORWARD.index(tensor)
        return one.step, 1, -operator, tensor != "gradient"

    # The mean of both infinities is NaN, and so is the std of one element: neither proves a NaN.
    sums = (*_MAGNITUDES, "l1_norm", "l2_norm")
    nans = onsets("nan", sums) + onsets("positive", ["nan_count"])
    others = onsets("inf", (*sums, "mean")) + onsets("positive", ["inf_count"]) + onsets("nan", ["mean"])
    if not nans and not others:
        return None
    first = min(nans or others, key=when)
    where = f"first shows at step {first.step}, in {first.words}."
    if nans:
        advice = "It may be born in an operator or step without statistics. optap nan finds out where."
        return first.finding("first_nan", f"NaN {where}", "fault", title="First NaN", advice=advice)
    advice = "A mask of -inf is harmless. optap nan tells that from an overflow."
    return first.finding("not_finite", f"A value that is not finite {where}", "warning", advice=advice)


def _largest(columns: Sequence[Column]) -> Finding | None:
    columns = [column for column in columns if column.name in _MAGNITUDES]
    top = max(peaks(columns), key=lambda one: (abs(one.value), one.column.name == "amax"), default=None)
    if top is None:
        return None
    size = abs(top.value)
    room = f" That is {size / FP16_LARGEST:.0%} of fp16's largest number." * (size > FP16_LARGEST / 10)
    if size > FP16_LARGEST:
        room = f" That is beyond fp16, which ends at {FP16_LARGEST:,}."
    is_beaten = any((np.abs(column.points["value"]) > size).any() for column in columns)
    return top.finding(
        "largest_value",
        f"The largest magnitude{', masks and infinities aside,' * is_beaten} is {figure(size)}, "
        f"in {top.words} at step {top.step}.{room}",
        "warning" if size > FP16_LARGEST else "note",
    )


def _growth(columns: Sequence[Column]) -> Finding | None:
    """The amax that grows most against the first one above zero of its operator and variant."""
    best: tuple[float, Any, RecordedValue] | None = None
    for column in columns:
        if column.name != "amax" or not len(points := column.points[magnitudes(column) > 0]):
            continue
        points = points[np.lexsort((points["step"], points["variant"], points["operator"]))]
        is_first = (np.diff(points["operator"], prepend=-1) != 0) | (
            np.diff(points["variant"], prepend=-1) != 0
        )
        firsts = points[is_first][np.cumsum(is_first) - 1]
        with np.errstate(over="ignore"):
            ratios = points["value"] / firsts["value"]
        at = ratios.argmax()
        if ratios[at] >= (best[0] if best else _GROWTH):
            best = float(ratios[at]), firsts[at], RecordedValue(column, points[at])
    if best is None:
        return None
    ratio, first, peak = best
    return peak.finding(
        "steepest_rise",
        f"The amax of {peak.words} rises {figure(ratio)}-fold, from {figure(first['value'])} "
        f"at step {first['step']} to {figure(peak.value)} at step {peak.step}.",
        "warning" if ratio >= _GROWTH**2 else "note",
    )
