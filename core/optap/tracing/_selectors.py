"""Selectors: the patterns by which a user picks operator calls.

A call's address is ``module/op/n``, as in ``layers.0.mlp/linear/1``. A pattern has a glob for each part, and
may end in ``@visit``. A pattern with a module part alone also matches all the modules below that one. This
file knows only text. `_index` matches patterns against the modules of a model.
"""

import fnmatch
import re
from collections.abc import Iterable
from typing import TypeAlias

import attrs

from optap._errors import ConfigError

_SPECIAL = re.compile(r"[/@*?\[%]|(?<=^re):")
_WILDCARD = re.compile(r"[*?\[]")


def escape(name: str) -> str:
    """Percent-escape the characters of a name that mean something in a selector."""
    return _SPECIAL.sub(lambda found: f"%{ord(found[0]):02X}", name)


def _glob(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


@attrs.frozen
class Pattern:
    """One parsed ``module-glob[/op-glob[/n]][@visit]`` or ``re:...``. A `Selector` is made of these.

    The module part is tested once for each module, by `ModuleIndex`, and the rest once for each address, by
    `Match`. A part that is None matches everything.
    """

    text: str
    module: re.Pattern[str]
    literal: str | None = None  # the module's path, if the pattern has no wildcard there and an op part
    op_glob: str | None = None
    op: re.Pattern[str] | None = None
    index: re.Pattern[str] | None = None
    visit: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        if not isinstance(text, str):
            raise ConfigError(f"A selector is a string or a list of strings, not {text!r}.")
        if text.startswith("re:"):
            try:
                return cls(text, re.compile(text[3:]))
            except re.error as error:
                raise ConfigError(f"{text!r} is no regular expression: {error}.") from None
        body, at, visit = text.partition("@")
        if at and not visit.isdecimal():
            raise ConfigError(f"{text!r}: '@' takes a visit number, as in '@0'. In a name, write '@' as %40.")
        module, *rest = body.split("/")
        if len(rest) > 2 or not all(rest) or not text:
            raise ConfigError(f"{text!r} is no selector. The form is module[/op[/n]][@visit]; '*' is all.")
        if len(rest) == 2 and not (rest[1].isdecimal() or _WILDCARD.search(rest[1])):
            raise ConfigError(f"{text!r}: the part after the operator is its number, not {rest[1]!r}.")
        number = int(visit) if at else None
        if not rest:
            below = f"{fnmatch.translate(module)}|{fnmatch.translate(module + '.*')}" if module else ""
            return cls(text, re.compile(rf"\A(?:{below})"), visit=number)
        return cls(
            text,
            re.compile(rf"\A{fnmatch.translate(module)}"),
            literal=None if _WILDCARD.search(module) else module,
            op_glob=rest[0],
            op=_glob(rest[0]),
            index=_glob(rest[1]) if len(rest) == 2 else None,
            visit=number,
        )

    def takes_module(self, path: str) -> bool:
        return self.module.search(path) is not None

    def takes_parameter(self, name: str) -> bool:
        """A parameter's name is matched as a module's path is. It has no operator and no visit."""
        return self.op is None and self.visit is None and self.takes_module(name)

    def takes_op(self, op: str, index: int) -> bool:
        """Whether the operator and its number match. A custom operator may go without its ``namespace::``."""
        if self.op is not None and not (self.op.match(op) or self.op.match(op.rpartition("::")[2])):
            return False
        return self.index is None or self.index.match(str(index)) is not None

    def takes_visit(self, visit: int | None) -> bool:
        return self.visit is None or visit is None or self.visit == visit

    @property
    def names_op(self) -> bool:
        """Whether the pattern asks for particular operators, and not for all of a module's."""
        return self.op_glob is not None and self.op_glob.strip("*") != ""

    def opens(self, composite: str) -> bool:
        """Whether this asks for the operators inside `composite`, as ``composite.op`` does."""
        outer, dot, _ = (self.op_glob or "").partition(".")
        return bool(dot) and fnmatch.fnmatchcase(composite, outer)


SelectorLike: TypeAlias = "str | Iterable[str] | Selector"


def _parse(selector: str | Iterable[str]) -> tuple[Pattern, ...]:
    texts = selector if isinstance(selector, Iterable) and not isinstance(selector, str) else [selector]
    return tuple(Pattern.parse(text) for text in texts)


class Selector:
    """The operator calls that match a pattern of `select` and none of `exclude`.

    Pass one wherever a selector is taken, if a string or a list of strings is not enough.
    """

    def __init__(self, select: str | Iterable[str] = "*", exclude: str | Iterable[str] = ()) -> None:
        self._select = _parse(select)
        self._exclude = _parse(exclude)
        if not self._select:
            raise ConfigError("An empty list selects nothing. Use '*' for everything.")

    @property
    def select(self) -> tuple[str, ...]:
        return tuple(pattern.text for pattern in self._select)

    @property
    def exclude(self) -> tuple[str, ...]:
        return tuple(pattern.text for pattern in self._exclude)

    def _patterns(self) -> tuple[tuple[Pattern, ...], tuple[Pattern, ...]]:
        return self._select, self._exclude

    def matches(self, address: str, visit: int | None = None) -> bool:
        """Whether the call at `address` is selected: at `visit`, or else at any visit."""
        path, _, rest = address.partition("/")
        op, _, number = rest.partition("/")
        index = int(number) if number.isdecimal() else 0

        def takes(pattern: Pattern) -> bool:
            return pattern.takes_module(path) and pattern.takes_op(op, index) and pattern.takes_visit(visit)

        excluded = any(takes(p) for p in self._exclude if p.visit is None or visit is not None)
        return not excluded and any(takes(pattern) for pattern in self._select)

    def matches_parameter(self, *names: str) -> bool:
        """Whether the parameter is selected that has these names. A tied one has several."""
        excluded = any(pattern.takes_parameter(name) for pattern in self._exclude for name in names)
        return not excluded and any(p.takes_parameter(name) for p in self._select for name in names)

    def __repr__(self) -> str:
        exclude = f", exclude={list(self.exclude)}" if self._exclude else ""
        return f"Selector({list(self.select)}{exclude})"


def as_selector(selector: SelectorLike) -> Selector:
    """The `Selector` for what a user has passed as one."""
    return selector if isinstance(selector, Selector) else Selector(selector)
