"""What one or more ranks found in a step, on its way to the rank that writes it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import attrs

from optap._errors import PluginError
from optap.features.results._shards import Peers
from optap.features.results._to_host import plain


class Partial(Protocol):
    """A mergeable summary of some tensors. The core merges these over visits, micro-batches and ranks.

    Tensors in its attributes stay on their device until the step ends. The core then moves all of
    them to the host at once, and calls `result`. Between ranks, partials travel pickled.

    An optional ``record_context()`` returns the record's ``context``: facts that help to read its values.
    An optional ``on_host()`` is called after the move, before the partial travels. It returns an equal
    partial that is cheaper to pickle and merge, such as one with Python numbers in place of tensors.
    """

    def merge(self, other: Self) -> Self:
        """The partial for the data of both."""

    def result(self) -> Mapping[str, Any]:
        """The values of the record."""


class RecordKey(NamedTuple):
    """The fields of a record beside its values, in their order. Partials are merged under this key.

    A field that is None is left out of the record.
    """

    step: int
    feature: str
    entry: int
    model: str | None
    address: str | None
    tensor: str | None = None
    gemm: str | None = None
    visit: int | None = None
    output: int | None = None
    partial: bool | None = None

    def record(self, values: Mapping[str, Any], **more: int) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise PluginError(f"{self.feature}: a partial's result() must be a mapping, not {values!r}.")
        fields = {name: value for name, value in zip(self._fields, self, strict=True) if value is not None}
        return {**fields, **more, "values": plain(dict(values))}


ReplicaLabel: TypeAlias = tuple[Peers | None, object] | None
"""Marks partials that several ranks computed from the same values, so that only one of them counts.

It holds the ranks that may have such a copy, and a digest of the values. Partials labelled None add up.
"""


def is_finding(record: Mapping[str, Any]) -> bool:
    """Whether a record says that something is, or may be, wrong."""
    values = record.get("values")
    return (
        isinstance(values, Mapping)
        and isinstance(level := values.get("level"), str)
        and level in ("fault", "warning")
    )


def merged(earlier: Partial | None, partial: Partial) -> Partial:
    if earlier is None:
        return partial
    result = earlier.merge(partial)
    return earlier if result is None else result  # merge() may work in place


@attrs.define(eq=False)
class StepResults:
    """The records and partials of one step, on the host. `StepBuffer.drain` makes one for its rank.

    A reducer adds up those of all ranks, and writes the sum.
    """

    step: int
    ranks: set[int] = attrs.Factory(set)
    """The ranks whose results this holds."""
    records: list[dict[str, Any]] = attrs.Factory(list)
    partials: dict[tuple[RecordKey, type], dict[ReplicaLabel, Partial]] = attrs.Factory(dict)
    operators: dict[tuple[str | None, str], dict[str, Any]] = attrs.Factory(dict)
    """The operators that ran for the first time, with their source lines."""
    is_due: bool = False
    """Whether a schedule named `step`. Else this is what a rank had left when it detached."""
    stopped: set[int] = attrs.Factory(set)
    """Those of `ranks` on which the step was cut short."""
    silent: set[int] = attrs.Factory(set)
    """The ranks whose results should be here, and did not come."""

    def add(self, other: "StepResults") -> None:
        self.step = max(self.step, other.step)
        self.is_due |= other.is_due
        self.ranks |= other.ranks
        self.stopped |= other.stopped
        self.silent |= other.silent
        self.records += other.records
        for name, operator in other.operators.items():
            self.operators.setdefault(name, operator)
        for site, theirs in other.partials.items():
            ours = self.partials.setdefault(site, {})
            for label, partial in theirs.items():
                if label is None:
                    ours[None] = merged(ours.get(None), partial)
                else:
                    ours.setdefault(label, partial)

    def cut_short(self) -> None:
        """Mark one rank's results as those of a step that did not finish."""
        self.stopped = set(self.ranks)
        self.records = [{**record, "unfinished": True} for record in self.records]

    def compact(self) -> None:
        """Add up the partials of which no further copy can come, so that messages do not grow."""
        for pieces in self.partials.values():
            for label in list(pieces):
                if label is not None and label[0] is not None and self.ranks.issuperset(label[0]):
                    pieces[None] = merged(pieces.get(None), pieces.pop(label))

    def partial_records(self, **more: int) -> list[dict[str, Any]]:
        """A record for each site that has partials."""
        records = []
        for (key, _), pieces in self.partials.items():
            total, *rest = pieces.values()
            for partial in rest:
                total = merged(total, partial)
            if result := total.result():
                records.append(key.record(result, **more, **({"unfinished": True} if self.stopped else {})))
                if hasattr(total, "record_context") and (context := total.record_context()):
                    records[-1]["context"] = plain(dict(context))
        return records
