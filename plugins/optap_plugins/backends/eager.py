"""PyTorch itself, behind the same descriptors as any other backend."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.overrides import TorchFunctionMode

import optap
from optap.runtime import Cancellation, Computation, Descriptor
from optap.tracing import Call, Run, tensors_in
from optap_plugins.backends.labels import ModuleCall


@attrs.frozen
class Eager:
    """Runs the module in PyTorch. It needs no export, and so takes any module.

    Options:
        dynamic_shapes: False makes it pose as a backend with static shapes.
    """

    dynamic_shapes: bool = attrs.field(default=True, kw_only=True)

    takes_strides = True
    allocates_outputs = True

    def compile(self, computation: Computation, weights: Sequence[Descriptor]) -> "EagerExecutable":
        assert computation.function is not None
        return EagerExecutable(computation.function)


class _Interruptible(TorchFunctionMode):
    """Stops an `EagerExecutable` at the next operator after its run has been cancelled."""

    def __init__(self, cancel: Cancellation) -> None:
        super().__init__()
        self._cancel = cancel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._cancel.cancelled:
            raise optap.OptapError("The run was cancelled.")
        return func(*args, **(kwargs or {}))


@attrs.frozen
class EagerExecutable:
    """What `Eager` compiles: it calls the module, and taps a copy of it for intermediates and profiles."""

    function: Callable[[Sequence[Descriptor]], list[Descriptor]]

    def run(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, cancel: Cancellation | None
    ) -> list[Descriptor]:
        with _Interruptible(cancel) if cancel else contextlib.nullcontext():
            return self.function(inputs)

    def intermediates(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor], dict[tuple[str, int], torch.Tensor]]:
        values = {}

        def keep(call: Call, result: Any) -> None:
            if found := tensors_in(result):
                values[call.address, call.visit] = found[0].clone()

        module, args, kwargs = call
        with optap.attach(module, group=False) as tap:
            tap.after("*", keep)
            module(*args, **kwargs)
        return self.function(inputs), values

    def profile(
        self, inputs: Sequence[Descriptor], outputs: Sequence[Descriptor] | None, call: ModuleCall
    ) -> tuple[list[Descriptor], list[dict[str, Any]]]:
        events = []

        def measure(call: Call, run: Run) -> Any:
            start = time.perf_counter()
            result = run()
            span = {"ts": start * 1e6, "dur": (time.perf_counter() - start) * 1e6}
            events.append({"name": call.op, **span, "args": {"address": call.address, "visit": call.visit}})
            return result

        returned = self.function(inputs)  # first, so that the timed run is warm
        module, args, kwargs = call
        with optap.attach(module, group=False) as tap:
            tap.around("*", measure)
            module(*args, **kwargs)
        return returned, events
