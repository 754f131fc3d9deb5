"""The report section for the records of ``compare``."""

import math
import statistics
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from optap import Finding
from optap_plugins.analysis.comparison.findings import conclusion, relative_error, repair_words, sides
from optap_plugins.findings import UNKNOWN_FORM
from optap_plugins.report import Bar, Chart, Mark, Operator, OperatorNote, Section, Series, Table, Text
from optap_plugins.wording import count, figure, optional_number, variant_suffix

_MOST_POINTS = 6_000
_MOST_ROWS = 12
_LONGEST_LABEL = 60
_MOST_MARKED, _MARKED_SHARE = 3, 0.05
_CAPTION = (
    "The own error is an operator's alone, on the candidate's inputs. The accumulated error includes all "
    "before it. Errors of zero, or far below the rest, are not drawn."
)


class _Call(NamedTuple):
    """What `CompareSection` keeps of one row of a comparison."""

    place: int
    operator: Operator
    variant: str
    phase: str
    status: str
    own: float | None
    error: float | None
    explained: float | None
    detail: str
    key: tuple[object, ...]
    """What `_key` gives for its row."""
    share: float

    @property
    def is_suspect(self) -> bool:
        return self.status == "suspect"

    @property
    def remark(self) -> str:
        share = f" Share of the error: {_percent(self.share)}." * bool(self.share)
        if self.status == "ok":
            return share
        return f"{share} {'Suspect' if self.is_suspect else 'Not checked'}: {self.detail}"


@attrs.define
class CompareSection:
    """Shows a comparison in the report: the culprit, and the error of each call along the model."""

    hides_records = True

    _calls: list[_Call] = attrs.field(init=False, factory=list)
    _verdict: Mapping[str, Any] | None = attrs.field(init=False, default=None)
    _summary: str = attrs.field(init=False, default="")
    _grounds: str = attrs.field(init=False, default="")
    _shares: list[tuple[str, float]] = attrs.field(init=False, factory=list)

    def add(self, record: Mapping[str, Any]) -> bool:
        try:
            if (values := record["values"])["kind"] == "verdict":
                conclusion(values, 0)  # raises for a verdict of another form
                shares = [(str(address), float(share)) for address, share in values.get("shares") or ()]
                self._summary, self._grounds = _summary(values), _grounds(values)
                self._verdict, self._shares = values, shares
            else:
                self._calls.append(_read_call(record, len(self._calls)))
        except UNKNOWN_FORM:
            return False
        return True

    def findings(self) -> list[Finding]:
        if self._verdict is not None:
            return [conclusion(self._verdict, sum(call.is_suspect for call in self._calls))]
        message = f"This comparison has {count(len(self._calls), 'row')} and no verdict: it was cut short."
        return [Finding("no_verdict", message)] if self._calls else []

    def section(self) -> Section | None:
        if not self._calls:
            return None
        row = self._verdict and self._verdict["finding"]
        key = _key(row["address"], row["visit"], row) if row else None
        culprit = next((call for call in self._calls if call.key == key), None)
        shown = _thinned(self._calls, [*filter(None, [culprit]), *_largest_shares(self._calls)])
        caption = _CAPTION
        if len(shown) < len(self._calls):
            caption += f" Of {count(len(self._calls), 'call')}, the worst of each stretch are shown."
        blocks: list[Text | Table | Chart] = [Text(text) for text in (self._summary, self._grounds) if text]
        blocks.append(_chart(shown, culprit, caption))
        if (table := _table(self._calls, culprit)).rows:
            blocks.append(table)
        if self._shares:
            blocks.append(_shares_table(self._shares, self._calls, culprit))
        return Section("Comparison", blocks, notes=_notes(shown), column="own error")


def _read_call(record: Mapping[str, Any], place: int) -> _Call:
    values = record["values"]
    return _Call(
        place,
        Operator(sys.intern(record["address"]), record.get("model"), values.get("source")),
        variant_suffix(record) + f" in forward pass {values.get('forward')}" * bool(values.get("forward")),
        sys.intern(values["phase"]),
        sys.intern(values["status"]),
        relative_error(values["own"]),
        relative_error(values["error"]),
        optional_number(values["explained"]),
        str(values.get("detail") or ""),
        _key(record["address"], record.get("visit"), values),
        float(values.get("share") or 0),
    )


