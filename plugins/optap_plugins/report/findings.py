"""A finding: a few sentences that name operators."""

import math
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import attrs

from optap_plugins.report.runs import Operators, Run
from optap_plugins.report.tables import Row

Level: TypeAlias = Literal["fault", "warning", "note", "fine"]


class Variant(NamedTuple):
    """What sets apart the records of one operator in one step."""

    visit: object = None
    output: object = None
    rank: object = None

    def __str__(self) -> str:
        named = [(name, value) for name, value in self._asdict().items() if value is not None]
        return ", ".join(f"{name} {value}" for name, value in named)


class Mention(NamedTuple):
    """An operator in a sentence. The page links it."""

    operator: int
    label: str

    def __str__(self) -> str:
        return self.label


@attrs.frozen
class Finding:
    level: Level
    title: str
    run: Run
    words: tuple[str | Mention, ...]
    advice: str = ""
    view: tuple[int, str] | None = None
    """The table and the statistic that show it."""

    @property
    def text(self) -> str:
        return "".join(map(str, self.words))

    @property
    def mentions(self) -> list[Mention]:
        return [word for word in self.words if isinstance(word, Mention)]


@attrs.frozen
class Names:
    """What the numbers in a row stand for."""

    operators: Operators
    variants: list[Variant]

    def mention(self, operator: int) -> Mention:
        return Mention(int(operator), self.operators.all[operator].label)

    def aside(self, variant: int) -> str:
        """`` (rank 3)``, or nothing."""
        return f" ({text})" if (text := str(self.variants[variant])) else ""


class Analysis(Protocol):
    """The records of one run for a feature that the report understands."""

    def add(self, row: Row) -> None:
        """Take a record, or raise `KeyError`, `TypeError` or `ValueError` for one of another form."""

    def findings(self) -> list[Finding]: ...

    def section(self) -> dict[str, Any] | None:
        """For the template: its ``kind``, the ``chart`` data for the page's script, and anything else."""


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def optional_number(value: Any) -> float | None:
    """At the precision that a page keeps."""
    return None if value is None else float(f"{float(value):.6g}")
