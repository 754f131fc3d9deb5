"""Judge two runs update by update, in the order of the phases, and keep track of their noise."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import attrs

from optap_plugins.analysis.diffing import blame, clipping, explaining, parameters, updates
from optap_plugins.analysis.diffing.drift import Drift
from optap_plugins.analysis.diffing.exact import first_unequal
from optap_plugins.analysis.diffing.gaps import MOST_LIMIT, gradient_limit, limit_of
from optap_plugins.analysis.diffing.loss_scaling import Skips, has_later_values
from optap_plugins.analysis.diffing.parameters import GradientCheck, History, overall_of
from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Update
from optap_plugins.wording import figure


@attrs.define
class Judge:
    """Is given the updates of two runs in order. It remembers how far rounding has taken them apart."""

    exact: bool = False
    notes: list[str] = attrs.Factory(list)
    histories: dict[Hashable, History] = attrs.Factory(lambda: defaultdict(History))
    noise: float = 0.0
    """The distance of the latest gradients."""
    limit: float | None = None
    """For the latest gradients."""
    is_lost: bool = False
    """The runs have drifted apart, so only what is exact can still be compared."""
    unseen_clipping: clipping.UnseenClipping = attrs.Factory(clipping.UnseenClipping)
    skips: Skips = attrs.Factory(Skips)
    _last_full: int | None = None
    _has_judged: bool = False  # any gradients
    _drift: Drift = attrs.Factory(Drift)
    # The names of the data that has always agreed, and of the options that have differed to no effect.
    _data: dict[str, bool] = attrs.Factory(dict)
    _harmless: set[str] = attrs.Factory(set)

    @property
    def compares_data(self) -> bool:
        """Whether any argument of a model can be judged in the steps that are not recorded in full."""
        return any(self._data.values())

    def measure(
        self,
        a: Update,
        b: Update,
        measured: Mapping[Hashable, float],
        skips: tuple[bool, bool] = (False, False),
    ) -> UpdatePair:
        return UpdatePair(a, b, self.histories, self.noise, measured, skips)

    def judge(self, step: int, both: UpdatePair) -> Parting | None:
        self.limit, last = None, self._last_full
        skipped = self.skips.follow(step, both)
        if self.exact:
            found = first_unequal(step, both, last)
        elif self.is_lost:
            found = self.judge_exact_parts(step, both)
        elif not both.is_full:
            found = self.judge_exact_parts(step, both) or skipped or self._drift.follow(step, both)
        elif skipped and not any(both.skips):
            found = skipped
        elif has_later_values(both) and (last is not None or (overall_of(both.pairs, "value") or 0) < 0.1):
            found = self._judge_gradients(step, both) or skipped
        else:
            found = self._drift.follow(step, both) or self._judge_weights(step, both)
            found = found or self._judge_gradients(step, both) or skipped
        self._last_full = step if both.is_full else last
        return found

    def judge_exact_parts(self, step: int, both: UpdatePair) -> Parting | None:
        """The data and the optimizer's options. No noise hides a difference in them."""
        for place, parting in blame.data_partings(both.sweeps, step):
            if self._data.get(both.b.nodes[place].address):
                return parting
        for one in () if self.skips.are_uneven else both.pairs:
            words = updates.differing_options(
                one, [name for name in updates.OPTIONS if name not in self._harmless]
            )
            if not self.is_lost and "state_step" not in self._harmless:
                words.append(updates.state_words(one))
            if any(words):
                return one.parting(
                    "update", f"The update differs: {'; '.join(filter(None, words))}.", "update"
                )
        return None

    def _judge_weights(self, step: int, both: UpdatePair) -> Parting | None:
        pairs, last = both.pairs, self._last_full
        if both.a.ranks == both.b.ranks == 1 and (found := parameters.other_shape(pairs)):
            return found
        limit = 1e-5 if last is None else limit_of(self.noise)
        if found := parameters.replicas_differ(pairs, "weights", "value", limit):
            if len(pairs) == max(len(both.a.parameters), len(both.b.parameters)):
                return found
            cause = "Its ranks hold different weights under this name, as pipeline stages or experts may."
            return attrs.evolve(
                found, cause=f"{cause} They cannot be paired with the other run's.", verdict="unknown"
            )
        if last is not None and step - last > 1:
            found = self._drift.over_gap(last, step, both, self.noise)
            self.noise = max(self.noise, self._drift.updates / (step - last))
            return self.skips.over_gap(found)
        exact = sum(one.gaps["value"].is_exact for one in pairs if "value" in one.gaps)
        if last is None and step and 2 * exact < len(pairs) and (overall_of(pairs, "value") or 0) < 0.1:
            # Nothing is known of the earlier steps, in which rounding may have taken the weights apart.
            self.noise = self._drift.updates
            return None
        return parameters.check_weights(pairs, last is None, lambda one: both.measured_at("value", one))

    def _judge_gradients(self, step: int, both: UpdatePair) -> Parting | None:
        pairs, unit, typical = both.pairs, both.coarsest_unit(), both.sweeps.typical_noise()
        if typical is None:  # nothing shows how the noise has grown on its way through the model
            typical = max(3 * unit, 1e-4, 0.3 * self._drift.updates)
        noise = max(unit, typical, self.noise)
        self._note_data(both)
        if any(both.skips) or not (_has_gradients(both.a) and _has_gradients(both.b)):
            parameters.remember_values([] if has_later_values(both) else pairs)
            return _judge_without_gradients(step, both, noise)
        check = parameters.check_gradients(pairs, noise, both.noise_at)
        distance = overall_of(pairs, "grad") or 0.0
        self.limit = gradient_limit(max(noise, both.measured("grad", None)))
        check = clipping.before_clipping(both, check, self.limit)
        replicas = parameters.replicas_differ(pairs, "gradients", "grad", limit_of(unit))
        found = explaining.before_the_loss(step, both, bool(check.wrong or replicas), distance)
        if found := found or replicas or self._too_noisy(check, distance, self.limit):
            return found
        if check.parting is not None:
            return explaining.from_the_loss(both, check, noise)
        self.noise = distance
        self.unseen_clipping.add(both, noise)
        if not self._has_judged:
            self.notes += explaining.notes_on_conventions(both, noise)
        self._has_judged = True
        return self._judge_updates(both)

    def _note_data(self, both: UpdatePair) -> None:
        # Floats that only nearly agree may be the model's own, and drift with it.
        for place in both.sweeps.b.places("data"):
            gap, name = both.sweeps.forward[place].gap, both.b.nodes[place].address
            self._data[name] = self._data.get(name, True) and gap is not None and gap.is_exact

    def _too_noisy(self, check: GradientCheck, distance: float, limit: float) -> Parting | None:
        if check.excess >= 2:
            return None
        if limit > MOST_LIMIT and distance > MOST_LIMIT / 6:
            cause = (
                f"Their gradients are {figure(distance)} apart, and rounding could explain {figure(limit)}."
            )
            return Parting(phase="gradients", cause=cause, distance=distance, limit=limit, verdict="drifted")
        if check.parting is not None and self._drift.updates:
            cause = (
                f"{check.parting.cause} That is only a little more than rounding explains, and the weights "
                "have drifted by now. To measure the noise, record the reference twice, and pass --noise."
            )
            return attrs.evolve(check.parting, cause=cause, verdict="unknown")
        return None

    def _judge_updates(self, both: UpdatePair) -> Parting | None:
        pairs = both.pairs
        parameters.remember(pairs)
        found = parameters.replicas_differ(pairs, "update", "update", 1e-3)
        found = found or updates.check_updates(pairs, lambda one: both.measured_at("update", one))
        for one in (one for one in pairs if "update" in one.gaps and one.gaps["update"].norm):
            self._harmless.update(name for name in updates.OPTIONS if updates.differing_options(one, [name]))
            self._harmless.update(["state_step"] if updates.state_words(one) else ())
        self._harmless.discard("lr")
        return found


def _has_gradients(update: Update) -> bool:
    return any("grad" in one.tensors for one in update.parameters)


def _judge_without_gradients(step: int, both: UpdatePair, noise: float) -> Parting | None:
    is_apart = both.loss_differs(limit_of(noise))
    if found := explaining.before_the_loss(step, both, is_apart, math.inf if is_apart else 0.0):
        return found
    if any(both.skips) or _has_gradients(both.a) == _has_gradients(both.b):
        return None
    run = "candidate" if _has_gradients(both.a) else "reference"
    cause = f"No torch.optim optimizer gets the gradients of the {run}'s model, so they cannot be compared."
    return Parting(phase="update", cause=cause, verdict="unknown")