def _key(address: object, visit: object, row: Mapping[str, Any]) -> tuple[object, ...]:
    """What tells a row from the others: an operator has one for each visit, phase and forward pass."""
    return address, visit or 0, row["phase"], row.get("forward") or 0


def _grounds(verdict: Mapping[str, Any]) -> str:
    """Why the culprit is blamed, if the chart does not show it above what rounding explains."""
    if not (row := verdict["finding"]):
        return ""
    own, explained = relative_error(row["own"]), optional_number(row["explained"])
    if own is not None and not own <= (explained or 0):  # NaN is above any line
        return ""
    sentences = ["The chart has no own error for the culprit. It is blamed on other grounds:"]
    if own:
        sentences = [
            f"The culprit's own error of {figure(own)} lies under the line of {figure(explained)} that "
            "rounding explains. It is blamed on other grounds than the size of that error:"
        ]
    sentences.append(str(row["detail"] or ""))
    if own and row.get("reason") in ("kernel", "runtime") and (largest := row["own"].get("max_abs")):
        sentences.append(
            f"That error is of the whole tensor. Single elements are off by up to {figure(largest)}."
        )
    return " ".join(filter(None, [*sentences, repair_words(verdict)]))


def _summary(verdict: Mapping[str, Any]) -> str:
    """The two sides, the error of the results, and what could not be paired."""
    sentences = [sides(verdict)]
    for name, error in list(dict(verdict["outputs"]).items())[:5]:
        has = f"a relative L2 error of {figure(relative_error(error))}" if error else "another shape"
        sentences.append(f"The result {name} has {has}.")
    if gradients := {str(name): float(error) for name, error in (verdict.get("gradients") or {}).items()}:
        furthest = max(gradients, key=lambda name: _size(gradients[name]))
        error = figure(gradients[furthest])
        sentences.append(f"Of {count(len(gradients), 'gradient')}, {furthest} is furthest off, by {error}.")
    for side in ("reference", "candidate"):
        if alone := [str(call["address"]) for call in verdict[f"only_{side}"]]:
            more = f" and {len(alone) - 3:,} more" if len(alone) > 3 else ""
            sentences.append(f"Only in the {side}: {', '.join(alone[:3])}{more}.")
    return " ".join([*sentences, *map(str, verdict["notes"])])


def _size(error: float | None) -> float:
    """For sorting: NaN is the largest error, and a missing one the smallest."""
    return -1 if error is None else math.inf if math.isnan(error) else error


def _largest_shares(calls: Sequence[_Call]) -> list[_Call]:
    large = [call for call in calls if call.share >= _MARKED_SHARE]
    return sorted(large, key=lambda call: -call.share)[:_MOST_MARKED]


