"""Keep the pickles of earlier releases loading after a class has moved or its fields have changed."""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import attrs

_Class = TypeVar("_Class", bound=type)


def moved_classes(old_module: str, **classes: str) -> None:
    """Let pickle find classes in `old_module`. Each keyword is an old name, with its ``module:Class`` now.

    Call it in the ``__init__`` of the package that held the module, which pickle imports first, or in that
    of the package that has taken the module's name. A class is imported only when a pickle asks for it.
    """

    def find(name: str) -> Any:
        if name not in classes:
            raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(classes[name])

    vars(sys.modules.setdefault(old_module, ModuleType(old_module)))["__getattr__"] = find


def loads_old_fields(**old_names: str) -> Callable[[_Class], _Class]:
    """Let a slotted attrs class load pickles of its earlier versions.

    A field that a pickle lacks gets its default. Each keyword is a renamed field, with its old name.
    """

    def set_state(self: Any, state: dict[str, Any]) -> None:
        for field in attrs.fields(type(self)):
            name = field.name if field.name in state else old_names.get(field.name, field.name)
            if name in state or field.default is attrs.NOTHING:
                value = state[name]
            else:
                value = field.default.factory() if hasattr(field.default, "factory") else field.default
            object.__setattr__(self, field.name, value)

    def decorate(cls: _Class) -> _Class:
        cls.__setstate__ = set_state  # type: ignore[attr-defined]
        return cls

    return decorate
