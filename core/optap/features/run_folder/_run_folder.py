"""A run folder, to read or to write."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from optap._errors import OptapError
from optap.features._json import to_json
from optap.features.config._reader import ConfigSource, load_config
from optap.features.run_folder._manifest import (
    FORMAT_VERSION,
    MANIFEST,
    RECORDS,
    describe_start,
    read_manifest,
    write_manifest,
)
from optap.features.run_folder._record_log import RecordLog, recover

OPERATORS = "operators.jsonl"


def holds_run(folder: Path) -> bool:
    records = folder / RECORDS
    return os.path.lexists(folder / MANIFEST) or (records.is_file() and records.stat().st_size > 0)


def continues_run(folder: Path, *, resume: bool) -> bool:
    """Whether there is a run to continue. Without `resume` that is an error."""
    if not holds_run(folder):
        return False
    if not resume:
        raise OptapError(
            f"{folder} holds a run already. Choose another folder, or continue with resume=True (--resume)."
        )
    return True


class RunFolder:
    """An existing run folder. `create` makes one to write to; `optap.read_records` reads the records."""

    path: Path
    manifest: Mapping[str, Any]
    _log: RecordLog | None = None  # set while this object writes the run

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = read_manifest(self.path)
        self._steps = 0

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        config: ConfigSource = None,
        details: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> Self:
        """Start a run, or with `resume` continue the one that is there. Close it, or use ``with``.

        `details` is the caller's own data, and stands under that key in the manifest.
        """
        folder = Path(path).expanduser().absolute()
        start = describe_start(load_config(config), details or {})
        log = None
        try:
            earlier = read_manifest(folder) if continues_run(folder, resume=resume) else None
            folder.mkdir(parents=True, exist_ok=True)
            log = RecordLog(folder)
            manifest = earlier or {"format_version": FORMAT_VERSION, **start}
            if earlier:
                manifest["resumed"] = [*earlier.get("resumed", ()), {"step": log.first_step, **start}]
            write_manifest(folder, manifest)
        except OSError as error:
            if log is not None:
                log.close()
            raise OptapError(f"The run folder {folder} cannot be written: {error}") from error
        run = cls(folder)
        run._log, run._steps = log, log.first_step
        return run

    @staticmethod
    def check_free(path: str | os.PathLike[str]) -> None:
        """Raise what `create` would if `path` holds a run or cannot be written, and create nothing.

        Call it before long work whose result goes there.
        """
        folder = Path(path).expanduser().absolute()
        if holds_run(folder):
            raise OptapError(f"{folder} holds a run already. Choose another folder.")
        if folder.is_file():
            raise OptapError(f"The run folder {folder} cannot be written: it is a file.")
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise OptapError(f"The run folder {folder} cannot be written: {nearest} is no writable folder.")

    @property
    def steps(self) -> int:
        """How many steps have finished, which is also the number of the next."""
        # Opening the files a second time would release the writer's lock.
        return recover(self.path)[0] if self._log is None else self._steps

    def write(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records, flush them, and count `step` as finished. A record without a step gets this one.

        A full disk raises `OSError`, and leaves none of these records behind.
        """
        if self._log is None:
            raise OptapError(f"{self.path} is not open for writing. Use RunFolder.create.")
        try:
            if records:
                lines = (to_json(r if "step" in r else {"step": step, **r}) + "\n" for r in records)
                self._log.append("".join(lines).encode("ascii"))
        except (OSError, ValueError):
            self._finish(self._log, step)
            raise
        self._finish(self._log, step)

    def add_operators(self, operators: Iterable[Mapping[str, Any]]) -> None:
        """Append to ``operators.jsonl``: each has an ``address``, a ``source`` and perhaps a ``model``."""
        rows = ({key: value for key, value in row.items() if value is not None} for row in operators)
        with (self.path / OPERATORS).open("a", encoding="ascii") as file:
            # The newline in front ends a line that a killed run may have left torn.
            file.write("".join(f"\n{to_json(row)}" for row in rows).removeprefix("" if file.tell() else "\n"))

    def operators(self) -> list[dict[str, Any]]:
        """The operators that features have worked on, in the order of their first calls."""
        found: dict[tuple[str | None, str], dict[str, Any]] = {}
        if (self.path / OPERATORS).is_file():
            for line in (self.path / OPERATORS).read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # torn
                    row = json.loads(line)
                    found[row.get("model"), row["address"]] = row
        return list(found.values())

    def _finish(self, log: RecordLog, step: int) -> None:
        self._steps = step + 1
        log.count(self._steps)

    def close(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"
