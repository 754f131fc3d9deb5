"""Follow how the weights move apart where steps are not recorded in full. Rounding does that gradually."""

import math
from typing import Any

import attrs
import numpy as np

from optap_plugins.analysis.diffing.gaps import limit_of
from optap_plugins.analysis.diffing.parameters import ParameterPair
from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.wording import figure

_USELESS = 0.3  # updates that are this far apart have little in common
_FLIP = 0.2  # how far apart one flipped ReLU or top-k may take the updates of a small model


@attrs.define
class _Track:
    """One parameter's latest values in both runs, and the largest distance of their updates so far."""

    step: int
    sums: tuple[Any, Any]
    distance: float = 0.0


@attrs.define
class Drift:
    """Every step has the value of one small parameter. Its changes show whether the runs part at once."""

    updates: float = 0.0
    """How far apart the weights are in the latest full step, in units of its update."""
    _before: float = 0.0
    _update_norm: float = 0.0  # in the latest full step that no loss scaler has skipped
    _tracks: dict[str, _Track] = attrs.Factory(dict)
    _followed: dict[int, str] = attrs.Factory(dict)  # by light step since the last full one, the parameter
    _may_flip: bool = False

    def follow(self, step: int, both: UpdatePair) -> Parting | None:
        if both.is_full:
            self._may_flip = not both.sweeps.b.calls or both.sweeps.may_flip()
            errors, norms = (
                math.hypot(*(getattr(one.gaps[tensor], size) for one in both.pairs if tensor in one.gaps))
                for tensor, size in (("value", "error"), ("update", "norm"))
            )
            self._update_norm = self._update_norm if any(both.skips) else norms
            self._before, self.updates = self.updates, errors / (self._update_norm or math.inf)
        found = [self._follow(step, one, both) for one in both.pairs if not both.a.number]
        return next(filter(None, found), None)

    def _follow(self, step: int, pair: ParameterPair, both: UpdatePair) -> Parting | None:
        if (gap := pair.gaps.get("value")) is None or gap.by_norm or not math.isfinite(gap.distance):
            return None
        a, b = (one.tensors["value"].mean.sums for one in (pair.ours, pair.theirs))
        old = self._tracks.get(pair.theirs.name)
        track = self._tracks[pair.theirs.name] = _Track(step, (a, b), old.distance if old else 0.0)
        if old is None or old.step != step - 1:
            return None
        ours, theirs = a - old.sums[0], b - old.sums[1]
        size = float(max(np.linalg.norm(ours), np.linalg.norm(theirs)))
        # Both the weights and their sketches are rounded.
        error = float(np.linalg.norm(ours - theirs)) - (2e-6 + 2 * pair.unit) * gap.norm
        distance = max(error, 0.0) / size if size and not gap.is_exact else 0.0
        track.distance = max(old.distance, distance)
        if both.is_full or old.distance > _USELESS:
            return None
        self._followed[step] = pair.theirs.name
        is_exact = not (old.distance or pair.history.gradient)
        noise = max(old.distance, pair.history.gradient, both.measured("update", None))
        limit = max(limit_of(limit_of(noise)), _FLIP * (self._may_flip and not is_exact))
        if distance > limit:
            cause = (
                f"The update of step {step - 1} takes the runs {figure(distance)} apart at once, where "
                "rounding grows gradually. That step is not recorded in full."
            )
            parting = attrs.evolve(
                pair.parting("weights", cause, ""), remedy=f"--full {max(0, step - 3)}:{step}"
            )
            return parting if distance > 10 * limit else attrs.evolve(parting, verdict="unknown")
        if distance > _USELESS:
            cause = f"Their updates have moved apart gradually, and are now {figure(distance)} apart."
            return Parting(phase="update", cause=cause, verdict="drifted")
        return None

    def over_gap(self, last: int, step: int, both: UpdatePair, noise: float) -> Parting | None:
        """For a full step after light ones: whether the weights are further apart than those can explain."""
        followed, self._followed = self._followed, {}
        each = max(limit_of(limit_of(noise)) * bool(noise), 4 * both.measured("update", None), 1e-3)
        if 2 * len(followed) >= step - last:
            each = max(each, 10 * max(self._tracks[name].distance for name in followed.values()))
        if self.updates <= 3 * self._before + (step - last) * each:
            return None
        worst = max(
            (one for one in both.pairs if "value" in one.gaps), key=lambda one: one.gaps["value"].error
        )
        cause = (
            f"The runs agree in step {last}, and by step {step} their weights are {figure(self.updates)} "
            "updates apart. That is fast for rounding. The steps between are not recorded in full."
        )
        parting = attrs.evolve(worst.parting("weights", cause, "value"), remedy=f"--full {last}:{step}")
        return attrs.evolve(parting, verdict="unknown") if noise else parting
