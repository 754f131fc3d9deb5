"""What the ``nonfinite`` feature keeps of a call, and the queue in which calls wait for their device."""

import threading
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias

import attrs
import torch

from optap.features import FeatureTap
from optap_plugins.capture import CapturedCall
from optap_plugins.features.nonfinite.values import TensorSnapshot, read_counts, read_ranges

_MOST_WAITING_CALLS = 4096
_MOST_WAITING_BYTES = 1 << 29

Reason: TypeAlias = Literal[
    "settled", "mask", "pole", "constant", "ignored", "uninitialized", "input", "weight"
]


@attrs.frozen(eq=False)
class Cause:
    """Why a tensor is not finite. `OriginClassifier` keeps one for the memory of each such tensor.

    ``settled`` means that the value has been reported or excused. With any other reason it may be
    intended, as a mask is, and it is reported only if it does harm later.
    """

    reason: Reason
    birth: "Operation | None" = None  # for an input or a weight: the first call that passed it on
    name: str | None = None
    earlier: "Cause | None" = None  # how an input or a weight came to be so


SETTLED = Cause("settled")


@attrs.define(eq=False)
class Operation:
    """One forward call and its tensors. The feature makes it, and `OriginClassifier` examines it."""

    tap: FeatureTap
    address: str
    op: str
    like: str  # the operator of torch that it is treated as: `op`, unless a rule gives it a category
    visit: int
    source: str | None
    captured: CapturedCall
    inputs: list[TensorSnapshot]  # in the order of `call.tensors`
    arguments: list[TensorSnapshot]  # those that a replay takes: all but ``out``
    operands: list[TensorSnapshot]  # those whose values the operator reads
    outputs: list[TensorSnapshot]
    in_place: bool
    recomputing: bool
    needs_grad: tuple[int, ...] = ()
    is_watched: bool = False  # its gradients will be checked too
    cause: Cause | None = None  # why its inputs or results are not finite, for the backward
    names: dict[int, str] = attrs.Factory(dict)  # of inputs, by place
    gradients: dict[int, TensorSnapshot] = attrs.Factory(dict)  # of outputs, by place

    @property
    def scalars(self) -> list[float]:
        """The Python numbers among the arguments."""
        values = (*self.captured.args, *self.captured.kwargs.values())
        return [value for value in values if type(value) in (int, float)]

    def intact_arguments(self) -> list[torch.Tensor] | None:
        """The tensors for a replay; None if one is not dense, or has been overwritten since."""
        tensors = [
            snapshot.tensor
            for snapshot in self.arguments
            if snapshot.tensor is not None and snapshot.is_intact
        ]
        return tensors if len(tensors) == len(self.arguments) else None

    def release(self, *, keep: bool = False) -> None:
        for snapshot in self.inputs:
            snapshot.release(keep=keep)
        for snapshot in self.outputs:
            snapshot.release()


def waits(tensor: torch.Tensor) -> bool:
    """Whether reading `tensor` would make the host wait for a device."""
    return not tensor.is_cpu


class DeferredChecks:
    """The queue of checks that the feature has submitted. All models of a tap share one.

    On the host a check runs at once. On another device, checks wait and then run in order, after one
    transfer of all their ranges. They keep their tensors meanwhile, so the findings are the same.
    If some results are not finite, what the classifier will ask about their calls is read together too.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiting: list[Callable[[], None]] = []
        self._results: list[tuple[TensorSnapshot, Operation | None]] = []
        self._users: dict[int, list[TensorSnapshot]] = {}  # by storage
        self._bytes = 0
        self.is_due_after_backward = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def submit(
        self,
        check: Callable[[], None],
        results: list[TensorSnapshot],
        call: Operation | None = None,
        *,
        needs: Iterable[TensorSnapshot] = (),
    ) -> None:
        """Run `check` once the ranges of `results`, which come from `call`, are on the host.

        The elements of `results` and `needs` are kept from being overwritten until then.
        """
        tensors = [snapshot.tensor for snapshot in results if snapshot.tensor is not None]
        with self.lock:
            if not self._waiting and not any(map(waits, tensors)):
                return check()
            for snapshot in results:
                snapshot.measure()
            self._waiting.append(check)
            self._results += [(snapshot, call) for snapshot in results]
            self._bytes += sum(tensor.nbytes for tensor in tensors)
            for snapshot in (*results, *needs):
                self._users.setdefault(id(snapshot.storage), []).append(snapshot)
            if self._bytes > _MOST_WAITING_BYTES or len(self._waiting) >= _MOST_WAITING_CALLS:
                self.flush()

    def protect(self, storage: torch.UntypedStorage | None, limit: float) -> None:
        """An operator is about to write to `storage`: copy what waiting checks still need of it."""
        with self.lock:
            for snapshot in self._users.pop(id(storage), ()):
                snapshot.protect(limit)
                self._bytes += 0 if snapshot.tensor is None else snapshot.tensor.nbytes

    def flush(self) -> None:
        with self.lock:
            waiting, results = self._waiting, self._results
            self._waiting, self._results, self._users, self._bytes = [], [], {}, 0
            self.is_due_after_backward = False
            read_ranges(snapshot for snapshot, _ in results)
            _read_surroundings(results)
            for check in waiting:
                check()


def _read_surroundings(results: list[tuple[TensorSnapshot, Operation | None]]) -> None:
    """Read the other tensors of each call that has made or taken a non-finite result.

    The classifier would read them one by one. A NaN reaches every later call, and a mask every layer.
    """
    bad = [(snapshot, call) for snapshot, call in results if not snapshot.is_finite]
    if not bad:
        return
    calls = {call for _, call in bad if call is not None}
    snapshots = [it for call in calls for it in (*call.operands, *call.outputs, *call.gradients.values())]
    storages = {id(snapshot.storage) for snapshot, _ in bad if snapshot.storage is not None}
    snapshots += [it for _, call in results if call for it in call.operands if id(it.storage) in storages]
    for snapshot in snapshots:
        snapshot.measure()
    read_ranges(snapshots)
    read_counts(snapshot for snapshot in snapshots if snapshot.only_minus_inf)
