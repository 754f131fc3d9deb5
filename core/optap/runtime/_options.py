"""The options of `offload`, checked once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from optap import plugins
from optap._errors import ConfigError, OptapError, PluginError
from optap._log import warn
from optap.runtime._protocols import Backend, BatchStrategy

BatchAxes = int | Mapping[str, int | None] | None
SeqAxes = int | Mapping[str, int | Sequence[int] | None] | Literal["auto"] | None


def _positive(options: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ConfigError(f"{field.name} must be a positive integer or None, not {value!r}.")


def _axes(options: object, field: "attrs.Attribute[Any]", value: object) -> None:
    many = field.name == "seq_axes"
    for axis in value.values() if isinstance(value, Mapping) else [value]:
        axes = axis if many and axis is not value and isinstance(axis, list | tuple) else [axis]
        if not all(it is None or type(it) is int for it in axes) and not (many and value == "auto"):
            raise ConfigError(f"{field.name} takes an axis, None, or these by input name; not {value!r}.")


def _shapes(options: object, field: "attrs.Attribute[Any]", value: object) -> None:
    def is_shape(shape: object) -> bool:
        return isinstance(shape, list | tuple) and all(type(size) is int and size >= 0 for size in shape)

    if not isinstance(value, Mapping) or not all(map(is_shape, value.values())):
        raise ConfigError(f"output_shapes maps names of outputs to shapes, and is not {value!r}.")


def checked_timeout(value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise ConfigError(f"timeout must be a positive number of seconds or None, not {value!r}.")
    return None if value in (None, float("inf")) else float(value)


@attrs.frozen(kw_only=True, eq=False)
class Options:
    backend: Backend
    backend_name: str
    strategy: BatchStrategy
    strategy_name: str
    max_batch: int | None = attrs.field(validator=_positive)
    max_seq: int | None = attrs.field(validator=_positive)
    batch_from: str | int | None
    batch_axes: BatchAxes = attrs.field(validator=_axes)
    seq_axes: SeqAxes = attrs.field(validator=_axes)
    output_shapes: Mapping[str | int, Sequence[int]] = attrs.field(validator=_shapes)
    offline: tuple[str, ...]
    adjust_offset: bool
    probe: bool
    cache: Path | None

    @property
    def translates(self) -> bool:
        return hasattr(self.backend, "translate")

    def runs(self, batch: int) -> list[tuple[int, int]]:
        runs = [(rows, size) for rows, size in self.strategy.split(batch, self.max_batch)]
        if sum(rows for rows, _ in runs) != batch or not all(0 < rows <= size for rows, size in runs):
            raise PluginError(f"The strategy {self.strategy_name} plans {runs} for a batch of {batch}.")
        return runs

    def run_length(self, length: int) -> int:
        if self.max_seq is None or not hasattr(self.strategy, "length"):
            return length
        padded: int = self.strategy.length(length, self.max_seq)
        if padded < length:
            raise PluginError(f"The strategy {self.strategy_name} cuts a length of {length} to {padded}.")
        return padded


def cache_folder(cache: bool | str | os.PathLike[str]) -> Path | None:
    if cache is False or cache is None:
        return None
    if cache is True:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "optap")
        return Path(os.environ.get("OPTAP_CACHE_DIR") or default).expanduser()
    return Path(cache).expanduser().absolute()


def resolve(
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


def default_backend() -> str:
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


def default_strategy(backend: Backend) -> str:
    for name in plugins.names("batch_strategy"):
        if backend.dynamic_shapes or not plugins.create("batch_strategy", name).needs_dynamic_shapes:
            return name
    raise PluginError("No batch strategy suits this backend.")
