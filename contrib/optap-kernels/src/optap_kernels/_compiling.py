"""Compile a loop once for each machine, and keep the code in numba's cache."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

import numba

from optap.provisional import warn

_F = TypeVar("_F", bound=Callable[..., Any])
# With NumPy's error model a division by zero gives inf, as it does in torch.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A child that was forked in the middle of a compilation would wait for numba's own lock for ever.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def helper(function: _F) -> _F:
    """Mark a function that only compiled loops call. It becomes part of their code."""
    return cast(_F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: _F) -> _F:
    """As `helper`, with a copy at each call, in which LLVM folds the constant arguments."""
    return cast(_F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


@functools.cache
def _source_digest() -> str:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    sources = (file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def compiled(loop: _F, signature: str) -> _F:
    """`loop` as machine code, which runs without the GIL."""
    with _lock:
        return cast(_F, _compiled(loop, signature))


@functools.cache
def _compiled(loop: Any, signature: str) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    # numba names the cache's files after the function. It would not notice a change to a helper's file.
    loop.__qualname__ = f"{loop.__name__}_{_source_digest()}"
    try:
        return numba.njit(signature, cache=True, **_OPTIONS)(loop)
    except Exception as error:  # No folder is writable, the disk is full, or a file is damaged.
        code = numba.njit(signature, **_OPTIONS)(loop)
        warn(
            f"optap-kernels cannot use its cache ({type(error).__name__}: {error}), so each process compiles "
            "for some seconds. Set NUMBA_CACHE_DIR to an empty folder that it may write to."
        )
        return code
