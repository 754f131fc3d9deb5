"""The ``console`` sink."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from optap_plugins.findings import FindingLog, print_findings
from optap_plugins.terminal import print_table, printable

_LABELS = ("model", "address", "tensor", "gemm", "visit", "output", "rank", "ranks", "partial", "unfinished")


def _show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, Mapping):
        text = "{" + ", ".join(f"{key}: {_show(item)}" for key, item in value.items()) + "}"
    elif isinstance(value, list):
        text = "[" + ", ".join(map(_show, value)) + "]"
    else:
        return "" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@attrs.define(kw_only=True)
class Console:
    """Prints a table for each entry on each step that has records, and a finding when it is new.

    Options:
        max_rows: the most rows in a table; null for all.
        stream: where to print. The default leaves stdout to the script.
    """

    max_rows: int | None = 40
    stream: Literal["stderr", "stdout"] = "stderr"
    _findings: FindingLog = attrs.field(init=False, factory=FindingLog, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.max_rows is not None and self.max_rows < 1:
            raise ValueError(f"'max_rows' must be 1 or more, or null for all, not {self.max_rows}.")

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        findings, others = self._findings.news(records)
        groups: dict[tuple[Any, Any], list[Mapping[str, Any]]] = {}
        for record in others:
            groups.setdefault((record.get("feature"), record.get("entry")), []).append(record)
        stream = getattr(sys, self.stream)
        for (feature, _), group in groups.items():
            shown = group[: self.max_rows]
            labels = [key for key in _LABELS if any(record.get(key) is not None for record in shown)]
            names = list(dict.fromkeys(name for record in shown for name in record.get("values", {})))
            rows = (
                [
                    _show(cell)
                    for cell in (*map(record.get, labels), *map(record.get("values", {}).get, names))
                ]
                for record in shown
            )
            print(printable(f"step {step}: {feature}"), file=stream)
            print_table([*labels, *map(str, names)], rows, left=len(labels), stderr=self.stream == "stderr")
            if len(group) > len(shown):
                print(f"... and {len(group) - len(shown):,} more (max_rows: {self.max_rows})", file=stream)
            print(file=stream, flush=True)
        print_findings(findings, stderr=self.stream == "stderr")
