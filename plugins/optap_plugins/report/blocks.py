"""What a report section may show. All of it is plain data, and no text in it is read as markup."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs

from optap.provisional import Level


@attrs.frozen
class Operator:
    """An operator in a text, a cell or a chart of a section. The page links it to that operator's panel."""

    address: str | None
    model: str | None = None
    source: str | None = None
    """``file:line``, for a run folder that does not list the operator."""


Words: TypeAlias = str | Operator | Sequence[str | Operator]
"""A text, an operator, or several that are written one after the other."""


@attrs.frozen
class Text:
    """A paragraph of a `Section`."""

    words: Words
    details: str = ""
    """Preformatted lines that a click on the paragraph shows. The first of a section is open."""


@attrs.frozen
class Bar:
    """A cell of a `Table`: a bar that is filled to `share`, from 0 to 1, with a text before it."""

    share: float
    text: str = ""


@attrs.frozen
class Table:
    """A table of a `Section`. Numbers are rounded and aligned to the right, and None is a dash."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Words | float | Bar | None]]
    levels: Sequence[Level | None] = attrs.field(default=(), kw_only=True)
    """For each row, the level whose colour marks it."""
    caption: str = attrs.field(default="", kw_only=True)


@attrs.frozen
class Series:
    """One line or set of points of a `Chart`."""

    name: str
    y: Sequence[float | None] | float
    """A value or None for each of the chart's `x`. One number is a limit, drawn as a dashed line across."""
    style: Literal["line", "points", "dashes", "rings", "stars", "diamonds"] = "line"
    colour: Level | Literal["muted"] | int | None = None
    """That of a level, grey, or one of the page's palette by its number. Default: by the series' place."""


@attrs.frozen
class Mark:
    """A labelled vertical line in a `Chart`."""

    x: float
    label: str
    level: Level | None = None


@attrs.frozen(kw_only=True)
class Chart:
    """A chart of a `Section`. Its series share the positions `x`. NaN and infinity show as crosses on top."""

    x: Sequence[float]
    series: Sequence[Series]
    title: str = ""
    x_title: str = ""
    y_title: str = ""
    x_scale: Literal["linear", "counts", "modules"] = "linear"
    """``counts`` gives small numbers more room. ``modules`` labels the axis from `operators`."""
    y_scale: Literal["linear", "log"] = "linear"
    """A log scale leaves out the values that are not above zero."""
    y_min: float | None = None
    """The view starts no lower than this."""
    operators: Sequence[Operator] = ()
    """For each `x`, the operator that the tooltip names and a click opens."""
    tooltips: Sequence[str] = ()
    """For each `x`, a line for the tooltip, which also lists the value of each series there."""
    marks: Sequence[Mark] = ()
    caption: str = ""
    beside: bool = False
    """Whether it stands to the right of the block before it, where the window is wide enough."""


@attrs.frozen
class OperatorNote:
    """What a `Section` says of one operator, in the operator's panel and in the tree of operators."""

    operator: Operator
    text: str = ""
    """For the panel."""
    value: float | None = None
    """For the section's column in the tree. Of several for one operator, the highest shows."""
    is_flagged: bool = False
    """Whether the value is marked as a fault, also in the rows of the modules around the operator."""


@attrs.frozen
class Section:
    """One card of the report. A section plugin returns it from ``section()``."""

    title: str
    blocks: Sequence[Text | Table | Chart]
    notes: Sequence[OperatorNote] = attrs.field(default=(), kw_only=True)
    column: str = attrs.field(default="", kw_only=True)
    """The heading of the notes' values in the tree. Default: the section's name."""
