"""Turn a value into a descriptor, by asking the dtype plugins."""

from collections.abc import Iterator
from typing import Any

from optap._errors import OptapError
from optap.plugins._catalog import registrations
from optap.runtime._descriptor import Descriptor, ValueType


class UnsupportedTypeError(OptapError, TypeError):
    """What `describe` raises for a value that no dtype plugin knows."""


def _value_types(failures: list[str]) -> Iterator[tuple[str, ValueType]]:
    """The dtype plugins that convert values, optap's own first, each loaded only when it is reached."""
    for registration in registrations("dtype"):
        try:
            factory = registration.load()
            if isinstance(factory, type) and not hasattr(factory, "describe_value"):
                continue
            plugin = factory()
        except Exception as error:
            # A plugin that is broken, or needs options, must not take the others with it.
            failures.append(f"{registration.name} ({error})")
            continue
        if hasattr(plugin, "describe_value"):
            yield registration.name, plugin


def find_value_type(value: Any, name: str) -> tuple[ValueType, Descriptor]:
    """The first dtype plugin that describes `value`, and its descriptor. Raises `UnsupportedTypeError`."""
    failures: list[str] = []
    asked = []
    for plugin_name, plugin in _value_types(failures):
        try:
            descriptor = plugin.describe_value(value, name)
        except OptapError:
            raise
        except Exception as error:
            failures.append(f"{plugin_name} ({type(error).__name__}: {error})")
            continue
        if descriptor is not None:
            return plugin, descriptor
        asked.append(plugin_name)
    kind = type(value)
    label = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    raise UnsupportedTypeError(
        f"{f'{name!r}' if name else 'The value'} is of type {label}, which no dtype plugin describes "
        f"(asked: {', '.join(asked) or 'none'}). Pass a tensor, or install a plugin for the type."
        + (f" These plugins failed: {'; '.join(failures)}." if failures else "")
    )


def describe(value: Any, name: str = "") -> Descriptor:
    """A descriptor that shares the memory of `value`: a tensor, an array, or what a dtype plugin knows."""
    return find_value_type(value, name)[1]
