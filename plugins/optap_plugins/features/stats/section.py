"""The report section for the records of ``stats``."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from optap import Finding
from optap_plugins.features.stats import magnitudes
from optap_plugins.features.stats.integers import integer_operators
from optap_plugins.features.stats.magnitudes import MAGNITUDE, op_of
from optap_plugins.features.stats.masks import FP16_LARGEST
from optap_plugins.features.stats.operators import makes_or_takes_mask
from optap_plugins.features.stats.peaks import RecordedValue, peaks
from optap_plugins.report import Column, RunData
from optap_plugins.wording import count, figure

_FORWARD = ("weight", "activation", "other", "output")
_EXTREMES = ("amax", "max", "min")
_SUMS = (*_EXTREMES, "l1_norm", "l2_norm")
_GROWTH = 10
_LARGEST_ID = 10**8  # a mask's value above this proves a tensor of floats
_RECORD_AGAIN = "Record the run again to see what lies under its masks."


@attrs.define
class StatsSection:
    """Names in the report the first NaN, the largest value and the steepest rise among the statistics."""

    derive = staticmethod(magnitudes.derive)

    _run: RunData = attrs.field(init=False)

    def open(self, run: RunData) -> None:
        self._run = run

    def findings(self) -> list[Finding]:
        numbers = _Numbers(list(self._run.columns("stats")), list(self._run.derived_columns("stats")))
        numbers.leave_out_integers()
        # Where a NaN is born says more than where it first shows.
        has_birthplace = any(
            one.feature == "nonfinite" and one.level == "fault" for one in self._run.findings
        )
        first = None if has_birthplace else _first_nonfinite(numbers)
        growth = _growth(numbers)
        has_no_curve = growth is not None and growth.statistic == MAGNITUDE
        if numbers.has_own_amax or has_no_curve:
            for column in numbers.named(MAGNITUDE):
                column.show()
        found = [first, _largest(numbers), growth, None if first or has_birthplace else _masks(numbers)]
        return [finding for finding in found if finding is not None]


@attrs.define
class _Numbers:
    """The columns of one run, recorded and derived, from which `StatsSection` makes its findings."""

    recorded: list[Column]
    derived: list[Column]
    largest_integer: float = -math.inf

    def named(self, *names: str) -> list[Column]:
        return [column for column in (*self.recorded, *self.derived) if column.name in names]

    def beside(self, column: Column, *names: str) -> list[Column]:
        """Those of these names that come from the same records as `column`."""
        return [other for other in self.named(*names) if other.source == column.source]

    @property
    def has_own_amax(self) -> bool:
        """Whether the magnitudes differ from the recorded ones, and so get a place on the page."""
        return self.largest_integer >= 0 or bool(self.named(magnitudes.MASK))

    def leave_out_integers(self) -> None:
        sizes = [abs(one.value) for one in peaks(self.named(magnitudes.INTEGER))]
        pairs = [
            (one, whole) for one in self.named(MAGNITUDE) for whole in self.beside(one, magnitudes.WHOLE)
        ]
        found: dict[Column, list[int]] = {}
        for column, operator in integer_operators(pairs):
            masks = (one.points for one in self.beside(column, magnitudes.MASK))
            if not any((one["value"][one["operator"] == operator] > _LARGEST_ID).any() for one in masks):
                found.setdefault(column, []).append(operator)
        for column, operators in found.items():
            is_integer = np.isin(column.points["operator"], operators)
            sizes.append(float(column.points["value"][is_integer].max(initial=0)))
            # A token id may also lie near the value of a mask.
            for other in self.beside(column, MAGNITUDE, magnitudes.MASK, magnitudes.HIDDEN):
                other.points = other.points[~np.isin(other.points["operator"], operators)]
        self.largest_integer = max(sizes, default=-math.inf)

    def is_lower_bound(self, one: RecordedValue) -> bool:
        return any(one.is_in(column) for column in self.beside(one.column, magnitudes.LOWER_BOUND))

    def statistic(self, one: RecordedValue, names: Sequence[str] = _EXTREMES) -> str:
        """The name of the page's curve that shows the derived value `one`."""
        if not (self.has_own_amax and one.column.name == MAGNITUDE):
            beside = [column for name in names for column in self.beside(one.column, name)]
            size = abs(one.value) if one.column.name in (MAGNITUDE, magnitudes.FINITE_END) else math.inf
            for column in beside:
                if one.is_in(column, size):
                    return column.name
            if beside:
                return beside[0].name
        return MAGNITUDE


