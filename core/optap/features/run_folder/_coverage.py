"""`Coverage`: which steps and ranks a run folder holds, and which it lacks."""

from typing import Any, Literal, TypeAlias

import attrs

from optap.features.run_folder._range_set import RangeSet

Cause: TypeAlias = Literal[
    "unwritten",
    "missing",
    "damaged",
    "unverified",
    "torn",
    "unknown_end",
    "silent_ranks",
    "stopped_ranks",
    "detached_ranks",
    "unfinished",
]

_SENTENCES: dict[Cause, str] = {
    "unwritten": "The records of {steps} were never written, as on a full disk.",
    "missing": "The records of {steps} are gone from the folder, as from a copy that was cut short.",
    "damaged": "Some records of {steps} are damaged or gone.",
    "unverified": "The records of {steps} cannot be checked, since the index is damaged or gone there.",
    "torn": "Only some records of {steps} are there: the run was killed as it wrote them, or still runs.",
    "unknown_end": "The count of steps was lost, so the run may have gone on to {steps} and beyond.",
    "silent_ranks": "Nothing came from {ranks} for {steps}.",
    "stopped_ranks": "On {ranks}, {steps} did not finish.",
    "detached_ranks": "The run took {steps} without {ranks}, where it had ended.",
    "unfinished": "The run ended in the middle of {steps}, whose records are marked as unfinished.",
}
_NO_LOSS = ("stopped_ranks", "detached_ranks", "unfinished")


@attrs.frozen
class Gap:
    """Steps of which a run folder does not hold the whole, for one cause. ``str`` says so in a sentence."""

    cause: Cause
    steps: RangeSet
    ranks: RangeSet = attrs.Factory(RangeSet)
    """The ranks that it is about; empty if it is about all."""

    @property
    def is_loss(self) -> bool:
        """Whether something may have been recorded that the folder lacks. Else that work never ran."""
        return self.cause not in _NO_LOSS

    def __str__(self) -> str:
        return _SENTENCES[self.cause].format(steps=self.steps.named("step"), ranks=self.ranks.named("rank"))


@attrs.frozen(kw_only=True)
class Coverage:
    """What a run folder holds, as `RunFolder.coverage` finds it. An all-clear holds for `complete` only.

    A step that the tap never took, as before a loaded checkpoint's, is in none of the sets.
    """

    complete: RangeSet
    """The finished steps of which the folder holds every record, from every rank."""
    partial: RangeSet
    """The steps of which it holds a part, or cannot tell."""
    lost: RangeSet
    """The steps that had records, of which it holds none."""
    unchecked: RangeSet
    """The complete steps that a release without an index wrote. Some losses leave no trace in those."""
    ranks: RangeSet
    """The ranks that the run was recorded on; empty outside a job of several."""
    gaps: tuple[Gap, ...]
    """The causes of `partial` and `lost`."""

    @property
    def losses(self) -> tuple[Gap, ...]:
        return tuple(gap for gap in self.gaps if gap.is_loss)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with each set as pairs of a first and a last number."""
        sets = {
            name: getattr(self, name).to_pairs() for name in attrs.fields_dict(Coverage) if name != "gaps"
        }
        gaps = [
            {
                "cause": gap.cause,
                "is_loss": gap.is_loss,
                "steps": gap.steps.to_pairs(),
                "ranks": gap.ranks.to_pairs(),
            }
            for gap in self.gaps
        ]
        return {**sets, "gaps": gaps}

    def __str__(self) -> str:
        ranks = f" of {self.ranks.named('rank')}" if self.ranks else ""
        return " ".join([f"It holds {self.complete.named('step')}{ranks} in full.", *map(str, self.gaps)])
