"""The options of a factory: its parameters, with their types and the meanings in its docstring."""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import types
import typing
from collections.abc import Callable
from typing import Any

import attrs

from optap.plugins._annotations import in_words

_SECTION = re.compile(r"^Options:[ \t]*\n((?:(?:[ \t]+.*|[\w, ]+:.*)\n?|\n(?=[ \t]))+)", re.MULTILINE)
_ITEM = re.compile(r"^(\w+(?:, *\w+)*):(.*(?:\n[ \t]+.*)*)", re.MULTILINE)


@attrs.frozen
class Option:
    """One keyword argument of a factory, as its `Description` lists it."""

    name: str
    type: Any
    """The annotation that values are checked against; `typing.Any` if there is none."""
    required: bool
    default: Any
    meaning: str
    """From the ``Options:`` section of the factory's docstring."""
    _lenient: bool = attrs.field(default=False, repr=False)

    @property
    def accepts(self) -> str:
        """The type, in words."""
        return in_words(self.type)


@attrs.frozen
class Description:
    """A factory's text and options. `describe` makes it, for ``optap plugins`` and the config's schema."""

    text: str
    """Its docstring, without the ``Options:`` section."""
    options: tuple[Option, ...]
    open_ended: bool
    """Whether it takes further options, through ``**kwargs``."""


def _resolve(annotation: Any, *owners: Any) -> Any:
    """One annotation at a time, since another may name what only a type checker imports."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    for owner in owners:
        module = sys.modules.get(getattr(owner, "__module__", ""))
        with contextlib.suppress(Exception):
            return typing.get_type_hints(holder, vars(module) if module else {})["value"]
    return Any


def _docs(factory: Any) -> tuple[str, dict[str, str]]:
    meanings: dict[str, str] = {}
    for owner in reversed(getattr(factory, "__mro__", (factory,))):
        if section := _SECTION.search(inspect.cleandoc(owner.__doc__ or "")):
            for names, meaning in _ITEM.findall(textwrap.dedent(section[1])):
                meanings |= {name.strip(): " ".join(meaning.split()) for name in names.split(",")}
    return _SECTION.sub("", inspect.cleandoc(factory.__doc__ or "")).strip(), meanings


def _default(parameter: inspect.Parameter, owner: Any, field: Any) -> Any:
    if field is not None and hasattr(field.default, "takes_self"):
        return None if field.default.takes_self else field.default.factory()
    declared = getattr(owner, "__dataclass_fields__", {}).get(parameter.name)
    if declared is not None and declared.default_factory is not dataclasses.MISSING:
        return declared.default_factory()
    return None if parameter.default is parameter.empty else parameter.default


def _describe(factory: Callable[..., Any]) -> Description:
    owner: Any = factory
    while isinstance(owner, functools.partial):
        owner = owner.func
    text, meanings = _docs(owner)
    try:
        parameters = list(inspect.signature(factory).parameters.values())
    except (TypeError, ValueError):
        return Description(text, (), open_ended=True)
    is_attrs = isinstance(owner, type) and attrs.has(owner)
    fields = {field.alias: field for field in attrs.fields(owner)} if is_attrs else {}
    owners = getattr(owner, "__mro__", (owner,))
    options = []
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        field = fields.get(parameter.name)
        converter = getattr(field, "converter", None)
        hint, lenient = _resolve(parameter.annotation, *owners, converter), False
        if field is not None and converter is not None and hint in (Any, object, Any | None):
            # The converter does not say what it takes. One of its own may take more than the field holds.
            hint = _resolve(field.type or Any, *owners)
            lenient = getattr(converter, "__module__", None) != "builtins"
        required = parameter.default is parameter.empty
        default = _default(parameter, owner, field)
        options.append(
            Option(parameter.name, hint, required, default, meanings.get(parameter.name, ""), lenient)
        )
    return Description(text, tuple(options), any(p.kind is p.VAR_KEYWORD for p in parameters))


_describe_once = functools.lru_cache(maxsize=512)(_describe)


def describe(factory: Callable[..., Any]) -> Description:
    """The text and the options of a factory, as `get` returns it."""
    return (_describe_once if isinstance(factory, typing.Hashable) else _describe)(factory)
