"""A checked config."""

import enum
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import attrs

from optap._errors import ConfigError, OptapError, PluginError
from optap._pickles import loads_old_fields
from optap.features.config._layers_only import LayersOnly
from optap.features.config._schedule import Schedule
from optap.features.config._source_map import Keys, SourceMap, copy_data, located
from optap.plugins._catalog import scoped
from optap.plugins._coerce import brief, build, check_options
from optap.tracing import Selector

VERSION = 1


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name.lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _words(value: Any, keys: Keys) -> Iterator[tuple[str, Keys]]:
    """Every key and string within `value`, with the keys that lead to it."""
    if isinstance(value, str):
        yield value, keys
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _words(item, (*keys, key))
            yield str(key), (*keys, key)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _words(item, (*keys, index))


@attrs.frozen
class GivenInstance:
    """The factory of an item whose ``use`` is an object that the caller has made. It gives that object."""

    instance: Any = attrs.field(eq=id)

    def __call__(self) -> Any:
        return self.instance


@loads_old_fields(_source_map="_places")
@attrs.frozen(kw_only=True)
class PluginSpec:
    """A plugin that a config names, with its options: an item of ``sinks:``, or the base of `Entry`."""

    use: str
    """The registered name, without a distribution; for a class or an instance, the name of the class."""
    options: Mapping[str, Any]
    """Converted to the factory's types."""
    _name: str = attrs.field(repr=False)  # as `use`, with the distribution if the config gave one
    _factory: Callable[..., Any] = attrs.field(repr=False)
    _written: dict[str, Any] = attrs.field(repr=False, eq=False)
    _source_map: SourceMap = attrs.field(repr=False, eq=False)
    _keys: Keys = attrs.field(repr=False, eq=False)

    @property
    def is_instance(self) -> bool:
        """Whether `create` gives the caller's own object every time."""
        return isinstance(self._factory, GivenInstance)

    def defines(self, method: str) -> bool:
        """Whether the plugin's class has `method`, which tells without making an instance."""
        return callable(getattr(getattr(self._factory, "instance", self._factory), method, None))

    def where(self) -> str:
        """``optap.yaml:4`` or ``features[0]``."""
        return self._source_map.where(*self._keys)

    def create(self) -> Any:
        """A new instance of the plugin. Call it inside `Config.plugin_scope`."""
        # Converted anew, so that two instances share no list.
        options = check_options(self._factory, self.use, copy_data(self._written, self._source_map))
        try:
            return build(self._factory, self.use, options)
        except OptapError as error:
            raise located(error, self._blame(str(error))) from error
        except Exception as error:
            message = f"{self.where()}: {self.use} failed to start: {type(error).__name__}: {error}"
            raise PluginError(message) from error

    def _blame(self, message: str) -> str:
        """The line of the option or value that `message` quotes first, else that of the whole item."""
        message = message.casefold()
        words = _words(self._written, self._keys) if self._source_map.file else ()
        quoted = [(at, keys) for word, keys in words if (at := message.find(repr(word.casefold()))) >= 0]
        return self._source_map.where(*min(quoted, key=lambda found: found[0])[1]) if quoted else self.where()

    def to_dict(self) -> dict[str, Any]:
        return {"use": self._name, **plain(self._written)}


@loads_old_fields(_source_map="_places")
@attrs.frozen(kw_only=True)
class Entry(PluginSpec):
    """One item of ``features:``: a feature with its options, and the calls, tensors and steps that it takes.

    `load_config` makes it, and a tap calls `create` once for each of its models.
    """

    selector: Selector = attrs.field(eq=lambda selector: (selector.select, selector.exclude))
    tensors: tuple[str, ...] | None
    gemms: tuple[str, ...] | None
    schedule: Schedule
    layers_only: bool = False
    _wrap: Callable[[Any], Any] | None = attrs.field(default=None, repr=False)

    def create(self) -> Any:
        feature = super().create()
        has_sites = any(hasattr(feature, name) for name in ("inspect_tensor", "modify_tensor", "annotate"))
        if self.layers_only and hasattr(feature, "attach") and not has_sites:
            raise ConfigError(f"{self.where()}: {self.use} hooks whole calls, so 'layers_only' cannot hold.")
        feature = self._wrap(feature) if self._wrap else feature
        return LayersOnly(feature) if self.layers_only else feature

    def for_dry_run(self, wrap: Callable[[Any], Any]) -> "Entry":
        """This entry, due on every step and with ``wrap(feature)`` in its feature's place."""
        return attrs.evolve(self, schedule=Schedule(), wrap=wrap)

    def where(self, pattern: str | None = None) -> str:
        """``optap.yaml:4`` or ``features[0]``: the place of the entry, or of one of its selectors."""
        for key, patterns in (("select", self.selector.select), ("exclude", self.selector.exclude)):
            if self._source_map.file and pattern in patterns:
                return self._source_map.where(*self._keys, key, patterns.index(pattern))
        return super().where()

    def summary(self) -> str:
        """Such as ``stats(dims=2) on '*.mlp.*'``, for the repr of a tap."""
        options = ", ".join(f"{key}={brief(value)}" for key, value in self._written.items())
        select = self.selector.select
        where = "" if select == ("*",) else f" on {select[0]!r}" + ", ..." * (len(select) > 1)
        return f"{self.use}({options}){where}" if options else self.use + where

    def to_dict(self) -> dict[str, Any]:
        core = {
            "select": None if self.selector.select == ("*",) else self.selector.select,
            "exclude": self.selector.exclude or None,
            "tensors": self.tensors,
            "gemms": self.gemms,
            "layers_only": self.layers_only or None,
        }
        given = {key: value for key, value in core.items() if value is not None}
        schedule = attrs.asdict(self.schedule, filter=lambda field, value: value != field.default)
        return {"use": self._name, **plain(given), **super().to_dict(), **plain(schedule)}


@attrs.frozen(kw_only=True)
class Config:
    """What `load_config` returns. `optap.attach` takes one as it takes a path."""

    entries: tuple[Entry, ...] = ()
    sinks: tuple[PluginSpec, ...] = ()
    rules: tuple[str, ...] = ()
    plugins: tuple[Path, ...] = ()
    block: tuple[str, ...] = ()
    per_rank: bool = False
    dialect: str | None = attrs.field(default=None, eq=False)
    """The name of the dialect that it was translated from."""

    def plugin_scope(self) -> AbstractContextManager[None]:
        """Inside, look-ups see this config's local plugin files and blocks."""
        return scoped(self.plugins, self.block)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `load_config` reads back to the same config, if that gives plugins by name."""
        optional = {
            "sinks": [sink.to_dict() for sink in self.sinks],
            "rules": list(self.rules),
            "plugins": plain(self.plugins),
            "block": list(self.block),
            "per_rank": self.per_rank,
        }
        features = [entry.to_dict() for entry in self.entries]
        return {"version": VERSION, "features": features, **{k: v for k, v in optional.items() if v}}
