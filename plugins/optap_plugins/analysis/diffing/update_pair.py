"""One update of both runs: what pairs with what, and how far apart they are."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

from optap_plugins.analysis.diffing import parameters
from optap_plugins.analysis.diffing.gaps import FLOOR, unit_of
from optap_plugins.analysis.diffing.pairing import Side, pair
from optap_plugins.analysis.diffing.parameters import History, ParameterPair
from optap_plugins.analysis.diffing.roundings import reduction_unit, shortcut_unit, unit_at
from optap_plugins.analysis.diffing.sweeps import Sweeps
from optap_plugins.features.record.stored import Parameter, Update


class UpdatePair:
    """One update of both runs, with all of its distances.

    `measured` has the distances between the reference and a second one, as `distances` gives them.
    `skips` says for each run whether its loss scaler has left this update out.
    """

    def __init__(
        self,
        a: Update,
        b: Update,
        histories: dict[Hashable, History],
        drift: float,
        measured: Mapping[Hashable, float],
        skips: tuple[bool, bool],
    ) -> None:
        self.a, self.b, self.is_full = a, b, a.is_full and b.is_full
        self._measured, self.skips = measured, skips
        sides = Side(a), Side(b)
        pairing = pair(*sides)
        self.pairs = [
            ParameterPair(
                x, y, (parameters.groups_of(a, x), parameters.groups_of(b, y)), histories[_key(a, x), y.name]
            )
            for x, y in pairing.parameters
        ]
        weights = {one.theirs: one.gaps["value"] for one in self.pairs if "value" in one.gaps}
        self.sweeps = sweeps = Sweeps(*sides, pairing, weights, self.measured)
        sweeps.run_forward(drift)
        self.shares = b.ranks / a.ranks / sweeps.repeats
        """Each rank differentiates the mean over its data, so its gradients are this many times as large."""
        self.loss_ratio = b.loss / a.loss if a.loss and b.loss and math.isfinite(b.loss / a.loss) else None
        scale = (b.loss_scale or 1.0) / (a.loss_scale or 1.0)
        self.factors = [scale * self.shares, scale]
        """Those by which the candidate's gradients may be larger as a matter of convention."""
        sweeps.run_backward(self.factors)

    def measured(self, phase: str, key: Hashable) -> float:
        return max(self._measured.get((phase, key), 0.0), self._measured.get(phase, 0.0))

    def measured_at(self, tensor: str, one: ParameterPair) -> float:
        return self.measured(tensor, _key(self.a, one.ours))

    def distances(self) -> dict[Hashable, float]:
        """By phase or tensor and the reference's node or parameter; by the first alone, the median."""
        found: dict[str, dict[Hashable, float]] = defaultdict(dict)
        for phase, readings in (("forward", self.sweeps.forward), ("backward", self.sweeps.backward)):
            for place, reading in enumerate(readings):
                if reading.gap is not None and self.sweeps.b.nodes[place].origin == "op":
                    found[phase][self.sweeps.partners[place]] = reading.gap.distance
        for one in self.pairs:
            for tensor, gap in one.gaps.items():
                found[tensor][_key(self.a, one.ours)] = gap.distance
        each = {(name, key): value for name, values in found.items() for key, value in values.items()}
        medians = {name: sorted(values.values())[len(values) // 2] for name, values in found.items()}
        return {key: value for key, value in (*each.items(), *medians.items()) if math.isfinite(value)}

    def coarsest_unit(self) -> float:
        units = [FLOOR, *(one.unit for one in self.pairs)]
        for side in (self.sweeps.a, self.sweeps.b):
            units += (unit_at(side, place) for place in side.calls)
            units.append(reduction_unit(side.update.settings))
            if not side.calls:
                settings = side.update.settings
                units += (
                    unit_of(settings.get("autocast")),
                    *(shortcut_unit(settings, kind) for kind in ("matmul", "conv")),
                )
        return max(units)

    def loss_differs(self, limit: float) -> bool:
        """Whether it does both as the ranks' mean and as their sum."""
        ratio = self.loss_ratio
        return ratio is not None and all(abs(ratio * by - 1) > limit for by in (1, self.shares))

    def noise_at(self, one: ParameterPair) -> float:
        """What the gradient of a parameter may inherit from those of the calls that use it."""
        readings = (self.sweeps.backward[place] for place in self.sweeps.b.users[one.theirs])
        own = (it.gap.distance for it in readings if it.gap is not None and not it.is_shadowed)
        return max((self.measured_at("grad", one), *own))


def _key(update: Update, parameter: Parameter) -> Hashable:
    return update.number, parameter.model, parameter.name
