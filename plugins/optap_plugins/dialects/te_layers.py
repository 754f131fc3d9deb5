"""Transformer Engine's ``layers`` as a selector."""

import re
from urllib.parse import quote

from optap_plugins.dialects.te_values import Value

_KEYS = ("exact_layer_names", "layer_name_regex_pattern", "layer_types", "layer_numbers")
_MOST_LAYERS = 10_000


def _is_all(value: Value | None) -> bool:
    return value is None or any(str(item.data).lower() == "all" for item in value.items())


def _numbers(value: Value) -> list[int]:
    numbers: set[int] = set()
    for item in value.items():
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", str(item.data))
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or len(numbers) + len(span) > _MOST_LAYERS:
            raise item.error(
                f"'layer_numbers' takes all, or up to {_MOST_LAYERS:,} layers as numbers and rising ranges "
                f"such as 0-3, not {item.data!r:.80}."
            )
        numbers.update(span)
    return sorted(numbers)


def _exact(name: str) -> str:
    # `/*` takes the module's own operators, where a bare path would take all below it too.
    return re.sub(r"[/@*?\[%]|(?<=^re):", lambda found: quote(found[0], safe=""), name) + "/*"


def _regex(value: Value) -> str:
    try:
        return f"re:{re.compile(value.text()).pattern}"
    except re.error as error:
        raise value.error(f"{value.data!r} is no regular expression: {error}.") from None


def select_layers(layers: Value) -> list[str]:
    """The patterns for ``select``."""
    fields = layers.fields()
    for key in [key for key in fields if key not in _KEYS]:
        fields.pop(key).ignore(key, "key of 'layers'", _KEYS)
    for value in fields.values():
        if not value.items():
            raise value.error(f"an empty {value.name!r} selects nothing.")
    if not fields:
        raise layers.error(f"'layers' needs one of: {', '.join(_KEYS)}.")
    if first := next((key for key in _KEYS[:2] if key in fields), None):
        items = fields.pop(first).items()
        for key, value in fields.items():
            value.notice(f"{key!r} is ignored beside {first!r}, as in Transformer Engine.")
        if first == "exact_layer_names":
            return [_exact(str(item.data) if type(item.data) is int else item.text()) for item in items]
        return [_regex(item) for item in items]
    kinds = number = ""
    if not _is_all(fields.get("layer_types")):
        kinds = "|".join(re.escape(item.text()) for item in fields["layer_types"].items())
    if not _is_all(fields.get("layer_numbers")):
        wanted = "|".join(map(str, _numbers(fields["layer_numbers"])))
        # The first number in the path, not counting the digits of fc1 and fc2.
        number = rf"(?:fc\d+|\D)*(?<!fc)(?<!\d)0*(?:{wanted})(?!\d)"
    if number:
        return [f"re:^(?=.*(?:{kinds})){number}" if kinds else f"re:^{number}"]
    return [f"re:{kinds}" if kinds else "*"]
