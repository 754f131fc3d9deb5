"""The ``jsonl`` sink."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from optap.features import RunFolder, to_json
from optap_plugins.sinks.files import FileSink

_STEP = re.compile(rb'"step": ?(\d{1,18})[,}]')


@attrs.define(kw_only=True)
class JsonLines(FileSink):
    """One line of JSON for each record, as in a run folder. `optap.read_records` reads the file."""

    path: Path = Path("records.jsonl")
    _redundant: bool = attrs.field(init=False, default=False, repr=False)

    def open(self, *, folder: Path | None, resume: bool) -> None:
        # A run folder gets this very file anyway.
        self._redundant = folder is not None and folder / self.path == folder / "records.jsonl"
        if not self._redundant:
            super().open(folder=folder, resume=resume)

    def rows(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        return [to_json(record) + "\n" for record in records]

    def split(self, lines: Iterator[bytes]) -> Iterator[tuple[int | None, bytes]]:
        for line in lines:
            if line.endswith(b"\n"):
                yield int(step[1]) if (step := _STEP.search(line)) else None, line

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        if not self._redundant:
            super().write(step, records)

    def reconcile(self, run: RunFolder) -> None:
        if not self._redundant:
            super().reconcile(run)
