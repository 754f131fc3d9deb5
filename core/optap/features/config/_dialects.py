"""Configs of other tools, which plugins translate."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from optap import plugins
from optap._errors import ConfigError, PluginError
from optap._log import warn
from optap.features.config._source_map import Keys, SourceMap, copy_data


class ConfigDialect(Protocol):
    """Reads another tool's config.

    It is asked only about data that is no optap config: at its top level, that has a key unknown to optap,
    or a mapping without ``use``.
    """

    def recognizes(self, data: Mapping[str, Any]) -> bool:
        """Whether `data` is meant for this dialect, even if it has mistakes."""

    def translate(self, data: Mapping[str, Any], where: Callable[..., str]) -> Mapping[str, Any]:
        """The equivalent optap config.

        ``where(*keys)`` gives the file and line of a value of `data`, for messages. An entry of the result
        may hold such a place under the key ``"__where__"``: later errors about that entry point there.
        """


def translate(data: Mapping[str, Any], source_map: SourceMap) -> tuple[str, dict[str, Any], SourceMap] | None:
    """The name of the dialect that recognises `data`, its translation and its source map, if there is one."""
    claims: dict[str, ConfigDialect] = {}
    for name in plugins.names("config_dialect"):
        try:
            dialect = plugins.create("config_dialect", name)
            if dialect.recognizes(data):
                claims[name] = dialect
        except Exception as error:
            warn(f"The config dialect {name!r} failed, and was passed over: {type(error).__name__}: {error}")
    if not claims:
        return None
    if len(claims) > 1:
        names = " and ".join(map(repr, claims))
        raise ConfigError(
            f"{source_map.where()}: the dialects {names} each recognise this. Block all but one."
        )
    [(name, dialect)] = claims.items()
    origins: dict[Keys, str] = {}
    translated = SourceMap(source_map.file, origins=origins)
    result = copy_data(dialect.translate(data, source_map.where), translated)
    if not isinstance(result, dict):
        raise PluginError(f"The config dialect {name!r} gave {type(result).__name__}, not a mapping.")
    for index, entry in enumerate(result.get("features") or ()):
        if isinstance(entry, dict) and "__where__" in entry:
            origins["features", index] = entry.pop("__where__")
    return name, result, translated
