"""The records of ``nonfinite``."""

from typing import Any

import attrs

from optap_plugins.features.nonfinite.text import render
from optap_plugins.report.findings import Finding, Names, count
from optap_plugins.report.runs import Run
from optap_plugins.report.tables import Row

_MOST_ROWS = 100
_PASSED_ON = ("input", "weight", "gradient", "output")
_NOUNS = {"nan": "NaN", "overflow": "overflow"}


@attrs.define
class _Birth:
    """The first record of one kind at one operator."""

    row: Row
    kind: str
    phase: str
    message: str
    advice: str
    evidence: str
    times: int = 1


@attrs.define
class Nonfinite:
    run: Run
    names: Names
    _births: dict[tuple[int, str, str], _Birth] = attrs.Factory(dict)
    _has_records: bool = False

    def add(self, row: Row) -> None:
        values, self._has_records = row.values, True
        key = row.operator, str(values["kind"]), str(values["phase"])
        if birth := self._births.get(key):
            birth.times += 1
            return
        operator = self.names.operators.all[row.operator]
        evidence = render({"step": row.step, "address": operator.address, "values": values})
        texts = str(values["message"]), str(values["advice"]), evidence.partition("\n")[2]
        self._births[key] = _Birth(row, key[1], key[2], *texts)
        self.names.operators.note_source(self.run, row.operator, values["source"])

    def findings(self) -> list[Finding]:
        if not self._births:
            return self._all_clear()
        first = min(self._births.values(), key=self._when)
        noun, row = _NOUNS.get(first.kind, "non-finite value"), first.row
        is_born = first.kind not in _PASSED_ON
        others = len({birth.row.operator for birth in self._births.values()}) - 1
        words = (
            f"The first {noun} {'is born in' if is_born else 'arrives at'} ",
            self.names.mention(row.operator),
            f"{self.names.aside(row.variant)}, in the {first.phase} pass of step {row.step}: ",
            first.message,
            f" There are findings at {count(others, 'other operator')} too." if others else "",
        )
        title = f"Birthplace of the {noun}" if is_born else "Not finite"
        return [Finding("fault", title, self.run, words, first.advice)]

    def _when(self, birth: _Birth) -> tuple[int, bool]:
        # Within a step, ranks have no order, and one may be handed what was born on another.
        has_rank = self.names.variants[birth.row.variant].rank is not None
        return birth.row.step, has_rank and birth.kind in _PASSED_ON

    def _all_clear(self) -> list[Finding]:
        was_on = any(entry.get("use") == "nonfinite" for entry in self.run.entries)
        if not was_on or self._has_records or not (steps := self.run.folder.steps):
            return []
        words = f"In {count(steps, 'step')}, nonfinite found no NaN and no overflow where it looked."
        return [Finding("fine", "No NaN", self.run, (words,))]

    def section(self) -> dict[str, Any] | None:
        if not self._births:
            return None
        births = sorted(self._births.values(), key=self._when)
        rows = [
            {
                **attrs.asdict(birth, recurse=False),
                "operator": self.names.mention(birth.row.operator),
                "aside": self.names.aside(birth.row.variant),
            }
            for birth in births[:_MOST_ROWS]
        ]
        facts = [[b.row.operator, f"step {b.row.step}, {b.phase}: {b.message}"] for b in births[:_MOST_ROWS]]
        return {"kind": "nonfinite", "rows": rows, "total": len(births), "chart": {"facts": facts}}
