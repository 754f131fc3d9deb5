"""Pause Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the cycle collector off for a block that makes many small objects and keeps them.

    Those would set off full collections, and each of these visits all of torch's objects to free nothing.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
