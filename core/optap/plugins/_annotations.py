"""Take type annotations apart, and put them into words."""

import collections.abc as abc
import enum
import types
import typing
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

COLLECTIONS: dict[Any, type] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Collection: list,
    abc.Iterable: list,
    abc.Set: frozenset,
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    Path: "a path",
    type(None): "null",
}


def bare(hint: Any) -> Any:
    """`hint` without aliases, ``NewType`` and ``Annotated``."""
    while True:
        if get_origin(hint) in (typing.Annotated, typing.Final):
            hint = get_args(hint)[0]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        else:
            return type(None) if hint is None else hint


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (typing.Union, types.UnionType)


def is_collection(hint: Any) -> bool:
    return (get_origin(hint) or hint) in COLLECTIONS


def is_mapping(hint: Any) -> bool:
    return (get_origin(hint) or hint) in _MAPPINGS


def fixed_items(hint: Any) -> tuple[Any, ...]:
    """The item types of a tuple of fixed length, else nothing."""
    return get_args(hint) if get_origin(hint) is tuple and ... not in get_args(hint) else ()


def choices(hint: Any) -> dict[Any, Any]:
    """For a ``Literal`` or an enum: what a config writes, and the value that it stands for."""
    if get_origin(hint) is Literal:
        return {choice: choice for choice in get_args(hint)}
    if isinstance(hint, enum.EnumType):
        members: list[enum.Enum] = list(hint)
        return {m.value if isinstance(m.value, str) else m.name.lower(): m for m in members}
    return {}


def in_words(hint: Any) -> str:
    """What a person should write for `hint`."""
    hint = bare(hint)
    if is_union(hint):
        return " or ".join(dict.fromkeys(map(in_words, get_args(hint))))
    if options := choices(hint):
        return ("one of " if len(options) > 1 else "") + ", ".join(map(str, options))
    if items := fixed_items(hint):
        return f"a list of {len(items)} values"
    if is_collection(hint):
        item = in_words(get_args(hint)[0]) if get_args(hint) else "anything"
        return "a list" if item == "anything" else f"a list (each {item})"
    if is_mapping(hint):
        return "a mapping"
    if hint is Any or hint is object:
        return "anything"
    return _WORDS.get(get_origin(hint) or hint) or f"a {getattr(hint, '__name__', hint)}"


def is_record_class(hint: Any) -> bool:
    """An attrs class or a dataclass, which a config writes as a mapping."""
    return isinstance(hint, type) and any(
        hasattr(hint, mark) for mark in ("__attrs_attrs__", "__dataclass_fields__")
    )
