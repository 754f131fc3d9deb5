"""The module that `offload` returns."""

import concurrent.futures
import time
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch

from optap._errors import OptapError
from optap._torch import is_transformed, share_state
from optap.runtime._descriptor import Descriptor, is_symbolic
from optap.runtime._engine import Engine
from optap.runtime._function import Parts
from optap.runtime._futures import Workers
from optap.runtime._options import Options, checked_timeout
from optap.runtime._plan import Plan
from optap.runtime._protocols import Cancellation, Inspection


class Offloaded(torch.nn.Module):
    """Runs a module on a backend. It takes the module's arguments, and has its weights and attributes.

    A call also takes ``timeout=`` in seconds, unless the module has a parameter of that name.
    """

    def __init__(self, original: torch.nn.Module, options: Options, timeout: float | None, path: str) -> None:
        super().__init__()
        share_state(original, self)
        self.training = original.training
        # Straight into the instance, where neither children nor the original's attributes can shadow them.
        vars(self).update(
            _engine=Engine(original, options),
            _workers=Workers(),
            _timeout=checked_timeout(timeout),
            _path=path,
            _parent=None,
            _precision=None,
        )

    _engine: Engine
    _workers: Workers
    _timeout: float | None
    _path: str
    _parent: "weakref.ref[torch.nn.Module] | None"
    _precision: str | None

    @property
    def original(self) -> torch.nn.Module:
        """The PyTorch module."""
        return self._engine.module

    @property
    def backend(self) -> str:
        return self._engine.options.backend_name

    @property
    def strategy(self) -> str:
        return self._engine.options.strategy_name

    @property
    def max_batch(self) -> int | None:
        return self._engine.options.max_batch

    @property
    def precision(self) -> str:
        """What the backend computes in, by the name of a torch dtype: ``"float32"``, ``"bfloat16"``..."""
        floats = (it.dtype for it in self.parameters() if it.is_floating_point())
        return self._precision or str(next(floats, torch.get_default_dtype())).removeprefix("torch.")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(Offloaded.forward)(self, *args, **kwargs)
        engine = self._engine
        timeout = self._take(kwargs, "timeout", self._timeout) if kwargs else self._timeout
        arguments, parts = engine.signature.flatten(args, kwargs)
        if parts and type(parts[0]) is not torch.Tensor and is_symbolic(parts[0]):
            return engine.module(*args, **kwargs)  # a module around this one is being exported
        if is_transformed():
            raise OptapError("An offloaded module cannot run under vmap, grad or another transform.")
        plan, parts = engine.prepare(arguments, parts, len(args))
        weight = engine.trainable_weight(plan, parts) if torch.is_grad_enabled() else None
        if timeout is None:
            return engine.finish(plan, plan.run(parts, None), weight)
        seconds = checked_timeout(timeout)
        _await_producers(parts)
        run = self._workers.start(lambda cancel: _run_and_wait(plan, parts, cancel))
        try:
            if not concurrent.futures.wait([run], seconds).done:
                run.expire(self._label, timeout)
            return engine.finish(plan, run.result(), weight)
        finally:
            run.cancel()  # matters after Ctrl-C

    def submit(self, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Start a call in the background. The inputs are not copied: leave them alone until it is done.

        With ``after=``, an event or a future, the inputs are read only once that is set or done.
        ``timeout=`` counts from now. Cancelling the future stops the backend.
        """
        engine = self._engine
        timeout = checked_timeout(self._take(kwargs, "timeout", self._timeout))
        after = self._take(kwargs, "after", None)
        needs_gradients = torch.is_grad_enabled()

        def prepare() -> tuple[Plan, Parts, torch.Tensor | None]:
            plan, parts = engine.prepare(*engine.signature.flatten(args, kwargs), len(args))
            _await_producers(parts)
            return plan, parts, engine.trainable_weight(plan, parts) if needs_gradients else None

        ready = prepare() if after is None else None

        def work(cancel: Cancellation) -> Any:
            plan, parts, weight = ready or prepare()
            return engine.finish(plan, _run_and_wait(plan, parts, cancel), weight)

        run = self._workers.start(work, after)
        if timeout is not None:
            run.expire_in(self._label, timeout)
        return run

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Run a call, neither padded nor split, and keep what the backend computed for each operator."""
        values: dict[tuple[str, int], torch.Tensor] = {}

        def run(executable: Any, inputs: Sequence[Descriptor], outputs: Any, parts: Parts) -> Any:
            if not hasattr(executable, "intermediates"):
                raise OptapError(f"The backend {self.backend} does not show its intermediate values.")
            returned, found = executable.intermediates(inputs, outputs, self._bound(plan, parts))
            values.update({(self._prefixed(address), visit): it for (address, visit), it in found.items()})
            return returned

        plan, parts = self._prepare(args, kwargs, adjust=False)
        with torch.no_grad():
            return Inspection(self._engine.finish(plan, plan.run(parts, None, run), None), values)

    def profile(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Run a call, and return the time of each node as a Chrome trace, its events named by address."""
        events: list[dict[str, Any]] = []

        def run(executable: Any, inputs: Sequence[Descriptor], outputs: Any, parts: Parts) -> Any:
            start = time.perf_counter()
            if hasattr(executable, "profile"):
                returned, found = executable.profile(inputs, outputs, self._bound(plan, parts))
            else:
                returned = executable.run(inputs, outputs, None)
                found = [{"name": self.backend, "ts": 0, "dur": (time.perf_counter() - start) * 1e6}]
            # The pieces of a split batch follow each other, without the set-up in between.
            shift = max((it["ts"] + it["dur"] for it in events), default=0)
            shift -= min((it["ts"] for it in found), default=0)
            for event in found:
                details = dict(event.get("args", {}))
                if "address" in details:
                    details["address"] = self._prefixed(details["address"])
                place = {"name": details.get("address", event["name"]), "ts": event["ts"] + shift}
                events.append(
                    {"ph": "X", "cat": self.backend, "pid": 0, "tid": 0, **event, **place, "args": details}
                )
            return returned

        plan, parts = self._prepare(args, kwargs, adjust=True)
        with torch.no_grad():
            plan.run(parts, None, run)
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def refresh(self) -> None:
        """Compile again at the next call: for changes that leave no trace, as those through ``.data``."""
        self._engine.invalidate()

    def restore(self) -> torch.nn.Module:
        """Put the original back where ``offload(..., submodule=)`` took it from, and return it."""
        parent, name = self._parent() if self._parent else None, self._path.rpartition(".")[2]
        if parent is not None and getattr(parent, name, None) is self:
            setattr(parent, name, self.original)
        return self.original

    def train(self, mode: bool = True) -> Self:
        self.original.train(mode)
        self.training = mode
        return self

    def extra_repr(self) -> str:
        return f"{self._label}, strategy={self.strategy}, max_batch={self.max_batch}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(self.original, name):
                raise
        value = getattr(self.original, name)
        if getattr(value, "__self__", None) is self.original:
            raise AttributeError(f"Only forward is offloaded: .original.{name}() runs in PyTorch.")
        return value

    def __getstate__(self) -> dict[str, Any]:
        # What is compiled stays behind. A copy finds it again, in this process or in the cache.
        parent = self._parent() if self._parent else None
        engine = self.original, self._engine.options
        return vars(self) | {"_engine": engine, "_workers": None, "_parent": parent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parent = None if state["_parent"] is None else weakref.ref(state["_parent"])
        vars(self).update(
            state | {"_engine": Engine(*state["_engine"]), "_workers": Workers(), "_parent": parent}
        )

    @property
    def _label(self) -> str:
        return f"{type(self.original).__name__} on {self.backend}"

    def _take(self, kwargs: dict[str, Any], name: str, default: Any) -> Any:
        return default if name in self._engine.signature.parameters else kwargs.pop(name, default)

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any], *, adjust: bool) -> tuple[Plan, Parts]:
        return self._engine.prepare(*self._engine.signature.flatten(args, kwargs), len(args), adjust)

    def _bound(self, plan: Plan, parts: Parts) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
        twin = plan.compilation.function.isolated()
        return twin.module, *twin.call_for([part.clone() for part in parts])

    def _prefixed(self, address: str) -> str:
        if not self._path:
            return address
        path = "".join(f"%{ord(it):02X}" if it in "/@*?[%" else it for it in self._path)
        return f"{path}{'' if address.startswith('/') else '.'}{address}"


def _await_producers(parts: Parts) -> None:
    """Another thread has another stream, so what this thread's stream still writes must be finished first."""
    for device in {part.device for part in parts if not part.is_cpu}:
        torch.accelerator.current_stream(device).synchronize()


def _run_and_wait(plan: Plan, parts: Parts, cancel: Cancellation) -> Parts:
    with torch.no_grad():
        outputs = plan.run(parts, cancel)
    _await_producers(outputs)
    return outputs