def _when(one: RecordedValue) -> tuple[int, ...]:
    """For sorting by time: forward in call order, then backward."""
    operator, tensor = int(one.point["operator"]), one.record.get("tensor")
    if tensor in _FORWARD:
        return one.step, 0, operator, _FORWARD.index(tensor)
    return one.step, 1, -operator, tensor != "gradient"


def _onsets(condition: str, columns: Iterable[Column]) -> list[RecordedValue]:
    return [RecordedValue(column, point) for column in columns for point in column.onset(condition)]


def _first_nonfinite(numbers: _Numbers) -> Finding | None:
    # The mean of both infinities is NaN, and so is the std of one element: neither proves a NaN.
    nans = _onsets("nan", numbers.named(*_SUMS, MAGNITUDE)) + _onsets("positive", numbers.named("nan_count"))
    others = _onsets("positive", numbers.named(magnitudes.INFINITY)) + _onsets("nan", numbers.named("mean"))
    if not (found := nans or others + _sudden_masks(numbers)):
        return None
    first = min(found, key=_when)
    where = f"first shows at step {first.step}, in {first.words}."
    is_recorded = first.column in numbers.recorded
    statistic = first.column.name if is_recorded else numbers.statistic(first, (*_SUMS, "mean", "inf_count"))
    if nans:
        advice = "It may be born in an operator or step without statistics. optap nan finds out where."
        finding = first.finding("first_nan", f"NaN {where}", "fault", title="First NaN", advice=advice)
    else:
        advice = "optap nan finds out where it is born, and whether it is an overflow or meant to be there."
        finding = first.finding("not_finite", f"A value that is not finite {where}", "warning", advice=advice)
    return attrs.evolve(finding, statistic=statistic)


def _firsts(column: Column, points: Any) -> list[RecordedValue]:
    """The earliest of `points` for each operator."""
    points = points[np.argsort(points["step"], kind="stable")]
    return [RecordedValue(column, points[at]) for at in np.unique(points["operator"], return_index=True)[1]]


def _infinite_masks(numbers: _Numbers) -> list[RecordedValue]:
    columns = numbers.named(magnitudes.MASK)
    return [
        one for column in columns for one in _firsts(column, column.points[np.isinf(column.points["value"])])
    ]


def _sudden_masks(numbers: _Numbers) -> list[RecordedValue]:
    """The -inf in tensors that began without a mask, as an overflow does.

    So does a mask for padding, but then the result of a fill or the input of a softmax shows the same.
    """
    began: dict[tuple[object, int], int] = {}
    masked: dict[tuple[object, int], int] = {}
    for columns, steps in ((numbers.recorded, began), (numbers.named(magnitudes.MASK), masked)):
        for column in columns if numbers.named(magnitudes.MASK) else ():
            for one in _firsts(column, column.points):
                key = column.source, int(one.point["operator"])
                steps[key] = min(one.step, steps.get(key, one.step))
    sudden = [
        one
        for one in _infinite_masks(numbers)
        if masked[key := (one.column.source, int(one.point["operator"]))] > began.get(key, math.inf)
    ]
    is_meant = any(makes_or_takes_mask(op_of(one.record), one.record.get("tensor", "")) for one in sudden)
    return [] if is_meant else sudden


