"""The ``csv`` sink."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from optap.features import to_json
from optap_plugins.sinks.files import FileSink

_KEYS = (
    *("step", "feature", "entry", "model", "address", "tensor", "gemm", "visit", "output"),
    *("rank", "ranks", "partial"),
)
_NO_VALUES = (*_KEYS, "values", "context")


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else to_json(value)
    is_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


@attrs.define(kw_only=True)
class Csv(FileSink):
    """A table with one row for each value of each record, so that its columns never change.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    path: Path = Path("records.csv")

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        rows = []
        for record in records:
            labels = [record.get(key) for key in _KEYS]
            others = {key: value for key, value in record.items() if key not in _NO_VALUES}
            pairs = [*_flat(record.get("values", {})), *_flat(others)] or [("", None)]
            rows += [[*labels, name, value] for name, value in pairs]
        self.append(_lines(rows), header=_lines([[*_KEYS, "name", "value"]]))
