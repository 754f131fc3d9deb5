"""What the ``nonfinite`` feature keeps of a call, and the queue in which calls wait for their device."""

import threading
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import attrs
import torch

from optap.features import FeatureTap
from optap_plugins.capture import CapturedCall
from optap_plugins.features.nonfinite.values import Held, read_ranges

_WINDOW_CALLS = 4096
_WINDOW_BYTES = 1 << 29

Reason: TypeAlias = Literal[
    "settled", "mask", "pole", "constant", "ignored", "uninitialized", "input", "weight"
]


@attrs.frozen(eq=False)
class Cause:
    """Why a tensor is not finite. It is ``settled`` once that is reported or excused; until then it waits."""

    reason: Reason
    birth: "Operation | None" = None  # for an input or a weight: the first call that passed it on
    name: str | None = None
    earlier: "Cause | None" = None  # how an input or a weight came to be so


SETTLED = Cause("settled")


@attrs.define(eq=False)
class Operation:
    """One forward call."""

    tap: FeatureTap
    address: str
    op: str
    visit: int
    source: str | None
    captured: CapturedCall
    inputs: list[Held]  # in the order of `call.tensors`
    arguments: list[Held]  # those that a replay takes: all but ``out``
    operands: list[Held]  # those whose values the operator reads
    outputs: list[Held]
    in_place: bool
    recomputing: bool
    needs_grad: tuple[int, ...] = ()
    is_watched: bool = False  # its backward may come
    cause: Cause | None = None  # of what is not finite among its tensors
    names: dict[int, str] = attrs.Factory(dict)  # of inputs, by place
    gradients: dict[int, Held] = attrs.Factory(dict)  # of outputs, by place

    @property
    def scalars(self) -> list[float]:
        """The Python numbers among the arguments."""
        values = (*self.captured.args, *self.captured.kwargs.values())
        return [value for value in values if type(value) in (int, float)]

    def intact_arguments(self) -> list[torch.Tensor] | None:
        """The tensors for a replay; None if one is not dense, or has been overwritten since."""
        tensors = [held.tensor for held in self.arguments if held.tensor is not None and held.is_intact]
        return tensors if len(tensors) == len(self.arguments) else None

    def release(self, *, keep: bool = False) -> None:
        for held in self.inputs:
            held.release(keep=keep)
        for held in self.outputs:
            held.release()


def waits(tensor: torch.Tensor) -> bool:
    """Whether reading `tensor` would make the host wait for a device."""
    return not tensor.is_cpu


class Window:
    """Examines calls in order: at once on the host, and otherwise in batches, with one read for each.

    Waiting calls keep their tensors, so that the few that need it get the same close look on any device.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._jobs: list[Callable[[], None]] = []
        self._results: list[Held] = []
        self._users: dict[int, list[Held]] = {}  # by storage
        self._bytes = 0
        self.is_due_after_backward = False

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: Callable[[], None], results: list[Held], others: Iterable[Held] = ()) -> None:
        """Run `job` once the ranges of `results` are on the host."""
        tensors = [held.tensor for held in results if held.tensor is not None]
        with self.lock:
            if not self._jobs and not any(map(waits, tensors)):
                return job()
            for held in results:
                held.measure()
            self._jobs.append(job)
            self._results += results
            self._bytes += sum(tensor.nbytes for tensor in tensors)
            for held in (*results, *others):
                self._users.setdefault(id(held.storage), []).append(held)
            if self._bytes > _WINDOW_BYTES or len(self._jobs) >= _WINDOW_CALLS:
                self.flush()

    def protect(self, storage: torch.UntypedStorage | None, limit: float) -> None:
        """An operator is about to write to `storage`."""
        with self.lock:
            for held in self._users.pop(id(storage), ()):
                held.protect(limit)
                self._bytes += 0 if held.tensor is None else held.tensor.nbytes

    def flush(self) -> None:
        with self.lock:
            jobs, results = self._jobs, self._results
            self._jobs, self._results, self._users, self._bytes = [], [], {}, 0
            self.is_due_after_backward = False
            read_ranges(results)
            for job in jobs:
                job()
