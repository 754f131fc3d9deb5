"""What optap does about signals: remove its temporary files, and tell an exit that a signal has caused."""

import contextlib
import os
import shutil
import signal
import threading
import traceback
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
def removed_at_end(path: Path) -> Iterator[None]:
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


def is_failure(error: object) -> bool:
    """Whether `error` stops a program before its work is done.

    ``sys.exit(0)`` does so only in a signal handler, where it may come in the middle of anything.
    """
    if not isinstance(error, SystemExit) or error.code:
        return error is not None
    return any(_is_signal_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_signal_handler(frame: FrameType) -> bool:
    """A handler's arguments are the signal and the frame that it has interrupted, which is its caller's."""
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    arguments += [item for given in arguments if type(given) is tuple for item in given]
    return frame.f_back is not None and any(given is frame.f_back for given in arguments)
