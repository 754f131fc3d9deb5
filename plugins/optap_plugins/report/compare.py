"""The records of ``compare``."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from optap_plugins.report.findings import Finding, Level, Mention, Names, count, figure, optional_number
from optap_plugins.report.runs import Run
from optap_plugins.report.tables import Row

_MOST_POINTS = 6_000
_MOST_ROWS = 12


class _Call(NamedTuple):
    place: int
    operator: int
    variant: int
    phase: str
    status: str
    own: float | None
    error: float | None
    explained: float | None
    detail: str


class _Verdict(NamedTuple):
    summary: str
    sides: str
    is_ok: bool
    culprit: tuple[int, str, str, str] | None
    """The operator, when it ran, what is wrong, and the advice."""
    notes: list[str]


def _relative(distance: Any) -> float | None:
    return None if distance is None else optional_number(distance["rel_l2"])


def _size(value: float | None) -> float:
    return -1 if value is None else math.inf if math.isnan(value) else value


@attrs.define
class Compare:
    run: Run
    names: Names
    _calls: list[_Call] = attrs.Factory(list)
    _verdict: _Verdict | None = None

    def add(self, row: Row) -> None:
        values = row.values
        if values["kind"] == "verdict":
            self._verdict = self._read_verdict(values)
            return
        phase, status = sys.intern(values["phase"]), sys.intern(values["status"])
        errors = _relative(values["own"]), _relative(values["error"]), optional_number(values["explained"])
        detail = str(values.get("detail") or "")
        self._calls.append(_Call(len(self._calls), row.operator, row.variant, phase, status, *errors, detail))
        self.names.operators.note_source(self.run, row.operator, values.get("source"))

    def _read_verdict(self, values: dict[str, Any]) -> _Verdict:
        culprit = None
        if found := values["finding"]:
            when = [f"visit {found['visit']}"] * bool(found["visit"])
            when += ["backward"] * (found["phase"] == "backward")
            what = str(found["detail"] or "")
            own, explained = _relative(found["own"]), optional_number(found["explained"])
            if own and explained and own > explained:
                what += f" Its own error is {figure(own)}, where rounding explains {figure(explained)}."
            operator = self.names.operators.number(self.run, None, found["address"])
            culprit = operator, f" ({', '.join(when)})" if when else "", what, str(found["advice"] or "")
        notes = [
            f"The result {name} has a relative L2 error of {figure(_relative(error))}."
            if error
            else f"The result {name} has another shape."
            for name, error in list(dict(values["outputs"]).items())[:5]
        ]
        for side in ("reference", "candidate"):
            if alone := [str(call["address"]) for call in values[f"only_{side}"]]:
                more = f" and {len(alone) - 3:,} more" if len(alone) > 3 else ""
                notes.append(f"Only in the {side}: {', '.join(alone[:3])}{more}.")
        sides = f"Reference: {values['reference']}. Candidate: {values['candidate']}."
        notes += map(str, values["notes"])
        return _Verdict(str(values["summary"]), sides, bool(values["ok"]), culprit, notes)

    def findings(self) -> list[Finding]:
        verdict = self._verdict
        if verdict is None:
            words = f"This comparison has {count(len(self._calls), 'row')} and no verdict: it was cut short."
            return [Finding("warning", "No verdict", self.run, (words,))] if self._calls else []
        if verdict.culprit is None:
            level: Level = "fine" if verdict.is_ok else "warning"
            return [Finding(level, "Comparison", self.run, (verdict.summary, " ", verdict.sides))]
        operator, when, what, advice = verdict.culprit
        others = sum(call.status == "suspect" for call in self._calls) - 1
        parts: tuple[str | Mention, ...] = (
            "The candidate departs from the reference at ",
            self.names.mention(operator),
            f"{when}. {what}",
            f" Also suspect: {count(others, 'other call')}." if others > 0 else "",
        )
        return [Finding("fault", "Culprit", self.run, parts, advice)]

    def section(self) -> dict[str, Any] | None:
        if not self._calls:
            return None
        suspects = [call for call in self._calls if call.status == "suspect"]
        largest = sorted((call for call in self._calls if call.own), key=lambda call: -_size(call.own))
        rows = [
            {**call._asdict(), "operator": self.names.mention(call.operator)}
            | {"aside": self.names.aside(call.variant)}
            for call in (suspects or largest)[:_MOST_ROWS]
        ]
        shown = _thinned(self._calls)
        culprit = self._verdict.culprit[0] if self._verdict and self._verdict.culprit else None
        return {
            "kind": "compare",
            "verdict": self._verdict,
            "rows": rows,
            "suspects": len(suspects),
            "total": len(self._calls),
            "shown": len(shown),
            "chart": {"calls": [call._asdict() for call in shown], "culprit": culprit},
        }


def _thinned(calls: Sequence[_Call]) -> list[_Call]:
    """Of each stretch: the largest own error, the largest accumulated one, and the first suspect."""
    if len(calls) <= _MOST_POINTS:
        return list(calls)
    width, kept = math.ceil(3 * len(calls) / _MOST_POINTS), set[int]()
    for start in range(0, len(calls), width):
        stretch = calls[start : start + width]
        kept.add(max(stretch, key=lambda call: _size(call.own)).place)
        kept.add(max(stretch, key=lambda call: _size(call.error)).place)
        kept.add(max(stretch, key=lambda call: call.status == "suspect").place)
    return [calls[place] for place in sorted(kept)]
