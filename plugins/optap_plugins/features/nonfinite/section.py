"""The report section for the records of ``nonfinite``."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from optap import Finding
from optap_plugins.features.nonfinite.findings import RECEIVED, as_finding
from optap_plugins.features.nonfinite.text import render
from optap_plugins.findings import UNKNOWN_FORM
from optap_plugins.report import Operator, OperatorNote, RunData, Section, Text
from optap_plugins.wording import count, listed, variant_suffix

_MOST_ROWS = 100
_NOUNS = {"nan": "NaN", "overflow": "overflow"}


@attrs.define
class _FirstRecord:
    """What `NonFiniteSection` keeps of the first record of one kind, phase and operator."""

    finding: Finding
    phase: str
    variant: str
    evidence: str
    times: int = 1

    @property
    def operator(self) -> Operator:
        return Operator(self.finding.address, self.finding.model, self.finding.source)

    def order(self) -> tuple[int, bool]:
        # Within a step, ranks have no order, and one may be handed what was born on another.
        return self.finding.step or 0, self.finding.rank is not None and self.finding.kind in RECEIVED


def _limits_of_options(entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    forward_only = [entry.get("backward") is False for entry in entries]
    if any(forward_only):
        yield f"It did not look at {'the' if all(forward_only) else 'all'} gradients (backward: false)."
    given = (entry.get("ignore") or [] for entry in entries)
    if ignored := {repr(one): None for some in given for one in ([some] if isinstance(some, str) else some)}:
        yield f"It ignored those of {listed(list(ignored), 4)} that did no harm."


@attrs.define
class NonFiniteSection:
    """Shows in the report where NaNs and overflows were born, or that there were none."""

    hides_records = True

    _run: RunData = attrs.field(init=False)
    _firsts: dict[tuple[object, ...], _FirstRecord] = attrs.field(init=False, factory=dict)
    _has_records: bool = attrs.field(init=False, default=False)

    def open(self, run: RunData) -> None:
        self._run = run

    def add(self, record: Mapping[str, Any]) -> bool:
        self._has_records = True
        try:
            values = record["values"]
            key = record.get("model"), record["address"], values["kind"], values["phase"]
            if key in self._firsts:
                self._firsts[key].times += 1
            else:
                evidence = render(record).partition("\n")[2]
                first = _FirstRecord(as_finding(record), values["phase"], variant_suffix(record), evidence)
                self._firsts[key] = first
        except UNKNOWN_FORM:
            return False
        return True

    def findings(self) -> list[Finding]:
        if not self._firsts:
            return self._all_clear()
        first = min(self._firsts.values(), key=_FirstRecord.order)
        finding = first.finding
        noun, is_born = _NOUNS.get(finding.kind, "non-finite value"), finding.kind not in RECEIVED
        message = (
            f"The first {noun} {'is born in' if is_born else 'arrives at'} {finding.address}{first.variant}, "
            f"in the {first.phase} pass of step {finding.step}: {finding.message}"
        )
        if others := len({key[:2] for key in self._firsts}) - 1:
            message += f" There are findings at {count(others, 'other operator')} too."
        title = f"Birthplace of the {noun}" if is_born else "Not finite"
        return [attrs.evolve(finding, message=message, title=title)]

    def _all_clear(self) -> list[Finding]:
        # A section is opened without records only if the config has its feature.
        if self._has_records or not (scope := self._run.scope("nonfinite")).steps:
            return []
        message = f"In {count(scope.steps, 'step')}, nonfinite found no NaN and no overflow where it looked."
        sentences = filter(None, (message, scope.limits, *_limits_of_options(scope.entries)))
        return [Finding("no_nan", " ".join(sentences), level="fine", title="No NaN")]

    def section(self) -> Section | None:
        if not self._firsts:
            return None
        shown = sorted(self._firsts.values(), key=_FirstRecord.order)[:_MOST_ROWS]
        blocks, notes = [], []
        for one in shown:
            when = f"{one.finding.step}, {one.phase}"
            start, end = (
                f"Step {when}: {one.finding.kind} at ",
                f"{one.variant} · {count(one.times, 'record')}",
            )
            blocks.append(Text([start, one.operator, end], details=one.evidence))
            notes.append(OperatorNote(one.operator, f"step {when}: {one.finding.message}"))
        if len(self._firsts) > len(shown):
            blocks.append(Text(f"The first {len(shown)} of {len(self._firsts):,}."))
        return Section("NaN and overflow", blocks, notes=notes)
