"""Import one plugin and collect what it registers, without letting it harm the others."""

import hashlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import pluggy

from optap import hookspecs
from optap._errors import PluginError, suggest
from optap._log import get_logger

HOOKS = {
    "feature": "optap_register_features",
    "dtype": "optap_register_dtypes",
    "backend": "optap_register_backends",
    "batch_strategy": "optap_register_batch_strategies",
    "sink": "optap_register_sinks",
    "operator_rules": "optap_register_operator_rules",
    "config_dialect": "optap_register_config_dialects",
    "model_loader": "optap_register_model_loaders",
    "command": "optap_register_commands",
}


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
class Offer:
    """One name that a plugin registered."""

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
    """A module or object with hook implementations. It is imported when its offers are first wanted."""

    def __init__(
        self, name: str, distribution: str, importer: Callable[[], object], *, installed: bool = False
    ) -> None:
        self.name = name
        self.distribution = distribution
        self.target: object = None
        self.error: str | None = None
        self._importer = importer
        self._installed = installed

    @cached_property
    def offers(self) -> list[Offer]:
        self.offers = []  # for the look-ups that the plugin itself makes while it loads
        try:
            self.target = self._importer()
            return self._collect()
        except (Exception, SystemExit) as error:
            self.error = _explain(error)
            if self._installed:  # any other was asked for by name, and the caller gets an error
                get_logger("optap.plugins").warning(
                    "plugin failed", plugin=self.name, distribution=self.distribution, error=self.error
                )
            return []

    def _collect(self) -> list[Offer]:
        # A manager of its own, so that a failure is this plugin's and leaves nothing behind.
        manager = pluggy.PluginManager("optap")
        manager.add_hookspecs(hookspecs)
        manager.register(self.target, self.name)
        hooks = [caller.name for caller in manager.get_hookcallers(self.target) or ()]
        for hook in hooks:
            if hook not in HOOKS.values():
                raise PluginError(f"there is no hook {hook!r}.{suggest(hook, HOOKS.values())}")
        for attribute in dir(self.target):
            if attribute.startswith("optap_register") and attribute not in hooks:
                raise PluginError(f"{attribute} lacks the decorator @optap.hookimpl.")
        if not hooks:
            raise PluginError("it implements no hook. Mark its optap_register_* function @optap.hookimpl.")
        offers: list[Offer] = []
        for kind, hook in HOOKS.items():
            getattr(manager.hook, hook)(register=partial(self._add, offers, kind))
        return offers

    def _add(self, offers: list[Offer], kind: str, name: str, factory: Callable[..., Any] | str) -> None:
        if not isinstance(name, str) or not name or ":" in name:
            raise PluginError(f"{name!r} is no name for a {kind}: give a word without ':'.")
        if not (isinstance(factory, str) or callable(factory)):
            raise PluginError(
                f"the {kind} {name!r} needs a class, a function or 'module:name' as its factory."
            )
        if any(offer.kind == kind and offer.name.casefold() == name.casefold() for offer in offers):
            raise PluginError(f"it registers the {kind} {name!r} twice.")
        offers.append(Offer(kind, name, self, factory))


def import_file(path: Path) -> ModuleType:
    """Import a .py file once, as the module that a plain ``import`` also gives, if its name is free."""
    if not path.is_file():
        raise PluginError(f"there is no file {path}.")
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return module
    name = path.stem
    if not _is_free(name, path):
        name = f"optap_local_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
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
