"""Checks of the options that the formats share."""

from collections.abc import Callable
from typing import Any

import attrs

from optap import suggest


def one_of(*words: str) -> Callable[[Any, "attrs.Attribute[Any]", Any], None]:
    def check(format: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value not in words:
            raise ValueError(f"{field.name} cannot be {value!r}.{suggest(str(value), words)}")

    return check


def whole_number(low: int, high: int) -> Callable[[Any, "attrs.Attribute[Any]", Any], None]:
    def check(format: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{field.name} must be a whole number from {low} to {high}, not {value!r}.")

    return check


def flag(format: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{field.name} must be true or false, not {value!r}.")


def word(value: object) -> str:
    # YAML reads a bare `null` as None.
    return str(value).lower()


def block_sizes(value: Any) -> tuple[int, ...]:
    """``32``, ``[128, 128]`` or ``"128x128"`` as sizes along the last axes."""
    sizes = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, str):
        sizes = [int(size) if size.strip().isdecimal() else size for size in value.lower().split("x")]
    if len(sizes) not in (1, 2) or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"block_size must be a positive number, or two as in [128, 128], not {value!r}.")
    return tuple(sizes[1:] if sizes[:-1] in ([1], (1,)) else sizes)
