"""A run folder, to read or to write."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from optap._errors import OptapError
from optap._log import warn
from optap.features._json import to_json
from optap.features.config._reader import ConfigSource, load_config
from optap.features.run_folder._coverage import Coverage
from optap.features.run_folder._index import read_progress
from optap.features.run_folder._lines import RecordsByStep, parse_lines, read_lines
from optap.features.run_folder._manifest import (
    FORMAT_VERSION,
    MANIFEST,
    RECORDS,
    describe_start,
    read_manifest,
    write_manifest,
)
from optap.features.run_folder._pending import encode_records, list_pending
from optap.features.run_folder._record_log import RecordLog
from optap.features.run_folder._survey import Survey, count_steps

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

    def __init__(self, path: str | os.PathLike[str], *, needs_manifest: bool = True) -> None:
        """Without `needs_manifest`, a damaged manifest gives a warning, and `manifest` is then empty."""
        self.path = Path(path).expanduser().absolute()
        self.manifest = read_manifest(self.path, may_be_damaged=not needs_manifest)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        config: ConfigSource = None,
        details: Mapping[str, Any] | None = None,
        resume: bool = False,
        _ranks: Iterable[int] = (),
    ) -> Self:
        """Start a run, or with `resume` continue the one that is there. Close it, or use ``with``.

        `details` is the caller's own data, and stands under that key in the manifest.
        """
        folder = Path(path).expanduser().absolute()
        start = describe_start(load_config(config), details or {}, _ranks)
        log = None
        try:
            if continues_run(folder, resume=resume):
                read_manifest(folder)  # a folder that this release cannot read stays untouched
            folder.mkdir(parents=True, exist_ok=True)
            log = RecordLog(folder)
            manifest = {"format_version": FORMAT_VERSION, **start}
            if log.found is not None:
                manifest = read_manifest(folder)
                manifest["resumed"] = [*manifest.get("resumed", ()), {"step": log.found.steps, **start}]
            write_manifest(folder, manifest)
        except OSError as error:
            if log is not None:
                log.close()
            raise OptapError(f"The run folder {folder} cannot be written: {error}") from error
        run = cls(folder)
        run._log = log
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
        return count_steps(self.path, self.manifest) if self._log is None else self._log.progress.steps

    def coverage(self) -> Coverage:
        """Which steps and ranks the folder holds now, and which it lacks. This reads all of the records."""
        return Survey(self.path, self.manifest).coverage()

    def records(self) -> Iterator[dict[str, Any]]:
        """All records, lazily. Unlike `optap.read_records`, it leaves it to the caller to speak of losses."""
        progress = read_progress(self.path)
        # The coverage tells of a missing file, unless a release without an index wrote the run.
        if (self.path / RECORDS).exists() or (progress is not None and progress.lines is None):
            yield from read_lines(self.path / RECORDS)
        yield from self.unmerged()

    def unmerged(self) -> Iterator[dict[str, Any]]:
        """The last of `records`: those that single ranks have kept of steps that were never merged."""
        if list_pending(self.path):
            for kept in Survey(self.path, self.manifest).kept:
                yield from parse_lines(kept.records)

    def by_step(self) -> Mapping[int, Sequence[dict[str, Any]]]:
        """The records of each step that has some, read on demand. The step written last comes last."""
        return RecordsByStep(self.path / RECORDS)

    def write(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records, flush them, and count `step` as finished. A record without a step gets this one.

        A full disk raises `OSError`, and leaves none of these records behind. The folder then notes the loss.
        """
        self._write(step, list(records or ()), {}, is_finished=True)

    def _write(
        self, step: int, records: Sequence[Mapping[str, Any]], marks: dict[str, Any], *, is_finished: bool
    ) -> None:
        if self._log is None:
            raise OptapError(f"{self.path} is not open for writing. Use RunFolder.create.")
        step, lines = int(step), b""
        if records:
            # A backward that came late has records of an earlier step.
            first = min((at for r in records if type(at := r.get("step")) is int), default=step)
            marks = {"first": first, **marks} if 0 <= first < step else marks
            try:
                lines = encode_records(step, records)
            except ValueError:
                self._log.lose(step, marks, is_finished=is_finished)
                raise
        self._log.write(step, lines, marks, is_finished=is_finished)

    def _note_never_fired(self, entries: Sequence[int]) -> None:
        if self._log is not None and self._log.is_open:
            manifest = read_manifest(self.path)
            manifest.get("resumed", [manifest])[-1]["never_fired"] = list(entries)
            write_manifest(self.path, manifest)

    def add_operators(self, operators: Iterable[Mapping[str, Any]]) -> None:
        """Append to ``operators.jsonl``: each has an ``address``, a ``source`` and perhaps a ``model``."""
        rows = ({key: value for key, value in row.items() if value is not None} for row in operators)
        with (self.path / OPERATORS).open("a", encoding="ascii") as file:
            # The newline in front ends a line that a killed run may have left torn.
            file.write("".join(f"\n{to_json(row)}" for row in rows).removeprefix("" if file.tell() else "\n"))

    def operators(self) -> list[dict[str, Any]]:
        """The operators that features have worked on, in the order of their first calls."""
        found: dict[tuple[str | None, str], dict[str, Any]] = {}
        path = self.path / OPERATORS
        for row in read_lines(path, "operator", ends_lines=False) if path.is_file() else ():
            if isinstance(row.get("address"), str) and isinstance(row.get("model", ""), str):
                found[row.get("model"), row["address"]] = row
            else:
                warn(f"{path}: skipped a line that names no operator.")
        return list(found.values())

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
