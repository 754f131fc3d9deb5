"""Find the plugin that reads a config file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from optap import plugins
from optap._errors import PluginError
from optap.features.config._source_map import SourceMap


class ConfigFormat(Protocol):
    """A plugin that parses config files of one syntax. `load_config` chooses it by the file's suffix."""

    suffixes: Collection[str]
    """In lower case, such as ``".toml"``. A format with ``"*"`` reads the files that no other claims."""

    def read(self, path: Path, source_map: SourceMap) -> Any:
        """The plain data in the file, or a `ConfigError`. The lines of its values go into `source_map`."""


def read_file(path: Path) -> tuple[Any, SourceMap]:
    formats: list[ConfigFormat] = [plugins.create("config_format", n) for n in plugins.names("config_format")]
    for suffix in (path.suffix.lower(), "*"):
        for format in formats:
            if suffix in format.suffixes:
                source_map = SourceMap(str(path))
                return format.read(path, source_map), source_map
    raise PluginError(f"No plugin reads config files like {path}. `optap plugins` shows what is blocked.")
