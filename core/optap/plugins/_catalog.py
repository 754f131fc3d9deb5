"""The process's plugins, and the look-up of a factory by kind and name."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs

from optap._errors import PluginError, suggest
from optap.plugins._coerce import build, check_options
from optap.plugins._loading import CORE_KINDS, Kind, NotInstalled, Plugin, Registration, import_file

KINDS = tuple(CORE_KINDS)[:9]
"""The nine kinds of the first release. `kinds` gives all that exist, those of plugins included."""

# optap cannot read a config or merge ranks without such plugins, so no wildcard hides them.
_ESSENTIAL = "essential-"

_lock = threading.RLock()
_registered: list[Plugin] = []
_files: dict[Path, Plugin] = {}
_blocked: set[str] = set()
# The local files and the blocks of the config being read. They hold for that config alone.
_scope: ContextVar[tuple[tuple[Plugin, ...], tuple[str, ...]]] = ContextVar("optap_plugins", default=((), ()))


@attrs.frozen
class Status:
    """A row of `status`: a registered name, or a plugin that registered none (of the kind ``"plugin"``)."""

    kind: str
    name: str
    distribution: str
    status: str  # ok, blocked, conflict or failed
    detail: str = ""


@functools.lru_cache(maxsize=4096)
def _fold(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).casefold()


@functools.cache
def _installed() -> list[Plugin]:
    points = metadata.entry_points(group="optap")
    found = [Plugin(p.name, p.dist.name if p.dist else "?", p.load, installed=True) for p in points]
    return sorted(
        found, key=lambda plugin: (plugin.distribution != "optap", plugin.distribution, plugin.name)
    )


def distributions() -> list[str]:
    """The installed distributions that have a plugin."""
    return list(dict.fromkeys(plugin.distribution for plugin in _installed() if plugin.distribution != "?"))


def _plugins() -> list[Plugin]:
    return list(dict.fromkeys([*_installed(), *_registered, *_scope.get()[0]]))


@functools.lru_cache(maxsize=4096)
def _matches(pattern: str, distribution: str, name: str) -> bool:
    return any(fnmatchcase(_fold(word), _fold(pattern)) for word in (name, f"{distribution}:{name}"))


def _blocks() -> tuple[str, ...]:
    return (*_blocked, *_scope.get()[1], *os.environ.get("OPTAP_BLOCK", "").replace(",", " ").split())


def _is_blocked(plugin: Plugin, name: str | None = None, patterns: tuple[str, ...] | None = None) -> bool:
    """Whether `plugin` is hidden or, given a `name` that it registered, whether that is."""
    patterns = _blocks() if patterns is None else patterns
    if not patterns:
        return False
    distribution, name = plugin.distribution, name or plugin.name
    if plugin.name.startswith(_ESSENTIAL):
        return any(_fold(p) in (_fold(plugin.name), _fold(f"{distribution}:{name}")) for p in patterns)
    return any(_matches(p, distribution, name) or _fold(p) == _fold(distribution) for p in patterns)


def _unblocked() -> list[Plugin]:
    patterns = _blocks()
    return [plugin for plugin in _plugins() if not _is_blocked(plugin, patterns=patterns)]


def _kinds_of(plugins: Iterable[Plugin]) -> dict[str, Kind]:
    found = dict(CORE_KINDS)
    hooks = {kind.hook for kind in found.values()}
    for plugin in plugins:
        for kind in plugin.load():
            # The first claim stands, and the plugin that makes a second one fails.
            if kind.name not in found and kind.hook not in hooks:
                found[kind.name] = kind
                hooks.add(kind.hook)
    return found


def kinds() -> dict[str, Kind]:
    """Every kind of plugin by its name: the core's, and then those that plugins have declared."""
    with _lock:
        return _kinds_of(_unblocked())


def _registrations_and_hints() -> list[Registration]:
    with _lock:
        plugins = _unblocked()
        known = _kinds_of(plugins)
        # A module that is both installed and named in a config is one plugin.
        by_target: dict[int, list[Registration]] = {}
        for plugin in plugins:
            if found := plugin.registrations(known):
                by_target.setdefault(id(plugin.target), found)
    return [item for found in by_target.values() for item in found]


def _all_registrations() -> list[Registration]:
    return [item for item in _registrations_and_hints() if not isinstance(item.factory, NotInstalled)]


def _hint(kind: str, name: str) -> NotInstalled | None:
    present = {_fold(plugin.distribution) for plugin in _plugins()}
    for item in _registrations_and_hints():
        hint = item.factory
        if isinstance(hint, NotInstalled) and (item.kind, item.name.casefold()) == (kind, name.casefold()):
            return None if _fold(hint.distribution) in present else hint
    return None


def find_kind(name: str) -> Kind:
    known = CORE_KINDS if name in CORE_KINDS else kinds()
    if name not in known:
        raise PluginError(f"There is no plugin kind {name!r}.{suggest(name, known)}")
    return known[name]


def registrations(kind: str) -> list[Registration]:
    find_kind(kind)
    patterns = _blocks()
    of_kind = (item for item in _all_registrations() if item.kind == kind)
    return [item for item in of_kind if not _is_blocked(item.plugin, item.name, patterns)]


