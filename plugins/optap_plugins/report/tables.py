"""The records of any feature, as columns of numbers, in bounded memory."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from optap_plugins.report.histograms import HISTOGRAM, Histograms, Snapshot, is_histogram
from optap_plugins.report.runs import Run
from optap_plugins.report.thinning import POINT, Grid, Points, fair_share, thin

MOST_POINTS = 1_400_000
_POINTS_IN_MEMORY = 3 * MOST_POINTS
_MOST_NAMES = 200  # in one table; a mapping by token id would otherwise make a column of each
_MOST_TEXTS = 20_000
_LONGEST_TEXT = 200
_DEEPEST = 4
_NUMBERS = {float, int, bool}


Row: TypeAlias = tuple[int, int, int, dict[str, Any], dict[str, Any]]
"""An operator, variant, step, values and their record. A named tuple would take much longer to make."""


@attrs.define(eq=False)
class PointColumn:
    """One recorded number of a `RecordTable`, for every operator and step. The heat map draws one."""

    grid: Grid = attrs.Factory(Grid)
    size: int = 0
    onsets: dict[str, Points] = attrs.Factory(dict)
    """The points of the first step with a value that is ``nan``, ``inf`` or ``positive``, unthinned."""
    _parts: list[Points] = attrs.Factory(list)

    def add(self, points: Points) -> None:
        self._parts.append(points)
        self.size += len(points)
        values = points["value"]
        for kind, wanted in (("nan", np.isnan(values)), ("inf", np.isinf(values)), ("positive", values > 0)):
            known = self.onsets.get(kind, points[:0])
            if len(known):
                wanted &= points["step"] <= known["step"][0]
            if wanted.any():
                found = np.concatenate([known, points[wanted]])
                found = found[found["step"] == found["step"].min()]
                self.onsets[kind] = found[[found["operator"].argmin(), found["operator"].argmax()]]

    @property
    def points(self) -> Points:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]

    def with_points(self, points: Points) -> "PointColumn":
        return PointColumn(self.grid, len(points), self.onsets, [points])

    def thin(self, most: int) -> None:
        points, self.grid = thin(self.points, self.grid, most)
        self._parts, self.size = [points], len(points)


@attrs.define(eq=False)
class RecordTable:
    """What one entry of one run recorded for one kind of tensor. `RecordTables` makes and fills it."""

    number: int
    run: Run
    feature: str
    entry: object
    tensor: str
    gemm: str
    columns: dict[str, PointColumn] = attrs.Factory(dict)
    derived: dict[str, PointColumn] = attrs.Factory(dict)
    """What sections computed from the records. It is not on the page, unless one puts it in `columns`."""
    dtypes: dict[int, str] = attrs.Factory(dict)
    """By operator, where the records' context tells it."""
    texts: dict[int, dict[str, tuple[int, int, object]]] = attrs.Factory(dict)
    """By operator and name: the step, variant and value of the latest that is no number."""
    names: set[str] = attrs.Factory(set)
    too_many_names: bool = False


