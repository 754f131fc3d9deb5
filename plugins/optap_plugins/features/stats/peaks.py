"""The largest values in a report's columns, for the sections of ``stats`` and ``quant_stats``."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from optap import Finding
from optap.provisional import Level
from optap_plugins.report import Column
from optap_plugins.wording import variant_suffix


@attrs.frozen
class RecordedValue:
    """One point of a column, which a section may make a finding of."""

    column: Column
    point: Any

    @property
    def value(self) -> float:
        return float(self.point["value"])

    @property
    def step(self) -> int:
        return int(self.point["step"])

    @property
    def record(self) -> dict[str, Any]:
        return self.column.record(self.point)

    @property
    def words(self) -> str:
        """As in ``the weight of fc/linear/0 in fprop (rank 3)``."""
        record = self.record
        gemm = f" in {record['gemm']}" if "gemm" in record else ""
        address = record.get("address", "(no operator)")
        return f"the {record.get('tensor', 'tensor')} of {address}{gemm}{variant_suffix(record)}"

    def is_in(self, column: Column, size: float | None = None) -> bool:
        """Whether `column` has a point at the same operator, variant and step, and of this magnitude."""
        same = [column.points[field] == self.point[field] for field in ("operator", "variant", "step")]
        if size is not None:
            same.append(np.abs(column.points["value"]) == size)
        return bool(np.logical_and.reduce(same).any())

    def finding(
        self, kind: str, message: str, level: Level, *, title: str | None = None, advice: str | None = None
    ) -> Finding:
        """A finding about this point, whose link in the report opens its curve."""
        record = self.record
        labels = ("feature", "model", "address", "tensor", "gemm", "step")
        place: dict[str, Any] = {name: record.get(name) for name in labels}
        place |= {name: record[name] for name in ("rank", "visit") if isinstance(record.get(name), int)}
        statistic = self.column.name
        return Finding(kind, message, level=level, title=title, advice=advice, statistic=statistic, **place)


def peaks(columns: Iterable[Column]) -> Iterator[RecordedValue]:
    """The largest finite magnitude of each column, where it first occurs. Thinning keeps it."""
    for column in columns:
        sizes = np.nan_to_num(np.abs(column.points["value"]), nan=0, posinf=0)
        if sizes.any():
            yield RecordedValue(column, np.sort(column.points[sizes == sizes.max()], order="step")[0])
