"""The files of one run folder, to read or to write."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from optap import OptapError
from optap.features import Config, Coverage, to_json
from optap.provisional import warn
from optap_plugins.run_store.index import read_progress
from optap_plugins.run_store.lines import RecordsByStep, parse_lines, read_lines
from optap_plugins.run_store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    RECORDS,
    describe_start,
    read_manifest,
    write_manifest,
)
from optap_plugins.run_store.pending import encode_records, list_pending
from optap_plugins.run_store.record_log import RecordLog
from optap_plugins.run_store.survey import Survey, count_steps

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


def check_free(folder: Path) -> None:
    if holds_run(folder):
        raise OptapError(f"{folder} holds a run already. Choose another folder.")
    if folder.is_file():
        raise OptapError(f"The run folder {folder} cannot be written: it is a file.")
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise OptapError(f"The run folder {folder} cannot be written: {nearest} is no writable folder.")


class StoredRun:
    """Does the work of an `optap.features.RunFolder`, which documents it. A `Recorder` writes to one."""

    def __init__(self, path: Path, manifest: Mapping[str, Any], log: RecordLog | None = None) -> None:
        """`log` is there while this object writes the run."""
        self.path = path
        self.manifest = manifest
        self.log = log

    @classmethod
    def create(
        cls, folder: Path, config: Config, details: Mapping[str, Any], resume: bool, ranks: Iterable[int] = ()
    ) -> Self:
        start = describe_start(config, details, ranks)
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
        return cls(folder, read_manifest(folder), log)

    @property
    def steps(self) -> int:
        return count_steps(self.path, self.manifest) if self.log is None else self.log.progress.steps

    def coverage(self) -> Coverage:
        return Survey(self.path, self.manifest).coverage()

    def records(self) -> Iterator[dict[str, Any]]:
        progress = read_progress(self.path)
        # The coverage tells of a missing file, unless a release without an index wrote the run.
        if (self.path / RECORDS).exists() or (progress is not None and progress.lines is None):
            yield from read_lines(self.path / RECORDS)
        yield from self.unmerged()

    def unmerged(self) -> Iterator[dict[str, Any]]:
        if list_pending(self.path):
            for kept in Survey(self.path, self.manifest).kept:
                yield from parse_lines(kept.records)

    def by_step(self) -> Mapping[int, Sequence[dict[str, Any]]]:
        return RecordsByStep(self.path / RECORDS)

    def write(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        self.append(step, list(records or ()), {}, is_finished=True)

    def append(
        self, step: int, records: Sequence[Mapping[str, Any]], marks: dict[str, Any], *, is_finished: bool
    ) -> None:
        if self.log is None:
            raise OptapError(f"{self.path} is not open for writing. Use RunFolder.create.")
        step, lines = int(step), b""
        if records:
            # A backward that came late has records of an earlier step.
            first = min((at for r in records if type(at := r.get("step")) is int), default=step)
            marks = {"first": first, **marks} if 0 <= first < step else marks
            try:
                lines = encode_records(step, records)
            except ValueError:
                self.log.lose(step, marks, is_finished=is_finished)
                raise
        self.log.write(step, lines, marks, is_finished=is_finished)

    def note_never_fired(self, entries: Sequence[int]) -> None:
        if self.log is not None and self.log.is_open:
            manifest = read_manifest(self.path)
            manifest.get("resumed", [manifest])[-1]["never_fired"] = list(entries)
            write_manifest(self.path, manifest)

    def add_operators(self, operators: Iterable[Mapping[str, Any]]) -> None:
        rows = ({key: value for key, value in row.items() if value is not None} for row in operators)
        with (self.path / OPERATORS).open("a", encoding="ascii") as file:
            # The newline in front ends a line that a killed run may have left torn.
            file.write("".join(f"\n{to_json(row)}" for row in rows).removeprefix("" if file.tell() else "\n"))

    def operators(self) -> list[dict[str, Any]]:
        found: dict[tuple[str | None, str], dict[str, Any]] = {}
        path = self.path / OPERATORS
        for row in read_lines(path, "operator", ends_lines=False) if path.is_file() else ():
            if isinstance(row.get("address"), str) and isinstance(row.get("model", ""), str):
                found[row.get("model"), row["address"]] = row
            else:
                warn(f"{path}: skipped a line that names no operator.")
        return list(found.values())

    def close(self) -> None:
        log, self.log = self.log, None
        if log is not None:
            log.close()
