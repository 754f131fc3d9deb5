"""The two files that a run appends to: its records, and the count of its finished steps."""

import contextlib
import io
import json
import mmap
import sys
from pathlib import Path

from optap._errors import OptapError
from optap.features.run_folder._manifest import RECORDS

PROGRESS = "progress.json"


def _step_of(line: bytes) -> int | None:
    try:
        step = json.loads(line)["step"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return step if isinstance(step, int) else None


def _counted(folder: Path) -> int:
    try:
        return int(json.loads((folder / PROGRESS).read_bytes())["steps"])
    except (OSError, ValueError, TypeError, KeyError):
        return 0


def recover(folder: Path) -> tuple[int, int]:
    """The number of finished steps, and the length of the records that belong to them. It only reads."""
    steps, path = _counted(folder), folder / RECORDS
    if not path.is_file() or not path.stat().st_size:
        return steps, 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        keep = end = len(data)
        torn = False
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            step = _step_of(data[start:end])
            if step is None and data[end - 1 : end] != b"\n":
                torn, keep = True, start
            elif torn and step == steps:
                keep = start  # written by the step that was cut short, which will run again
            elif step is not None:
                # The count is written after the records, and a copy of the folder may lack it.
                return max(steps, step + 1), keep
            end = start
    return steps, keep


def _lock(file: io.FileIO, folder: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        # Unlike flock, this is not inherited by data loaders' workers, which may outlive a killed run.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise OptapError(f"Another process is writing to {folder}. Choose another folder.") from None
    except OSError:
        pass  # a file system without locks


class RecordLog:
    """The open files of a `RunFolder` that is being written, and the lock on it.

    It appends whole steps, unbuffered, so that a killed process loses none that it finished.
    """

    def __init__(self, folder: Path) -> None:
        self.first_step, length = recover(folder)
        with contextlib.ExitStack() as stack:
            (folder / PROGRESS).touch()
            self._progress = stack.enter_context(io.FileIO(folder / PROGRESS, "r+"))
            _lock(self._progress, folder)
            self._records = stack.enter_context(io.FileIO(folder / RECORDS, "a+"))
            if self._records.seek(0, io.SEEK_END) > length:
                self._records.truncate(length)
            self._records.seek(max(length - 1, 0))
            self._mid_line = length > 0 and self._records.read(1) != b"\n"
            self.count(self.first_step)
            self._progress.truncate()
            self.close = stack.pop_all().close

    def append(self, lines: bytes) -> None:
        """Write all of `lines` or, raising `OSError`, none."""
        length = self._records.seek(0, io.SEEK_END)
        rest = memoryview(b"\n" + lines if self._mid_line else lines)
        try:
            while rest:
                rest = rest[self._records.write(rest) :]
        except BaseException:
            try:
                self._records.truncate(length)
            except OSError:
                self._mid_line = True
            raise
        self._mid_line = False

    def count(self, steps: int) -> None:
        # Fixed width and in place: it needs no new space, so it works on a full disk.
        self._progress.seek(0)
        self._progress.write(b'{"steps": %-20d}\n' % steps)
