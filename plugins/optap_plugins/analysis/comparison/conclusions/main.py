"""The order in which conclusions are drawn: explain the tapped runs, and then judge the untapped ones."""

import math

import attrs

from optap_plugins.analysis.comparison import quantized
from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.backward import backward_suspects
from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.downcasts import stray_downcasts
from optap_plugins.analysis.comparison.checks.judging import Judgement
from optap_plugins.analysis.comparison.checks.quantized_review import UNREAD
from optap_plugins.analysis.comparison.checks.replay_builder import randomness_of
from optap_plugins.analysis.comparison.checks.suspects import Suspect, find_suspects
from optap_plugins.analysis.comparison.conclusions.gradients import explain_gradients
from optap_plugins.analysis.comparison.conclusions.nans import check_nans
from optap_plugins.analysis.comparison.conclusions.results import (
    clear_without_effect,
    explain_results,
    judge_choices,
)
from optap_plugins.analysis.comparison.conclusions.rounding import explain_rounding
from optap_plugins.analysis.comparison.conclusions.strict import find_first_bit
from optap_plugins.analysis.comparison.conclusions.untapped import check_uninitialised, judge_untapped
from optap_plugins.analysis.comparison.experiments.choices import imposing
from optap_plugins.analysis.comparison.verdict import NO_RESULTS, Verdict


def conclude(case: Case) -> Verdict:
    verdict = Verdict(case)
    if verdict.case.settings.strict:
        find_first_bit(verdict)
    else:
        _explain(verdict)
        _set_formats_aside(verdict)
        judge_untapped(verdict)
    check_uninitialised(verdict)
    both = verdict.case.reference.tapped.outputs.keys() & verdict.case.candidate.tapped.outputs.keys()
    if not any(item.kind == "result" for item in verdict.errors) or both - verdict.case.outputs.keys():
        verdict.unknown = NO_RESULTS
    else:
        check_nans(verdict)
    return verdict


def _explain(verdict: Verdict) -> None:
    """Find the suspects in the tapped runs, and among them the culprit."""
    case = verdict.case
    checks = [it for it in case.checks if it not in case.review.faults]
    found = find_suspects(checks, configured=case.theirs.configured, precision=case.theirs.precision)
    found += case.review.suspects()
    blamed = {it.call for it in found}
    strays = stray_downcasts(case.checks, verdict.declared)
    verdict.noise.has_stray_casts = bool(strays)
    found += [it for it in (*strays, *_reseeded(verdict)) if it.call not in blamed]
    order = {check: at for at, check in enumerate(case.checks)}
    verdict.suspects = verdict.take(sorted(found, key=lambda it: order.get(it.checks[0], 0)))
    if not case.settings.tolerance:
        verdict.unread = [it for it in verdict.suspects if it.cause.reason == UNREAD]
        verdict.suspects = [it for it in verdict.suspects if it.cause.reason != UNREAD]
        if verdict.unread:
            verdict.unknown = quantized.unread_sentence(verdict.unread)
            verdict.mark_undone(verdict.suspects, {check for it in verdict.unread for check in it.checks})
            verdict.clear([it for it in verdict.suspects if it.is_undone or it.is_unused])
            return

    backward = backward_suspects(
        case.backward, {c for it in found for c in it.checks}, configured=case.theirs.configured
    )
    backward = verdict.take(backward)
    _set_accepted_aside(verdict)
    results = {item: error for item, error in verdict.errors.items() if item.kind == "result"}
    # If each call gives the bits of the reference's in those dtypes, so does the whole model.
    is_proven = not found and all(it.judgement.is_control for it in case.checks)
    is_proven &= all(map(math.isfinite, results.values())) and case.candidate.knows_inputs
    wrong = {} if is_proven else verdict.noise.exceeding(results)
    if any(check.judgement.failure for check in case.checks) and not (wrong and len(found) <= 1):
        verdict.mark_undone(found, set())
    if wrong:
        explain_results(verdict, wrong)
    else:
        clear_without_effect(verdict, results)
    if case.reference.has_gradients:
        verdict.suspects += backward
        if not wrong:
            explain_gradients(verdict)
    if not (wrong or verdict.suspects or verdict.accepted or verdict.hidden):
        explain_rounding(verdict)
    if not (is_proven or found or verdict.hidden):
        judge_choices(verdict)


def _reseeded(verdict: Verdict) -> list[Suspect]:
    pair = verdict.case.reseeded
    check = next((it for it in verdict.case.checks if it.pair is pair and it.is_direct), None)
    if pair is None or check is None or check.judgement.failure:
        return []
    replay = attrs.evolve(check.replay, randomness=randomness_of(verdict.case.reference, pair.reference))
    cause = Cause("random", "It draws from another state of the generator, though both began alike.")
    return [Suspect(pair.candidate, cause, [attrs.evolve(check, replay=replay)], Judgement())]


def _set_accepted_aside(verdict: Verdict) -> None:
    """Go on with the errors that are left once the accepted differences are repaired, if they can be."""
    if verdict.accepted and verdict.repairer is not None:
        hooks, gradients = (
            imposing(verdict.case.choices, on_reference=False),
            verdict.case.reference.has_gradients,
        )
        if (
            errors := verdict.repairer.errors(verdict.accepted, verdict.scorer, hooks, gradients=gradients)
        ) is not None:
            verdict.errors, verdict.set_aside = errors, len(verdict.accepted)


def _set_formats_aside(verdict: Verdict) -> None:
    """The error of quantized layers may hide what a repair does, so try it again without that error."""
    known = [*quantized.explained_by_formats(verdict.case), *verdict.unread]
    if not (known and verdict.suspects) or (verdict.attempt is not None and verdict.attempt.removes):
        return
    is_forward = verdict.suspects[0].phase == "forward"
    search = verdict.search([item for item in verdict.errors if (item.kind == "result") == is_forward])
    attempt = search and search.attempt_apart(verdict.suspects, [*known, *verdict.accepted])
    if attempt and attempt.removes:
        verdict.attempt = attempt
        verdict.notes.append(
            "The repair was measured with the reference's weights in the other quantized layers."
        )
    elif attempt and verdict.unread and attempt.before <= max(map(verdict.noise.limit, attempt.items)):
        verdict.clear(verdict.suspects)  # without the quantized layers, the results are right
