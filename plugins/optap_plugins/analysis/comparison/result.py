"""What `compare` returns."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from optap import Finding
from optap.features import load_config
from optap_plugins.analysis.comparison import display
from optap_plugins.analysis.comparison.findings import conclusion
from optap_plugins.analysis.comparison.rows import ComparisonData, Row, Unpaired
from optap_plugins.analysis.truth import warn_of_truth_test
from optap_plugins.repro import Reproducer, save_repro
from optap_plugins.run_store.whole_run import whole_run

# Comparisons that were pickled by an earlier release look for the classes of their rows in this module.
__all__ = ["Comparison", "Row", "Unpaired"]

_NOT_IN_VERDICT = ("rows", "_culprit_row", "_reproducer")


@attrs.frozen(kw_only=True, repr=False)
class Comparison(ComparisonData):
    """The rows and the verdict. ``print`` it, or show it in a notebook."""

    _reproducer: Reproducer | None = attrs.field(default=None, eq=False)

    @property
    def conclusions(self) -> list[Finding]:
        """The verdict as findings, in the words with which a report begins."""
        return [conclusion(self._verdict(), len(self.suspects))]

    def to_dict(self) -> dict[str, Any]:
        """What ``optap compare --json`` prints."""
        return {**self._verdict(), "rows": [attrs.asdict(row) for row in self.rows]}

    def to_records(self) -> Iterator[dict[str, Any]]:
        """What a run folder holds: a record for each row, and then the verdict."""
        for row in self.rows:
            values = attrs.asdict(row)
            place = {
                "address": values.pop("address"),
                **({"visit": row.visit} if values.pop("visit") else {}),
            }
            yield {"step": 0, "feature": "compare", **place, "values": {"kind": "row", **values}}
        yield {"step": 0, "feature": "compare", "values": {"kind": "verdict", **self._verdict()}}

    def save(self, folder: str | os.PathLike[str], *, config: Any = None) -> None:
        """Write a new run folder, whole or not at all. Its manifest gets the candidate's `config`."""
        details = {"command": "compare", "reference": self.reference, "candidate": self.candidate}
        with whole_run(folder, config=attrs.evolve(load_config(config), sinks=()), details=details) as run:
            run.add_operators({"address": row.address, "source": row.source} for row in self.rows)
            run.write(0, list(self.to_records()))

    def save_repro(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that shows the culprit's fault without optap and the model, and return its path.

        Its inputs go into a safetensors file of the same name. It has been run, and has exited with 1.
        If no script can show the fault, this raises `optap.OptapError` with the reason, and writes nothing.
        """
        return save_repro(self._reproducer, path, self.culprit, f"the outcome is {self.outcome!r}")

    def _verdict(self) -> dict[str, Any]:
        first = next(iter(self.suspects), None)
        return {
            "ok": self.ok,
            "outcome": self.outcome,
            "culprit": self.culprit,
            "finding": None if first is None else attrs.asdict(first),
            "summary": display.headline(self),
            **attrs.asdict(self, filter=lambda field, _: field.name not in _NOT_IN_VERDICT),
        }

    def __bool__(self) -> bool:
        warn_of_truth_test("comparison")
        return True

    def __str__(self) -> str:
        return display.as_text(self)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.rows)} rows, outcome={self.outcome!r}, culprit={self.culprit!r}>"

    def _repr_html_(self) -> str:
        return display.as_html(self)
