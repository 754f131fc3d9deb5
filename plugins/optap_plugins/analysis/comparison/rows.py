"""The data of a comparison: a row for each call, and the verdict that the rows give."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs

from optap_plugins.analysis.comparison.distance import Distance

Stage: TypeAlias = Literal["dynamo", "aot_autograd", "backend"]


def _default_of(self: Any, name: str) -> Any:
    """An object that the first release pickled lacks the later fields, and reads their defaults."""
    field = attrs.fields_dict(type(self)).get(name)
    if field is None or field.default is attrs.NOTHING:
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return getattr(field.default, "factory", lambda: field.default)()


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
    forward: int = 0
    share: float = attrs.field(default=0.0, eq=False)
    node: str | None = None

    if not TYPE_CHECKING:
        __getattr__ = _default_of


@attrs.frozen
class Unpaired:
    """A call that only one side makes."""

    address: str
    visit: int
    source: str | None


@attrs.frozen(kw_only=True)
class Repair:
    """What happened when the candidate ran again with the reference's operator in the culprit's place."""

    of: str
    """What was measured, in words: the result or the gradient that was furthest off."""
    before: float
    after: float
    others: int = 0
    """How many other suspects were repaired with it."""
    alike: bool = True
    """Whether those are the same mistake in other layers."""


@attrs.frozen(kw_only=True)
class Compilation:
    """How the code under ``torch.compile`` was checked, and where it went wrong."""

    backend: str
    stage: Stage | None
    """The first that is wrong. A decomposition counts as AOTAutograd's."""
    group: tuple[str, ...]
    """The addresses of the operators that show the fault when they are compiled together; often just one."""
    compiles: int
    """How often the backend was given the model, or parts of it."""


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
    """The results differ by more than rounding, and no operator that was seen explains it."""
    unknown: str | None = None
    """Why the results could not be judged, and what to do."""
    passed_over: bool = False
    """A selector or the tolerance has let a difference pass, so the verdict does not cover the results."""
    gradients: dict[str, float] = attrs.Factory(dict)
    """The relative L2 error of each parameter's gradient, and of each input's."""
    shares: list[tuple[str, float]] = attrs.Factory(list)
    """Each operator's share of the error of the results and the gradients, the largest first."""
    confirmed: bool | None = None
    """Whether repairing the culprit removed the difference. None where that could not be tried."""
    repair: Repair | None = None
    compiled: Compilation | None = None
    """None unless a side has code under ``torch.compile``."""
    _culprit_row: int | None = None
    """The place of the culprit among the `rows`, if it is not simply the first suspect."""

    if not TYPE_CHECKING:
        __getattr__ = _default_of

    @property
    def suspects(self) -> list[Row]:
        """The culprit, and then the other rows that are blamed. A runtime's lower precision comes last."""
        found = [(at, row) for at, row in enumerate(self.rows) if row.status == "suspect"]
        found.sort(key=lambda it: (it[0] != self._culprit_row, it[1].reason == "precision"))
        return [row for _, row in found]

    @property
    def culprit(self) -> str | None:
        """The address of the first suspect."""
        return next((row.address for row in self.suspects), None)

    @property
    def outcome(self) -> Literal["equal", "rounding", "differs", "unknown"]:
        """What sets the results of the two ordinary runs apart."""
        if self.culprit is not None or self.hidden:
            return "differs"
        if self.unknown is not None:
            return "unknown"
        is_equal = all(it is not None and not (it.max_abs or it.mismatches) for it in self.outputs.values())
        return "equal" if is_equal and not any(self.gradients.values()) else "rounding"

    @property
    def ok(self) -> bool:
        """Whether the results were judged, and nothing but rounding sets them apart."""
        return self.outcome in ("equal", "rounding")
