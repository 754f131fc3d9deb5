"""Strict JSON in which NaN and the infinities survive, as ``{"$float": "nan"}``."""

import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

TAG = "$float"
# A user's own {"$float": ...} gains a dollar sign on the way out, and loses it on the way in.
_TAGGED = re.compile(r"\$+float")


def _tagged(value: Any, depth: int = 0) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {TAG: repr(float(value))}
    if value is None or isinstance(value, str | int):
        return value
    if depth > 64:  # it probably contains itself
        raise ValueError("a value is nested more than 64 levels deep")
    if isinstance(value, Mapping):
        result = {str(key): _tagged(item, depth + 1) for key, item in value.items()}
        if len(result) == 1 and _TAGGED.fullmatch(key := next(iter(result))):
            return {f"${key}": result[key]}
        return result
    if isinstance(value, list | tuple | set | frozenset):
        return [_tagged(item, depth + 1) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _tagged(value.tolist(), depth + 1)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _untagged(value: dict[str, Any]) -> Any:
    if len(value) == 1:
        [(key, item)] = value.items()
        if key == TAG:
            return float(item) if item in ("nan", "inf", "-inf") else value
        if key.endswith(TAG) and _TAGGED.fullmatch(key):
            return {key[1:]: item}
    return value


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_decode_tags = json.JSONDecoder(object_hook=_untagged).decode


def to_json(value: Any, *, indent: int | None = None) -> str:
    """`value` as run folders hold it: strict JSON in ASCII, at full precision, on one line.

    Tensors and arrays become lists; other objects that JSON lacks become their `str`.
    """
    if indent is not None:
        return json.dumps(_tagged(value), indent=indent)
    try:
        text = _encode(value)
        if TAG not in text:
            return text
    except (TypeError, ValueError):
        pass
    return _encode(_tagged(value))


def from_json(text: str) -> Any:
    """Undo `to_json`."""
    return _decode_tags(text) if TAG in text else json.loads(text)
