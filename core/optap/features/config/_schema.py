"""A JSON Schema of the config, from the same annotations that check it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from optap import plugins
from optap._errors import PluginError
from optap.features._json import to_json
from optap.features.config._config import VERSION, plain
from optap.features.config._reader import WORD_LISTS
from optap.features.config._schedule import Schedule
from optap.plugins import _annotations as types
from optap.plugins._catalog import registrations

Schema = dict[str, Any]

_SCALARS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    Path: "string",
    type(None): "null",
}


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _of_type(hint: Any, within: tuple[Any, ...] = ()) -> Schema:
    hint = types.bare(hint)
    inner = (
        [_of_type(item, within) for item in get_args(hint) if item is not ...]
        if not types.choices(hint)
        else []
    )
    if types.is_union(hint):
        return {"anyOf": inner}
    if choices := types.choices(hint):
        return {"enum": plain(list(choices))}
    if types.fixed_items(hint):
        return {"type": "array", "items": inner, "minItems": len(inner), "maxItems": len(inner)}
    if types.is_collection(hint):
        return _one_or_many(inner[0]) if inner else {}
    if types.is_mapping(hint):
        return {"type": "object", "additionalProperties": inner[1] if inner else True}
    if types.is_record_class(hint) and hint not in within:
        return _of_factory(hint, {}, (*within, hint))
    return {"type": _SCALARS[hint]} if isinstance(hint, type) and hint in _SCALARS else {}


def _of_factory(factory: Callable[..., Any], beside: Schema, within: tuple[Any, ...] = ()) -> Schema:
    description = plugins.describe(factory)
    properties = dict(beside)
    for option in description.options:
        properties[option.name] = schema = _of_type(option.type, within)
        if option.meaning:
            schema["description"] = option.meaning
        if option.default is not None:
            schema["default"] = json.loads(to_json(plain(option.default)))
    return {
        "type": "object",
        "description": description.text,
        "properties": properties,
        "required": [option.name for option in description.options if option.required],
        "additionalProperties": description.open_ended,
    }


def _of_kind(kind: str, beside: Schema) -> Schema:
    """A name, or a mapping whose ``use`` decides which keys it may have."""
    names, bare_names, cases = [], [], []
    usable = plugins.names(kind)
    for item in registrations(kind):
        own = [item.name, item.qualified] if item.name in usable else [item.qualified]
        try:
            schema = _of_factory(item.load(), {"use": {}, **beside})
        except PluginError:
            continue  # `optap plugins` reports it
        names += own
        bare_names += [] if schema["required"] else own
        cases.append({"if": {"properties": {"use": {"enum": own}}, "required": ["use"]}, "then": schema})
    mapping = {"required": ["use"], "properties": {"use": {"enum": names}}, "allOf": cases or [{}]}
    return {"anyOf": [{"enum": bare_names}, {"type": "object", **mapping}]}


def config_schema() -> dict[str, Any]:
    """A JSON Schema (draft 7) of the config, with the plugins that are usable now, for editors."""
    selector = _one_or_many({"type": ["string", "number"]})
    entry_keys = {
        "select": {"description": "The operators to tap: module[/op[/n]][@visit].", **selector},
        "exclude": {"description": "The operators to leave out.", **selector},
        **{name: _one_or_many(_of_type(hint)) for name, hint in WORD_LISTS.items()},
        "layers_only": {"description": "Take only GEMMs that have a weight.", "type": "boolean"},
        **_of_factory(Schedule, {})["properties"],
    }
    strings = _one_or_many({"type": "string"})
    properties = {
        "version": {"const": VERSION},
        "features": _one_or_many({"$ref": "#/definitions/feature"}),
        "sinks": _one_or_many({"$ref": "#/definitions/sink"}),
        "rules": _one_or_many({"enum": plugins.names("operator_rules")}),
        "plugins": {"description": "Local .py files, relative to this file.", **strings},
        "block": {"description": "Plugins, distributions or names to hide.", **strings},
        "per_rank": {"description": "Keep each rank's records apart.", "type": "boolean", "default": False},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "optap config",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "definitions": {"feature": _of_kind("feature", entry_keys), "sink": _of_kind("sink", {})},
    }
