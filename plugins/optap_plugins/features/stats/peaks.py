"""The largest values in a report's columns, for the sections of ``stats`` and ``quant_stats``."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from optap import Finding
from optap.provisional import Level
from optap_plugins.report import Column
from optap_plugins.wording import variant_suffix

FP16_LARGEST = 65504
_MASKS = (1e9, FP16_LARGEST)  # what attention masks are filled with, beside the ends of wider types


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
    """The largest finite magnitude of each column. Thinning keeps it."""
    for column in columns:
        if (sizes := magnitudes(column)).any():
            yield RecordedValue(column, column.points[sizes.argmax()])


def magnitudes(column: Column) -> NDArray[np.float64]:
    """The magnitude of each point, with 0 for those that are not finite or are a mask's."""
    sizes = np.abs(column.points["value"])
    is_mask = np.isin(sizes, _MASKS) | ((sizes > 3.38e38) & (sizes < 3.41e38))
    return np.where(np.isfinite(sizes) & ~is_mask, sizes, 0)
