"""Check a plugin's `Section`, and turn it into data for the template and for ``assets/sections.js``.

Whatever is wrong with a section raises here, where the report can catch it, and not in the page.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args

import attrs

from optap.provisional import LEVELS
from optap_plugins.report.blocks import Bar, Chart, Mark, Operator, OperatorNote, Section, Series, Table, Text
from optap_plugins.report.runs import Link, OperatorLabels, Run
from optap_plugins.terminal import printable
from optap_plugins.wording import figure

_PROSE_LENGTH = 30  # a column of text wraps if a cell is longer
_T = TypeVar("_T")


@attrs.frozen
class Card:
    """A checked `Section` of one run. `make_card` makes it, and the page draws it."""

    name: str
    """That under which the section is registered."""
    run: Run
    title: str
    rows: list[list[dict[str, Any]]]
    """For the template: the blocks, with those that stand side by side in one row."""
    script_data: dict[str, Any]
    """For the script: the charts in their order, and the notes on operators."""


def make_card(section: object, name: str, run: Run, labels: OperatorLabels) -> Card:
    """Raises `TypeError` or `ValueError` for anything that the page could not show."""

    def link(operator: object) -> Link:
        given = _checked(operator, Operator, "An operator")
        for field in (given.address, given.model):
            _text("" if field is None else field, "An operator's address or model")
        return labels.link(run, given.model, given.address, given.source)

    given = _checked(section, Section, "The result of section()")
    rows: list[list[dict[str, Any]]] = []
    charts = []
    for block in _items(given.blocks, "A section's blocks"):
        if isinstance(block, Text):
            details = _text(block.details, "A text's details")
            rows.append([{"kind": "text", "words": _words(block.words, link), "details": details}])
        elif isinstance(block, Table):
            rows.append([_table(block, link)])
        elif isinstance(block, Chart):
            charts.append(_chart(block, link))
            if not (block.beside and rows and len(rows[-1]) == 1):
                rows.append([])
            title, caption = _text(block.title, "A title"), _text(block.caption, "A caption")
            rows[-1].append({"kind": "chart", "title": title, "caption": caption})
        else:
            raise TypeError(f"A block must be a Text, a Table or a Chart, not {block!r:.80}.")
    notes = [_note(note, link) for note in _items(given.notes, "A section's notes")]
    column = _text(given.column, "A section's column") or name
    script_data = {
        "name": name,
        "run": printable(run.name),
        "charts": charts,
        "notes": notes,
        "column": column,
    }
    return Card(name, run, _text(given.title, "A section's title") or name, rows, script_data)


def _checked(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {value!r:.80}.")
    return value


def _text(value: object, what: str) -> str:
    # A subclass with __html__, such as markupsafe.Markup, would pass the template unescaped.
    return str.__str__(_checked(value, str, what))


def _items(value: object, what: str, length: int | None = None) -> list[Any]:
    """With a `length`, there must be that many items or none."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a list, not {value!r:.80}.")
    items = list(value)
    if items and length not in (None, len(items)):
        raise ValueError(f"{what} must have {length} items, not {len(items)}.")
    return items


def _one_of(value: object, choices: tuple[object, ...], what: str) -> Any:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(str, choices))}, not {value!r:.80}.")
    return value


def _choice(block: Any, name: str) -> str:
    """The field `name`, which must be one of the literals of its type."""
    choices = get_args(attrs.fields_dict(type(block))[name].type)
    return str(_one_of(getattr(block, name), choices, f"{type(block).__name__}.{name}"))


def _number(value: object, what: str) -> float | None:
    """At the six digits that a page keeps."""
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r:.80}.")
    return float(f"{float(value):.6g}")


