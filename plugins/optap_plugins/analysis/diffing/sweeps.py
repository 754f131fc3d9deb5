"""Follow the distance of two updates through their operators, and find where it jumps.

An operator's result may be as far from the reference's as `limit_of` the noise in its inputs. One that is
further, although its inputs are not, is a suspect. What follows from it is tainted, until it agrees again.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import attrs

from optap_plugins.analysis.comparison.checks.pairing import is_same_line
from optap_plugins.analysis.comparison.runs.options import differing_options
from optap_plugins.analysis.diffing.data import is_padded, is_same_data, repeats_of
from optap_plugins.analysis.diffing.gaps import (
    FLOOR,
    Gap,
    activation_gap,
    limit_of,
    live_gap,
    overall,
    same_order,
    unit_of,
)
from optap_plugins.analysis.diffing.pairing import Pairing, Side, is_scalar
from optap_plugins.analysis.diffing.roundings import unit_at
from optap_plugins.features.record.sketch import Sketch
from optap_plugins.features.record.stored import Node, Parameter

_GROWTH = 4  # the most that one operator may multiply the noise by, whatever its distance
_DECAY = 0.7  # of the inputs' noise, at each operator whose own distance is known
# Where an input is within rounding of a step, the result jumps; or at a kink, the gradient does.
_STEPS = frozenset({"round", "floor", "ceil", "trunc", "sign", "floor_divide", "remainder", "fmod"})
_KINKS = (
    *("relu", "max", "min", "abs", "clamp", "clip", "hard", "threshold", "topk", "sort", "median", "l1_loss"),
    *("selu", "margin", "hinge", "where", "masked_fill", "grid_sample"),
)


@attrs.define
class Reading:
    """What a sweep has found at one of the candidate's nodes."""

    gap: Gap | None = None
    """None if there is nothing to compare it with."""
    limit: float = math.inf
    noise: float = 0.0
    is_tainted: bool = False
    is_suspect: bool = False
    is_shadowed: bool = False
    """It follows a suspect, so its distance may be that one's, diluted, and says nothing of rounding."""
    inherited: float = 0.0
    """The noise of its inputs."""
    sketches: tuple[Sketch, Sketch] | None = None

    @property
    def exceeds(self) -> bool:
        return self.gap is not None and self.gap.size > self.limit


