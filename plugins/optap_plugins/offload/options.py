"""Check the arguments of `offload`, create its backend and strategy, and check the strategy's answers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from optap import ConfigError, OptapError, PluginError, plugins
from optap.provisional import OffloadOptions, warn
from optap.runtime import Backend, BatchStrategy


def resolve_options(
    *,
    backend: str | Backend | None,
    backend_options: Mapping[str, Any] | None,
    strategy: str | BatchStrategy | None,
    strategy_options: Mapping[str, Any] | None,
    output_shapes: Mapping[str | int, Sequence[int]] | None,
    offline: str | Iterable[str],
    cache: bool | str | os.PathLike[str],
    **unconverted: Any,
) -> OffloadOptions:
    """The arguments of `offload` with their defaults filled in. A wrong one is an error."""
    backend = _default_backend() if backend is None else backend
    backend_name, runtime = _resolve("backend", backend, backend_options, ["compile", "dynamic_shapes"])
    strategy = _default_strategy(runtime) if strategy is None else strategy
    needs = ["split", "needs_dynamic_shapes"]
    strategy_name, batching = _resolve("batch_strategy", strategy, strategy_options, needs)
    if batching.needs_dynamic_shapes and not runtime.dynamic_shapes:
        raise ConfigError(
            f"The strategy {strategy_name!r} needs dynamic shapes, and those of {backend_name} are static. "
            f"Use {_default_strategy(runtime)!r}."
        )
    options = OffloadOptions(
        backend=runtime,
        backend_name=backend_name,
        strategy=batching,
        strategy_name=strategy_name,
        output_shapes={} if output_shapes is None else output_shapes,
        offline=(offline,) if isinstance(offline, str) else tuple(offline),
        cache=_cache_folder(cache),
        **unconverted,
    )
    if not isinstance(options.trim, bool):
        raise ConfigError(f"trim must be True or False, not {options.trim!r}.")
    check_size("max_batch", options.max_batch)
    check_size("max_seq", options.max_seq)
    _check_axes("batch_axes", options.batch_axes)
    _check_axes("seq_axes", options.seq_axes)
    _check_output_shapes(options.output_shapes)
    return options


def check_size(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ConfigError(f"{name} must be a positive integer or None, not {value!r}.")


def _check_axes(name: str, value: object) -> None:
    many = name == "seq_axes"  # an input has one batch axis at most, and may have several sequence axes
    for axis in value.values() if isinstance(value, Mapping) else [value]:
        axes = axis if many and axis is not value and isinstance(axis, list | tuple) else [axis]
        if not all(it is None or type(it) is int for it in axes) and not (many and value == "auto"):
            raise ConfigError(f"{name} takes an axis, None, or these by input name; not {value!r}.")


def _check_output_shapes(value: object) -> None:
    def is_shape(shape: object) -> bool:
        return isinstance(shape, list | tuple) and all(type(size) is int and size >= 0 for size in shape)

    if not isinstance(value, Mapping) or not all(map(is_shape, value.values())):
        raise ConfigError(f"output_shapes maps names of outputs to shapes, and is not {value!r}.")


def checked_timeout(value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise ConfigError(f"timeout must be a positive number of seconds or None, not {value!r}.")
    return None if value in (None, float("inf")) else float(value)


def split_batch(options: OffloadOptions, batch: int) -> list[tuple[int, int]]:
    """The strategy's runs for `batch` rows, each as (rows taken, size that they are padded to)."""
    runs = [(rows, size) for rows, size in options.strategy.split(batch, options.max_batch)]
    if sum(rows for rows, _ in runs) != batch or not all(0 < rows <= size for rows, size in runs):
        raise PluginError(f"The strategy {options.strategy_name} plans {runs} for a batch of {batch}.")
    return runs


def padded_length(options: OffloadOptions, length: int) -> int:
    """The length at which the strategy runs a sequence of `length`."""
    if options.max_seq is None or not hasattr(options.strategy, "length"):
        return length
    padded: int = options.strategy.length(length, options.max_seq)
    if padded < length:
        raise PluginError(f"The strategy {options.strategy_name} cuts a length of {length} to {padded}.")
    return padded


def _cache_folder(cache: bool | str | os.PathLike[str]) -> Path | None:
    if cache is False or cache is None:
        return None
    if cache is True:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "optap")
        return Path(os.environ.get("OPTAP_CACHE_DIR") or default).expanduser()
    return Path(cache).expanduser().absolute()


def _resolve(
    kind: str, given: Any, options: Mapping[str, Any] | None, needs: Iterable[str]
) -> tuple[str, Any]:
    """The name and the object of a plugin that was given by name, or as an object."""
    if isinstance(given, str):
        name, plugin = given, plugins.create(kind, given, **(options or {}))
    elif options or isinstance(given, type):
        raise ConfigError(f"Give the {kind} as a name with its options, or as an instance; not {given!r}.")
    else:
        name, plugin = type(given).__name__.lower(), given
    if missing := [attribute for attribute in needs if not hasattr(plugin, attribute)]:
        raise PluginError(f"The {kind.replace('_', ' ')} {name!r} lacks {' and '.join(missing)}.")
    return name, plugin


def _default_backend() -> str:
    """The first that is usable here. optap's own come first, so installing a plugin changes nothing."""
    failures: list[str] = []
    for name in plugins.names("backend"):
        try:
            plugins.create("backend", name)
        except OptapError as error:
            failures.append(str(error))
            continue
        if failures:
            warn(f"Offloading to {name}. {' '.join(failures)}")
        return name
    raise PluginError(f"No backend is usable. {' '.join(failures)}")


def _default_strategy(backend: Backend) -> str:
    for name in plugins.names("batch_strategy"):
        if backend.dynamic_shapes or not plugins.create("batch_strategy", name).needs_dynamic_shapes:
            return name
    raise PluginError("No batch strategy suits this backend.")
