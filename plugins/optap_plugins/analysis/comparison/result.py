"""What `compare` returns."""

from collections.abc import Iterator
from typing import Any, Literal

import attrs

from optap import Finding
from optap_plugins.analysis.comparison import display
from optap_plugins.analysis.comparison.distance import Distance
from optap_plugins.analysis.comparison.findings import conclusion


@attrs.frozen(kw_only=True)
class Row:
    """One operator call, forward or backward. docs/reference/compare.md describes the fields."""

    address: str
    visit: int
    phase: Literal["forward", "backward"]
    reference_address: str | None
    source: str | None
    dtype: str
    shape: tuple[int, ...]
    error: Distance | None
    own: Distance | None
    explained: float | None
    status: Literal["ok", "suspect", "unchecked"]
    reason: str | None = None
    detail: str | None = None
    advice: str | None = None


@attrs.frozen
class Unpaired:
    """A call that only one side makes."""

    address: str
    visit: int
    source: str | None


@attrs.frozen(kw_only=True, repr=False)
class Comparison:
    """The rows and the verdict. It holds no tensor. ``print`` it, or show it in a notebook."""

    reference: str
    candidate: str
    rows: list[Row]
    """Forward in the candidate's order, then backward in reverse."""
    outputs: dict[str, Distance | None]
    """The error of each of the model's results; None where the shapes differ."""
    only_reference: list[Unpaired]
    only_candidate: list[Unpaired]
    notes: list[str]
    hidden: bool = False
    """The results are further apart than in the run whose operators were seen."""

    @property
    def suspects(self) -> list[Row]:
        """All rows whose own error rounding does not explain. A runtime's lower precision comes last."""
        found = [row for row in self.rows if row.status == "suspect"]
        return sorted(found, key=lambda row: row.reason == "precision")

    @property
    def culprit(self) -> str | None:
        """The address of the first suspect."""
        return next((row.address for row in self.suspects), None)

    @property
    def ok(self) -> bool:
        """Whether nothing but rounding was found."""
        return self.culprit is None and not self.hidden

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

    def _verdict(self) -> dict[str, Any]:
        first = next(iter(self.suspects), None)
        return {
            "ok": self.ok,
            "culprit": self.culprit,
            "finding": None if first is None else attrs.asdict(first),
            "summary": display.headline(self),
            **attrs.asdict(self, filter=lambda field, _: field.name != "rows"),
        }

    def __str__(self) -> str:
        return display.as_text(self)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.rows)} rows, culprit={self.culprit!r}>"

    def _repr_html_(self) -> str:
        return display.as_html(self)
