"""The data of a comparison: a row for each call, and the verdict that the rows give."""

from typing import Literal

import attrs

from optap_plugins.analysis.comparison.distance import Distance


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
class ComparisonData:
    """The fields of a `Comparison`, and what follows from them. `display` turns them into text and HTML."""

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
