"""Where each value of a config was written."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from optap._errors import ConfigError, OptapError, PluginError
from optap.plugins._coerce import Key

Keys: TypeAlias = tuple[Key, ...]

MAX_DEPTH = 32
MAX_VALUES = 100_000
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep."
TOO_MANY = f"more than {MAX_VALUES:,} values, counting each use of an alias."


@attrs.define(eq=False)
class SourceMap:
    """The line on which each value of a config stands, by the keys that lead to it.

    A config format fills it while it parses, and errors quote it. A config given as a dict has no file.
    """

    file: str | None = None
    lines: dict[Keys, int] = attrs.field(factory=dict, repr=False)
    spellings: dict[Keys, str] = attrs.field(factory=dict, repr=False)
    """The text of what YAML read as a number or a boolean: the module ``1.10`` is not ``1.1``."""
    origins: dict[Keys, str] = attrs.field(factory=dict, repr=False)
    """For a translated config, the places in the original."""

    def where(self, *keys: Key) -> str:
        """``optap.yaml:4``, or ``features[0].select`` for a dict."""
        for length in range(len(keys), -1, -1):
            if keys[:length] in self.origins:
                return self.origins[keys[:length]]
            if keys[:length] in self.lines:
                return f"{self.file}:{self.lines[keys[:length]]}"
        parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return self.file or "".join(parts).removeprefix(".") or "config"

    def error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.file}:{line}: {message}")


def copy_data(data: Any, source_map: SourceMap) -> Any:
    """A copy of nested mappings and lists, if they are within the limits."""
    left = MAX_VALUES

    def copy(value: Any, keys: Keys) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or len(keys) > MAX_DEPTH:
            raise ConfigError(f"{source_map.where(*keys[:3])}: {TOO_MANY if left < 0 else TOO_DEEP}")
        if isinstance(value, Mapping):
            return {key: copy(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list) or type(value) is tuple:
            items = [copy(item, (*keys, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        return value

    return copy(data, ())


class _UnusableName(ConfigError, PluginError):
    """What `load_config` raises for a plugin that is missing, broken or blocked.

    The config or the plugin may be at fault, so it is both kinds of error.
    """


def located(error: OptapError, where: str) -> ConfigError:
    """`error`, with its place in front."""
    return (_UnusableName if isinstance(error, PluginError) else ConfigError)(f"{where}: {error}")
