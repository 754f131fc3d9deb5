"""One update of both runs: what pairs with what, and how far apart they are."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

from optap_plugins.analysis.diffing import blame, parameters
from optap_plugins.analysis.diffing.gaps import FLOOR, unit_of
from optap_plugins.analysis.diffing.pairing import Side, pair
from optap_plugins.analysis.diffing.parameters import History, ParameterPair
from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.sweeps import Sweeps, shortcut_unit, unit_at
from optap_plugins.features.record.stored import Update


class UpdatePair:
    """One update of both runs, with all of its distances.

    `measured` has the distances between the reference and a second one, as `distances` gives them.
    """

    def __init__(
        self,
        a: Update,
        b: Update,
        histories: dict[Hashable, History],
        drift: float,
        measured: Mapping[Hashable, float],
    ) -> None:
        self.a, self.b, self.is_full = a, b, a.is_full and b.is_full
        self._measured = measured
        sides = Side(a), Side(b)
        pairing = pair(*sides)
        self.pairs = [
            ParameterPair(
                x, y, (parameters.groups_of(a, x), parameters.groups_of(b, y)), histories[_key(a, x), y.name]
            )
            for x, y in pairing.parameters
        ]
        weights = {one.theirs: one.gaps["value"] for one in self.pairs if "value" in one.gaps}
        self.sweeps = sweeps = Sweeps(
            *sides, pairing, weights, lambda phase, place: self.measured(phase, place)
        )
        sweeps.run_forward(drift)
        self.shares = b.ranks / a.ranks / sweeps.repeats
        """Each rank differentiates the mean over its data, so its gradients are this many times as large."""
        self.loss_ratio = b.loss / a.loss if a.loss and b.loss and math.isfinite(b.loss / a.loss) else None
        scale = (b.loss_scale or 1.0) / (a.loss_scale or 1.0)
        factors = self.shares, 1.0, self.shares * abs(self.loss_ratio or 1.0)
        self._factors = [scale * factor for factor in factors]
        sweeps.run_backward(self._factors[:2])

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
            if not side.calls:
                settings = side.update.settings
                units += (
                    unit_of(settings.get("autocast")),
                    *(shortcut_unit(settings, kind) for kind in ("matmul", "conv")),
                )
        return max(units)

    def explain_with_loss(self, limit: float, factor: float | None) -> Parting | None:
        """The loss, if it differs by more than convention and the gradients follow it."""
        ratio = self.loss_ratio
        if ratio is None or any(abs(ratio * by - 1) <= limit for by in (1, self.shares)):
            return None
        is_uniform = factor is not None and abs(factor / ratio - 1) <= limit
        self.sweeps.backward = [type(one)() for one in self.sweeps.backward]
        self.sweeps.run_backward(self._factors)
        # A script may scale its loss as it likes, if it scales the gradients back.
        is_factor = self.sweeps.factor == self._factors[2] and not any(
            one.is_suspect for one in self.sweeps.backward
        )
        if (
            is_factor
            and not is_uniform
            and any(one.gap for one in self.sweeps.backward)
            and abs(ratio - 1) > 0.2
        ):
            return None
        return blame.loss_parting(self.sweeps, ratio, limit, is_uniform)


def _key(update: Update, parameter: object) -> Hashable:
    return update.number, getattr(parameter, "model", None), getattr(parameter, "name", None)
