"""The object that this plugin registers, and through which the core reaches everything else in it."""

from typing import Any

import torch

from optap import OptapError
from optap.provisional import OffloadEngine, OffloadOptions
from optap_plugins.offload.flattening.flat_module import as_call, scratch_copy
from optap_plugins.offload.options import resolve_options
from optap_plugins.offload.runner import Runner


class _SubmoduleReached(BaseException):
    """Stops the model's forward and carries a submodule's arguments. The model could catch an Exception."""


class Engine(OffloadEngine):
    """Exports a module, compiles it for a backend, and fits each batch to the compiled sizes."""

    def resolve_options(self, **arguments: Any) -> OffloadOptions:
        return resolve_options(**arguments)

    def example_call(
        self, model: torch.nn.Module, example: Any, path: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = as_call(example)
        if not path:
            return args, kwargs

        def stop(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _SubmoduleReached(args, kwargs)

        scratch = scratch_copy(model)
        with scratch.get_submodule(path).register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
            try:
                with torch.no_grad():
                    scratch(*args, **kwargs)
            except _SubmoduleReached as reached:
                return reached.args[0], reached.args[1]
        raise OptapError(
            f"{type(model).__name__} does not call {path!r} on this example. Name a module that it calls."
        )

    def runner(
        self, module: torch.nn.Module, options: OffloadOptions, timeout: float | None, path: str
    ) -> Runner:
        return Runner(module, options, timeout, path)
