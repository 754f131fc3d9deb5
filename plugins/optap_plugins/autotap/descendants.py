"""Notice the processes below this one that load torch. It reads ``/proc``, so it sees none but on Linux."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_INTERVAL = 0.5  # seconds; importing torch takes longer
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat
# torch.compile starts workers, and probes of the CPU, with a PYTHONPATH of its own. They run no script.
_COMPILER_MARKS = ("_inductor", "from ctypes import cdll")


def _below(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):  # it has ended
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                yield child
                yield from _below(child)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


class DescendantWatch:
    """A thread that lists in `found` the command line of each new program below this one that has torch.

    `Followers` compares that with the processes which have reported, to name those that optap has missed.
    """

    def __init__(self) -> None:
        self.found: dict[int, str] = {}
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._ignored = set(_below(self._pid))
        self._thread = threading.Thread(target=self._run, name="optap-descendants", daemon=True)
        if Path(f"/proc/{self._pid}/task").is_dir():
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            for pid in set(_below(self._pid)) - self.found.keys() - self._ignored:
                with contextlib.suppress(OSError, IndexError):  # it has ended
                    self._look_at(Path(f"/proc/{pid}"), pid)

    def _look_at(self, folder: Path, pid: int) -> None:
        flags = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[6])
        # A forked child is followed through its parent's hooks.
        if not flags & _FORKED_WITHOUT_EXEC and b"libtorch_python" in (folder / "maps").read_bytes():
            words = (folder / "cmdline").read_bytes().split(b"\0")
            command = os.fsdecode(b" ".join(words)).strip()
            if any(mark in command for mark in _COMPILER_MARKS):
                self._ignored.add(pid)
            else:
                self.found[pid] = command
