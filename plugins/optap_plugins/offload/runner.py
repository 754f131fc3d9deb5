"""Run the calls of one offloaded module: at once, in the background, or with a look inside the backend."""

import concurrent.futures
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from optap import OptapError, OptapWarning
from optap.provisional import OffloadOptions, is_symbolic, is_transformed
from optap.runtime import Cancellation, Descriptor, Inspection
from optap_plugins.offload import saving
from optap_plugins.offload.batch_plan import BatchPlan
from optap_plugins.offload.batching.axes import shapes_of
from optap_plugins.offload.bound_executable import BoundExecutable
from optap_plugins.offload.flattening.flat_module import Parts
from optap_plugins.offload.flattening.values import descriptors
from optap_plugins.offload.futures import WorkerPool
from optap_plugins.offload.options import checked_timeout
from optap_plugins.offload.planner import Planner


class Runner:
    """The built-in `OffloadRunner`. `Engine` makes one for each `Offloaded`, which passes its calls on to it.

    `path` is the module's place in the whole model, and goes in front of the addresses of its operators.
    """

    def __init__(
        self, module: torch.nn.Module, options: OffloadOptions, timeout: float | None, path: str
    ) -> None:
        self.module = module
        self._planner = Planner(module, options)
        self._workers = WorkerPool()
        self._timeout = checked_timeout(timeout)
        self._path = path

    @property
    def options(self) -> OffloadOptions:
        return self._planner.options

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        plan = self._planner.start(args, kwargs)
        if self.options.translates and any(weight.is_inference() for weight in self.module.parameters()):
            warnings.warn(
                f"The weights of {type(self.module).__name__} were made under inference_mode, so writes to "
                "them leave no trace. Call refresh() after load_state_dict, or make the module outside "
                "that mode.",
                OptapWarning,
                stacklevel=3,  # the line that calls `offload`
            )
        return plan.precision

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        planner = self._planner
        timeout = self._pop_option(kwargs, "timeout", self._timeout) if kwargs else self._timeout
        arguments, parts = planner.signature.flatten(args, kwargs)
        if parts and type(parts[0]) is not torch.Tensor and is_symbolic(parts[0]):
            return self.module(*args, **kwargs)  # a module around this one is being exported
        if is_transformed():
            raise OptapError("An offloaded module cannot run under vmap, grad or another transform.")
        plan, parts = planner.prepare(arguments, parts, len(args))
        weight = planner.trainable_weight(plan, parts) if torch.is_grad_enabled() else None
        if timeout is None:
            # Most calls need no padding or splitting, and save a Python frame by going around the plan.
            return planner.finish(plan, (plan.direct or plan).run(parts, None), weight)
        seconds = checked_timeout(timeout)
        _synchronize_streams(parts)
        future = self._workers.start(lambda cancel: _run_and_wait(plan, parts, cancel))
        try:
            if not concurrent.futures.wait([future], seconds).done:
                future.expire(self._label, timeout)
            return planner.finish(plan, future.result(), weight)
        finally:
            future.cancel()  # stops the backend if Ctrl-C has ended the wait

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> concurrent.futures.Future[Any]:
        planner = self._planner
        timeout = checked_timeout(self._pop_option(kwargs, "timeout", self._timeout))
        after = self._pop_option(kwargs, "after", None)
        needs_gradients = torch.is_grad_enabled()

        def prepare() -> tuple[BatchPlan, Parts, torch.Tensor | None]:
            plan, parts = self._prepare(args, kwargs, adjust=True)
            _synchronize_streams(parts)
            return plan, parts, planner.trainable_weight(plan, parts) if needs_gradients else None

        ready = prepare() if after is None else None

        def work(cancel: Cancellation) -> Any:
            plan, parts, weight = ready or prepare()
            return planner.finish(plan, _run_and_wait(plan, parts, cancel), weight)

        future = self._workers.start(work, after)
        if timeout is not None:
            future.expire_in(self._label, timeout)
        return future

    def inspect(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inspection:
        backend = self.options.backend_name
        values: dict[tuple[str, int], torch.Tensor] = {}

        def run(executable: Any, inputs: Sequence[Descriptor], outputs: Any, parts: Parts) -> Any:
            if not hasattr(executable, "intermediates"):
                raise OptapError(f"The backend {backend} does not show its intermediate values.")
            returned, found = executable.intermediates(inputs, outputs, _module_call(plan, parts))
            values.update({(self._prefixed(address), visit): it for (address, visit), it in found.items()})
            return returned

        plan, parts = self._prepare(args, kwargs, adjust=False)
        with torch.no_grad():
            return Inspection(self._planner.finish(plan, plan.run(parts, None, run), None), values)

    def profile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        backend = self.options.backend_name
        events: list[dict[str, Any]] = []

        def run(executable: Any, inputs: Sequence[Descriptor], outputs: Any, parts: Parts) -> Any:
            start = time.perf_counter()
            if hasattr(executable, "profile"):
                returned, found = executable.profile(inputs, outputs, _module_call(plan, parts))
            else:
                returned = executable.run(inputs, outputs, None)
                found = [{"name": backend, "ts": 0, "dur": (time.perf_counter() - start) * 1e6}]
            # The pieces of a split batch follow each other, without the set-up in between.
            shift = max((it["ts"] + it["dur"] for it in events), default=0)
            shift -= min((it["ts"] for it in found), default=0)
            for event in found:
                details = dict(event.get("args", {}))
                if "address" in details:
                    details["address"] = self._prefixed(details["address"])
                place = {"name": details.get("address", event["name"]), "ts": event["ts"] + shift}
                events.append(
                    {"ph": "X", "cat": backend, "pid": 0, "tid": 0, **event, **place, "args": details}
                )
            return returned

        plan, parts = self._prepare(args, kwargs, adjust=True)
        with torch.no_grad():
            plan.run(parts, None, run)
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = (args, kwargs) if args or kwargs else self._planner.example_call()
        if call is None:
            raise OptapError("A copy of an offloaded module has no example. Pass a call's arguments to save.")
        plan, bound, parts = self._unadjusted(*call)
        saving.save(plan.compilation, bound, shapes_of(parts), path)

    def compiled(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any, Sequence[Descriptor]]:
        plan, bound, parts = self._unadjusted(args, kwargs)
        return bound.executable, _module_call(plan, parts), descriptors(plan.compilation.inputs, parts)

    def _unadjusted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[BatchPlan, BoundExecutable, Parts]:
        plan, parts = self._prepare(args, kwargs, adjust=False)
        if plan.direct is None:
            raise OptapError("Nothing is compiled for an empty batch. Pass a call that has rows.")
        return plan, plan.direct, parts

    def refresh(self) -> None:
        self._planner.invalidate()

    @property
    def _label(self) -> str:
        return f"{type(self.module).__name__} on {self.options.backend_name}"

    def _pop_option(self, kwargs: dict[str, Any], name: str, default: Any) -> Any:
        """Take a keyword such as ``timeout`` out of a call, unless it is a parameter of the module's own."""
        return default if name in self._planner.signature.parameters else kwargs.pop(name, default)

    def _prepare(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, adjust: bool
    ) -> tuple[BatchPlan, Parts]:
        return self._planner.prepare(*self._planner.signature.flatten(args, kwargs), len(args), adjust)

    def _prefixed(self, address: str) -> str:
        """An address within the module, as an address within the whole model."""
        if not self._path:
            return address
        path = "".join(f"%{ord(it):02X}" if it in "/@*?[%" else it for it in self._path)
        return f"{path}{'' if address.startswith('/') else '.'}{address}"


def _module_call(plan: BatchPlan, parts: Parts) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
    """Copies of the module and of a run's arguments, which a backend may run in PyTorch to find addresses."""
    scratch = plan.compilation.flat.isolated()
    return scratch.module, *scratch.call_for([part.clone() for part in parts])


def _synchronize_streams(parts: Parts) -> None:
    """Another thread has another stream, so what this thread's stream still writes must be finished first."""
    for device in {part.device for part in parts if not part.is_cpu}:
        torch.accelerator.current_stream(device).synchronize()


def _run_and_wait(plan: BatchPlan, parts: Parts, cancel: Cancellation) -> Parts:
    with torch.no_grad():
        outputs = plan.run(parts, cancel)
    _synchronize_streams(outputs)
    return outputs
