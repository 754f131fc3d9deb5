"""Find the line of the user's script that has led to the running code."""

import functools
import sysconfig
from types import FrameType

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PASSED_BY = ("torch", "optap", "optap_plugins", "contextlib", "functools")
_DEMO = "optap_plugins.cli.demo."  # its training loops stand for a user's


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return file.startswith((*_INSTALLED, "<"))


def script_line(frame: FrameType | None) -> str | None:
    """``file:line`` of the innermost frame in the user's own code; failing that, in a library above torch."""
    library = None
    while frame is not None:
        name = frame.f_globals.get("__name__") or ""
        if name.partition(".")[0] not in _PASSED_BY or name.startswith(_DEMO):
            if name == "__main__" or name.startswith(_DEMO) or not _is_installed(frame.f_code.co_filename):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
            library = library or f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return library
