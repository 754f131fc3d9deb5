"""The ``csv`` sink."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

from optap.features import to_json
from optap_plugins.sinks.files import FileSink

_KEYS = (
    *("step", "feature", "entry", "model", "address", "tensor", "gemm", "visit", "output"),
    *("rank", "ranks", "partial"),
)
_NO_VALUES = (*_KEYS, "values", "context")
_ROW_START = re.compile(rb"\d+,[\w:-]+,\d*,(?:[^,]*,){10}")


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


class _Echo:
    """Has a ``csv.writer`` return each row in place of writing it."""

    def write(self, text: str) -> str:
        return text


def _lines(rows: Iterable[Iterable[Any]]) -> list[str]:
    writer = csv.writer(_Echo())
    return [writer.writerow(map(_cell, row)) for row in rows]


@attrs.define(kw_only=True)
class Csv(FileSink):
    """A table with one row for each value of each record, so that its columns never change.

    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    header: ClassVar[str] = _lines([[*_KEYS, "name", "value"]])[0]

    path: Path = Path("records.csv")

    def rows(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        rows = []
        for record in records:
            labels = [record.get(key) for key in _KEYS]
            others = {key: value for key, value in record.items() if key not in _NO_VALUES}
            pairs = [*_flat(record.get("values", {})), *_flat(others)] or [("", None)]
            rows += [[*labels, name, value] for name, value in pairs]
        return _lines(rows)

    def split(self, lines: Iterator[bytes]) -> Iterator[tuple[int | None, bytes]]:
        row = b""
        for line in lines:
            # A line break within quotes is part of a cell. If a row starts there, the last was torn.
            if row and _ROW_START.match(line):
                yield None, row
                row = b""
            row += line
            if row.endswith(b"\n") and not row.count(b'"') % 2:
                step = row.partition(b",")[0]
                yield int(step) if step.isdigit() else None, row
                row = b""
