"""A loss scaler skips an update that overflows. If only one run's does, the two part without a fault."""

import math

import attrs

from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Update

_ADVICE = "That need not be a fault. To judge further, give both a scale that does not overflow."


@attrs.define
class Skips:
    """Watches for an update that only one run skips. A `Judge` has one, and shows it every update."""

    are_uneven: bool = False
    """There has been one. A schedule may wait for it, so the optimizers' options can differ from then on."""
    _latest: tuple[int, tuple[float, float]] | None = None  # a step that neither skips, and its `_leads`

    def follow(self, step: int, both: UpdatePair) -> Parting | None:
        if both.a.loss_scale is None and both.b.loss_scale is None:
            return None
        if both.skips[0] != both.skips[1]:
            run, one, other = (
                ("reference", both.a, both.b) if both.skips[0] else ("candidate", both.b, both.a)
            )
            theirs = "has none" if other.loss_scale is None else f"does not, at {other.loss_scale:.10g}"
            return self._uneven(
                f"The {run}'s loss scaler skips this update, at a scale of {one.loss_scale:.10g}, and the "
                f"other run {theirs}."
            )
        if any(both.skips) or both.a.number:
            return None
        leads = _leads(both.a, both.b)
        (last, before), self._latest = self._latest or (step, leads), (step, leads)
        change = leads[0] - before[0] if _ages(both.a) else leads[1] - before[1]
        # Each unrecorded step may have been skipped. A larger change has another cause, such as a resume.
        if 0 < abs(change) < step - last:
            return self._uneven(
                f"Since step {last}, the loss scalers seem to have skipped different updates."
            )
        return None

    def _uneven(self, cause: str) -> Parting:
        self.are_uneven = True
        return Parting(phase="update", cause=f"{cause} {_ADVICE}", verdict="unknown")


def _ages(update: Update) -> list[float]:
    """How many steps the states of its optimizers have seen. SGD does not count them."""
    return [age for group in update.groups if (age := group.get("state_step"))]


def _leads(a: Update, b: Update) -> tuple[float, float]:
    """Each grows by up to 1 for an update that only `b`'s run skips: one by the ages, one by the scales."""
    ours, theirs = _ages(a) or [0], _ages(b) or [0]
    by_ages = (min(ours) + max(ours) - min(theirs) - max(theirs)) / 2  # one of two optimizers may skip
    return by_ages, math.log2((a.loss_scale or 1.0) / (b.loss_scale or 1.0))
