"""The code on an operator's source line."""

import datetime
import linecache
from pathlib import Path

_LONGEST = 240


def code_at(source: str, started: object) -> str:
    """The text at ``file:line``, or nothing if the file may have changed since the run `started`."""
    name, _, line = source.rpartition(":")
    # A run folder can come from anywhere, and the page goes anywhere: quote Python files alone.
    if not (name.endswith(".py") and line.isdecimal()):
        return ""
    try:
        path = Path(name).resolve()
        since = datetime.datetime.fromisoformat(str(started)).timestamp() + 1  # it has whole seconds
        if not (Path(name).is_absolute() and path.suffix == ".py" and path.is_file()):
            return ""
        if path.stat().st_mtime > since:
            return ""
    except (OSError, ValueError):
        return ""
    linecache.checkcache(name)
    return linecache.getline(name, int(line)).strip()[:_LONGEST]
