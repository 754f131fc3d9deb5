"""The lock that keeps a second writer out of a run folder."""

import contextlib
import io
import os
import sys
import weakref
from pathlib import Path

from optap import OptapError

# The locks that this process holds, by the device and the inode of their files.
_held: "weakref.WeakValueDictionary[tuple[int, int], FolderLock]" = weakref.WeakValueDictionary()


def _leave_to_parent() -> None:
    """A forked child shares the locks. A data loader's worker may outlive a killed run, and must not."""
    for lock in list(_held.values()):
        lock.file.close()
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class FolderLock:
    """An open file that no other process can lock. A `RecordLog` writes only as long as `file` is open.

    A newer lock of the same process takes over, as when a notebook's cell resumes its run a second time.
    """

    def __init__(self, path: Path) -> None:
        path.touch()
        self.file = io.FileIO(path, "r+")
        status = os.fstat(self.file.fileno())
        if (older := _held.get(key := (status.st_dev, status.st_ino))) is not None:
            older.release()
        if sys.platform != "win32":
            import fcntl

            try:
                # A lock from lockf would be lost as soon as this process read the file, as a report does.
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                self.file.close()
                raise OptapError(
                    f"Another process is writing to {path.parent}. Choose another folder."
                ) from None
            except OSError:
                pass  # a file system without locks
        _held[key] = self

    def release(self) -> None:
        if sys.platform != "win32" and not self.file.closed:
            import fcntl

            with contextlib.suppress(OSError):  # a child that has just been forked may still have the file
                fcntl.flock(self.file, fcntl.LOCK_UN)
        self.file.close()
