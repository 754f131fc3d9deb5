"""`offload`: compile a module for a backend, alone or in its place within a model."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from optap._errors import ConfigError, OptapError, suggest
from optap._log import warn
from optap.runtime import _options
from optap.runtime._function import as_call, twin
from optap.runtime._offloaded import Offloaded
from optap.runtime._options import BatchAxes, Options, SeqAxes
from optap.runtime._protocols import Backend, BatchStrategy


def offload(
    module: torch.nn.Module,
    example: Any,
    *,
    backend: str | Backend | None = None,
    backend_options: Mapping[str, Any] | None = None,
    strategy: str | BatchStrategy | None = None,
    strategy_options: Mapping[str, Any] | None = None,
    max_batch: int | None = None,
    max_seq: int | None = None,
    batch_from: str | int | None = None,
    batch_axes: BatchAxes = 0,
    seq_axes: SeqAxes = "auto",
    output_shapes: Mapping[str | int, Sequence[int]] | None = None,
    submodule: str | None = None,
    timeout: float | None = None,
    offline: str | Iterable[str] = (),
    adjust_offset: bool = False,
    probe: bool = True,
    cache: bool | str | os.PathLike[str] = True,
) -> Offloaded:
    """A drop-in replacement for `module` that runs on another runtime.

    Args:
        example: A tensor, a tuple of arguments or a mapping of keyword arguments, of any batch size.
        backend: A backend's name, or an instance. By default, the first that is installed.
        strategy: How batch sizes are fitted to the backend. By default, the first that suits it.
        max_batch: The most rows in one run. Strategies with fixed sizes default to the example's.
        max_seq: The longest sequence. Strategies with fixed sizes pad sequences if it is given.
        batch_from: The input, by name or position, that gives the batch size. By default, the first.
        batch_axes: The batch axis of all inputs, or of some by name. None: there is none.
        seq_axes: The same for the sequence; an input may have several.
        output_shapes: Bounds on the outputs of one run, by name or position, from which they are allocated.
        submodule: The path of a submodule to replace in place. `example` is still the whole model's.
        timeout: Seconds after which a run is cancelled and raises.
        offline: Globs of weights that the backend has already, and gets no data for.
        adjust_offset: Return int8 quantized outputs as uint8, with the same real values.
        probe: Whether to check that padding and splitting leave results as they are.
        cache: The folder for exported graphs; True for ``$OPTAP_CACHE_DIR`` or ``~/.cache/optap``.
    """
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"offload takes a torch.nn.Module, not a {type(module).__name__}.")
    backend = _options.default_backend() if backend is None else backend
    backend_name, runtime = _options.resolve(
        "backend", backend, backend_options, ["compile", "dynamic_shapes"]
    )
    strategy = _options.default_strategy(runtime) if strategy is None else strategy
    needs = ["split", "needs_dynamic_shapes"]
    strategy_name, batching = _options.resolve("batch_strategy", strategy, strategy_options, needs)
    if batching.needs_dynamic_shapes and not runtime.dynamic_shapes:
        raise ConfigError(
            f"The strategy {strategy_name!r} needs dynamic shapes, and those of {backend_name} are static. "
            f"Use {_options.default_strategy(runtime)!r}."
        )
    options = Options(
        backend=runtime,
        backend_name=backend_name,
        strategy=batching,
        strategy_name=strategy_name,
        max_batch=max_batch,
        max_seq=max_seq,
        batch_from=batch_from,
        batch_axes=batch_axes,
        seq_axes=seq_axes,
        output_shapes={} if output_shapes is None else output_shapes,
        offline=(offline,) if isinstance(offline, str) else tuple(offline),
        adjust_offset=adjust_offset,
        probe=probe,
        cache=_options.cache_folder(cache),
    )
    args, kwargs = as_call(example)
    target = _find(module, submodule) if submodule else module
    if submodule:
        args, kwargs = _first_call(module, submodule, args, kwargs)
    # Offloading again replaces the earlier offload.
    original = target.original if isinstance(target, Offloaded) else target
    offloaded = Offloaded(original, options, timeout, submodule or "")
    offloaded._precision = offloaded._engine.start(args, kwargs).precision
    if options.translates and any(weight.is_inference() for weight in original.parameters()):
        warn(
            f"The weights of {type(original).__name__} were made under inference_mode, so writes to them "
            "leave no trace. Call refresh() after load_state_dict, or make the module outside that mode."
        )
    if submodule:
        parent_path, _, name = submodule.rpartition(".")
        parent = module.get_submodule(parent_path)
        setattr(parent, name, offloaded)
        offloaded._parent = weakref.ref(parent)
    return offloaded


def _find(model: torch.nn.Module, path: str) -> torch.nn.Module:
    modules: dict[str, torch.nn.Module] = dict(model.named_modules(remove_duplicate=False))
    if path not in modules:
        raise ConfigError(
            f"{type(model).__name__} has no submodule {path!r}.{suggest(path, filter(None, modules))}"
        )
    for other, module in modules.items():
        if isinstance(module, Offloaded) and (not other or path.startswith(f"{other}.")):
            raise ConfigError(f"{path!r} lies within {other or 'a module'!r}, which is offloaded already.")
    return modules[path]


class _Reached(BaseException):
    """Ends the model's forward. No Exception, which the model might catch."""


def _first_call(
    model: torch.nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that the submodule at `path` gets when the model runs."""

    def stop(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(args, kwargs)

    copy = twin(model)
    with copy.get_submodule(path).register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
        try:
            with torch.no_grad():
                copy(*args, **kwargs)
        except _Reached as reached:
            return reached.args[0], reached.args[1]
    raise OptapError(
        f"{type(model).__name__} does not call {path!r} on this example. Name a module that it calls."
    )
