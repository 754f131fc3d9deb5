"""The report section for a recorded run. Its sketches mean something only beside another run's."""

from collections.abc import Mapping
from typing import Any

import attrs

from optap_plugins.report import Chart, Section, Series, Table, Text
from optap_plugins.wording import count, optional_number


@attrs.define
class RecordSection:
    """Shows in the report the loss and the settings of a run that was recorded for optap diff."""

    hides_records = True

    _losses: dict[int, float | None] = attrs.field(init=False, factory=dict)
    _full: set[int] = attrs.field(init=False, factory=set)
    _settings: dict[str, Any] = attrs.field(init=False, factory=dict)

    def add(self, record: Mapping[str, Any]) -> bool:
        try:
            step, values = int(record["step"]), record["values"]
            is_full, loss = values["is_full"], optional_number(values.get("loss"))
            self._settings = self._settings or dict(values.get("settings", ()))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            return False
        self._losses.setdefault(step, loss)
        self._full.update([step] if is_full else [])
        return True

    def section(self) -> Section | None:
        if not self._losses:
            return None
        words = (
            f"{count(len(self._losses), 'step')} recorded, {len(self._full):,} in full. To see where this "
            "run parts from another: optap diff A B -o DIR, and then optap report DIR."
        )
        steps = sorted(self._losses)
        chart = Chart(
            x=steps, series=[Series("loss", [self._losses[at] for at in steps])], title="Loss", x_title="step"
        )
        settings = Table(
            ["setting", "value"], [[str(name), str(value)] for name, value in self._settings.items()]
        )
        return Section("Recorded run", [Text(words), chart, settings])
