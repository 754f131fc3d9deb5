"""Conclusions about the results: which suspects harm them, and which one is the culprit."""

import math

from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.checks.suspects import Suspect, suspect_of_passed
from optap_plugins.analysis.comparison.culprit import CulpritSearch
from optap_plugins.analysis.comparison.distance import is_lost
from optap_plugins.analysis.comparison.experiments.scores import Errors, largest
from optap_plugins.analysis.comparison.runs.tape import is_narrow
from optap_plugins.analysis.comparison.verdict import CLEARLY, RANDOM, Verdict, no_noise

_MANY_FLIPS = 16  # fewer are too much a matter of chance to be set against the noise


def explain_results(verdict: Verdict, wrong: Errors) -> None:
    """The results differ by more than rounding."""
    if not verdict.suspects and not verdict.holds_accepted:
        verdict.suspects = verdict.take(_first_nonfinite(verdict))
    if not verdict.suspects:
        return _explain_without_suspects(verdict, wrong)
    undone = [it for it in verdict.suspects if it.is_undone]
    rearranged = [it for it in verdict.suspects if it.is_rearrangement and not it.is_undone]
    likely = [it for it in verdict.suspects if not (it.is_undone or it.is_rearrangement)]
    if verdict.holds_accepted and not (likely or rearranged):
        return verdict.clear(undone)
    if search := verdict.search(list(wrong)):
        verdict.attempt = search.run([likely, rearranged, undone], verdict.accepted)
    attempt = verdict.attempt
    if attempt is None or not attempt.removes:
        verdict.clear(undone if likely or rearranged else [])
        if not (likely or rearranged) and max(wrong.values()) < CLEARLY:
            verdict.clear(undone)
            verdict.attempt = None
            return _explain_without_suspects(verdict, wrong)
        verdict.suspects = [*likely, *rearranged] or verdict.suspects
        return None
    others = [it for it in verdict.suspects if it not in attempt.suspects]
    if attempt.is_within_noise and any(not it.is_undone and it.judgement.failure for it in others):
        verdict.mark_undone(others, {check for it in attempt.suspects for check in it.checks})
    doubtful = ("structure", "input", "shape") if attempt.is_within_noise else ()
    return verdict.clear(
        [
            it
            for it in others
            if it.is_undone
            or (doubtful and (it.is_unused or it.is_rearrangement or it.cause.reason in doubtful))
        ]
    )


def _first_nonfinite(verdict: Verdict) -> list[Suspect]:
    """A NaN that reaches a result is never mere rounding, even if each call did right by its inputs."""
    if all(map(math.isfinite, verdict.errors.values())):
        return []
    for check in verdict.case.checks:
        if check.pair is not None and is_lost(check.error):
            detail = "It is the first to give NaN or infinity on one side only, as after an underflow."
            lossy = [it for it in verdict.case.checks if it.judgement.own and it.judgement.own.rel_l2 > 0.1]
            return [
                Suspect(check.pair.candidate, Cause("nonfinite", detail), [check, *lossy], check.judgement)
            ]
    return []


def _explain_without_suspects(verdict: Verdict, wrong: Errors) -> None:
    """Every check may have passed narrowly, or the fault lies where none could be made."""
    case = verdict.case
    if verdict.holds_accepted:
        return
    unchecked = [it.judgement.unchecked for it in case.checks if it.judgement.unchecked]
    if any("random" in reason for reason in unchecked):
        verdict.unknown = RANDOM
        return
    others = [it for it in case.checks if not it.judgement.is_control and it.judgement.failure is None]
    ranked = sorted(others, key=lambda it: -abs(it.judgement.effect))[:2]
    ranked += [it for it in others if it.judgement.unchecked][:2]
    search = verdict.search(list(wrong))
    for check in ranked:
        suspect = suspect_of_passed(check)
        if search is None or suspect is None or not case.settings.selects(suspect.call):
            continue
        if (attempt := search.attempt([suspect], verdict.accepted)) is not None and attempt.removes:
            verdict.suspects, verdict.attempt = [suspect], attempt
            return
    failed = any(
        it.judgement.failure
        for it in case.checks
        if not any(it in other.checks for other in (*verdict.harmless, *verdict.accepted))
    )
    if failed:
        verdict.notes.append(
            "The candidate returns another tensor than the reference does, or a hook or a custom "
            "kernel changes its result after the last operator."
        )
    if verdict.noise.failure and not failed:
        verdict.unknown = no_noise(verdict.noise)
    else:
        verdict.hidden = failed or bool(unchecked) or max(wrong.values()) > CLEARLY


def clear_without_effect(verdict: Verdict, results: Errors) -> None:
    """The results are right but for rounding. A difference stays a suspect only if it is surely one."""
    error = largest(results, results)
    is_aligned_away = any(it.differs for it in verdict.case.choices)

    def is_harmless(suspect: Suspect) -> bool:
        own, explained = suspect.judgement.own, suspect.judgement.explained or 0.0
        if (
            suspect.is_undone
            or suspect.is_unused
            or suspect.is_rearrangement
            or not (error or is_aligned_away)
        ):
            return True
        if suspect.cause.reason == "precision" and verdict.case.candidate.knows_inputs:
            return True
        if suspect.cause.reason in ("structure", "input") and own is not None and own.rel_l2 < 3 * explained:
            return True
        # In 32 bits, a difference that leaves no trace in the results has not merely drowned in noise.
        is_large = own is None or own.rel_l2 > 1000 * max(error, floor_of(verdict.declared))
        return is_large and not is_narrow(verdict.declared) and not is_aligned_away

    verdict.clear(list(filter(is_harmless, verdict.suspects)))
    if verdict.suspects and (search := verdict.search(list(results))):
        verdict.attempt = search.attempt(verdict.suspects[:1], verdict.accepted)
        if verdict.attempt is not None and len(verdict.suspects) > 1 and verdict.attempt.harms:
            verdict.clear(verdict.suspects)  # the others have made up for it
            verdict.attempt = None
    if verdict.suspects and is_aligned_away and not (verdict.attempt and verdict.attempt.removes):
        _confirm_with_own_choices(verdict)


def _confirm_with_own_choices(verdict: Verdict) -> None:
    """A fault may do its harm through the very choices that the reference was made to take."""
    if verdict.repairer is not None:
        items = [item for item in verdict.real_errors if item.kind == "result"]
        search = CulpritSearch(
            verdict.repairer, verdict.real_scorer, verdict.noise, [], verdict.real_errors, items
        )
        if (
            attempt := search.attempt(verdict.suspects[:1], verdict.accepted)
        ) is not None and attempt.removes:
            verdict.attempt = attempt


def judge_choices(verdict: Verdict) -> None:
    """A fault that is too small for its check may still move many choices, all in one direction."""
    flipped = [it for it in verdict.case.choices if it.kind == "discrete" and it.error.mismatches]
    if sum(it.error.mismatches for it in flipped) < _MANY_FLIPS:
        return
    results = {item: error for item, error in verdict.real_errors.items() if item.kind == "result"}
    if verdict.new_noise(verdict.real_scorer, aligned=False).exceeding(results):
        verdict.hidden = True
        verdict.notes.append(
            f"{flipped[0].pair.candidate.address} chooses otherwise more often than rounding makes it. "
            "Compare what the two sides compute just before it, as in float32."
        )
