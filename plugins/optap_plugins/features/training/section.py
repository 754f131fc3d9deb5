"""The report section that draws the loss, the gradient norm and the learning rate."""

import attrs
import numpy as np

from optap_plugins.report import Chart, RunData, Section, Series
from optap_plugins.report.protocol import Column

_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}
_MOST_CURVES = 8


@attrs.define
class TrainingSection:
    """Draws in the report the loss, the gradient norm and the learning rate of each optimizer."""

    features = ("training", "doctor")

    _run: RunData = attrs.field(init=False)

    def open(self, run: RunData) -> None:
        self._run = run

    def section(self) -> Section | None:
        columns = [column for feature in self.features for column in self._run.columns(feature)]
        charts = [_chart(name, [one for one in columns if one.name == name]) for name in _TITLES]
        shown = [chart for chart in charts if chart is not None]
        return Section("Training", shown) if shown else None


def _chart(name: str, columns: list[Column]) -> Chart | None:
    curves: dict[str, dict[int, float]] = {}
    for column in columns:
        points = column.points
        for operator, variant in sorted(
            {(int(point["operator"]), int(point["variant"])) for point in points}
        ):
            own = points[(points["operator"] == operator) & (points["variant"] == variant)]
            record = column.record(own[0])
            labels = [
                record.get("model"),
                record.get("tensor"),
                "rank" in record and f"rank {record['rank']}",
            ]
            label = ", ".join(map(str, filter(None, labels))) or name
            curves.setdefault(label, dict(zip(own["step"].tolist(), own["value"].tolist(), strict=True)))
    if not curves:
        return None
    shown = dict(list(curves.items())[:_MOST_CURVES])
    steps = sorted({step for curve in shown.values() for step in curve})
    values = np.array([value for curve in shown.values() for value in curve.values()])
    finite = values[np.isfinite(values)]
    is_wide = name != "lr" and len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min()
    return Chart(
        x=steps,
        series=[Series(label, [curve.get(step) for step in steps]) for label, curve in shown.items()],
        title=_TITLES[name],
        x_title="step",
        y_scale="log" if is_wide else "linear",
        caption=f"The first {len(shown)} of {len(curves):,} curves." if len(shown) < len(curves) else "",
        beside=name == "grad_norm",
    )
