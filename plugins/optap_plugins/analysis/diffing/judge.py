"""Judge two runs update by update, in the order of the phases, and keep track of their noise."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import attrs

from optap_plugins.analysis.diffing import blame, parameters, updates
from optap_plugins.analysis.diffing.exact import first_unequal
from optap_plugins.analysis.diffing.gaps import MOST_LIMIT, limit_of
from optap_plugins.analysis.diffing.parameters import GradientCheck, History, overall_of
from optap_plugins.analysis.diffing.parting import Parting, times
from optap_plugins.analysis.diffing.sweeps import is_scalar
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Update
from optap_plugins.wording import figure, listed

_TIGHT = 1e-4  # gradients that are this close have come from the same computation


@attrs.define
class Judge:
    """Is given the updates of two runs in order. It remembers how far rounding has taken them apart."""

    exact: bool = False
    notes: dict[str, None] = attrs.Factory(dict)
    histories: dict[Hashable, History] = attrs.Factory(lambda: defaultdict(History))
    noise: float = 0.0
    """The distance of the latest gradients."""
    limit: float | None = None
    """For the latest gradients."""
    is_lost: bool = False
    """The runs have drifted apart, so only what is exact can still be compared."""
    _last_full: int | None = None
    _drift: float = 0.0  # of the weights, over the size of one update
    _harmless: set[str] = attrs.Factory(set)  # the names of data that has differed to no effect

    def measure(self, a: Update, b: Update, measured: Mapping[Hashable, float]) -> UpdatePair:
        return UpdatePair(a, b, self.histories, self.noise, measured)

    def judge(self, step: int, both: UpdatePair) -> Parting | None:
        self.limit = None
        if self.exact:
            return self._judge_exactly(step, both)
        if self.is_lost or not both.is_full:
            return self._judge_lightly(step, both)
        found = self._judge_weights(step, both) or self._judge_gradients(step, both)
        self._last_full = step
        return found

    def _judge_exactly(self, step: int, both: UpdatePair) -> Parting | None:
        pairs = (
            both.pairs if both.is_full else [one for one in both.pairs if one.ours.name == one.theirs.name]
        )
        if not both.is_full:
            pairs = [
                attrs.evolve(one, ours=_only_value(one.ours), theirs=_only_value(one.theirs)) for one in pairs
            ]
        found, last = first_unequal(both.sweeps, pairs), self._last_full
        self._last_full = step if both.is_full else last
        if found is None and not both.is_full and both.a.loss != both.b.loss and both.a.ranks == both.b.ranks:
            found = Parting(phase="forward", cause="The loss is not bitwise equal.")
        if (
            found is not None
            and found.phase != "data"
            and step
            and (last not in (step - 1, step) or not both.is_full)
        ):
            first = 0 if last is None else last + 1
            cause = (
                f"{found.cause} Steps {first} to {step} are not all recorded in full: it began in "
                "one of them."
            )
            return attrs.evolve(found, cause=cause, remedy=f"--full {first}:{step}")
        return found

    def _judge_lightly(self, step: int, both: UpdatePair) -> Parting | None:
        """The data and the optimizer's options are exact, so no noise hides a difference in them."""
        for place, parting in blame.data_partings(both.sweeps, step):
            reading = both.sweeps.forward[place]
            # Floats may be the model's own, and have drifted with it.
            is_certain = "float" not in both.b.nodes[place].dtype or (
                not self.is_lost and reading.gap and reading.gap.size > 0.3
            )
            if is_certain and both.b.nodes[place].address not in self._harmless:
                return parting
        for one in both.pairs:
            words = [*updates.differing_options(one, ["lr"]), updates.state_words(one)]
            if any(words) and "update" not in self._harmless:
                return one.parting(
                    "update", f"The update differs: {'; '.join(filter(None, words))}.", "update"
                )
        return None

    def _judge_weights(self, step: int, both: UpdatePair) -> Parting | None:
        pairs, last = both.pairs, self._last_full
        if both.a.ranks == both.b.ranks == 1 and (found := parameters.other_shape(pairs)):
            return found
        if found := parameters.replicas_differ(
            pairs, "weights", "value", 1e-5 if last is None else limit_of(self.noise)
        ):
            return found
        values = [one.gaps["value"] for one in pairs if "value" in one.gaps]
        update = math.hypot(*(one.gaps["update"].norm for one in pairs if "update" in one.gaps))
        before, self._drift = self._drift, math.hypot(*(gap.error for gap in values)) / (update or math.inf)
        is_new = not any(one.history.gradient or one.history.allowance for one in pairs) and last is None
        is_slight = (
            2 * sum(gap.is_exact for gap in values) < len(values) and (overall_of(pairs, "value") or 0) < 0.1
        )
        if last is None and step and is_slight:
            # Nothing is known of the earlier steps, in which rounding may have taken the weights apart.
            self.noise = self._drift
            return None
        if last is None or step - last <= 1:
            return parameters.check_weights(pairs, is_new, lambda one: both.measured_at("value", one))
        noise = max((one.history.gradient for one in pairs), default=0.0) and self.noise
        expected = (step - last) * max(
            limit_of(limit_of(noise)) * bool(noise), 4 * both.measured("update", None), 1e-3
        )
        if self._drift > 3 * before + expected:
            worst = max(
                (one for one in pairs if "value" in one.gaps), key=lambda one: one.gaps["value"].error
            )
            cause = (
                f"The runs agree in step {last}, and by step {step} their weights are "
                f"{figure(self._drift)} updates "
                "apart. That is fast for rounding. The steps between are not recorded in full."
            )
            verdict = "unknown" if noise else "differs"
            return attrs.evolve(
                worst.parting("weights", cause, "value"), verdict=verdict, remedy=f"--full {last}:{step}"
            )  # type: ignore[arg-type]
        self.noise = max(self.noise, self._drift / (step - last))
        return None

    def _judge_gradients(self, step: int, both: UpdatePair) -> Parting | None:
        sweeps, pairs = both.sweeps, both.pairs
        stepped = [any("grad" in one.tensors for one in update.parameters) for update in (both.a, both.b)]
        unit, typical = both.coarsest_unit(), sweeps.typical_noise()
        if typical is None:  # nothing shows how the noise has grown on its way through the model
            typical = max(3 * unit, 1e-4, 0.3 * self._drift)
        noise = max(unit, typical, self.noise)
        if not all(stepped):
            return self._judge_without_gradients(step, both, stepped, noise)
        local: dict[object, float] = defaultdict(float)
        for place in sweeps.b.calls:
            for parameter in sweeps.b.parameters_of(place):
                if (reading := sweeps.backward[place]).gap is not None and not reading.is_shadowed:
                    local[parameter] = max(local[parameter], reading.gap.distance)
        check = parameters.check_gradients(
            pairs, noise, lambda one: max(local[one.theirs], both.measured_at("grad", one))
        )
        distance = overall_of(pairs, "grad") or 0.0
        self.limit = limit_of(max(noise, both.measured("grad", None)))
        replicas = parameters.replicas_differ(pairs, "gradients", "grad", limit_of(unit))
        if found := self._before_the_loss(step, both, bool(check.wrong or replicas), distance):
            return found
        if replicas is not None:
            return replicas
        is_unsure = bool(self._drift) and check.excess < 2
        if (self.limit > MOST_LIMIT and check.excess < 2) or (check.wrong and is_unsure):
            cause = f"Rounding alone has taken their gradients {figure(distance)} apart."
            return Parting(
                phase="gradients", cause=cause, distance=distance, limit=self.limit, verdict="drifted"
            )
        if check.parting is not None:
            return self._explain(both, check, noise)
        self.noise = distance
        self._note_conventions(both, noise)
        parameters.remember(pairs)
        found = parameters.replicas_differ(pairs, "update", "update", 1e-3)
        found = found or updates.check_updates(pairs, lambda one: both.measured_at("update", one))
        if found is None and any(updates.state_words(one) for one in pairs):
            self._harmless.add("update")
        return found

    def _judge_without_gradients(
        self, step: int, both: UpdatePair, stepped: list[bool], noise: float
    ) -> Parting | None:
        is_apart = both.loss_ratio is not None and all(
            abs(both.loss_ratio * by - 1) > limit_of(noise) for by in (1, both.shares)
        )
        if found := self._before_the_loss(step, both, is_apart, 0.0 if not is_apart else 1.0):
            return found
        if not any(stepped):
            return None
        run, idle = ("reference", both.a) if stepped[1] else ("candidate", both.b)
        if idle.loss_scale is not None:
            cause = (
                f"The {run}'s loss scaler skips this update, and the other run makes it. That need "
                "not be a fault."
            )
            return Parting(phase="update", cause=cause, verdict="unknown")
        cause = (
            f"No torch.optim optimizer is given gradients of the {run}'s parameters here, so they "
            "cannot be compared."
        )
        return Parting(phase="update", cause=cause, verdict="unknown")

    def _before_the_loss(
        self, step: int, both: UpdatePair, is_wrong: bool, distance: float
    ) -> Parting | None:
        """The data or an operator. Unless the gradients are wrong, it takes a difference beyond doubt."""
        sweeps = both.sweeps
        for place, parting in blame.data_partings(sweeps, step):
            ours, theirs = sweeps.sketches(place)[0]
            node, partner = sweeps.b.nodes[place], sweeps.partner(place)
            is_alike = (
                partner
                and partner.address == node.address
                and ours.count == theirs.count
                and ours.shape == theirs.shape
            )
            readers = [sweeps.forward[at].gap for at in sweeps.computing_readers(place)]
            is_undone = bool(readers) and all(gap is not None and gap.size < _TIGHT for gap in readers)
            if not is_undone and (is_wrong or (is_alike and distance > _TIGHT)):
                return parting
            self._harmless.add(node.address)
        drawn = blame.other_draws(sweeps) if distance > _TIGHT else None
        compared = [one for one in sweeps.backward if one.gap is not None]
        # If each result's gradient is right, the cause of a wrong parameter's lies later.
        is_later = len(compared) > 2 and not any(one.exceeds for one in compared)
        for place, reading in enumerate(sweeps.forward[:drawn]):
            if reading.is_suspect and reading.gap is not None and sweeps.b.nodes[place].origin != "data":
                if is_wrong and not is_later and sweeps.reaches_the_loss(place):
                    return blame.forward_parting(sweeps, place)
                if sweeps.is_beyond_doubt(place, distance):
                    return blame.forward_parting(sweeps, place)
        if drawn is not None:
            return blame.draws_parting(sweeps, drawn)
        has_drawn = [update.draws or any(node.draws for node in update.nodes) for update in (both.a, both.b)]
        is_unlike = both.a.draws != both.b.draws or both.a.backwards != both.b.backwards
        if all(has_drawn) and (both.a.draws or both.b.draws) and is_unlike and distance > _TIGHT:
            return blame.draws_parting(sweeps, None)
        return None

    def _explain(self, both: UpdatePair, check: GradientCheck, noise: float) -> Parting:
        assert check.parting is not None
        sweeps = both.sweeps
        found = both.explain_with_loss(limit_of(noise) / 3, check.factor)
        found = found or blame.backward_parting(sweeps, {one.theirs for one in check.wrong})
        if found is not None:
            if (
                not any(
                    one.gap
                    for at, one in enumerate(sweeps.forward)
                    if sweeps.computes(at) and not is_scalar(sweeps.b.nodes[at])
                )
                or sweeps.is_padded
            ):
                why = "they are padded differently" if sweeps.is_padded else "they are not recorded"
                return attrs.evolve(
                    found,
                    cause=(
                        f"{found.cause} It may begin earlier: the operators' results cannot be "
                        f"compared, as {why}."
                    ),
                )
            return found
        cause = check.parting.cause
        if not any(one.gap for one in sweeps.backward):
            cause += " It may begin earlier: the operators' gradients are not there to compare."
        elif check.factor is not None:
            cause += " Those of the operators' results agree, so look at what scales them later: "
            is_share = both.shares != 1 and any(
                abs(check.factor * by - 1) < 0.02 for by in (both.shares, 1 / both.shares)
            )
            cause += (
                "whether the ranks' are summed or averaged."
                if is_share
                else "clipping, unscaling, or averaging over ranks."
            )
        elif cause.startswith("Its gradient") and "tied" not in cause:
            cause += (
                " Those of the operators' results agree, so look at how it is accumulated, zeroed, "
                "reduced or clipped."
            )
        return attrs.evolve(check.parting, cause=cause)

    def _note_conventions(self, both: UpdatePair, noise: float) -> None:
        if self._last_full is not None:
            return
        ratio = both.loss_ratio
        if ratio is not None and all(
            abs(ratio * by - 1) > max(limit_of(noise), 0.01) for by in (1, both.shares)
        ):
            self.notes[
                f"The loss that is differentiated is {times(ratio)} times as large, but the gradients agree."
            ] = None
        if both.sweeps.is_padded:
            self.notes[
                "The data is the same but for its padding, so the operators' results are not compared."
            ] = None
        self.notes.update(dict.fromkeys(list(blame.option_notes(both.sweeps))[:3]))
        if by_norm := [
            one.theirs.name for one in both.pairs if "grad" in one.gaps and one.gaps["grad"].by_norm
        ]:
            self.notes[
                f"Only the norms of {listed(by_norm, 2)} are compared, since the runs lay them "
                "out differently."
            ] = None


def _only_value(parameter: object) -> object:
    tensors = {name: one for name, one in parameter.tensors.items() if name == "value"}
    return attrs.evolve(parameter, tensors=tensors)
