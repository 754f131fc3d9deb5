"""Python source for values and for torch's functions. All text from a model passes through here."""

import keyword
import math
import numbers
import re
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.overrides import resolve_name

from optap_plugins.repro.program import NotReproducibleError
from optap_plugins.terminal import printable

_DOTTED = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_NAMESPACES = ("torch.nn.functional", "torch", "torch.Tensor", "torch.linalg", "torch.special", "torch.fft")
_OWN_LIBRARIES = ("aten", "prims")


@attrs.frozen
class Variable:
    """Stands for a value of the script among the arguments of a `Step`."""

    name: str


def comment(text: str) -> str:
    """A comment of one line. No character of `text` can end it."""
    return f"# {printable(text)}".rstrip()


def literal(value: Any) -> str:
    """An expression for `value`. It is built from the value's parts, and never by the value's own repr."""
    match value:
        case Variable():
            return value.name
        case None | bool():
            return repr(value)
        case str():
            text = ascii(str.__str__(value))
            return text if '"' in text[1:-1] or "\\" in text else f'"{text[1:-1]}"'
        case bytes():
            return bytes.__repr__(value)
        case numbers.Integral():
            return str(int(value))
        case numbers.Real():
            return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
        case complex():
            return f"complex({literal(value.real)}, {literal(value.imag)})"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case tuple():
            return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
        case dict():
            return f"{{{', '.join(f'{literal(key)}: {literal(it)}' for key, it in value.items())}}}"
        case slice():
            return f"slice{literal((value.start, value.stop, value.step))}"
        case torch.device():
            return literal(str(value))
        case torch.dtype() | torch.memory_format() | torch.layout():
            return str(value)
    if value is ...:
        return "..."
    raise NotReproducibleError(f"an argument is a {type(value).__name__}, which a script cannot spell out")


def plain(value: Any) -> Any:
    """`value` in Python's and torch's own types, so that a pickle of it needs none of the user's classes."""
    literal(value)
    match value:
        case bool() | None:
            return value
        case str():
            return "".join(value)
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
        case list():
            return list(map(plain, value))
        case tuple():
            return tuple(map(plain, value))
        case dict():
            return {plain(key): plain(it) for key, it in value.items()}
    return value


def subscript(index: Any) -> str:
    """What stands between the brackets of ``x[index]``."""

    def part(item: Any) -> str:
        if not isinstance(item, slice):
            return literal(item)
        bounds = ("" if it is None else literal(it) for it in (item.start, item.stop, item.step))
        return ":".join(bounds).removesuffix(":")

    if isinstance(index, tuple) and index:
        return ", ".join(map(part, index)) + "," * (len(index) == 1)
    return part(index)


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """What stands between the parentheses of a call."""
    named = (
        f"{key}={literal(it)}" if is_name(key) else f"**{literal({key: it})}" for key, it in kwargs.items()
    )
    return ", ".join([*map(literal, args), *named])


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def function_name(function: Callable[..., Any]) -> str | None:
    """The dotted name of one of torch's own functions, in any process. None for any other function."""
    known = resolve_name(function) or ""
    names = [f"{it}.{getattr(function, '__name__', '')}" for it in _NAMESPACES]
    names.append(f"torch.ops.{known}" if known.partition(".")[0] in _OWN_LIBRARIES else known)
    return next((it for it in names if _DOTTED.fullmatch(it) and _find(it) == function), None)


def _find(name: str) -> Any:
    root, *parts = name.split(".")
    found: Any = torch if root == "torch" else None
    for part in parts:
        # torch imports some of its modules when they are first named.
        found = vars(torch).get(part) if found is torch else getattr(found, part, None)
    return found
