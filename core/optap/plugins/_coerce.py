"""Check a value against a type annotation, and convert it where nothing is lost.

cattrs does not serve here: its rules make True of "false", 2 of 2.5 and ["m", "a", "x"] of "max".
"""

import collections.abc as abc
import contextlib
import enum
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from optap._errors import ConfigError, suggest

Key = str | int

_COLLECTIONS: dict[Any, type] = {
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
# YAML reads these words as booleans, also where they are choices.
_SWITCHES = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


class OptionError(ConfigError):
    """A wrong value or key, and the keys that lead to it."""

    def __init__(self, message: str, path: tuple[Key, ...] = (), *, wrong_type: bool = False) -> None:
        super().__init__(message)
        self.path = path
        self.wrong_type = wrong_type


@contextlib.contextmanager
def under(*keys: Key) -> Iterator[None]:
    """Put `keys` before the path of an `OptionError` raised inside."""
    try:
        yield
    except OptionError as error:
        error.path = (*keys, *error.path)
        raise


def brief(value: object) -> str:
    """A value as an error message shows it."""
    text = "null" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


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
    return (get_origin(hint) or hint) in _COLLECTIONS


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


def _refuse(value: Any, hint: Any) -> OptionError:
    advice = ""
    if isinstance(value, str) and hint in (bool, int, float):
        digits = value.strip().lstrip("+-").replace(".", "", 1)
        if value.lower() in ("true", "false") if hint is bool else digits.isdecimal():
            advice = " Leave out the quotes."
    elif hint in (str, Path) and isinstance(value, int | float):
        advice = " Put it in quotes."
    return OptionError(f"takes {in_words(hint)}, not {brief(value)}.{advice}", wrong_type=True)


def _number(value: Any, hint: type) -> Any:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            # `1e6` is a float to a parser, and a whole number to a person.
            if hint is float or isinstance(value, numbers.Integral) or float(value).is_integer():
                return hint(value)
    raise _refuse(value, hint)


def _path(value: Any, hint: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise _refuse(value, Path)
    return Path(value)


def _choice(value: Any, hint: Any) -> Any:
    options = choices(hint)
    for written, meant in options.items():
        if value is meant or (type(value) is type(written) and value == written):
            return meant
    spellings = _SWITCHES[value] if isinstance(value, bool) else (value,) if isinstance(value, str) else ()
    for written, meant in options.items():
        if isinstance(written, str) and written.casefold() in map(str.casefold, spellings):
            return meant
    if isinstance(value, str) and (words := [word for word in options if isinstance(word, str)]):
        raise OptionError(f"has no choice {brief(value)}.{suggest(value, words)}")
    raise _refuse(value, hint)


def _collection(value: Any, hint: Any) -> Any:
    kind, fixed = _COLLECTIONS[get_origin(hint) or hint], fixed_items(hint)
    listed = isinstance(value, abc.Sequence | abc.Set) and not isinstance(value, str | bytes)
    if value is None or (fixed and not (listed and len(value) == len(fixed))):
        raise _refuse(value, hint)
    item_hint = bare(get_args(hint)[0]) if get_args(hint) else Any
    # A bare item serves for a list, also where that item is a pair.
    if not fixed and listed and value and fixed_items(item_hint):
        listed = any(isinstance(item, list | tuple) for item in value)
    if not listed:
        return kind([convert(value, item_hint)])
    items = []
    for index, item in enumerate(value):
        with under(index):
            items.append(convert(item, fixed[index] if fixed else item_hint))
    return kind(items)


def _mapping(value: Any, hint: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise _refuse(value, hint)
    key_hint, item_hint = get_args(hint) or (Any, Any)
    result = {}
    for key, item in value.items():
        with under(key):
            numbered = key_hint is int and isinstance(key, str) and key.removeprefix("-").isdecimal()
            result[int(key) if numbered else convert(key, key_hint)] = convert(item, item_hint)
    return result


def _union(value: Any, hint: Any) -> Any:
    members = [bare(member) for member in get_args(hint)]

    def distance(member: Any) -> int:
        # The member that takes the value as it is comes first; a list that would wrap it, last.
        return 0 if (get_origin(member) or member) is type(value) else 2 if is_collection(member) else 1

    errors = []
    for member in sorted(members, key=distance):
        try:
            return convert(value, member)
        except OptionError as error:
            errors.append(error)
    raise next((e for e in errors if e.path or not e.wrong_type), _refuse(value, hint))


def _instance(value: Any, hint: Any) -> Any:
    kind = get_origin(hint) or hint
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return value
    if not isinstance(value, kind):
        raise _refuse(value, hint)
    return value


def _nested(value: Any, hint: Any) -> Any:
    from optap.plugins._options import build, check_options  # which convert their values here

    if not isinstance(value, Mapping):
        return _instance(value, hint)
    return build(hint, hint.__name__, check_options(hint, hint.__name__, value))


def is_record_class(hint: Any) -> bool:
    """An attrs class or a dataclass, which a config writes as a mapping."""
    return isinstance(hint, type) and any(
        hasattr(hint, mark) for mark in ("__attrs_attrs__", "__dataclass_fields__")
    )


_RULES: tuple[tuple[Callable[[Any], object], Callable[[Any, Any], Any]], ...] = (
    (lambda hint: hint is int or hint is float, _number),
    (lambda hint: (get_origin(hint) or hint) in (Path, os.PathLike), _path),
    (is_union, _union),
    (is_collection, _collection),
    (is_mapping, _mapping),
    (choices, _choice),
    (typing.is_typeddict, lambda value, hint: _mapping(value, dict)),
    (is_record_class, _nested),
)


def convert(value: Any, hint: Any) -> Any:
    """`value` as a `hint`, or an `OptionError` whose message continues a sentence about the option."""
    hint = bare(hint)
    return next((rule for applies, rule in _RULES if applies(hint)), _instance)(value, hint)
