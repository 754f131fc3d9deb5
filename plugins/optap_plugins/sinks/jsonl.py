"""The ``jsonl`` sink."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from optap.features import to_json
from optap_plugins.sinks.files import FileSink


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

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        if not self._redundant:
            self.append("".join(to_json(record) + "\n" for record in records))
