"""`offload`: compile a module for a backend, alone or within a model. The engine plugin does the work."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from optap._errors import ConfigError, suggest
from optap.runtime._engine import find_engine
from optap.runtime._offloaded import Offloaded
from optap.runtime._options import BatchAxes, SeqAxes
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
    trim: bool = True,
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
        trim: Whether to cut the padding off the outputs. If not, it follows the real rows and positions.
        probe: Whether to check that padding and splitting leave results as they are.
        cache: The folder for exported graphs; True for ``$OPTAP_CACHE_DIR`` or ``~/.cache/optap``.
    """
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"offload takes a torch.nn.Module, not a {type(module).__name__}.")
    engine = find_engine()
    options = engine.resolve_options(
        backend=backend,
        backend_options=backend_options,
        strategy=strategy,
        strategy_options=strategy_options,
        max_batch=max_batch,
        max_seq=max_seq,
        batch_from=batch_from,
        batch_axes=batch_axes,
        seq_axes=seq_axes,
        output_shapes=output_shapes,
        offline=offline,
        adjust_offset=adjust_offset,
        trim=trim,
        probe=probe,
        cache=cache,
    )
    target = _find(module, submodule) if submodule else module
    args, kwargs = engine.example_call(module, example, submodule or "")
    # Offloading again replaces the earlier offload.
    original = target.original if isinstance(target, Offloaded) else target
    offloaded = Offloaded(original, options, timeout, submodule or "")
    offloaded._precision = offloaded._runner.start(args, kwargs)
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
