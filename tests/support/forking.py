"""Run part of a test in a forked process, which may then be killed or meet a full disk."""

import contextlib
import gc
import os
import signal
import traceback
import warnings

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


def forked(function):
    """Call ``function(tell)`` in a child. Returns its exit code, and the words that it passed to `tell`."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other tests' threads
        child = os.fork()
    if not child:
        status = 1
        gc.freeze()  # a runtime that an earlier test left behind cannot be collected without its threads
        try:
            function(lambda word: os.write(writing, f"{word}\n".encode()))
            status = 0
        except BaseException:
            os.write(writing, traceback.format_exc().encode())
        finally:
            os._exit(status)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        told = pipe.read().splitlines()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != 1, "\n".join(told)
    return status, told


def kill_self(number=signal.SIGTERM if os.name == "nt" else signal.SIGKILL):
    os.kill(os.getpid(), number)


@contextlib.contextmanager
def full_disk(largest_file):
    """Inside, a write beyond this many bytes of any file fails."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
