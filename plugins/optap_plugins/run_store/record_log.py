"""The files that a run appends to: its records, their index, and the count of its finished steps."""

import contextlib
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optap import OptapError
from optap_plugins.run_store.index import INDEX, PROGRESS, IndexLine, Progress, seal
from optap_plugins.run_store.lock import FolderLock
from optap_plugins.run_store.manifest import MANIFEST, RECORDS, read_manifest
from optap_plugins.run_store.pending import list_pending, remove_pending
from optap_plugins.run_store.survey import Survey


class _AppendOnly:
    """An unbuffered file of lines, to which a `RecordLog` adds all of some lines or none."""

    def __init__(self, path: Path, length: int | None) -> None:
        """What lies beyond `length` is removed."""
        self.file = io.FileIO(path, "a+")
        self.length = self.file.seek(0, io.SEEK_END)
        if length is not None and length < self.length:
            self.length = self.file.truncate(length)
        self.file.seek(max(self.length - 1, 0))
        self._newline = b"\n" if self.length and self.file.read(1) != b"\n" else b""

    @property
    def next_offset(self) -> int:
        return self.length + len(self._newline)

    def append(self, lines: bytes) -> None:
        rest = memoryview(self._newline + lines)
        try:
            while rest:
                rest = rest[self.file.write(rest) :]
        except BaseException:
            self.cut(self.length)
            raise
        self.length, self._newline = self.next_offset + len(lines), b""

    def cut(self, length: int) -> None:
        with contextlib.suppress(OSError):
            self.file.truncate(length)
        with contextlib.suppress(OSError):
            self.length = self.file.seek(0, io.SEEK_END)
            self.file.seek(max(self.length - 1, 0))
            self._newline = b"\n" if self.length and self.file.read(1) != b"\n" else b""


class RecordLog:
    """The open files of a `StoredRun` that is being written, and the lock on it.

    It appends whole steps, unbuffered, so that a killed process loses none that it finished. What it fails to
    write, it notes as lost: in the index if there is room, and until then in progress.json.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.progress = Progress()
        self.found: Survey | None = None
        """What was there, if this continues a run."""
        self._lines = 0
        self._unlisted: list[IndexLine] = []  # lines that wait for room
        with contextlib.ExitStack() as stack:
            self._lock = FolderLock(folder / PROGRESS)
            stack.callback(self._lock.release)
            if (folder / MANIFEST).exists():
                self.found = Survey(folder, read_manifest(folder))
            self._records = _AppendOnly(folder / RECORDS, self.found.records_end if self.found else None)
            stack.enter_context(self._records.file)
            self._index = _AppendOnly(folder / INDEX, self.found.index_end if self.found else 0)
            stack.enter_context(self._index.file)
            if self.found is not None:
                self._take_over(self.found)
            self.save_progress()
            self._lock.file.truncate()
            self._close = stack.pop_all().close

    def _take_over(self, found: Survey) -> None:
        """Move into the index and the records what only progress.json and the pending files hold."""
        self._lines = found.lines
        for line in found.notes:
            self._list(line)
        for line, records in found.kept:
            self._list(line, records)
        self.progress.steps = found.steps
        self._list(
            {"step": found.steps, "steps": found.steps, "resumed": True, "offset": self._records.length}
        )
        remove_pending(list_pending(self.folder))

    def write(self, step: int, lines: bytes, marks: Mapping[str, Any], *, is_finished: bool = True) -> None:
        """Append all of `lines` or, raising, none. `marks` are further keys for their line in the index."""
        self._check_open()
        line = {"step": step, **marks, **({"steps": step + 1} if is_finished else {})}
        listed = self._lines + len(self._unlisted)
        try:
            if lines or marks.keys() - {"round"}:
                self._list(line, lines)
        except BaseException:
            if self._lines <= listed:  # else an interrupt came when all was written
                self._note_loss(line)
            raise
        finally:
            if is_finished:
                self.progress.steps = step + 1
            if self._unlisted:
                with contextlib.suppress(OSError):
                    self._list_waiting()
            self.save_progress()

    def lose(self, step: int, marks: Mapping[str, Any], *, is_finished: bool = True) -> None:
        """End a step whose records could not be made."""
        self.write(step, b"", {**marks, "gap": "unwritten"}, is_finished=is_finished)

    def jump(self, step: int) -> None:
        """Note that the count goes on at `step`, as after a checkpoint was loaded."""
        self._check_open()
        self._wait_for_room({"step": step, "jump_from": self.progress.steps})
        self.progress.steps = step
        with contextlib.suppress(OSError):
            self._list_waiting()

    def _note_loss(self, line: IndexLine) -> None:
        last = self._unlisted[-1] if self._unlisted else {}
        if last.get("gap") == "unwritten" and last["step"] == line["step"] - 1:  # one line for a long stretch
            line = {"first": self._unlisted.pop().get("first", last["step"]), **line}
        self._wait_for_room({**line, "gap": "unwritten"})

    def _wait_for_room(self, line: IndexLine) -> None:
        self._unlisted.append(line)
        steps = [
            *(self.progress.unlisted or ()),
            *(line[key] for key in ("first", "step", "jump_from") if key in line),
        ]
        self.progress.unlisted = min(steps), max(steps)

    def _list_waiting(self) -> None:
        if self._unlisted:
            numbered = enumerate(self._unlisted, self._lines)
            self._index.append(b"".join(seal({"n": number, **line}) for number, line in numbered))
            self._lines += len(self._unlisted)
            self._unlisted, self.progress.unlisted = [], None

    def _list(self, line: IndexLine, records: bytes = b"") -> None:
        """Add `line` to the index, and then the records that it stands for."""
        self._list_waiting()
        if records:
            place = {"offset": self._records.next_offset, "bytes": len(records), "crc32": zlib.crc32(records)}
            line = {**line, **place}
        length = self._index.length
        self._index.append(seal({"n": self._lines, **line}))
        try:
            if records:
                self._records.append(records)
        except BaseException:
            self._index.cut(length)
            raise
        self._lines += 1

    def save_progress(self) -> None:
        self._check_open()
        self.progress.lines = self._lines
        self._lock.file.seek(0)
        self._lock.file.write(self.progress.encode())

    @property
    def is_open(self) -> bool:
        return not self._lock.file.closed

    def _check_open(self) -> None:
        if not self.is_open:
            raise OptapError(
                f"{self.folder} is no longer this writer's: a newer one in this process has resumed it, or "
                "this process is a fork of the one that writes it"
            )

    def close(self) -> None:
        try:
            if self._unlisted and self.is_open:
                with contextlib.suppress(OSError):  # progress.json has the loss
                    self._list_waiting()
                    self.save_progress()
        finally:
            self._close()
