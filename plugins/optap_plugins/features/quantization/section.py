"""The report section for the records of ``quant_stats``."""

import math

import attrs

from optap import Finding
from optap_plugins.features.stats.peaks import RecordedValue, peaks
from optap_plugins.report import RunData
from optap_plugins.wording import figure

# By statistic: the kind of finding, what happens to the values, and the percentage that makes it a warning.
_LOSSES = {
    "underflows%": ("worst_underflow", "rounds to zero", 10),
    "overflows%": ("worst_overflow", "is clipped", 1),
}
_ADVICE = "Try finer scales or a wider format there. optap tune tells whether it harms the output."


@attrs.define
class QuantStatsSection:
    """Names in the report the tensors of which a format rounds most to zero, and clips most."""

    _run: RunData = attrs.field(init=False)

    def open(self, run: RunData) -> None:
        self._run = run

    def findings(self) -> list[Finding]:
        return [finding for statistic in _LOSSES if (finding := self._worst(statistic))]

    def _worst(self, statistic: str) -> Finding | None:
        columns = (column for column in self._run.columns("quant_stats") if column.name.endswith(statistic))
        if not (ranked := sorted(peaks(columns), key=lambda one: -one.value)):
            return None
        worst, format = ranked[0], self._format_of(ranked[0])
        others: dict[str, float] = {}
        for one in ranked[1:]:
            others.setdefault(self._format_of(one), one.value)
        listed = [f"{_percent(value)} in {name}" for name, value in others.items() if name and name != format]
        kind, fate, much = _LOSSES[statistic]
        message = f"{_percent(worst.value)} of {worst.words} {fate} at step {worst.step}."
        if format:
            message = f"In {format}, {message}"
        if listed:
            message += f" In other formats, the worst is {', '.join(listed[:4])}."
        if worst.value >= much:
            return worst.finding(kind, message, "warning", advice=_ADVICE)
        return worst.finding(kind, message, "note")

    def _format_of(self, one: RecordedValue) -> str:
        """The format that the statistic's name has, else the one in use, else the entry's default."""
        if tried := one.column.name.rpartition(".")[0]:
            return tried
        record, entries = one.record, self._run.entries
        if in_use := record["values"].get("format"):
            return str(in_use)
        entry = record.get("entry")
        spec = (
            entries[entry].get("default_format") if isinstance(entry, int) and entry < len(entries) else None
        )
        return str((spec.get("name") if isinstance(spec, dict) else spec) or "")


def _percent(value: float) -> str:
    """Rounded down near 100, so that nearly all never reads as all."""
    return f"{math.floor(100 * value) / 100:g}%" if value > 99 else f"{figure(value)}%"
