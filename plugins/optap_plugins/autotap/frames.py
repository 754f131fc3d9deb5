"""Find the line of the user's script that has led to the running code."""

import functools
import sysconfig
from types import FrameType
from typing import Literal

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PASSED_BY = ("torch", "optap", "optap_plugins", "contextlib", "functools")
_DEMO = "optap_plugins.cli.demo."  # its training loops stand for a user's


def _is_installed(file: str) -> bool:
    # Python may also have the packages of the user, of the system or of another environment on its path.
    return file.startswith((*_INSTALLED, "<")) or "site-packages" in file or "dist-packages" in file


@functools.lru_cache(maxsize=4096)
def _origin(module: str, file: str) -> Literal["script", "library"] | None:
    """None for the code of torch and optap."""
    if module == "__main__" or module.startswith(_DEMO):
        return "script"
    if module.partition(".")[0] in _PASSED_BY:
        return None
    return "library" if _is_installed(file) else "script"


def script_line(frame: FrameType | None) -> str | None:
    """``file:line`` of the innermost frame in the user's own code; failing that, in a library above torch."""
    library = None
    while frame is not None:
        if origin := _origin(frame.f_globals.get("__name__") or "", file := frame.f_code.co_filename):
            if origin == "script":
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return library