def find(kind: str, name: str) -> Registration:
    if not isinstance(name, str):
        raise PluginError(f"A {kind} is named by a string, not by {name!r}.")
    distribution, _, bare = name.strip().rpartition(":")

    def is_meant(item: Registration) -> bool:
        from_there = not distribution or _fold(distribution) == _fold(item.plugin.distribution)
        return from_there and item.kind == kind and item.name.casefold() == bare.casefold()

    available = registrations(kind)
    found = [item for item in available if is_meant(item)]
    if len(found) == 1:
        return found[0]
    label = kind.replace("_", " ")
    if found:
        claims = " and ".join(f"{item.qualified!r} (plugin {item.plugin.name})" for item in found)
        raise PluginError(f"The {label} {bare!r} is claimed by {claims}. Name one in full, or block one.")
    if any(is_meant(item) for item in _all_registrations()):
        raise PluginError(f"The {label} {name!r} is blocked.")
    if hint := _hint(kind, bare):
        raise PluginError(f"There is no {label} {name!r}. {hint}")
    words = [item.qualified if distribution else item.name for item in available]
    message = f"There is no {label} {name!r}.{suggest(name, words)}"
    for plugin in _plugins():
        if _is_blocked(plugin):
            message += f" The plugin {plugin.name!r} of {plugin.distribution} is blocked."
        elif plugin.error:
            message += f" The plugin {plugin.name!r} of {plugin.distribution} failed to load: {plugin.error}"
    raise PluginError(message)


def get(kind: str, name: str) -> Callable[..., Any]:
    """The factory registered as `name` or ``distribution:name``, in any letter case."""
    return find(kind, name).load()


def create(kind: str, name: str, /, **options: Any) -> Any:
    """Call the factory `name` with `options`, converted to its types. A wrong one is a `ConfigError`."""
    factory = get(kind, name)
    return build(factory, name, check_options(factory, name, options))


def revision() -> Hashable | None:
    """A value that stays the same for as long as look-ups do. None while a config's own plugins count."""
    return None if any(_scope.get()) else (*_registered, *_blocked, os.environ.get("OPTAP_BLOCK"))


def names(kind: str) -> list[str]:
    """The usable names of a kind, optap's own first. A name claimed twice comes as ``distribution:name``."""
    found = registrations(kind)
    folded = [item.name.casefold() for item in found]
    return [item.name if folded.count(item.name.casefold()) == 1 else item.qualified for item in found]


def status() -> list[Status]:
    """Every plugin and what became of it. This imports the factories that wait for first use."""
    rows = []
    for item in _all_registrations():
        row = functools.partial(Status, item.kind, item.name, item.plugin.distribution)
        if _is_blocked(item.plugin, item.name):
            rows.append(row("blocked"))
            continue
        state = "failed"
        try:
            item.load()
            state = "conflict"
            find(item.kind, item.name)
            rows.append(row("ok"))
        except PluginError as error:
            rows.append(row(state, str(error)))
    for plugin in _plugins():
        if _is_blocked(plugin):
            rows.append(Status("plugin", plugin.name, plugin.distribution, "blocked"))
        elif plugin.error:
            rows.append(Status("plugin", plugin.name, plugin.distribution, "failed", plugin.error))
    return rows


def _checked(plugin: Plugin) -> Plugin:
    with _lock:
        # A plugin that is registered again under its name replaces the earlier one, with its kinds.
        others = [other for other in _unblocked() if other.is_installed or other.name != plugin.name]
        plugin.registrations(_kinds_of([*others, plugin]))
    if plugin.error:
        raise PluginError(f"The plugin {plugin.name!r} failed to load: {plugin.error}")
    return plugin


def _from_file(file: str | os.PathLike[str]) -> Plugin:
    path = Path(file).expanduser().resolve()
    with _lock:
        if path not in _files:
            known = set(sys.modules)
            plugin = Plugin(path.stem, path.stem, lambda: import_file(path))
            try:
                _files[path] = _checked(plugin)
            except PluginError:
                # Forget what was imported only for this, so that the mended file is read anew.
                if (name := getattr(plugin.target, "__name__", None)) not in known:
                    sys.modules.pop(str(name), None)
                raise
        return _files[path]


def register(plugin: object, name: str | None = None) -> str:
    """Register a module, an object or the path of a .py file, and return the plugin's name.

    The name also serves as its distribution. Registering under a name again replaces the
    earlier plugin, so that a notebook cell can run twice.
    """
    if isinstance(plugin, str | os.PathLike):
        new = _from_file(plugin)
        plugin, name = new.target, name or new.name
    name = name or str(getattr(plugin, "__name__", type(plugin).__name__))
    new = _checked(Plugin(name, name, lambda: plugin))
    with _lock:
        _registered[:] = [*(old for old in _registered if old.name != name), new]
    return name


def unregister(plugin: object) -> None:
    """Undo `register`, given the plugin or its name."""
    with _lock:
        kept = [old for old in _registered if old.target is not plugin and old.name != plugin]
        if len(kept) == len(_registered):
            raise PluginError(f"{plugin!r} was not registered from code. To hide an installed one, block it.")
        _registered[:] = kept


def block(name: str) -> None:
    """Hide a plugin, a distribution or one registered name; ``*`` is a wildcard."""
    _blocked.add(name)


def unblock(name: str) -> None:
    """Undo `block`."""
    _blocked.discard(name)


@contextlib.contextmanager
def scoped(files: Iterable[str | os.PathLike[str]] = (), blocked: Iterable[str] = ()) -> Iterator[None]:
    """Add a config's local files and blocks, for the look-ups made inside."""
    plugins, patterns = _scope.get()
    token = _scope.set((plugins, patterns))
    try:
        for file in files:  # one by one, as a file may implement a hook that an earlier one declares
            plugins = (*plugins, _from_file(file))
            _scope.set((plugins, patterns))
        _scope.set((plugins, (*patterns, *blocked)))
        yield
    finally:
        _scope.reset(token)
