"""The module that `offload` returns. Pickles name this module, so it cannot be renamed."""

import concurrent.futures
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch

from optap._torch import share_state
from optap.runtime._engine import OffloadRunner, find_engine
from optap.runtime._options import Options
from optap.runtime._protocols import Inspection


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
            _runner=find_engine().runner(original, options, timeout, path),
            _timeout=timeout,
            _path=path,
            _parent=None,
            _precision=None,
        )

    _runner: OffloadRunner
    _timeout: float | None
    _path: str
    _parent: "weakref.ref[torch.nn.Module] | None"
    _precision: str | None

    @property
    def original(self) -> torch.nn.Module:
        """The PyTorch module."""
        return self._runner.module

    @property
    def backend(self) -> str:
        return self._runner.options.backend_name

    @property
    def strategy(self) -> str:
        return self._runner.options.strategy_name

    @property
    def max_batch(self) -> int | None:
        return self._runner.options.max_batch

    @property
    def precision(self) -> str:
        """What the backend computes in, by the name of a torch dtype: ``"float32"``, ``"bfloat16"``..."""
        floats = (it.dtype for it in self.parameters() if it.is_floating_point())
        return self._precision or str(next(floats, torch.get_default_dtype())).removeprefix("torch.")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(Offloaded.forward)(self, *args, **kwargs)
        return self._runner.call(args, kwargs)

    def submit(self, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Start a call in the background. The inputs are not copied: leave them alone until it is done.

        With ``after=``, an event or a future, the inputs are read only once that is set or done.
        ``timeout=`` counts from now. Cancelling the future stops the backend.
        """
        return self._runner.submit(args, kwargs)

    def inspect(self, /, *args: Any, **kwargs: Any) -> Inspection:
        """Run a call, neither padded nor split, and keep what the backend computed for each operator."""
        return self._runner.inspect(args, kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Run a call, and return the time of each node as a Chrome trace, its events named by address."""
        return self._runner.profile(args, kwargs)

    def save(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Path:
        """Write the graph and its weights in the backend's standard format, and return the path.

        It is the graph for the example that `offload` was given, or for a call with these arguments.
        """
        self._runner.save(path := Path(path).expanduser(), args, kwargs)
        return path

    def refresh(self) -> None:
        """Compile again at the next call: for changes that leave no trace, as those through ``.data``."""
        self._runner.refresh()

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
        label = f"{type(self.original).__name__} on {self.backend}"
        return f"{label}, strategy={self.strategy}, max_batch={self.max_batch}"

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
        # These keys are a stored format. The runner is left out, with all that it has compiled:
        # a copy finds that again, in this process or in the cache.
        state = {name: value for name, value in vars(self).items() if name != "_runner"}
        parent = self._parent() if self._parent else None
        return state | {"_engine": (self.original, self._runner.options), "_parent": parent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        state.pop("_workers", None)  # the first release stored None under this key
        original, options = state.pop("_engine")
        runner = find_engine().runner(original, options, state["_timeout"], state["_path"])
        parent = None if state["_parent"] is None else weakref.ref(state["_parent"])
        vars(self).update(state, _runner=runner, _parent=parent)


def compiled_call(
    module: Offloaded, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, Sequence[Any]]:
    """The backend's executable for a call, the ``call`` that its ``intermediates`` take, and its inputs."""
    return module._runner.compiled(args, kwargs)
