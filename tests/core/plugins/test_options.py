"""Options are checked against the annotations of a factory."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import attrs
import pytest
import torch

import optap

if TYPE_CHECKING:
    from decimal import Decimal


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Limits:
    low: float
    tags: list[str] = dataclasses.field(default_factory=list)


@pytest.fixture
def convert(register):
    def convert(hint, value):
        def factory(x):
            return x

        factory.__annotations__["x"] = hint
        return optap.plugins.create("feature", f"{register('features', f=factory)}:f", x=value)

    return convert


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (float, 2, 2.0),
        (int, 1e3, 1000),
        (int | float, 2.0, 2.0),
        (float | None, None, None),
        (list[str], "max", ["max"]),
        (tuple[int, ...], [1, 2], (1, 2)),
        (Sequence[float], 1, [1.0]),
        (frozenset[str], ["a"], frozenset("a")),
        (list[str] | str, "a", "a"),
        (int | tuple[int, int], [1, 128], (1, 128)),
        (list[tuple[int, int]], [1, 2], [(1, 2)]),
        (Literal["rceil", "floor"], "RCeil", "rceil"),
        (Literal["on", "off"], False, "off"),
        (Mode, "Fast", Mode.FAST),
        (Path, "a/b", Path("a/b")),
        (dict[int, float], {"1": 2}, {1: 2.0}),
        (Annotated[float, "unit"], 1, 1.0),
        (Limits, {"low": 1, "tags": "a"}, Limits(1.0, ["a"])),
        (torch.dtype, torch.half, torch.half),
        (Callable[[], int], len, len),
        ("list[Literal['a']]", "A", ["a"]),
    ],
)
def test_a_value_is_converted_where_nothing_is_lost(convert, hint, given, expected):
    assert repr(convert(hint, given)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "given", "message"),
    [
        (bool, "false", "true or false"),
        (bool, 0, "true or false"),
        (int, 2.5, "a whole number"),
        (int, True, "a whole number"),
        (int, float("inf"), "a whole number"),
        (float, "1", "a number"),
        (float, 10**400, "a number"),
        (float, None, "a number, not null"),
        (str, 1, "Put it in quotes"),
        (list[int], None, "a list"),
        (list[int], [1, "a"], "a whole number"),
        (Literal[1, 2], True, "one of 1, 2"),
        (Literal["floor"] | None, "flor", "Did you mean 'floor'"),
        (int | None, "a", "a whole number or null"),
        (Limits, {"lo": 1}, "Did you mean 'low'"),
        (torch.dtype, "half", "a dtype"),
    ],
)
def test_a_value_of_another_type_is_refused(convert, hint, given, message):
    with pytest.raises(optap.ConfigError, match=f"f: 'x' .*{message}"):
        convert(hint, given)


@attrs.define
class WithAttrs:
    """Does a thing.

    Options:
        size: how large,
            in rows.
        names: which ones.

    A last word.
    """

    size: int
    _names: tuple[str, ...] = attrs.field(factory=tuple, converter=tuple)
    count: int = attrs.field(init=False, default=0)


@dataclasses.dataclass
class WithDataclass:
    size: "int"
    names: tuple[str, ...] = dataclasses.field(default_factory=tuple)


class Plain:
    def __init__(self, size: int, *, names: tuple[str, ...] = ()):
        self.size, self.names = size, names


def function(unit: "Decimal", size: "int", names: tuple[str, ...] = ()):
    return Plain(size, names=names)


@pytest.mark.parametrize("factory", [WithAttrs, WithDataclass, Plain, functools.partial(function, None)])
def test_every_kind_of_factory_is_checked_alike(register, factory):
    register("features", f=factory)
    made = optap.plugins.create("feature", "f", size=2.0, names="ab")
    assert (repr(made.size), getattr(made, "names", None) or made._names) == ("2", ("ab",))
    options = optap.plugins.describe(factory).options
    assert [(o.name, o.required, o.default) for o in options] == [("size", True, None), ("names", False, ())]
    with pytest.raises(optap.ConfigError, match="needs the option 'size': a whole number"):
        optap.plugins.create("feature", "f")
    with pytest.raises(optap.ConfigError, match="no option 'count'"):
        optap.plugins.create("feature", "f", size=1, count=1)


def test_meanings_come_from_the_docstring_and_are_inherited():
    description = optap.plugins.describe(WithAttrs)
    assert description.text.split() == ["Does", "a", "thing.", "A", "last", "word."]
    child = optap.plugins.describe(attrs.define(type("Child", (WithAttrs,), {"__doc__": "Another."})))
    for found in (description, child):
        assert [option.meaning for option in found.options] == ["how large, in rows.", "which ones."]


def test_a_fields_own_converter_gets_what_its_type_would_refuse(register):
    @attrs.define
    class Typed:
        dtype: torch.dtype = attrs.field(converter=lambda name: getattr(torch, name))
        flag: bool = attrs.field(default=False, converter=bool)

    register("features", f=Typed)
    assert optap.plugins.create("feature", "f", dtype="half").dtype is torch.half
    with pytest.raises(optap.ConfigError, match="true or false"):
        optap.plugins.create("feature", "f", dtype="half", flag="false")
