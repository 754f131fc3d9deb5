"""What backends and batch strategies implement, and what the runtime hands to them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import torch

from optap._errors import OptapError
from optap.runtime._descriptor import Descriptor


class BackendError(OptapError, RuntimeError):
    """A backend failed to compile or to run. Its own exception is the cause."""


class OffloadTimeoutError(OptapError, TimeoutError):
    """A call took longer than its timeout, and was cancelled."""


class Cancellation:
    """Tells a running backend that nobody waits for its result any more. `Executable.run` is given one."""

    def __init__(self) -> None:
        self.cancelled = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have `callback` called on cancellation: from another thread, or now if that has happened."""
        with self._lock:
            if not self.cancelled:
                self._callbacks.append(callback)
                return
        callback()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()


@attrs.frozen(eq=False)
class Computation:
    """What a backend compiles.

    `inputs` are offline descriptors, with -1 for a size that varies between runs. A backend that has
    ``translate`` gets its result as `translation`. Any other gets `function`, which runs the module in
    PyTorch from input descriptors to output descriptors. `weights` are those that ``compile`` is given.
    """

    inputs: tuple[Descriptor, ...]
    translation: bytes | None = attrs.field(default=None, repr=False)
    function: Callable[[Sequence[Descriptor]], list[Descriptor]] | None = None
    weights: Sequence[Descriptor] = attrs.field(default=(), repr=False)


class Executable(Protocol):
    """A compiled graph, as `Backend.compile` returns it. It may run in several threads at once.

    docs/extending/runtime.md has its optional members, such as ``intermediates`` and ``save``.
    """

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> Sequence[Descriptor] | None:
        """Fill `outputs` and return None, or return descriptors of new memory.

        `outputs` is None where a shape depends on the data, or the backend sets ``allocates_outputs``.
        Return only when no buffer is in use any more, also after a cancellation.
        """


class Backend(Protocol):
    """What a ``backend`` plugin implements, for the offload engine: a runtime that compiles a module.

    It may also have ``translate(program) -> bytes`` and flags: docs/extending/runtime.md.
    """

    @property
    def dynamic_shapes(self) -> bool:
        """Whether one executable takes inputs of several sizes. If not, each size is compiled apart."""

    def compile(self, computation: Computation, weights: Sequence[Descriptor]) -> Executable:
        """Compile it. `weights` are the module's parameters and buffers, under the module's names."""


class BatchStrategy(Protocol):
    """What a ``batch_strategy`` plugin implements: it tells the offload engine at which sizes a call runs.

    It may also have ``length(length, max_seq) -> int``.
    """

    @property
    def needs_dynamic_shapes(self) -> bool:
        """Whether it runs at so many sizes that a backend with static shapes is of no use."""

    def split(self, batch: int, max_batch: int | None) -> Sequence[tuple[int, int]]:
        """The runs for `batch` rows, each as (rows taken, size that they are padded to)."""


@attrs.frozen(eq=False)
class Inspection:
    """From `Offloaded.inspect`: a call's result, and each operator's by (address, visit), in order."""

    output: Any
    values: dict[tuple[str, int], torch.Tensor]