def _masks(numbers: _Numbers) -> Finding | None:
    """Statistics cannot prove that an infinity is a mask's, so the page says that it takes it for one."""
    if not (found := _infinite_masks(numbers)):
        return None
    first = min(found, key=_when)
    others = f" and {count(len(found) - 1, 'more tensor')}" * (len(found) > 1)
    finding = first.finding(
        "masks",
        f"The infinity in {first.words}{others} is taken for a mask, and left aside.",
        "note",
        advice="If the model has no mask there, optap nan finds out where it comes from.",
    )
    return attrs.evolve(finding, statistic=numbers.statistic(first, (*_SUMS, "mean", "inf_count")))


def _largest(numbers: _Numbers) -> Finding | None:
    candidates = list(peaks(numbers.named(MAGNITUDE, magnitudes.FINITE_END)))
    hidden = [one for column in numbers.named(magnitudes.HIDDEN) for one in _firsts(column, column.points)]
    advice = f"In {count(len(hidden), 'tensor')}, a mask hides all else. {_RECORD_AGAIN}" if hidden else None
    if not candidates:
        return Finding("hidden_by_masks", advice, level="note") if advice else None
    # One tensor is the output of an operator and the input of the next: name the one that made it.
    top = min(candidates, key=lambda one: (-one.value, _when(one)))
    size = top.value
    room = f" That is {size / FP16_LARGEST:.0%} of fp16's largest number." * (size > FP16_LARGEST / 10)
    if size > FP16_LARGEST:
        room = f" That is beyond fp16, which ends at {FP16_LARGEST:,}."
    is_beaten = any((one.points["value"] > size).any() for one in numbers.named(MAGNITUDE, magnitudes.MASK))
    aside = ["integers"] * (numbers.largest_integer > size) + ["masks and infinities"] * is_beaten
    proviso = f", {', '.join(aside)} aside," if aside else ""
    is_bound = numbers.is_lower_bound(top)
    finding = top.finding(
        "largest_value",
        f"The largest magnitude{proviso} is {'at least ' * is_bound}"
        f"{figure(size)}, in {top.words} at step {top.step}.{room}",
        "warning" if size > FP16_LARGEST else "note",
        advice=advice,
    )
    return attrs.evolve(finding, statistic=numbers.statistic(top))


def _growth(numbers: _Numbers) -> Finding | None:
    """The amax that grows most against the first one above zero of its operator and variant."""
    rises: list[tuple[float, RecordedValue, RecordedValue]] = []
    for column in numbers.named(MAGNITUDE):
        # One extreme alone is no amax: it may well begin near zero.
        if {one.name for one in numbers.beside(column, *_EXTREMES)} in ({"min"}, {"max"}):
            continue
        sizes = column.points["value"]
        if not len(points := column.points[(sizes > 0) & (sizes < math.inf)]):
            continue
        points = points[np.lexsort((points["step"], points["variant"], points["operator"]))]
        is_first = (np.diff(points["operator"], prepend=-1) != 0) | (
            np.diff(points["variant"], prepend=-1) != 0
        )
        firsts = points[is_first][np.cumsum(is_first) - 1]
        with np.errstate(over="ignore"):
            ratios = points["value"] / firsts["value"]
        if ratios[at := ratios.argmax()] >= _GROWTH:
            rises.append((ratios[at], RecordedValue(column, firsts[at]), RecordedValue(column, points[at])))
    if not rises:
        return None
    ratio, first, peak = min(rises, key=lambda rise: (-rise[0], _when(rise[2])))
    is_masked = any(peak.is_in(column) for column in numbers.beside(peak.column, magnitudes.MASK))
    about = "about " * (numbers.is_lower_bound(first) or numbers.is_lower_bound(peak))
    finding = peak.finding(
        "steepest_rise",
        f"The amax of {peak.words}{', its mask aside,' * is_masked} rises {about}{figure(ratio)}-fold, "
        f"from {figure(first.value)} at step {first.step} to {figure(peak.value)} at step {peak.step}.",
        "warning" if ratio >= _GROWTH**2 else "note",
    )
    return attrs.evolve(finding, statistic=numbers.statistic(peak, ["amax"]))
