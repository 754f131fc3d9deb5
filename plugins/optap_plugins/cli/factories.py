"""Find and call the user's own ``file.py:factory`` or ``package.module:factory``."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import optap
from optap.provisional import import_file


def find_factory(where: str, name: str) -> Callable[..., Any]:
    """The callable `name` of the file or module `where`."""
    module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    try:
        factory: Callable[..., Any] = functools.reduce(getattr, name.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise optap.ConfigError(f"{where} has no {name!r}.{optap.suggest(name, own)}") from None
    if not callable(factory):
        raise optap.ConfigError(f"{where}:{name} is no function. Name one that returns (model, example).")
    return factory


def _add_to_path(folder: Path) -> None:
    # It is never taken off again, since a model may import the files beside it as late as in its forward.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        neighbours = [file.name for file in path.parent.glob("*.py")]
        raise optap.ConfigError(f"There is no file {path}.{optap.suggest(path.name, neighbours)}")
    _add_to_path(path.resolve().parent)
    return import_file(path)


def _import_module(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports is not.
    try:
        optap.plugins.get("model_loader", name)
    except optap.PluginError as error:  # It has the nearest name, or the command that installs the loader.
        raise optap.ConfigError(str(error).replace("no model loader", "no module or model loader")) from None
    raise optap.ConfigError(f"There is no module {name!r}.")
