"""Import one plugin and collect what it registers, without letting it harm the others."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import pluggy

from optap import hookspecs
from optap._errors import PluginError, suggest
from optap._log import get_logger


@attrs.frozen
class Kind:
    """A kind of plugin, as `kinds` lists it: one of the core's, or one that a plugin has declared."""

    name: str
    """The word for it in `get` and `create`, such as ``"feature"``."""
    hook: str
    """The hook with which plugins register theirs, such as ``"optap_register_features"``."""
    description: str = attrs.field(default="", eq=False)
    """What a factory of this kind must give."""


CORE_KINDS = {
    name: Kind(name, spec.__name__, inspect.cleandoc(spec.__doc__ or ""))
    for name, spec in {
        "feature": hookspecs.optap_register_features,
        "dtype": hookspecs.optap_register_dtypes,
        "backend": hookspecs.optap_register_backends,
        "batch_strategy": hookspecs.optap_register_batch_strategies,
        "sink": hookspecs.optap_register_sinks,
        "operator_rules": hookspecs.optap_register_operator_rules,
        "config_dialect": hookspecs.optap_register_config_dialects,
        "model_loader": hookspecs.optap_register_model_loaders,
        "command": hookspecs.optap_register_commands,
        "config_format": hookspecs.optap_register_config_formats,
        "rank_transport": hookspecs.optap_register_rank_transports,
        "run_store": hookspecs.optap_register_run_stores,
        "offload_engine": hookspecs.optap_register_offload_engines,
    }.items()
}
_ADD_KINDS = "optap_add_kinds"
_PREFIX = "optap_register"


def _explain(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"


@attrs.frozen
class NotInstalled:
    """Registered in place of a factory: says which distribution has that name, and how to install it.

    It is not listed, and never conflicts with the real thing.
    """

    distribution: str
    install: str

    def __str__(self) -> str:
        return f"It needs the package {self.distribution}: {self.install}"

    def __call__(self, **options: Any) -> Any:
        raise PluginError(str(self))


@attrs.define(eq=False)
class Registration:
    """One name that a plugin registered, with its factory. The catalog's look-ups search these."""

    kind: str
    name: str
    plugin: "Plugin"
    factory: Callable[..., Any] | str

    @property
    def qualified(self) -> str:
        return f"{self.plugin.distribution}:{self.name}"

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.factory, str):
            return self.factory
        try:
            factory: Callable[..., Any] = pkgutil.resolve_name(self.factory)
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"The {self.kind} {self.qualified!r} does not load: {_explain(error)}"
            ) from error
        self.factory = factory
        return factory