class Sweeps:
    """The forward and the backward sweep over one pair of updates.

    Args:
        a: The reference.
        b: The candidate.
        pairing: What corresponds.
        weights: For each of the candidate's parameters, the gap of its value.
        measured: Gives a second reference's distance in a phase, at one of the reference's nodes.
    """

    def __init__(
        self,
        a: Side,
        b: Side,
        pairing: Pairing,
        weights: dict[Parameter, Gap],
        measured: Callable[[str, int], float],
    ) -> None:
        self.a, self.b, self.partners = a, b, pairing.nodes
        self._weights, self._measured = weights, measured
        data = [self.sketches(place)[0] for place in b.places("data") if self.sketches(place)]
        counts = [repeats_of(*both) for both in data]
        # A constant argument, such as a mask, is repeated in each micro-batch as well.
        self.repeats = float(min(filter(None, counts), key=lambda one: max(one, 1 / one), default=1))
        """How many ranks of the candidate work on the same batch, for each of the reference's."""
        self.is_padded = any(one is None and is_padded(*both) for one, both in zip(counts, data, strict=True))
        self._of_data: list[bool] = []
        for place, node in enumerate(b.nodes):
            self._of_data.append(
                node.origin in ("data", "unseen") or any(self._of_data[at] for at in b.sources(place))
            )
        self.live_gaps = dict(self._live_gaps()) if self.is_padded else {}
        """Where the runs pad differently: by place, the gap of a result's rows that are no padding."""
        self._checked = {at for place, at in self.partners.items() if self.sketches(place)}
        self._our_units = self._unchecked_units()
        self.forward: list[Reading] = []
        self.backward: list[Reading] = []
        self.factor = 1.0
        """By which the backward sweep has divided the candidate's gradients."""

    def partner(self, place: int) -> Node | None:
        return self.a.nodes[self.partners[place]] if place in self.partners else None

    def sketches(self, place: int, kind: str = "results") -> list[tuple[Sketch, Sketch]]:
        ours, theirs = getattr(self.partner(place), kind, {}), getattr(self.b.nodes[place], kind)
        if kind == "results" and place in self.partners and bool(ours) != bool(theirs):
            ours, theirs = self.a.results(self.partners[place]), self.b.results(place)
        return [(ours[at], sketch) for at, sketch in theirs.items() if at in ours]

    def _live_gaps(self) -> Iterator[tuple[int, Gap]]:
        for place, at in self.partners.items():
            ours, theirs = self.a.nodes[at], self.b.nodes[place]
            if self._of_data[place] and 0 in ours.results and 0 in theirs.results:
                lives = ours.live.get(0), theirs.live.get(0)
                if gap := live_gap(ours.results[0], theirs.results[0], *lives, self.repeats):
                    yield place, gap

    def computes(self, place: int) -> bool:
        call = self.b.calls.get(place)
        return (
            call is not None
            and (call.computes or call.op == "embedding")
            and bool(self.b.nodes[place].results)
        )

    def options(self, place: int) -> dict[str, tuple[object, object]]:
        """The arguments in which a call differs from the reference's."""
        if place not in self.b.calls or place not in self.partners or is_scalar(self.b.nodes[place]):
            return {}
        return dict(differing_options(self.a.calls[self.partners[place]], self.b.calls[place]))

    def is_sure(self, place: int) -> bool:
        """Whether a pair is the same call beyond doubt."""
        if not self.computes(place) or place not in self.partners:
            return False
        ours, theirs = self.a.calls[self.partners[place]], self.b.calls[place]
        has_shapes = place in self.live_gaps or all(
            x.shape == y.shape and y.count in (x.count, x.count * self.repeats)
            for x, y in self.sketches(place)
        )
        return has_shapes and (
            ours.key == theirs.key or is_same_line(ours, theirs) or bool(self.b.nodes[place].weights)
        )

    def _unchecked_units(self) -> list[float]:
        """For each node of the reference, the coarsest rounding since the last one that is compared."""
        units: list[float] = []
        for place in range(len(self.a.nodes)):
            inherited = (units[at] for at in self.a.sources(place) if at not in self._checked)
            units.append(max((unit_at(self.a, place), *inherited)))
        return units

    def _unit(self, place: int) -> float:
        return max(
            unit_at(self.b, place), self._our_units[self.partners[place]] if place in self.partners else 0
        )

    def run_forward(self, drift: float) -> None:
        """`drift` is the noise to expect in data that the model itself has made in an earlier step."""
        for place, node in enumerate(self.b.nodes):
            inputs = [self.forward[at] for at in self.b.sources(place)]
            gaps = list(filter(None, map(self._weights.get, self.b.parameters_of(place))))
            weights = overall(gaps)
            if "embedding" in node.op and gaps and node.results:
                # The rows that it looks up are also those that the updates have moved.
                weights = max(weights, min(gaps[0].error / (node.results[0].norm or 1.0), 100 * weights))
            inherited = max((weights, drift * (node.origin != "op"), *(one.noise for one in inputs)))
            reading = Reading(noise=max(inherited, self._unit(place)))
            reading.is_tainted = any(one.is_tainted for one in inputs)
            reading.is_shadowed = any(one.is_shadowed for one in inputs)
            self.forward.append(reading)
            is_idle = (is_scalar(node) and self._of_data[place]) or self._is_running_statistic(place)
            pairs = [] if is_idle else self.sketches(place)
            if node.origin == "data" and pairs and (pairs[0][1].bag or is_same_data(*pairs[0])):
                self._read_data(reading, *pairs[0])
                continue
            limit = limit_of(max(reading.noise, self._measured("forward", self.partners.get(place, -1))))
            if inherited < FLOOR and self._is_one_rounding(place, pairs):
                limit = min(
                    limit,
                    max(limit_of(0), 5 * reading.noise, 4 * self._measured("forward", self.partners[place])),
                )
            if pairs and place in self.live_gaps:
                reading.gap, reading.sketches, pairs = self.live_gaps[place], pairs[0], []
            for x, y in pairs:
                gap = activation_gap(x, y, repeats=self.repeats)
                if gap is None or (gap.size > limit and not self._is_comparable(place, x, y)):
                    continue
                if inherited and not gap.is_exact and (not y.is_float or node.op.removesuffix("_") in _STEPS):
                    # A choice has flipped, which moves whatever it selects by all of its size.
                    inherited = reading.noise = max(reading.noise, (inherited + 4 / y.count) ** (2 / 3), 0.01)
                    limit = math.inf
                if reading.gap is None or gap.size > reading.gap.size or reading.gap.is_exact:
                    reading.gap, reading.sketches = gap, (x, y)
            self._settle(reading, limit, inherited, self._unit(place))

    def _is_running_statistic(self, place: int) -> bool:
        """In training, a norm writes to these and does not read them."""
        readers = [self.b.nodes[at] for at in self.b.readers[place]]
        is_written = all(
            one.op in ("batch_norm", "instance_norm") and one.options.get("training", True) for one in readers
        )
        return self.b.nodes[place].origin == "buffer" and is_written

    def _is_one_rounding(self, place: int, pairs: list[tuple[Sketch, Sketch]]) -> bool:
        """Whether, given equal inputs, both runs' results can differ only in how they are rounded."""
        if not self.is_sure(place) or any(x.dtype != y.dtype or x.is_term or y.is_term for x, y in pairs):
            return False
        return not any(
            self._our_units[at] for at in self.a.sources(self.partners[place]) if at not in self._checked
        )

    def _read_data(self, reading: Reading, x: Sketch, y: Sketch) -> None:
        is_same = is_same_data(x, y)
        is_exact = is_same and (y.bag is not None or bool((gap := activation_gap(x, y)) and gap.is_exact))
        reading.gap, reading.sketches = Gap(float(not is_same), 1.0, is_exact=is_exact), (x, y)
        reading.limit, reading.noise = limit_of(0), 0.0 if is_exact or not is_same else self._data_noise(x, y)
        reading.is_suspect = reading.is_tainted = reading.is_shadowed = not is_same

    def _data_noise(self, x: Sketch, y: Sketch) -> float:
        return max(FLOOR, unit_of(x.dtype), unit_of(y.dtype))

    def _is_comparable(self, place: int, x: Sketch, y: Sketch) -> bool:
        """Whether a large gap means anything. It does not where padding has rows of its own."""
        if self.b.nodes[place].origin == "data":
            return True
        if not self._of_data[place]:
            # A constant is made anew in each call.
            calls = self.a.nodes[self.partners[place]].calls, self.b.nodes[place].calls
            is_fixed = x.shape == y.shape and None not in x.shape[1:]
            return is_fixed and x.count * calls[1] == y.count * calls[0] and not self.is_padded
        if self.is_padded:
            return False
        return y.count in (x.count, x.count * self.repeats)

    def _settle(self, reading: Reading, limit: float, inherited: float, unit: float) -> None:
        if (gap := reading.gap) is None:
            return
        reading.limit, reading.inherited = limit, inherited
        if reading.exceeds:
            reading.is_suspect, reading.is_tainted, reading.is_shadowed = not reading.is_tainted, True, True
        elif gap.is_exact:
            reading.noise, reading.is_tainted, reading.is_shadowed = 0.0, False, False
        elif math.isfinite(limit) and not gap.by_norm:
            reading.is_shadowed &= gap.distance > max(reading.noise, FLOOR)
            found = min(gap.noise, max(reading.noise, FLOOR) * (1 if reading.is_shadowed else _GROWTH))
            reading.noise, reading.is_tainted = max(found, unit, _DECAY * inherited), False

    def run_backward(self, factors: Iterable[float]) -> None:
        """`factors` are those by which the candidate's gradients may be larger as a matter of convention."""
        places = [at for at in reversed(range(len(self.b.nodes))) if not is_scalar(self.b.nodes[at])]
        top = next((pairs[0] for at in places if (pairs := self.sketches(at, "gradients"))), None)
        self.backward = [Reading() for _ in self.b.nodes]
        self.factor = min(factors, key=lambda factor: self._misfit(top, factor))
        for place in reversed(range(len(self.b.nodes))):
            readers, reading = self.b.readers[place], self.backward[place]
            used = [self.forward[at] for one in readers for at in (one, *self.b.sources(one))]
            noises = [*(self.backward[at].noise for at in readers), *(one.noise for one in used)]
            inherited = max(noises, default=self.forward[place].noise)
            reading.noise = max(inherited, self._unit(place))
            reading.is_tainted = any(self.backward[at].is_tainted for at in readers)
            reading.is_shadowed = any(
                one.is_shadowed for one in (*used, *(self.backward[at] for at in readers))
            )
            pairs = [] if is_scalar(self.b.nodes[place]) else self.sketches(place, "gradients")
            for x, y in pairs:
                gap = activation_gap(x, y, self.factor, self.repeats)
                if gap is not None and (reading.gap is None or gap.size > reading.gap.size):
                    reading.gap, reading.sketches = gap, (x, y)
            noise = max(reading.noise, self._measured("backward", self.partners.get(place, -1)))
            if (
                pairs
                and self.forward[place].noise
                and any(map(self._has_kink, self.computing_readers(place)))
            ):
                noise = max(noise, (self.forward[place].noise + 4 / pairs[0][1].count) ** (2 / 3))
            self._settle(reading, limit_of(noise), inherited, self._unit(place))

    def _misfit(self, top: tuple[Sketch, Sketch] | None, factor: float) -> float:
        gap = top and activation_gap(*top, factor, self.repeats)
        return gap.size if gap else 0.0

    def _has_kink(self, place: int) -> bool:
        op = self.b.nodes[place].op
        return "softmax" not in op and any(word in op for word in _KINKS)

    def may_flip(self) -> bool:
        """Whether rounding can flip a choice, as that of a ReLU or a top-k."""
        return any(self._has_kink(place) and self.b.nodes[place].gradients for place in self.b.calls)

    def sketched_source(self, place: int) -> int:
        """The node itself, or the one that it is a cast or a reshaping of."""
        while not self.b.nodes[place].results and len(sources := self.b.sources(place)) == 1:
            place = sources[0]
        return place

    def has_same_order(self, place: int) -> bool | None:
        """For a result of one or two axes that agrees, whether its rows come in the same order."""
        reading, partner = self.forward[place], self.partner(place)
        if reading.sketches is None or reading.exceeds or partner is None or not self._of_data[place]:
            return None
        return (
            same_order(*reading.sketches, reading.limit)
            if partner.calls == self.b.nodes[place].calls
            else None
        )

    def computing_readers(self, place: int) -> list[int]:
        """The calls that take a node's result, directly or through casts and views."""
        found, waiting = [], list(self.b.readers[place])
        while waiting:
            at = waiting.pop(0)
            if at not in found and (self.computes(at) or self.b.calls[at].detaches):
                found.append(at)
            elif at not in found:
                waiting += self.b.readers[at]
        return found

    def typical_noise(self) -> float | None:
        """That of the results and gradients which agree. None if too few could be compared to tell."""
        found = []
        for readings, measure in ((self.forward, "noise"), (self.backward, "distance")):
            compared = [one for at, one in enumerate(readings) if one.gap and self.b.nodes[at].origin == "op"]
            if 2 * len(compared) < sum(map(self.computes, self.b.calls)) or not compared:
                return None
            noises = sorted(
                getattr(one.gap, measure)
                for one in compared
                if one.gap and not one.is_shadowed and math.isfinite(one.limit)
            )
            found.append(noises[int(0.9 * len(noises))] if noises else 0.0)
        return max(found)
