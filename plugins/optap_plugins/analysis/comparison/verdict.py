"""Draw the conclusions of a comparison: judge the real runs, explain them, and test the explanation."""

import math
from functools import partial

import attrs

from optap_plugins.analysis.comparison import precision, quantized
from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.backward import backward_suspects, own_error_of_fused_layers
from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.downcasts import declared_dtype, stray_downcasts
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.gradient_origins import GradientOrigins, may_break_ties
from optap_plugins.analysis.comparison.checks.judging import Judgement, floor_of
from optap_plugins.analysis.comparison.checks.quantized_review import UNREAD
from optap_plugins.analysis.comparison.checks.replay_builder import randomness_of
from optap_plugins.analysis.comparison.checks.suspects import Suspect, find_suspects, suspect_of_passed
from optap_plugins.analysis.comparison.checks.undone import mark_undone
from optap_plugins.analysis.comparison.culprit import Attempt, CulpritSearch
from optap_plugins.analysis.comparison.distance import is_lost
from optap_plugins.analysis.comparison.experiments.choices import imposing
from optap_plugins.analysis.comparison.experiments.noise import Noise
from optap_plugins.analysis.comparison.experiments.repair import Repairer, reads_uninitialised
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item, Scorer, largest
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, coarsest, is_narrow

_MANY_FLIPS = 16  # fewer are too much a matter of chance to be set against the noise
_CLEARLY = 4.0  # times the limit of the noise: an error that needs no suspect to be believed


