"""Check options against a factory's annotations, and convert them where nothing is lost.

cattrs does not serve here: its rules make True of "false", 2 of 2.5 and ["m", "a", "x"] of "max".
"""

import collections.abc as abc
import contextlib
import numbers
import os
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from optap._errors import ConfigError, OptapError, suggest
from optap.plugins._annotations import (
    COLLECTIONS,
    bare,
    choices,
    fixed_items,
    in_words,
    is_collection,
    is_mapping,
    is_record_class,
    is_union,
)
from optap.plugins._options import describe

Key = str | int

# YAML reads these words as booleans, also where they are choices.
_SWITCHES = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


class OptionError(ConfigError):
    """A wrong value or key among options. The config reader finds its line from the keys that lead to it."""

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
    kind, fixed = COLLECTIONS[get_origin(hint) or hint], fixed_items(hint)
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
    if not isinstance(value, Mapping):
        return _instance(value, hint)
    return build(hint, hint.__name__, check_options(hint, hint.__name__, value))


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


def check_options(
    factory: Callable[..., Any], name: str, given: Mapping[str, Any], beside: Iterable[str] = ()
) -> dict[str, Any]:
    """`given`, converted to the factory's types. `beside` are the other keys that were valid there."""
    description = describe(factory)
    options = {option.name: option for option in description.options}
    checked = dict(given)
    for key, value in given.items():
        option = options.get(key)
        if option is None:
            if description.open_ended and isinstance(key, str):
                continue
            advice = suggest(str(key), [*options, *beside]) or " It takes none."
            raise OptionError(f"{name} has no option {brief(key)}.{advice}", (key,))
        if value is None and option.default is None and not option.required:
            continue
        try:
            checked[key] = convert(value, option.type)
        except OptionError as error:
            if not option._lenient:
                raise OptionError(f"{name}: {key!r} {error}", (key, *error.path)) from None
    for option in options.values():
        if option.required and option.name not in given:
            if option.name in beside:
                raise OptionError(f"{name} cannot have an option {option.name!r}: that key is optap's own.")
            raise OptionError(f"{name} needs the option {option.name!r}: {option.accepts}.")
    return checked


def build(factory: Callable[..., Any], name: str, options: Mapping[str, Any]) -> Any:
    """Call the factory. What its validators raise becomes a `ConfigError`."""
    try:
        return factory(**options)
    except OptapError:
        raise
    except (TypeError, ValueError) as error:
        # attrs' validators put the field and the value after the message.
        message = error.args[0] if error.args and isinstance(error.args[0], str) else error
        raise OptionError(f"{name}: {message}") from error
