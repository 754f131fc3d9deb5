"""Tell an exit that a signal has caused from one that a program has chosen."""

import traceback
from types import FrameType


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
