"""Write a file so that neither a reader nor a kill ever meets half of it, and make temporary folders."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# By default these end the process at once, and no ``finally`` or exit handler runs.
_FATAL = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
_temporary: dict[Path, int] = {}  # each with the process that made it, since a fork inherits this


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _on_signal(number: int, _frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _on_signal:
        return  # a newer handler has called the one that it replaced, and expects to go on
    for path, process in list(_temporary.items()):
        if process == os.getpid():
            _remove(path)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process ignores a signal that has no handler


def _replace_handlers(old: object, new: "signal._HANDLER") -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _FATAL:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


@contextlib.contextmanager
def _removed_at_end(path: Path) -> Iterator[None]:
    """Remove a file or a folder when the block ends, or before SIGTERM or SIGHUP ends the process.

    The handler is there only while such a path is, and never replaces one of the program's own.
    """
    process = _temporary[path] = os.getpid()
    try:
        _replace_handlers(signal.SIG_DFL, _on_signal)
        yield
    finally:
        if os.getpid() == process:
            _remove(path)
        _temporary.pop(path, None)
        if not _temporary:
            _replace_handlers(_on_signal, signal.SIG_DFL)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` if the block succeeds, and is removed if not."""
    # The name is short whatever the target's length, and differs for writers that run at the same time.
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}-{threading.get_ident()}.part")
    with _removed_at_end(draft):
        yield draft
        draft.replace(path)


@contextlib.contextmanager
def temporary_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in TMPDIR, that goes when the block ends or the process is terminated."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with _removed_at_end(folder):
        yield folder