class Plugin:
    """A module or object with hook implementations, which the catalog imports at its first look-up.

    It loads in two phases, since one plugin may implement a hook that another declares: `load` imports
    it and collects its kinds, and `registrations` then calls the hooks of all kinds that exist.
    """

    def __init__(
        self, name: str, distribution: str, importer: Callable[[], object], *, installed: bool = False
    ) -> None:
        self.name = name
        self.distribution = distribution
        self.target: object = None
        self.error: str | None = None
        self._importer: Callable[[], object] | None = importer
        self.is_installed = installed
        self._is_broken = False
        self._kinds: list[Kind] = []
        self._hooks: dict[str, pluggy.HookCaller] = {}
        self._registered: dict[Kind, list[Registration]] = {}
        self._checked_against: Mapping[str, Kind] | None = None
        self._usable: list[list[Registration]] = []  # what is registered for the kinds in `_checked_against`

    def load(self) -> list[Kind]:
        """Import the plugin, if that has not been tried, and return the kinds that it declares."""
        # Cleared first, because the plugin may itself look others up while it is imported.
        importer, self._importer = self._importer, None
        if importer is not None:
            with self._catching():
                self.target = importer()
                self._read_hooks()
            self._checked_against = None  # a look-up during the import has seen none of its hooks
        return [] if self._is_broken else self._kinds

    def registrations(self, kinds: Mapping[str, Kind]) -> list[Registration]:
        """What the plugin registers for `kinds`. Nothing, with the reason in `error`, if it is unusable."""
        # The plugin that declares a missing hook may be registered later, so new kinds mean a new check.
        if not self._is_broken and kinds != self._checked_against:
            self._usable, self._checked_against = self._call_hooks(kinds), kinds
        return [] if self._is_broken else list(itertools.chain.from_iterable(self._usable))

    def _call_hooks(self, kinds: Mapping[str, Kind]) -> list[list[Registration]]:
        self._set_error(self._mismatch(kinds))
        implemented = [] if self.error else [kind for kind in kinds.values() if kind.hook in self._hooks]
        for kind in implemented:
            if kind not in self._registered and not self._is_broken:
                self._registered[kind] = []
                with self._catching():
                    self._hooks[kind.hook](register=partial(self._add, kind))
        return [] if self._is_broken else [self._registered[kind] for kind in implemented]

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._is_broken = True
            self._set_error(_explain(error))

    def _set_error(self, error: str | None) -> None:
        # A plugin that is not installed was asked for by name, and its caller gets an exception.
        if error and error != self.error and self.is_installed:
            get_logger("optap.plugins").warning(
                "plugin failed", plugin=self.name, distribution=self.distribution, error=error
            )
        self.error = error

    def _read_hooks(self) -> None:
        # A manager of its own, so that a failure is this plugin's and leaves nothing behind.
        manager = pluggy.PluginManager("optap")
        manager.add_hookspecs(hookspecs)
        manager.register(self.target, self.name)
        hooks = {caller.name: caller for caller in manager.get_hookcallers(self.target) or ()}
        for attribute in dir(self.target):
            if attribute.startswith((_PREFIX, _ADD_KINDS)) and attribute not in hooks:
                raise PluginError(f"{attribute} lacks the decorator @optap.hookimpl.")
        if not hooks:
            raise PluginError("it implements no hook. Mark its optap_register_* function @optap.hookimpl.")
        if (add_kinds := hooks.pop(_ADD_KINDS, None)) is not None:
            add_kinds(register=self._add_kind)
        self._hooks = hooks

    def _mismatch(self, kinds: Mapping[str, Kind]) -> str | None:
        """Why this plugin does not fit the kinds that exist, if it does not."""
        for kind in self._kinds:
            if kinds.get(kind.name) != kind:
                return f"the kind {kind.name!r}, or its hook {kind.hook}, is declared otherwise already."
        known = [_ADD_KINDS, *(kind.hook for kind in kinds.values())]
        for hook, caller in self._hooks.items():
            if hook not in known and not all(impl.optionalhook for impl in caller.get_hookimpls()):
                return f"there is no hook {hook!r}.{suggest(hook, known)}"
        return None

    def _add_kind(self, kind: str, hook: str, description: str = "") -> None:
        if not (isinstance(kind, str) and kind.isidentifier()) or kind == "plugin":
            raise PluginError(f"{kind!r} is no name for a kind: give a word such as 'exporter'.")
        if not (isinstance(hook, str) and hook.isidentifier() and hook.startswith(f"{_PREFIX}_")):
            raise PluginError(f"the hook of the kind {kind!r} must be named {_PREFIX}_*, not {hook!r}.")
        self._kinds.append(Kind(kind, hook, description))

    def _add(self, kind: Kind, name: str, factory: Callable[..., Any] | str) -> None:
        if not isinstance(name, str) or not name or ":" in name:
            raise PluginError(f"{name!r} is no name for a {kind.name}: give a word without ':'.")
        if not (isinstance(factory, str) or callable(factory)):
            raise PluginError(
                f"the {kind.name} {name!r} needs a class, a function or 'module:name' as its factory."
            )
        if any(other.name.casefold() == name.casefold() for other in self._registered[kind]):
            raise PluginError(f"it registers the {kind.name} {name!r} twice.")
        self._registered[kind].append(Registration(kind.name, name, self, factory))


def import_file(path: Path) -> ModuleType:
    """Import a .py file once, as the module that a plain ``import`` also gives, if its name is free."""
    if not path.is_file():
        raise PluginError(f"there is no file {path}.")
    is_source = path.suffix == ".py"  # a link may lead to a file without the suffix, as in a download cache
    path = path.resolve()
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return module
    name = path.stem
    if not _is_free(name, path):
        name = f"optap_local_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    loader = importlib.machinery.SourceFileLoader(name, str(path)) if is_source else None
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if spec is None or spec.loader is None:
        raise PluginError(f"{path} is not a .py file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_free(name: str, path: Path) -> bool:
    if name in sys.modules or not name.isidentifier():
        return False
    spec = importlib.util.find_spec(name)
    return spec is None or (spec.origin is not None and Path(spec.origin).resolve() == path)