class Verdict:
    """The conclusions of one `Case`. `assemble` turns them into rows and sentences."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.suspects: list[Suspect] = []
        """In the order of the run."""
        self.attempt: Attempt | None = None
        """The repair that confirms the culprit, or else the one that was tried for the first suspect."""
        self.harmless: list[Suspect] = []
        """Differences that do not reach the results."""
        self.accepted: list[Suspect] = []
        """Differences that the user's selectors or tolerance pass over."""
        self.unread: list[Suspect] = []
        """Differences at quantized layers whose format is not known."""
        self.hidden = False
        self.unknown: str | None = None
        self.notes: list[str] = []

        reference, candidate = case.reference, case.candidate
        self._declared = coarsest(map(declared_dtype, (reference, candidate)))
        self._scorer = Scorer(reference, reference.tapped, case.outputs, case.parameters)
        self.errors = self._scorer.of_tape(candidate, candidate.tapped)
        """Those of the tapped runs, with the same choices on both sides and without accepted differences."""
        self._tapped_errors, self._set_aside = self.errors, 0
        self._noise = self._new_noise(self._scorer, aligned=True)
        natural = case.ours.tape
        self._real_scorer = Scorer(natural, _untapped(natural), case.outputs, case.parameters)
        is_real = reference is natural and natural.is_faithful and candidate.is_faithful
        self.real_errors = (
            self.errors if is_real else self._real_scorer.of_tape(candidate, _untapped(candidate))
        )
        """Those of the untapped runs."""
        self.repairer = None
        if case.theirs.runner is not None:
            announce = partial(case.settings.bars.stage, "Trying a repair", None)
            self.repairer = Repairer(
                case.theirs.runner, candidate, case.checks, case.settings.memory_mb, announce
            )

    def conclude(self) -> None:
        if self.case.settings.strict:
            self._find_first_bit()
        else:
            self._explain()
            self._set_formats_aside()
            self._judge_untapped()
        self._check_uninitialised()
        both = self.case.reference.tapped.outputs.keys() & self.case.candidate.tapped.outputs.keys()
        if not any(item.kind == "result" for item in self.errors) or both - self.case.outputs.keys():
            self.unknown = NO_RESULTS

    def _new_noise(self, scorer: Scorer, *, aligned: bool) -> Noise:
        case = self.case
        assert case.ours.runner is not None
        hooks = imposing(case.choices, on_reference=True) if aligned else []
        announce = partial(case.settings.bars.stage, "Measuring the rounding noise", None)
        return Noise(
            case.ours.runner, scorer, case.checks, self._declared, hooks, case.settings.memory_mb, announce
        )

    def _search(self, items: list[Item]) -> CulpritSearch | None:
        if self.repairer is None:
            return None
        hooks = imposing(self.case.choices, on_reference=False)
        return CulpritSearch(self.repairer, self._scorer, self._noise, hooks, self.errors, items)

    def _take(self, suspects: list[Suspect]) -> list[Suspect]:
        """Those that may be blamed. The others are `accepted`."""
        settings = self.case.settings
        taken: list[Suspect] = []
        for suspect in suspects:
            own = suspect.judgement.own
            is_tolerated = settings.tolerance and own is not None and own.rel_l2 <= settings.tolerance
            (self.accepted if is_tolerated or not settings.selects(suspect.call) else taken).append(suspect)
        return taken

    def _clear(self, suspects: list[Suspect]) -> None:
        self.harmless += suspects
        self.suspects = [it for it in self.suspects if it not in set(suspects)]

    def _explain(self) -> None:
        """Find the suspects in the tapped runs, and among them the culprit."""
        case = self.case
        checks = [it for it in case.checks if it not in case.review.faults]
        found = find_suspects(checks, configured=case.theirs.configured, precision=case.theirs.precision)
        found += case.review.suspects()
        blamed = {it.call for it in found}
        found += [
            it
            for it in (*stray_downcasts(case.checks, self._declared), *self._reseeded())
            if it.call not in blamed
        ]
        order = {check: at for at, check in enumerate(case.checks)}
        self.suspects = self._take(sorted(found, key=lambda it: order.get(it.checks[0], 0)))
        if not case.settings.tolerance:
            self.unread = [it for it in self.suspects if it.cause.reason == UNREAD]
            self.suspects = [it for it in self.suspects if it.cause.reason != UNREAD]
            if self.unread:
                self.unknown = quantized.unread_sentence(self.unread)
                self._mark_undone(self.suspects, {check for it in self.unread for check in it.checks})
                self._clear([it for it in self.suspects if it.is_undone or it.is_unused])
                return

        backward = backward_suspects(
            case.backward, {c for it in found for c in it.checks}, configured=case.theirs.configured
        )
        backward = self._take(backward)
        self._set_accepted_aside()
        results = {item: error for item, error in self.errors.items() if item.kind == "result"}
        # If each call gives the bits of the reference's in those dtypes, so does the whole model.
        is_proven = not found and all(it.judgement.is_control for it in case.checks)
        is_proven &= all(map(math.isfinite, results.values())) and case.candidate.knows_inputs
        wrong = {} if is_proven else self._noise.exceeding(results)
        if any(check.judgement.failure for check in case.checks) and not (wrong and len(found) <= 1):
            self._mark_undone(found, set())
        if wrong:
            self._explain_results(wrong)
        else:
            self._clear_without_effect(results)
        if case.reference.has_gradients:
            self.suspects += backward
            if not wrong:
                self._explain_gradients()
        if not (wrong or self.suspects or self.accepted or self.hidden):
            self._explain_rounding()
        if not (is_proven or found or self.hidden):
            self._judge_choices()

    def _set_accepted_aside(self) -> None:
        """Go on with the errors that are left once the accepted differences are repaired, if they can be."""
        if self.accepted and self.repairer is not None:
            hooks, gradients = (
                imposing(self.case.choices, on_reference=False),
                self.case.reference.has_gradients,
            )
            if (
                errors := self.repairer.errors(self.accepted, self._scorer, hooks, gradients=gradients)
            ) is not None:
                self.errors, self._set_aside = errors, len(self.accepted)

    @property
    def _holds_accepted(self) -> bool:
        """Whether `errors` include those of an accepted difference, and so prove nothing."""
        return len(self.accepted) > self._set_aside

    def _judge_choices(self) -> None:
        """A fault that is too small for its check may still move many choices, all in one direction."""
        flipped = [it for it in self.case.choices if it.kind == "discrete" and it.error.mismatches]
        if sum(it.error.mismatches for it in flipped) < _MANY_FLIPS:
            return
        results = {item: error for item, error in self.real_errors.items() if item.kind == "result"}
        if self._new_noise(self._real_scorer, aligned=False).exceeding(results):
            self.hidden = True
            self.notes.append(
                f"{flipped[0].pair.candidate.address} chooses otherwise more often than rounding makes it. "
                "Compare what the two sides compute just before it, as in float32."
            )

    def _set_formats_aside(self) -> None:
        """The error of quantized layers may hide what a repair does, so try it again without that error."""
        known = [*quantized.explained_by_formats(self.case), *self.unread]
        if not (known and self.suspects) or (self.attempt is not None and self.attempt.removes):
            return
        is_forward = self.suspects[0].phase == "forward"
        search = self._search([item for item in self.errors if (item.kind == "result") == is_forward])
        attempt = search and search.attempt_apart(self.suspects, [*known, *self.accepted])
        if attempt and attempt.removes:
            self.attempt = attempt
            self.notes.append(
                "The repair was measured with the reference's weights in the other quantized layers."
            )
        elif attempt and self.unread and attempt.before <= max(map(self._noise.limit, attempt.items)):
            self._clear(self.suspects)  # without the quantized layers, the results are right

    def _reseeded(self) -> list[Suspect]:
        pair = self.case.reseeded
        check = next((it for it in self.case.checks if it.pair is pair and it.is_direct), None)
        if pair is None or check is None or check.judgement.failure:
            return []
        replay = attrs.evolve(check.replay, randomness=randomness_of(self.case.reference, pair.reference))
        cause = Cause("random", "It draws from another state of the generator, though both began alike.")
        return [Suspect(pair.candidate, cause, [attrs.evolve(check, replay=replay)], Judgement())]

    def _mark_undone(self, suspects: list[Suspect], known: set[Check]) -> None:
        case = self.case
        case.settings.bars.stage("Following the differences", None)
        results = {(case.reference.values[a].root, case.candidate.values[b].root) for a, b in case.results}
        mark_undone(case.checks, suspects, results, known)

    def _clear_without_effect(self, results: Errors) -> None:
        """The results are right but for rounding. A difference stays a suspect only if it is surely one."""
        error = largest(results, results)
        is_aligned_away = any(it.differs for it in self.case.choices)

        def is_harmless(suspect: Suspect) -> bool:
            own, explained = suspect.judgement.own, suspect.judgement.explained or 0.0
            if (
                suspect.is_undone
                or suspect.is_unused
                or suspect.is_rearrangement
                or not (error or is_aligned_away)
            ):
                return True
            if suspect.cause.reason == "precision" and self.case.candidate.knows_inputs:
                return True
            if (
                suspect.cause.reason in ("structure", "input")
                and own is not None
                and own.rel_l2 < 3 * explained
            ):
                return True
            # In 32 bits, a difference that leaves no trace in the results has not merely drowned in noise.
            is_large = own is None or own.rel_l2 > 1000 * max(error, floor_of(self._declared))
            return is_large and not is_narrow(self._declared) and not is_aligned_away

        self._clear(list(filter(is_harmless, self.suspects)))
        if self.suspects and (search := self._search(list(results))):
            self.attempt = search.attempt(self.suspects[:1], self.accepted)
            if self.attempt is not None and len(self.suspects) > 1 and self.attempt.harms:
                self._clear(self.suspects)  # the others have made up for it
                self.attempt = None
        if self.suspects and is_aligned_away and not (self.attempt and self.attempt.removes):
            self._confirm_with_own_choices()

    def _confirm_with_own_choices(self) -> None:
        """A fault may do its harm through the very choices that the reference was made to take."""
        if self.repairer is not None:
            items = [item for item in self.real_errors if item.kind == "result"]
            search = CulpritSearch(self.repairer, self._real_scorer, self._noise, [], self.real_errors, items)
            if (attempt := search.attempt(self.suspects[:1], self.accepted)) is not None and attempt.removes:
                self.attempt = attempt

    def _explain_results(self, wrong: Errors) -> None:
        """The results differ by more than rounding."""
        if not self.suspects and not self._holds_accepted:
            self.suspects = self._take(self._first_nonfinite())
        if not self.suspects:
            return self._explain_without_suspects(wrong)
        undone = [it for it in self.suspects if it.is_undone]
        rearranged = [it for it in self.suspects if it.is_rearrangement and not it.is_undone]
        likely = [it for it in self.suspects if not (it.is_undone or it.is_rearrangement)]
        if self._holds_accepted and not (likely or rearranged):
            return self._clear(undone)
        if search := self._search(list(wrong)):
            self.attempt = search.run([likely, rearranged, undone], self.accepted)
        attempt = self.attempt
        if attempt is None or not attempt.removes:
            self._clear(undone if likely or rearranged else [])
            if not (likely or rearranged) and max(wrong.values()) < _CLEARLY:
                self._clear(undone)
                self.attempt = None
                return self._explain_without_suspects(wrong)
            self.suspects = [*likely, *rearranged] or self.suspects
            return None
        others = [it for it in self.suspects if it not in attempt.suspects]
        if attempt.is_within_noise and any(not it.is_undone and it.judgement.failure for it in others):
            self._mark_undone(others, {check for it in attempt.suspects for check in it.checks})
        doubtful = ("structure", "input", "shape") if attempt.is_within_noise else ()
        return self._clear(
            [
                it
                for it in others
                if it.is_undone
                or (doubtful and (it.is_unused or it.is_rearrangement or it.cause.reason in doubtful))
            ]
        )

    def _first_nonfinite(self) -> list[Suspect]:
        """A NaN that reaches a result is never mere rounding, even if each call did right by its inputs."""
        if all(map(math.isfinite, self.errors.values())):
            return []
        for check in self.case.checks:
            if check.pair is not None and is_lost(check.error):
                detail = "It is the first to give NaN or infinity on one side only, as after an underflow."
                lossy = [it for it in self.case.checks if it.judgement.own and it.judgement.own.rel_l2 > 0.1]
                return [
                    Suspect(
                        check.pair.candidate, Cause("nonfinite", detail), [check, *lossy], check.judgement
                    )
                ]
        return []

    def _explain_without_suspects(self, wrong: Errors) -> None:
        """Every check may have passed narrowly, or the fault lies where none could be made."""
        case = self.case
        if self._holds_accepted:
            return
        unchecked = [it.judgement.unchecked for it in case.checks if it.judgement.unchecked]
        if any("random" in reason for reason in unchecked):
            self.unknown = RANDOM
            return
        others = [it for it in case.checks if not it.judgement.is_control and it.judgement.failure is None]
        ranked = sorted(others, key=lambda it: -abs(it.judgement.effect))[:2]
        ranked += [it for it in others if it.judgement.unchecked][:2]
        search = self._search(list(wrong))
        for check in ranked:
            suspect = suspect_of_passed(check)
            if search is None or suspect is None or not case.settings.selects(suspect.call):
                continue
            if (attempt := search.attempt([suspect], self.accepted)) is not None and attempt.removes:
                self.suspects, self.attempt = [suspect], attempt
                return
        failed = any(
            it.judgement.failure
            for it in case.checks
            if not any(it in other.checks for other in (*self.harmless, *self.accepted))
        )
        if failed:
            self.notes.append(
                "The candidate returns another tensor than the reference does, or a hook or a custom "
                "kernel changes its result after the last operator."
            )
        if self._noise.failure and not failed:
            self.unknown = no_noise(self._noise)
        else:
            self.hidden = failed or bool(unchecked) or max(wrong.values()) > _CLEARLY

    def _explain_gradients(self) -> None:
        gradients = {item: error for item, error in self.errors.items() if item.kind == "gradient"}
        if gradients and not any(gradients.values()):
            self._clear([it for it in self.suspects if it.phase == "backward"])
        if self._holds_accepted and not self.suspects:
            return
        search = self._search(list(gradients))
        least = 3 * own_error_of_fused_layers(self.case.backward)
        if not (
            wrong := self._noise.exceeding({item: it for item, it in gradients.items() if not it <= least})
        ):
            # A backward kernel whose error the gradients do not show has only rounded in another order.
            self._clear(
                [it for it in self.suspects if it.cause.reason == "kernel" and it.phase == "backward"]
            )
            if search and gradients and self.suspects and self.attempt is None:
                self.attempt = search.attempt(self.suspects[:1], self.accepted)
            return
        names = {
            name
            for it in self.case.parameters
            if Item("gradient", it.name) in wrong
            for name in (*it.ours, *it.theirs)
        }
        origins = GradientOrigins(self.case.checks, self.case.builder).suspects(names)
        origins = list(filter(None, map(self._take, origins)))
        if origins and is_narrow(self._declared) and may_break_ties(origins[0][0]):
            self.unknown = (
                f"After {origins[0][0].call.address}, the two sides choose with different operators, which may "
                "break ties differently, so the gradients cannot be judged. Compare them in float32."
            )
            return
        known = self.suspects
        search = self._search(list(wrong))
        attempt = search.run([known], self.accepted) if search and known else None
        for group in origins if search and not (attempt and attempt.removes) else ():
            assert search is not None
            for suspects in [group[:1], group][: len(group)]:
                if (found := search.attempt(suspects, self.accepted)) is not None and found.removes:
                    self.suspects, self.attempt = [*known, *(it for it in suspects)], found
                    return
                attempt = attempt or (found if not known else None)
        self.attempt = attempt
        if known:
            return
        if max(wrong.values()) > (_CLEARLY if self.repairer else 1.0) and not self._holds_accepted:
            self.suspects = origins[0][:1] if origins else []
            self.hidden = not origins
        if not self.suspects:
            self.attempt = None

    def _explain_rounding(self) -> None:
        """Nothing but rounding sets the results apart, and yet that may ruin them."""
        if not (harmed := precision.harmed_results(self.case, self.errors)):
            return
        if quantized.share_of_formats(self.case) > 0.5:
            self.notes.append(
                f"The formats make most of the results' error of {largest(self.errors, harmed):.2g}. "
                "If that is too much, keep the layers with the largest shares in a wider one."
            )
            return
        suspects, share = precision.rounding_suspects(self.case)
        suspects = [it for it in suspects if self.case.settings.selects(it.call)]
        error = largest(self.errors, harmed)
        if error <= self.case.settings.tolerance:
            return
        if suspects and (precision.is_most(share) or error > precision.RUINOUS):
            self._confirm_rounding(suspects, share, harmed)
        if not self.suspects and error > precision.RUINOUS:
            self.hidden = True
            self.notes.append(
                "Each operator does right by its dtype, and yet rounding, in them or of the example, ruins "
                "the results. Keep those with the largest shares in a wider dtype, as `optap tune` does."
            )

    def _confirm_rounding(self, suspects: list[Suspect], share: float, harmed: list[Item]) -> None:
        """Blame the one with the largest share, or else all, if more precision there is enough."""
        search, attempt = self._search(harmed), None
        largest_share = max(suspects, key=lambda it: abs(it.judgement.effect))
        for chosen in ([largest_share], suspects)[: len(suspects)]:
            attempt = search.attempt(chosen) if search else None
            if attempt is not None and attempt.before >= precision.FALL * attempt.after:
                self.suspects, self.attempt = (
                    chosen,
                    attrs.evolve(attempt, is_within_noise=True, was_wrong=True),
                )
                return
        if attempt is None and share >= 1 - precision.FALL**-2:
            self.suspects = suspects

    def _judge_untapped(self) -> None:
        """If tapping has changed a run, the rows describe another computation than users get."""
        case, natural = self.case, self.case.ours.tape
        if natural.is_faithful and case.candidate.is_faithful:
            return
        noise, tapped = self._noise, self._tapped_errors
        if case.reference is not natural:
            noise = self._new_noise(self._real_scorer, aligned=False)
            tapped = Scorer(natural, natural.tapped, case.outputs, case.parameters).of_tape(
                case.candidate, case.candidate.tapped
            )
        real = self.real_errors
        # What the tapped runs show has been explained. The rest has to be noise.
        worse = noise.exceeding(
            {item: error for item, error in real.items() if not error <= 2 * tapped.get(item, 0.0)}
        )
        worse = {item: it for item, it in worse.items() if not real[item] <= case.settings.tolerance}
        is_random = any(call.is_random for tape in (natural, case.candidate) for call in tape.calls)
        is_better = (
            bool(self.suspects)
            and largest(tapped, real) > 10 * largest(real, real)
            and not noise.exceeding(real)
        )
        if worse and (is_random or noise.failure):
            self.unknown = RANDOM if is_random else no_noise(noise)
        elif worse or is_better:
            items = list(worse or real)
            what = "results" if any(item.kind == "result" for item in items) else "gradients"
            self.notes.append(
                f"The error of the {what} is {largest(real, items):.1e} in an ordinary run, and "
                f"{largest(tapped, items):.1e} when the operators are exposed. That turns off fusion, "
                "compilation and fast paths, so the rows describe another computation"
                f"{': look for the fault in those' if worse else ''}."
            )
            self.hidden |= bool(worse)
            if is_better:
                self._clear(self.suspects)
                self.attempt = None

    def _check_uninitialised(self) -> None:
        """The tapped runs had zeros in new memory, and the untapped ones whatever happened to be there."""
        ours, theirs = self.case.ours, self.case.theirs
        if theirs.runner is None or (call := reads_uninitialised(theirs.runner, theirs.tape)) is None:
            return
        if ours.runner is not None and reads_uninitialised(ours.runner, ours.tape) is not None:
            self.notes.append(f"Both models read memory that they have not filled, as from {call.address}.")
            return
        cause = Cause("uninitialised", "The results depend on what happened to be in this new memory.")
        self.suspects += self._take([Suspect(call, cause, [], Judgement())])

    def _find_first_bit(self) -> None:
        """In strict mode, any difference is a fault, and the first is the culprit."""
        if not any(self.real_errors.values()):
            return
        forward = [(it, it.error, it.judgement, "forward") for it in self.case.checks]
        backward = [(it.forward, it.error, it.judgement, "backward") for it in self.case.backward]
        for check, error, judgement, phase in (*forward, *backward):
            if error is not None and not (error.max_abs or error.mismatches):
                continue
            if (suspect := suspect_of_passed(check)) and self.case.settings.selects(suspect.call):
                cause = Cause(
                    "bits", "It is the first whose results are not those of the reference, bit for bit."
                )
                self.suspects = [attrs.evolve(suspect, cause=cause, judgement=judgement, phase=phase)]  # type: ignore[arg-type]
                return
        self.hidden = True


NO_RESULTS = (
    "The results were not judged, or not all: they are no plain tensors or numbers that correspond. "
    "Pass run_reference and run_candidate that return the tensors to compare."
)
RANDOM = (
    "The two runs draw other random numbers, so their results cannot be compared. "
    "Call eval() on both models, or set their dropout to 0."
)


def no_noise(noise: Noise) -> str:
    return f"The rounding noise could not be measured ({noise.failure}), so the results were not judged."


def _untapped(tape: Tape) -> Results:
    return tape.untapped or tape.tapped
