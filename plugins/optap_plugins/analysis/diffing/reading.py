"""Read a recorded run one step at a time, and line its steps up with another's."""

import math
import os
from collections.abc import Iterator
from typing import Any

import optap
from optap.features import RunFolder
from optap_plugins.analysis.diffing.gaps import parameter_gap
from optap_plugins.features.record.stored import VERSION, Update, from_values


class RecordedRun:
    """A run folder with the records of ``record``."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.name = os.fspath(folder)
        self.folder = RunFolder(folder)
        config = self.folder.manifest.get("config")
        entries = config.get("features") if isinstance(config, dict) else None
        ours = [
            (place, entry)
            for place, entry in enumerate(entries if isinstance(entries, list) else ())
            if isinstance(entry, dict) and str(entry.get("use")).rpartition(":")[2].lower() == "record"
        ]
        if not ours:
            raise optap.OptapError(
                f"{self.name} is a run without the feature record. Make one with: optap record -o DIR "
                "train.py"
            )
        self._entry, self.options = ours[0]
        self._steps = self.folder.by_step()
        self.steps = sorted(step for step in self._steps if isinstance(step, int))

    def updates(self, step: int) -> list[Update]:
        """Empty for a step that has no records, or only those of some ranks or of its beginning."""
        records = [one for one in self._steps.get(step, ()) if one.get("entry") == self._entry]
        if any("rank" in one and "ranks" not in one for one in records) and self._is_per_rank:
            raise optap.OptapError(f"{self.name} was recorded with per_rank, and diff needs merged records.")
        whole = [one for one in records if not ("unfinished" in one or "ranks" in one)]
        # A step that a resumed run has repeated counts as it was the last time.
        updates = {update.number: update for update in (self._parse(one, step) for one in whole)}
        return [updates[number] for number in sorted(updates)]

    def skips(self, step: int, update: Update) -> bool:
        """Whether a loss scaler has found an overflow in this update of `step`, and left it out."""
        if update.loss_scale is None:
            return False
        gradients = (one.tensors["grad"].mean for one in update.parameters if "grad" in one.tensors)
        if update.scale_drops or not all(one.is_finite for one in gradients):
            return True
        # The scale shows more than the optimizers do: a fused one is called all the same.
        if following := self.updates(step + 1):
            return (following[0].loss_scale or math.inf) < update.loss_scale
        return not update.groups

    @property
    def _is_per_rank(self) -> bool:
        return bool(self.folder.manifest["config"].get("per_rank"))

    def _parse(self, record: dict[str, Any], step: int) -> Update:
        try:
            if (version := record["values"]["version"]) != VERSION:
                raise optap.OptapError(
                    f"{self.name} has sketches of version {version!r}, and this optap reads version "
                    f"{VERSION}. Upgrade optap."
                )
            return from_values(record["values"])
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise optap.OptapError(f"{self.name}: the record of step {step} is damaged: {error!r}") from None

    def lost_steps(self) -> Iterator[int]:
        """Those whose records cannot be trusted. A job that is killed may lack some ranks in its last."""
        coverage = self.folder.coverage()
        last = max(coverage.complete, default=-1)
        for gap in coverage.gaps:
            if gap.cause in ("unwritten", "missing", "damaged", "silent_ranks"):
                yield from (step for step in gap.steps if gap.cause != "silent_ranks" or step < last)

    def beginnings(self) -> Iterator[tuple[int, Update]]:
        """The first update of each step that has parameters."""
        for step in self.steps:
            if (updates := self.updates(step)) and updates[0].parameters:
                yield step, updates[0]


def find_offset(reference: RecordedRun, candidate: RecordedRun) -> int:
    """What to add to the candidate's steps. It is not 0 if one has resumed from the other's middle."""
    firsts = [next(run.beginnings(), None) for run in (reference, candidate)]
    if firsts[0] is None or firsts[1] is None:
        return 0
    (ours, a), (theirs, b) = firsts[0], firsts[1]
    if ours != theirs:
        # A schedule, or --resume, has numbered the steps already.
        return 0
    if _have_same_weights(a, b):
        return 0
    for sign, run, first, other in ((1, reference, a, b), (-1, candidate, b, a)):
        for step, update in run.beginnings():
            is_later = step > ours and not _have_same_weights(update, first)
            # The weights of a skipped step are those of the next one too.
            is_later = is_later and (update.loss_scale == other.loss_scale or not run.skips(step, update))
            if is_later and (
                _have_same_weights(update, other) or 0 < _age(other) == _age(update) > _age(first)
            ):
                return sign * (step - ours)
    return 0


def _age(update: Update) -> float:
    """How many steps the optimizer's state has seen."""
    ages = (group.get("state_step") for group in update.groups)
    return max((age for age in ages if isinstance(age, int | float)), default=0)


def _have_same_weights(a: Update, b: Update) -> bool:
    theirs = {one.name: one.tensors.get("value") for one in b.parameters}
    gaps = [parameter_gap(one.tensors.get("value"), theirs.get(one.name)) for one in a.parameters]
    return any(gaps) and all(gap.distance < 1e-6 for gap in gaps if gap is not None)
