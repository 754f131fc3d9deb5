"""Check a config, key by key, and say where it is wrong."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from optap._errors import ConfigError, OptapError, suggest
from optap._version import __version__
from optap.features._site import GEMMS, PARAMETER_TENSORS, TENSORS
from optap.features.config import _dialects
from optap.features.config._config import VERSION, Config, Entry, GivenInstance, PluginSpec
from optap.features.config._formats import read_file
from optap.features.config._schedule import Schedule
from optap.features.config._source_map import Keys, SourceMap, copy_data, located
from optap.plugins._catalog import find, scoped
from optap.plugins._coerce import Key, OptionError, brief, check_options, convert
from optap.tracing import Selector

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Config | None

_literal: Any = Literal
TOP_KEYS = ("version", "features", "sinks", "rules", "plugins", "block", "per_rank")
SCHEDULE_KEYS = tuple(attrs.fields_dict(Schedule))
ENTRY_KEYS = ("use", "select", "exclude", "tensors", "gemms", "layers_only", *SCHEDULE_KEYS)
_DATA = (str, bytes, int, float, Mapping, list, tuple, set, frozenset, date, time, os.PathLike, type(None))
WORD_LISTS = {"tensors": _literal[(*TENSORS, *PARAMETER_TENSORS)], "gemms": _literal[GEMMS]}


def load_config(source: ConfigSource) -> Config:
    """Read and check a config: the path of a YAML or TOML file, a mapping, or None for an empty one.

    Names and the types of options are checked here. A plugin's own validators run in `Entry.create`.
    """
    if source is None or isinstance(source, Config):
        return source or Config()
    if isinstance(source, Mapping):
        source_map, folder = SourceMap(), Path.cwd()
        data = copy_data(source, source_map)
    elif isinstance(source, str | os.PathLike):
        if "\n" in os.fspath(source):
            raise ConfigError("A config is a path or a mapping. Save this text in a file, or parse it first.")
        path = Path(source).expanduser()
        data, source_map = read_file(path)
        folder = path.absolute().parent
    else:
        raise ConfigError(f"A config is a path, a mapping or None, not {brief(source)}.")
    if not isinstance(data, dict):
        where = source_map.where()
        raise ConfigError(f"{where}: a config is a mapping with 'features:', not {brief(data)}.")
    dialect = None
    # A dialect's sections may have any name, such as `features`. Here a mapping under that always has `use`.
    has_sections = any(isinstance(value, dict) and "use" not in value for value in data.values())
    if (has_sections or data.keys() - TOP_KEYS) and (translation := _dialects.translate(data, source_map)):
        dialect, data, source_map = translation
    return _Reader(source_map, folder).config(data, dialect)


def _is_plugin_object(value: Any) -> bool:
    """Whether a config in Python gives a class or an instance here, and not plain data."""
    return not isinstance(value, _DATA)


@attrs.frozen
class _Reader:
    """Turns the plain data of one config into a `Config`, for `load_config`. Errors name the line."""

    source_map: SourceMap
    folder: Path  # where the files that the config names are looked for

    @contextlib.contextmanager
    def at(self, *keys: Key) -> Iterator[None]:
        """Give an error raised inside the place of `keys`. Do not nest it."""
        try:
            yield
        except OptapError as error:
            where = self.source_map.where(*keys, *getattr(error, "path", ()))
            raise located(error, where) from error.__cause__

    def value(self, value: Any, hint: Any, keys: Keys) -> Any:
        name = next(key for key in reversed(keys) if isinstance(key, str))
        with self.at(*keys):
            try:
                return convert(value, hint)
            except OptionError as error:
                raise OptionError(f"{name!r} {error}", error.path) from None

    def items(self, data: Mapping[str, Any], name: str, keys: Keys = ()) -> list[tuple[Any, Keys]]:
        """The items of a list, or a bare one, each with its keys."""
        value = data.get(name)
        if isinstance(value, list | tuple | set | frozenset):
            return [(item, (*keys, name, index)) for index, item in enumerate(value)]
        return [] if value is None else [(value, (*keys, name))]

    def strings(self, data: Mapping[str, Any], name: str, hint: Any = str) -> list[tuple[Any, Keys]]:
        return [(self.value(item, hint, keys), keys) for item, keys in self.items(data, name)]

    def config(self, data: dict[str, Any], dialect: str | None) -> Config:
        self.check_top(data)
        block = tuple(name for name, _ in self.strings(data, "block"))
        files = []
        for path, keys in self.strings(data, "plugins", Path):
            files.append((self.folder / path.expanduser()).resolve())
            with self.at(*keys), scoped(files):
                pass
        with scoped(files, block):
            rules = []
            for name, keys in self.strings(data, "rules"):
                with self.at(*keys):
                    find("operator_rules", name).load()
                rules.append(name)
            return Config(
                entries=tuple(self.entry(item, keys) for item, keys in self.items(data, "features")),
                sinks=tuple(
                    PluginSpec(**self.use("sink", *item, ("use",))) for item in self.items(data, "sinks")
                ),
                rules=tuple(dict.fromkeys(rules)),
                plugins=tuple(dict.fromkeys(files)),
                block=block,
                per_rank=self.value(data.get("per_rank", False), bool, ("per_rank",)),
                dialect=dialect,
            )

    def check_top(self, data: dict[str, Any]) -> None:
        # The version comes first: a newer config may well have keys that are unknown here.
        version = self.value(data.get("version", VERSION), int, ("version",))
        with self.at():
            if version != VERSION:
                advice = "Upgrade optap." if version > VERSION else f"Write 'version: {VERSION}'."
                message = (
                    f"this config has version {version}, and optap {__version__} reads version {VERSION}."
                )
                raise OptionError(f"{message} {advice}", ("version",))
            for key in data:
                if key in ENTRY_KEYS:
                    raise OptionError(f"{key!r} belongs in an entry of the list 'features:'.", (key,))
                if key not in TOP_KEYS:
                    raise OptionError(
                        f"a config has no key {brief(key)}.{suggest(str(key), TOP_KEYS)}", (key,)
                    )

    def use(self, kind: str, item: Any, keys: Keys, own_keys: tuple[str, ...]) -> dict[str, Any]:
        """The arguments of a `PluginSpec`."""
        item = {"use": item} if isinstance(item, str) or _is_plugin_object(item) else item
        with self.at(*keys):
            if not isinstance(item, dict):
                raise OptionError(f"a {kind} is a name or a mapping with 'use:', not {brief(item)}.")
            if "use" not in item:
                found = f" It has {', '.join(map(brief, list(item)[:5]))}." if item else ""
                raise OptionError(f"this entry needs 'use:', with the name of a {kind}.{found}")
        given = item["use"]
        factory: Callable[..., Any]
        if isinstance(given, type):
            factory, bare, name = given, given.__name__, given.__name__
        elif _is_plugin_object(given):
            factory, bare, name = GivenInstance(given), type(given).__name__, type(given).__name__
        else:
            given = self.value(given, str, (*keys, "use"))
            with self.at(*keys, "use"):
                registration = find(kind, given)
                factory, bare = registration.load(), registration.name
            name = registration.qualified if ":" in given else bare
        written = {key: value for key, value in item.items() if key not in own_keys}
        for key in getattr(factory, "file_options", ()):
            if isinstance(written.get(key), str | os.PathLike):
                written[key] = str(self.folder / Path(written[key]).expanduser())
        with self.at(*keys):
            if isinstance(factory, GivenInstance) and written:
                key = next(iter(written))
                message = f"this {bare} is made already, and takes no option {brief(key)}."
                raise OptionError(f"{message}{suggest(str(key), own_keys)}", (key,))
            options = check_options(factory, bare, written, beside=own_keys)
        return {
            "use": bare,
            "options": options,
            "name": name,
            "factory": factory,
            "written": written,
            "source_map": self.source_map,
            "keys": keys,
        }

    def entry(self, item: Any, keys: Keys) -> Entry:
        use = self.use("feature", item, keys, ENTRY_KEYS)
        item = item if isinstance(item, dict) else {}
        with self.at(*keys):
            timing = {key: item[key] for key in SCHEDULE_KEYS if key in item}
            schedule = Schedule(**check_options(Schedule, use["use"], timing))
        select = self.patterns(item, "select", keys) if "select" in item else ["*"]
        exclude = self.patterns(item, "exclude", keys)
        with self.at(*keys, "select"):
            selector = Selector(select, exclude)
        tensors, gemms = (self.words(item, name, keys) for name in WORD_LISTS)
        layers_only = self.value(item.get("layers_only", False), bool, (*keys, "layers_only"))
        return Entry(
            **use, selector=selector, tensors=tensors, gemms=gemms, schedule=schedule, layers_only=layers_only
        )

    def patterns(self, item: dict[str, Any], name: str, keys: Keys) -> list[str]:
        patterns = []
        for value, own in self.items(item, name, keys):
            # The children of a Sequential are named 0, 1, 1.10...
            text = self.source_map.spellings.get(own, str(value) if type(value) is int else value)
            patterns.append(self.value(text, str, own))
            with self.at(*own):
                Selector(text)
        return patterns

    def words(self, item: dict[str, Any], name: str, keys: Keys) -> tuple[str, ...] | None:
        words = [self.value(word, WORD_LISTS[name], own) for word, own in self.items(item, name, keys)]
        if not words and item.get(name) is not None:
            where = self.source_map.where(*keys, name)
            raise ConfigError(f"{where}: an empty {name!r} selects nothing. For the default, leave it out.")
        return tuple(dict.fromkeys(words)) or None