def _percent(share: float) -> str:
    """Neither a small share nor nearly all is rounded to the end of the scale."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def _shares_table(
    shares: Sequence[tuple[str, float]], calls: Sequence[_Call], culprit: _Call | None
) -> Table:
    operators = {call.operator.address: call.operator for call in calls}
    shown, rest = shares[:_MOST_ROWS], shares[_MOST_ROWS:]
    others = f" The {count(len(rest), 'other')} have {_percent(sum(share for _, share in rest))} together."
    return Table(
        ["share of the error", "operator"],
        [[Bar(share, _percent(share)), operators.get(name, Operator(name))] for name, share in shown],
        levels=["fault" if culprit and name == culprit.operator.address else None for name, _ in shown],
        caption="A share covers all calls of an operator. It is an estimate, unless a repair measured it."
        f"{others * bool(rest)}",
    )


def _thinned(calls: Sequence[_Call], marked: Sequence[_Call]) -> list[_Call]:
    """Keep the `marked`, and of each stretch the largest own and accumulated errors and the first suspect."""
    if len(calls) <= _MOST_POINTS:
        return list(calls)
    width, kept = math.ceil(3 * len(calls) / _MOST_POINTS), {call.place for call in marked}
    for start in range(0, len(calls), width):
        stretch = calls[start : start + width]
        kept.add(max(stretch, key=lambda call: _size(call.own)).place)
        kept.add(max(stretch, key=lambda call: _size(call.error)).place)
        kept.add(max(stretch, key=lambda call: call.is_suspect).place)
    return [calls[place] for place in sorted(kept)]


def _chart(calls: Sequence[_Call], culprit: _Call | None, caption: str) -> Chart:
    marks = []
    if culprit is not None:
        address = str(culprit.operator.address)
        label = address if len(address) <= _LONGEST_LABEL else f"…{address[1 - _LONGEST_LABEL :]}"
        marks.append(Mark(culprit.place, f"culprit: {label}", "fault"))
        if _size(culprit.own) <= (culprit.explained or 0) and culprit.detail:
            marks.append(Mark(culprit.place, textwrap.shorten(culprit.detail, 90, placeholder=" …"), "fault"))
    marks += [Mark(call.place, f"{_percent(call.share)} of the error") for call in _largest_shares(calls)]
    if backward := next((call for call in calls if call.phase == "backward"), None):
        marks.append(Mark(backward.place, "backward"))
    explained = [call.explained if call.own and _is_drawn(call.explained) else None for call in calls]
    return Chart(
        x=[call.place for call in calls],
        series=[
            Series("accumulated error", [call.error for call in calls], "line", 1),
            Series("own error", [call.own for call in calls], "points", 0),
            Series("most that rounding explains", explained, "dashes", "muted"),
            Series("suspect", [call.own if call.is_suspect else None for call in calls], "rings", "fault"),
        ],
        x_title="operator calls, in order",
        y_title="relative L2 error",
        x_scale="modules",
        y_scale="log",
        y_min=_lowest_in_view(calls),
        operators=[call.operator for call in calls],
        tooltips=[f"{call.phase}{call.variant}.{call.remark}" for call in calls],
        marks=marks,
        caption=caption,
    )


def _is_drawn(error: float | None) -> bool:
    return error is not None and 0 < error < math.inf


def _lowest_in_view(calls: Sequence[_Call]) -> float | None:
    """The own errors of wider types lie many decades lower, and would squeeze the rest into a strip."""
    accumulated = [call.error for call in calls if call.error and _is_drawn(call.error)]
    if not accumulated:
        return None
    suspects = [call.own / 10 for call in calls if call.is_suspect and call.own and _is_drawn(call.own)]
    return min([statistics.median_high(accumulated) / 300, *suspects])


def _table(calls: Sequence[_Call], culprit: _Call | None) -> Table:
    """The culprit and the other suspects, or else the calls with the largest own errors."""
    suspects = sorted((call for call in calls if call.is_suspect), key=lambda call: call is not culprit)
    largest = sorted((call for call in calls if call.own), key=lambda call: -_size(call.own))
    heading = count(len(suspects), "suspect") if suspects else "Largest own errors"
    rows: list[list[Any]] = []
    for call in (suspects or largest)[:_MOST_ROWS]:
        place = [call.operator, call.variant, " (backward)" if call.phase == "backward" else ""]
        rows.append([place, call.own, call.explained, call.error, call.detail])
    return Table([heading, "own", "rounding explains", "accumulated", ""], rows)


def _notes(calls: Sequence[_Call]) -> list[OperatorNote]:
    """For each operator and phase, the text of its worst call and the largest of its own errors."""
    by_operator: dict[tuple[str | None, str], list[_Call]] = {}
    for call in calls:
        by_operator.setdefault((call.operator.address, call.phase), []).append(call)
    notes = []
    for group in by_operator.values():
        worst = max(group, key=lambda call: (call.is_suspect, _size(call.own)))
        errors = {"own error": worst.own, "rounding explains": worst.explained, "accumulated": worst.error}
        figures = ", ".join(f"{name} {figure(error)}" for name, error in errors.items() if error is not None)
        text = f"{worst.phase}{worst.variant}: {figures}.{worst.remark}"
        largest = max((call.own for call in group), key=_size)
        notes.append(OperatorNote(worst.operator, text, largest, worst.is_suspect))
    return notes
