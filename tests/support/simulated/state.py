"""What a test can set on the simulated device, and what it can count there."""

import collections
import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable

import torch

NAME = "sim"
torch.utils.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)

_OUR_FILE = re.compile(r"/optap(?:_plugins)?/(.+\.py)$")
# Operators pass through these on their way from the model to torch.
_PASSING = ("tracing/_mode.py", "tracing/_hooks.py", "tracing/_scopes.py", "tracing/_wrappers.py")


@dataclasses.dataclass
class Settings:
    """The device's abilities and faults. The `sim` fixture resets them after each test."""

    missing_dtypes: tuple[torch.dtype, ...] = ()
    """Making a tensor of one of these raises TypeError, as float64 and float8 do on MPS."""
    has_room: Callable[[torch.Tensor], bool] | None = None
    """Asked with the values of each new tensor. Where it says no, the device is out of memory."""
    faults: dict[str, Callable[[torch.Tensor], object]] = dataclasses.field(default_factory=dict)
    """For an ATen name such as ``gelu``, a function that spoils the kernel's result in place."""
    reduced_precision: bool = False
    """Whether half-precision products keep partial sums in half precision where torch's switch allows it.
    cuBLAS does so for some shapes only."""

    def reset(self):
        vars(self).update(vars(Settings()))


@dataclasses.dataclass(eq=False)
class Activity:
    """What the device did inside a `count` block."""

    kernels: int = 0
    waits: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """The host syncs, by their cause and the line of optap that made them."""

    @property
    def syncs(self):
        return self.waits.total()


settings = Settings()
_counting: list[Activity] = []
capturing: list = []  # the graph that is being captured, if any


@contextlib.contextmanager
def count():
    """A block whose kernel launches and host syncs are counted, in all threads."""
    _counting.append(activity := Activity())
    try:
        yield activity
    finally:
        _counting.remove(activity)


def note_kernel():
    for activity in _counting:
        activity.kernels += 1


def note_sync(cause):
    """The host would now wait for the device."""
    if capturing:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause} at {_caller()}")
    for activity in _counting:
        activity.waits[cause, _caller()] += 1


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        found = _OUR_FILE.search(frame.f_code.co_filename)
        if found and found[1] not in _PASSING:
            return f"{found[1]}:{frame.f_lineno}"
    return "outside optap"
