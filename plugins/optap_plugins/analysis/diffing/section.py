"""The report section that draws the distance of two runs by step and by operator."""

from collections.abc import Mapping
from typing import Any

import attrs

from optap import Finding
from optap_plugins.analysis.diffing.parting import PHASES
from optap_plugins.analysis.diffing.result import Diff
from optap_plugins.report import Chart, Mark, Operator, Section, Series, Table, Text
from optap_plugins.wording import optional_number

_SIDES = ("forward", "backward")


@attrs.define
class DiffSection:
    """Shows in the report where two runs part, and their distance by step and by operator."""

    _diff: Diff | None = attrs.field(init=False, default=None)
    _steps: dict[int, dict[str, float | None]] = attrs.field(init=False, factory=dict)
    _operators: dict[int, list[tuple[str, list[float | None]]]] = attrs.field(init=False, factory=dict)

    def add(self, record: Mapping[str, Any]) -> bool:
        try:
            step, values = int(record["step"]), record["values"]
            if "verdict" in values:
                fields = {
                    name: value for name, value in values["verdict"].items() if name not in ("ok", "summary")
                }
                found = Diff(**fields)
                _ = found.conclusions, str(found)  # they raise for fields of another form
                self._diff = found
            elif "address" in record:
                distances = [optional_number(values.get(name)) for name in _SIDES]
                self._operators.setdefault(step, []).append((str(record["address"]), distances))
            else:
                self._steps[step] = {name: optional_number(values.get(name)) for name in (*PHASES, "limit")}
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            return False
        return True

    def findings(self) -> list[Finding]:
        return [] if self._diff is None else self._diff.conclusions

    def section(self) -> Section | None:
        if (found := self._diff) is None:
            return None
        blocks: list[Text | Table | Chart] = [Text(f"{found.candidate} against {found.reference}.")]
        blocks += [self._by_step(found)] if self._steps else []
        blocks += [self._by_operator(found)] if self._operators else []
        blocks += map(Text, found.notes)
        if found.settings:
            rows = [
                [name, *("-" if one is None else str(one) for one in both)]
                for name, both in found.settings.items()
            ]
            blocks.append(Table(["setting", "reference", "candidate"], rows))
        if found.commands:
            blocks.append(Text("For a closer look:", "\n".join(found.commands)))
        return Section("Where the runs part", blocks)

    def _by_step(self, found: Diff) -> Chart:
        rows = self._steps.values()
        series = [
            Series(name, [row[name] for row in rows]) for name in PHASES if any(row[name] for row in rows)
        ]
        series.append(Series("limit for gradients", [row["limit"] for row in rows], "dashes", "muted"))
        marks = [] if found.step is None else [Mark(found.step, f"{found.phase}", "fault")]
        marks += (
            []
            if found.unjudged_from in (None, found.step)
            else [Mark(found.unjudged_from or 0, "not judged")]
        )
        return Chart(
            x=list(self._steps),
            series=series,
            title="Distance by step",
            x_title="step",
            y_title="relative distance",
            y_scale="log",
            marks=marks,
            caption="Forward and backward: the largest of any operator. What is bitwise equal has no point.",
        )

    def _by_operator(self, found: Diff) -> Chart:
        step = found.step if found.step in self._operators else min(self._operators)
        rows = self._operators[step]
        places = (place for place, (address, _) in enumerate(rows) if address == found.culprit)
        return Chart(
            x=range(len(rows)),
            series=[Series(name, [row[at] for _, row in rows], "points") for at, name in enumerate(_SIDES)],
            title=f"Distance by operator, in step {step}",
            x_scale="modules",
            y_title="relative distance",
            y_scale="log",
            operators=[Operator(address) for address, _ in rows],
            marks=[Mark(place, "culprit", "fault") for place in places][:1],
            beside=True,
        )
