"""The report section for the records of ``tune``."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from optap import Finding
from optap_plugins.analysis.tuning.findings import conclusion, verdict_words
from optap_plugins.analysis.tuning.plan import CONFIG_FILE
from optap_plugins.analysis.tuning.plan_data import CurvePoint, metric_words, narrowest_words
from optap_plugins.findings import UNKNOWN_FORM
from optap_plugins.report import Bar, Chart, Operator, OperatorNote, RunData, Section, Series, Table, Text
from optap_plugins.wording import count, figure, optional_number

_MOST_POINTS = 20_000


class _Ranked(NamedTuple):
    """What `TuneSection` keeps of one operator of the ranking."""

    address: str
    source: str | None
    score: float | None
    format: str | None
    method: str
    why: str

    @property
    def operator(self) -> Operator:
        return Operator(self.address, source=self.source)


class _Summary(NamedTuple):
    """What `TuneSection` keeps of the verdict's record, under that record's names."""

    verdict: str
    metric: str
    score_metric: str
    formats: list[str]
    budget: float | None
    holdout: float | None
    bits: float | None
    met: bool | None
    holdout_met: bool | None
    target: str | None


@attrs.define
class TuneSection:
    """Shows a precision plan in the report: the operators to keep, the ranking, and quality against cost."""

    hides_records = True

    _run: RunData = attrs.field(init=False)
    _ranking: list[_Ranked] = attrs.field(init=False, factory=list)
    _curve: list[CurvePoint] = attrs.field(init=False, factory=list)
    _summary: _Summary | None = attrs.field(init=False, default=None)

    def open(self, run: RunData) -> None:
        self._run = run

    def add(self, record: Mapping[str, Any]) -> bool:
        try:
            values = record["values"]
            if values["kind"] == "verdict":
                self._summary = _read_summary(values)
            elif values["kind"] == "curve":
                figures = {name: optional_number(values[name]) for name in ("bits", "estimate", "measured")}
                self._curve.append(CurvePoint(kept=int(values["kept"]), chosen=values["chosen"], **figures))
            else:
                self._ranking.append(_read_ranked(record["address"], values))
        except UNKNOWN_FORM:
            return False
        return True

    def findings(self) -> list[Finding]:
        if self._summary is None:
            return []
        finding = conclusion(self._summary._asdict(), [one._asdict() for one in self._ranking])
        advice = f"{self._run.name}/{CONFIG_FILE} is the config that does it."
        if self._summary.target:
            advice = f"`optap tune MODEL --plan {self._run.name} --export FILE` writes the quantized model."
        if self._summary.holdout is None:
            advice += " To test it, tune with more batches, and hold some out: --holdout, or holdout=."
        return [attrs.evolve(finding, advice=advice) if self._summary.met else finding]

    def section(self) -> Section | None:
        if (summary := self._summary) is None:
            return None
        notes = [
            OperatorNote(one.operator, _describe(one, rank, summary), one.score)
            for rank, one in enumerate(self._ranking[:_MOST_POINTS], start=1)
        ]
        table, chart = _table(self._ranking, summary), _chart(self._curve[:_MOST_POINTS], summary)
        blocks: list[Text | Table | Chart] = [Text(verdict_words(summary._asdict())), table, chart]
        return Section("Precision plan", blocks, notes=notes, column="harm")


def _read_summary(values: Mapping[str, Any]) -> _Summary:
    return _Summary(
        verdict=str(values["verdict"]),
        metric=metric_words(str(values["metric"])),
        score_metric=metric_words(str(values["score_metric"])),
        formats=[str(values["formats"][0]), *map(str, values["formats"][1:])],
        budget=optional_number(values["budget"]),
        holdout=optional_number(values["holdout"]),
        bits=optional_number(values.get("bits")),
        met=values["met"],
        holdout_met=values["holdout_met"],
        target=str(values["target"]) if values.get("target") else None,
    )


def _read_ranked(address: object, values: Mapping[str, Any]) -> _Ranked:
    return _Ranked(
        address=str(address),
        source=values.get("source"),
        score=optional_number(values["score"]),
        format=None if values["format"] is None else str(values["format"]),
        method=str(values["method"]),
        why=str(values["why"]),
    )


def _describe(one: _Ranked, rank: int, summary: _Summary) -> str:
    plan = f"gets {one.format}" if one.format else "kept"
    narrowest = narrowest_words(summary.formats, summary.target)
    score = f"{one.method} {summary.score_metric} {figure(one.score)} in {narrowest}"
    return f"{plan}. Number {rank} by harm: {score} ({one.why})."


def _table(ranking: Sequence[_Ranked], summary: _Summary) -> Table:
    top = max((one.score for one in ranking if one.score and 0 < one.score < math.inf), default=1)
    rows: list[list[Any]] = []
    for rank, one in enumerate(ranking, start=1):
        bar = Bar((one.score or 0) / top, f"{'~' if one.method == 'estimated' else ''}{figure(one.score)}")
        rows.append([rank, one.operator, one.format or "keep", bar, one.why])
    return Table(
        [
            "#",
            "operator",
            "plan",
            f"{summary.score_metric} in {narrowest_words(summary.formats, summary.target)}",
            "why",
        ],
        rows,
        levels=["fine" if one.format is None else None for one in ranking],
        caption=f"{count(len(ranking), 'operator')}, {sum(one.format is None for one in ranking):,} kept. "
        "A score is for rounding that operator alone; ~ marks an estimate.",
    )


def _cost_words(curve: Sequence[CurvePoint]) -> str:
    costs = [point.bits for point in curve if point.bits is not None]
    if not (chosen := next((point.bits for point in curve if point.chosen), None)):
        return ""
    return f"The plan takes {chosen:.2f} bits for each element, and the cheapest choice {min(costs):.2f}."


def _chart(curve: Sequence[CurvePoint], summary: _Summary) -> Chart:
    kept = [point.kept for point in curve]  # with smoothing, they come in the order of their bits
    by_bits = (len(summary.formats) > 1 or bool(summary.target) or kept != sorted(kept)) and all(
        point.bits is not None for point in curve
    )
    costs = [point.bits or 0 if by_bits else point.kept for point in curve]
    # Pruning tries several choices of one cost. The line follows the best of them.
    best: dict[float, tuple[float, int]] = {}
    for place, (cost, point) in enumerate(zip(costs, curve, strict=True)):
        if point.estimate is not None and 0 < point.estimate < best.get(cost, (math.inf,))[0]:
            best[cost] = point.estimate, place
    estimates = {place: estimate for estimate, place in best.values()}
    series = [
        Series("estimate", [estimates.get(place) for place in range(len(curve))], "line", "muted"),
        Series("measured", [point.measured for point in curve], "points", 0),
        Series("the plan", [point.measured if point.chosen else None for point in curve], "stars", "fine"),
        Series("held out", [summary.holdout if point.chosen else None for point in curve], "diamonds", 1),
    ]
    budget = [Series("budget", summary.budget, colour="fault")] if summary.budget else []
    return Chart(
        x=costs,
        series=[*budget, *series],
        title="Quality against cost",
        x_title="mean bits for each element" if by_bits else "operators kept",
        y_title=summary.metric,
        # Most of the gain lies in the first few operators, so the axis gives them room.
        x_scale="linear" if by_bits else "counts",
        y_scale="log",
        tooltips=[f"{one.kept} kept" + (f", {figure(one.bits)} bits" if one.bits else "") for one in curve],
        caption=_cost_words(curve),
        beside=True,
    )
