"""The two config formats. Each imports its parser only when it reads a file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from optap import ConfigError
from optap.provisional import SourceMap
from optap_plugins.config_files.text import read_text


def _parsed(path: Path, source_map: SourceMap, parse: Callable[[str, SourceMap], Any]) -> Any:
    data = parse(read_text(path, source_map), source_map)
    if data is None:
        raise ConfigError(f"{path}: the file is empty. The shortest config is 'features: [NAME]'.")
    return data


class Yaml:
    """Reads configs in YAML or JSON, under any suffix that no other format claims."""

    suffixes = (".yaml", ".yml", ".json", "*")

    def read(self, path: Path, source_map: SourceMap) -> Any:
        from optap_plugins.config_files.yaml_parser import parse

        return _parsed(path, source_map, parse)


class Toml:
    """Reads configs in TOML."""

    suffixes = (".toml",)

    def read(self, path: Path, source_map: SourceMap) -> Any:
        from optap_plugins.config_files.toml_parser import parse

        return _parsed(path, source_map, parse)
