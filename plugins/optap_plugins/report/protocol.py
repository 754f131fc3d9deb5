"""What a report section defines, and what it is given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from optap import Finding
from optap.features import Coverage
from optap_plugins.report.blocks import Section
from optap_plugins.report.runs import OperatorLabels, Run
from optap_plugins.report.scope import Scope, scope_of
from optap_plugins.report.tables import PointColumn, RecordTable, RecordTables


class ReportSection(Protocol):
    """The methods and attributes of a report section. It needs `findings` or `section`; all else is optional.

    The report makes one instance for each run. It calls `open`, `add` and `derive` for each record,
    `findings` and `section` in this order, and only for a run whose records or config have one of its
    `features`.
    """

    features: tuple[str, ...]
    """The features whose records it reads. Default: the one that has the section's own name."""

    hides_records: bool
    """Whether it alone shows the records that it takes: the heat map and the recorded findings lack them."""

    def open(self, run: "RunData") -> None:
        """Called before the first record."""

    def add(self, record: Mapping[str, Any]) -> bool | None:
        """Take a record, and leave it as it is. Return False for one of an unknown form.

        The page counts those, and shows them as it does the records of any other feature.
        """

    def derive(self, record: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Further numbers for a record, by name. `RunData.derived_columns` gives them back, thinned."""

    def findings(self) -> Sequence[Finding]:
        """The conclusions, for the head of the report."""

    def section(self) -> Section | None:
        """The card to show, if any."""


class Column:
    """One recorded number, such as the amax of activations, for all operators and steps of a run.

    `RunData.columns` gives these to a section that has too many records to take them one by one.
    """

    name: str
    feature: str
    source: tuple[object, str, str]
    """The entry, tensor and GEMM. The columns of a feature that share these come from the same records."""
    points: NDArray[Any]
    """A structured array with the fields ``operator``, ``variant``, ``step`` and ``value``.

    Operators are numbered in call order. A variant is a number for a rank, visit and output. A large run is
    thinned: the extremes of each stretch of steps stay, and the first and last point of each curve.
    """

    def __init__(self, table: RecordTable, name: str, column: PointColumn, labels: OperatorLabels) -> None:
        self.name, self.feature, self.points = name, table.feature, column.points
        self.source = table.entry, table.tensor, table.gemm
        self._table, self._column, self._labels = table, column, labels

    def show(self) -> None:
        """Put a derived column on the page, beside the recorded ones, with the `points` that it has now."""
        if len(self.points):
            self._table.columns.setdefault(self.name, self._column.with_points(self.points))

    def onset(self, condition: str) -> NDArray[Any]:
        """Points of the first step with a ``nan``, an ``inf`` or a ``positive`` value, if there is one.

        They are those of the first and the last such operator in call order, found before any thinning.
        """
        if condition not in ("nan", "inf", "positive"):
            raise ValueError(f"An onset is that of 'nan', 'inf' or 'positive', not {condition!r}.")
        return self._column.onsets.get(condition, self.points[:0])

    def record(self, point: np.void) -> dict[str, Any]:
        """A point as a record. Its values are this number and the operator's latest texts."""
        table, number = self._table, int(point["operator"])
        operator = self._labels.operators.all[number]
        labels = {"step": int(point["step"]), "feature": table.feature, "entry": table.entry}
        labels |= {"model": operator.model, "address": operator.address}
        labels |= {"tensor": table.tensor, "gemm": table.gemm}
        labels |= self._labels.variants[int(point["variant"])]._asdict()
        texts = {name: value for name, (_, _, value) in table.texts.get(number, {}).items()}
        present = {name: label for name, label in labels.items() if label not in (None, "")}
        return {**present, "values": {**texts, self.name: float(point["value"])}}


@attrs.frozen
class RunData:
    """One run, as the report gives it to a section's ``open``. Keep it: it fills as the records are read."""

    _run: Run
    _tables: RecordTables
    _labels: OperatorLabels
    findings: Sequence[Finding]
    """When ``findings()`` is called: those of the sections that were registered before this one."""

    @property
    def name(self) -> str:
        """The name of its folder, as the page shows it."""
        return self._run.name

    @property
    def steps(self) -> int:
        """How many steps have finished."""
        return self._run.steps

    @property
    def coverage(self) -> Coverage:
        """The steps and ranks that its folder holds. The report adds what it lacks to every all-clear."""
        return self._run.coverage

    def scope(self, feature: str) -> Scope:
        """Where `feature` looked, as far as the folder holds that in full. An all-clear should say it."""
        return scope_of(self._run, feature)

    @property
    def entries(self) -> list[dict[str, Any]]:
        """The entries under ``features:`` in its config."""
        return self._run.entries

    def columns(self, feature: str) -> Iterator[Column]:
        """The numbers that `feature` recorded, as far as ``select``, ``start`` and ``stop`` leave them."""
        for table in self._tables_of(feature):
            yield from (Column(table, *named, self._labels) for named in table.columns.items())

    def derived_columns(self, feature: str) -> Iterator[Column]:
        """Likewise, the numbers that the sections' ``derive`` gave for the records of `feature`."""
        for table in self._tables_of(feature):
            yield from (Column(table, *named, self._labels) for named in table.derived.items())

    def _tables_of(self, feature: str) -> list[RecordTable]:
        return [table for table in self._tables.all if table.run is self._run and table.feature == feature]
