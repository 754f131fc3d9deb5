"""What the sinks that write a file share."""

import collections
import contextlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs

import optap
from optap.features import RunFolder
from optap_plugins.run_store.manifest import starts_of


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


@attrs.define(kw_only=True)
class FileSink:
    """The base of the ``jsonl`` and ``csv`` sinks, which append lines to one file.

    Options:
        path: the file; a relative path starts at the run folder, if there is one.
        overwrite: replace a file that exists, where that would be an error.
    """

    header: ClassVar[str] = ""

    path: Path
    overwrite: bool = False
    _file: io.FileIO | None = attrs.field(init=False, default=None, repr=False)
    _resume: bool = attrs.field(init=False, default=False, repr=False)

    def open(self, *, folder: Path | None, resume: bool) -> None:
        self.path = ((folder or Path.cwd()) / self.path.expanduser()).resolve()
        self._resume = resume
        own = (
            "manifest.json",
            "progress.json",
            "records.jsonl",
            "records.index.jsonl",
            "records.pending",
            "operators.jsonl",
        )
        if folder is not None and self.path.parent == folder.resolve() and self.path.name in own:
            raise optap.ConfigError(f"{self.path} is the run folder's own file. Choose another path.")
        if self.path.is_dir():
            raise optap.ConfigError(f"{self.path} is a folder. Give the path of a file.")
        if self.path.is_file() and self.path.stat().st_size and not (resume or self.overwrite):
            raise optap.ConfigError(f"{self.path} exists. Choose another path, or set 'overwrite: true'.")

    def rows(self, records: Sequence[Mapping[str, Any]]) -> list[str]:
        """The records as the file holds them. Each row ends in a newline."""
        raise NotImplementedError

    def split(self, lines: Iterator[bytes]) -> Iterator[tuple[int | None, bytes]]:
        """The rows among the file's lines, each with its step if it has one, but for half a last one."""
        raise NotImplementedError

    def write(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        self._append(_encoded("".join(self.rows(records))))

    def reconcile(self, run: RunFolder) -> None:
        """Add the rows that the folder has and the file lacks. Only half a row is ever removed, since the
        file may hold what the folder has lost.
        """
        recorded = run.by_step()
        held, last, length = set(), None, 0
        for step, row in self._read():
            held.add(step)
            last, length = last if step is None else step, length + len(row)
        if self.path.is_file() and length < self.path.stat().st_size:
            os.truncate(self.path, length)
        # A step that is there is whole, unless the file ends in it or the folder has written to it since.
        order = list(recorded)
        unsure: set[object] = {*order[order.index(last) :]} if last in order else {*order[-1:]}
        unsure |= {start.get("step") for start in starts_of(run.manifest)[1:]}  # perhaps taken twice
        present = collections.Counter(row.rstrip() for step, row in self._read() if step in unsure)
        for step in order:
            if step in unsure or step not in held:
                missing = []
                for row in map(_encoded, self.rows(recorded[step])):
                    if present[row.rstrip()]:
                        present[row.rstrip()] -= 1
                    else:
                        missing.append(row)
                if missing:
                    self._append(b"".join(missing))

    def _read(self) -> Iterator[tuple[int | None, bytes]]:
        if self.path.is_file():
            with self.path.open("rb") as file:
                yield from self.split(file)

    def _append(self, data: bytes) -> None:
        """Write all of `data` or none. The first call makes the file, so that a refused run leaves none."""
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a+" if self._resume or not self.overwrite else "w+")
        length = self._file.seek(0, io.SEEK_END)
        self._file.seek(max(length - 1, 0))
        # A failed write may have left half a line.
        start = _encoded(self.header) if not length else b"" if self._file.read(1) == b"\n" else b"\n"
        rest = memoryview(start + data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(length)
            raise

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
