"""A loss scaler skips an update that overflows. If only one run's does, the two part without a fault."""

import math

import attrs

from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Parameter, Update

_ADVICE = "That need not be a fault. To judge further, give both a scale that does not overflow."


@attrs.define
class Skips:
    """Watches for an update that only one run skips. A `Judge` has one, and shows it every update."""

    are_uneven: bool = False
    """There has been one. A schedule may wait for it, so the optimizers' options can differ from then on."""
    are_unrecorded: bool = False
    """A scale has dropped just before this update, in steps of which nothing is recorded."""
    _latest: tuple[int, Update, Update] | None = None  # a step that neither skips, and its first updates
    _names: set[tuple[str, str]] = attrs.Factory(set)  # of the parameters that pair in the full steps

    def follow(self, step: int, both: UpdatePair) -> Parting | None:
        if both.a.loss_scale is None and both.b.loss_scale is None:
            return None
        if both.is_full:
            self._names.update((one.ours.name, one.theirs.name) for one in both.pairs)
        if both.skips[0] != both.skips[1]:
            run, one, other = (
                ("reference", both.a, both.b) if both.skips[0] else ("candidate", both.b, both.a)
            )
            theirs = "has none" if other.loss_scale is None else f"does not, at {other.loss_scale:.10g}"
            return self._uneven(
                f"The {run}'s loss scaler skips this update, at a scale of {one.loss_scale:.10g}, and the "
                f"other run {theirs}."
            )
        if any(both.skips):
            cause = "The loss scalers of the two runs skip different optimizers in this step."
            return self._uneven(cause) if self._step_other_parameters(both) else None
        if both.a.number:
            return None
        now = step, both.a, both.b
        (last, a, b), self._latest = self._latest or now, now
        self.are_unrecorded = step - last > 1 and (both.a.loss_scale or 0) < (a.loss_scale or 0)
        # Each unrecorded step may have been skipped. A larger change has another cause, such as a resume.
        if 0 < _lead((a, both.a), (b, both.b)) < step - last:
            return self._uneven(
                f"Since step {last}, the loss scalers seem to have skipped different updates."
            )
        return None

    def over_gap(self, parting: Parting | None) -> Parting | None:
        """What a parting of the weights since the last full step is worth, if skips may explain it."""
        if parting is None or not self.are_unrecorded:
            return parting
        cause = f"{parting.cause} The loss scalers have skipped updates in them, which may not be the same."
        return attrs.evolve(parting, cause=cause, verdict="unknown")

    def in_other_turns(self) -> Parting:
        """For a step with a skip, in which the runs do not have the same number of updates."""
        return self._uneven("A loss scaler skips an update in this step, so the runs' turns do not pair.")

    def _step_other_parameters(self, both: UpdatePair) -> bool:
        """For an update that both skip. A scaler still steps those optimizers that have no overflow."""
        if both.is_full:
            return any(_has_moved(one.ours) != _has_moved(one.theirs) for one in both.pairs)
        groups = (*both.a.groups, *both.b.groups)
        if not groups or any(group.get("fused") for group in groups):
            return False  # a fused one is called in any case, so only a later step's `_ages` can tell
        # Each run has recorded the smallest parameter of the optimizers that were called.
        return self._names.isdisjoint((one.ours.name, one.theirs.name) for one in both.pairs)

    def _uneven(self, cause: str) -> Parting:
        self.are_uneven = True
        return Parting(phase="update", cause=f"{cause} {_ADVICE}", verdict="unknown")


def has_later_values(both: UpdatePair) -> bool:
    """Whether only one run's weights were read as the step ended, because no optimizer was called.

    By then the script may have changed them, as it does for a moving average.
    """
    return any(both.skips) and bool(both.a.groups) != bool(both.b.groups)


def _has_moved(parameter: Parameter) -> bool:
    return "update" in parameter.tensors and parameter.tensors["update"].mean.norm > 0


def _ages(update: Update) -> list[float]:
    """How many steps the state of each of its groups has seen. SGD does not count them."""
    return [group.get("state_step") or 0 for group in update.groups]


def _lead(ours: tuple[Update, Update], theirs: tuple[Update, Update]) -> float:
    """About how many more updates one run has skipped than the other, between two updates of each."""
    ages = [_ages(one) for one in (*ours, *theirs)]
    if not any(ages[1]):
        a, b = ((late.loss_scale or 1.0) / (early.loss_scale or 1.0) for early, late in (ours, theirs))
        return abs(math.log2(a / b))
    if len(set(map(len, ages))) > 1:  # the groups do not pair, so take the youngest and the oldest
        ages = [[min(filter(None, one), default=0), max(one, default=0)] for one in ages]
    leads: list[float] = [(a1 - a0) - (b1 - b0) for a0, a1, b0, b1 in zip(*ages, strict=True)]
    return max(map(abs, leads))