@attrs.define
class RecordTables:
    """The tables of all runs, which share the page's room. `ReportData` adds the rows."""

    all: list[RecordTable] = attrs.Factory(list)
    histograms: Histograms = attrs.Factory(Histograms)
    too_many_texts: bool = False
    _texts: int = 0
    _points: int = 0

    def new(self, run: Run, feature: object, entry: object, tensor: object, gemm: object) -> RecordTable:
        labels = str(feature or "records"), entry, str(tensor or ""), str(gemm or "")
        self.all.append(RecordTable(len(self.all), run, *labels))
        return self.all[-1]

    def columns(self) -> Iterator[tuple[RecordTable, str, PointColumn]]:
        return ((table, name, column) for table in self.all for name, column in table.columns.items())

    def add(
        self, table: RecordTable, rows: Sequence[Row], derived: Mapping[str, tuple[list[int], list[float]]]
    ) -> None:
        """`derived` has, by name, places in `rows` and a number for each."""
        operators, variants, steps, values, records = zip(*rows, strict=True)
        places = np.zeros(len(rows), POINT)
        places["operator"], places["variant"], places["step"] = operators, variants, steps
        self._add_mappings(table, "", places, values, 0)
        for name, (at, numbers) in itertools.islice(derived.items(), _MOST_NAMES):
            points = places[at]
            points["value"] = numbers
            table.derived.setdefault(name, PointColumn()).add(points)
            self._points += len(points)
        contexts = [record.get("context") for record in records]
        for operator, context in itertools.compress(zip(operators, contexts, strict=True), contexts):
            if type(context) is dict and type(dtype := context.get("dtype")) is str:
                table.dtypes[operator] = dtype[:_LONGEST_TEXT]
        if HISTOGRAM in table.names:
            self._add_histograms(table, rows, contexts, derived)
        if self._points > _POINTS_IN_MEMORY:
            self.thin(MOST_POINTS)

    def _add_histograms(
        self,
        table: RecordTable,
        rows: Sequence[Row],
        contexts: Sequence[Any],
        derived: Mapping[str, tuple[list[int], list[float]]],
    ) -> None:
        at = [i for i, row in enumerate(rows) if type(row[3].get(HISTOGRAM)) is dict]
        if not is_histogram(HISTOGRAM, [rows[i][3][HISTOGRAM] for i in at]):
            return
        more: list[dict[str, float]] = [{} for _ in rows]
        for name, (places, numbers) in derived.items():
            for place, number in zip(places, numbers, strict=True):
                more[place][name] = number
        for i in at:
            operator, variant, step, values, _ = rows[i]
            snapshot = Snapshot(step, variant, values, contexts[i] if type(contexts[i]) is dict else {})
            self.histograms.add(table.number, operator, snapshot, more[i])

    def thin(self, budget: int) -> None:
        """To `budget` points for the page, and as many again for the derived columns."""
        self._points = 0
        shown = [column for _, _, column in self.columns()]
        for columns in (shown, [column for table in self.all for column in table.derived.values()]):
            share = fair_share([column.size for column in columns], budget)
            for column in columns:
                column.thin(share)
            self._points += sum(column.size for column in columns)

    def _add_mappings(
        self, table: RecordTable, prefix: str, places: Points, mappings: Sequence[dict[str, Any]], depth: int
    ) -> None:
        """PointColumn by column, so that the usual case, all numbers, has no loop over values in Python."""
        for key in dict.fromkeys(itertools.chain.from_iterable(mappings)):
            name = prefix + key
            if name not in table.names and len(table.names) >= _MOST_NAMES:
                table.too_many_names = True
                continue
            table.names.add(name)
            values: list[Any] = [mapping.get(key) for mapping in mappings]
            kinds = set(map(type, values))
            if kinds <= _NUMBERS:
                self._add_numbers(table, name, places.copy(), values)
                continue
            if kinds & _NUMBERS:
                at = [i for i, value in enumerate(values) if type(value) in _NUMBERS]
                self._add_numbers(table, name, places[at], [values[i] for i in at])
            if dict in kinds:
                at = [i for i, value in enumerate(values) if type(value) is dict]
                nested = [values[i] for i in at]
                if is_histogram(name, nested):
                    pass  # `_add_histograms` takes them
                elif depth < _DEEPEST:
                    self._add_mappings(table, f"{name}.", places[at], nested, depth + 1)
                else:
                    self._add_texts(table, name, places[at], nested)
            if kinds & {str, list}:
                at = [i for i, value in enumerate(values) if type(value) in (str, list)]
                self._add_texts(table, name, places[at], [values[i] for i in at])

    def _add_numbers(self, table: RecordTable, name: str, points: Points, values: Sequence[Any]) -> None:
        try:
            points["value"] = values
        except OverflowError:  # an integer beyond any float
            self._add_texts(table, name, points, values)
            return
        table.columns.setdefault(name, PointColumn()).add(points)
        self._points += len(points)

    def _add_texts(self, table: RecordTable, name: str, places: Points, values: Sequence[Any]) -> None:
        for (operator, variant, step, _), value in zip(places.tolist(), values, strict=True):
            if name not in table.texts.get(operator, ()):
                if self._texts >= _MOST_TEXTS:
                    self.too_many_texts = True
                    continue
                self._texts += 1
            # No more of a long string or list can show, so do not hold on to it.
            kept = value[: _LONGEST_TEXT + 1] if isinstance(value, str | list) else value
            table.texts.setdefault(operator, {})[name] = step, variant, kept


def as_text(value: object) -> str:
    text = "..."
    with contextlib.suppress(ValueError, RecursionError):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