def _position(value: object, what: str) -> float:
    """Unrounded, since it may be the number of a step."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{what} must be a finite number, not {value!r:.80}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _words(words: object, link: Callable[[object], Link]) -> list[str | Link]:
    parts = [words] if isinstance(words, str | Operator) else _items(words, "Text with operators in it")
    return [link(part) if isinstance(part, Operator) else _text(part, "A part of a text") for part in parts]


def _cell(cell: object, link: Callable[[object], Link]) -> dict[str, Any]:
    if isinstance(cell, Bar):
        share = _number(cell.share, "A bar's share") or 0
        percent = 0 if math.isnan(share) else round(100 * min(1, max(0, share)), 1)
        return {"words": [_text(cell.text, "A bar's text")], "is_number": True, "bar": percent}
    if cell is None or isinstance(cell, numbers.Real):
        is_whole = isinstance(cell, numbers.Integral)
        text = str(cell) if isinstance(cell, bool) else f"{cell:,}" if is_whole else figure(_number(cell, ""))
        return {"words": [text], "is_number": True, "bar": None}
    return {"words": _words(cell, link), "is_number": False, "bar": None}


def _table(table: Table, link: Callable[[object], Link]) -> dict[str, Any]:
    names = [_text(name, "A column's name") for name in _items(table.columns, "A table's columns")]
    rows = [
        [_cell(cell, link) for cell in _items(row, "A row")] for row in _items(table.rows, "A table's rows")
    ]
    if any(len(row) != len(names) for row in rows):
        raise ValueError(f"Each row of the table must have {len(names)} cells, one for each column.")
    levels = _items(table.levels, "A table's levels", len(rows)) or [None] * len(rows)
    return {
        "kind": "table",
        "columns": [(name, _style([row[place] for row in rows])) for place, name in enumerate(names)],
        "rows": [
            (row, _one_of(level, (*LEVELS, None), "A row's level"))
            for row, level in zip(rows, levels, strict=False)
        ],
        "caption": _text(table.caption, "A caption"),
    }


def _style(cells: list[dict[str, Any]]) -> str:
    """The CSS class of a column."""
    if cells and all(cell["is_number"] for cell in cells):
        return "number"
    words = [word for cell in cells for word in cell["words"]]
    has_links = any(isinstance(word, Link) for word in words)
    return "prose" if not has_links and any(len(word) > _PROSE_LENGTH for word in words) else ""


def _chart(chart: Chart, link: Callable[[object], Link]) -> dict[str, Any]:
    x = [_position(value, "A chart's x") for value in _items(chart.x, "A chart's x")]
    operators = [link(one).operator for one in _items(chart.operators, "A chart's operators", len(x))]
    if _choice(chart, "x_scale") == "modules" and x and not operators:
        raise ValueError("A chart with x_scale='modules' needs operators.")
    if chart.x_scale == "counts" and min(x, default=0) < 0:
        raise ValueError("A chart with x_scale='counts' must have no x below zero.")
    return {
        "x": x,
        "series": [_series(one, len(x)) for one in _items(chart.series, "A chart's series")],
        "x_title": _text(chart.x_title, "A title"),
        "y_title": _text(chart.y_title, "A title"),
        "x_scale": _choice(chart, "x_scale"),
        "y_scale": _choice(chart, "y_scale"),
        "y_min": None if chart.y_min is None else _position(chart.y_min, "A chart's y_min"),
        "operators": operators,
        "tooltips": [_text(one, "A tooltip") for one in _items(chart.tooltips, "A chart's tooltips", len(x))],
        "marks": [_mark(one) for one in _items(chart.marks, "A chart's marks")],
    }


def _series(given: object, length: int) -> dict[str, Any]:
    series = _checked(given, Series, "A series")
    name, colour = _text(series.name, "The name of a series"), series.colour
    y: Any
    if isinstance(series.y, numbers.Real):
        y = _number(series.y, "A limit")
    else:
        what = f"The y of the series {name!r}"
        y = [_number(value, what) for value in _items(series.y, what)]
        if len(y) != length:
            raise ValueError(f"{what} must have {length} items, one for each x, not {len(y)}.")
    if not (type(colour) is int and colour >= 0):
        _one_of(colour, (*LEVELS, "muted", None), "A colour that is no number")
    return {"name": name, "y": y, "style": _choice(series, "style"), "colour": colour}


def _mark(given: object) -> dict[str, Any]:
    mark = _checked(given, Mark, "A mark")
    return {
        "x": _position(mark.x, "A mark's x"),
        "label": _text(mark.label, "A mark's label"),
        "level": _one_of(mark.level, (*LEVELS, None), "A mark's level"),
    }


def _note(given: object, link: Callable[[object], Link]) -> list[Any]:
    note = _checked(given, OperatorNote, "A note")
    text, value = _text(note.text, "A note's text"), _number(note.value, "A note's value")
    return [link(note.operator).operator, text, value, bool(note.is_flagged)]
