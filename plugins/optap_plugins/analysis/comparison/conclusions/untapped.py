"""Conclusions about faults that tapping hides."""

from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.checks.judging import Judgement
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.experiments.repair import reads_uninitialised
from optap_plugins.analysis.comparison.experiments.scores import Scorer, largest
from optap_plugins.analysis.comparison.verdict import RANDOM, Verdict, no_noise


def judge_untapped(verdict: Verdict) -> None:
    """If tapping has changed a run, the rows describe another computation than users get."""
    case, natural = verdict.case, verdict.case.ours.tape
    if natural.is_faithful and case.candidate.is_faithful:
        return
    noise, tapped = verdict.noise, verdict.tapped_errors
    if case.reference is not natural:
        noise = verdict.new_noise(verdict.real_scorer, aligned=False)
        tapped = Scorer(natural, natural.tapped, case.outputs, case.parameters).of_tape(
            case.candidate, case.candidate.tapped
        )
    real = verdict.real_errors
    # What the tapped runs show has been explained. The rest has to be noise.
    worse = noise.exceeding(
        {item: error for item, error in real.items() if not error <= 2 * tapped.get(item, 0.0)}
    )
    worse = {item: it for item, it in worse.items() if not real[item] <= case.settings.tolerance}
    is_random = any(call.is_random for tape in (natural, case.candidate) for call in tape.calls)
    is_better = (
        bool(verdict.suspects)
        and largest(tapped, real) > 10 * largest(real, real)
        and not noise.exceeding(real)
    )
    if worse and (is_random or noise.failure):
        verdict.unknown = RANDOM if is_random else no_noise(noise)
    elif worse or is_better:
        items = list(worse or real)
        what = "results" if any(item.kind == "result" for item in items) else "gradients"
        verdict.notes.append(
            f"The error of the {what} is {largest(real, items):.1e} in an ordinary run, and "
            f"{largest(tapped, items):.1e} when the operators are exposed. That turns off fusion, "
            "compilation and fast paths, so the rows describe another computation"
            f"{': look for the fault in those' if worse else ''}."
        )
        verdict.hidden |= bool(worse)
        if is_better:
            verdict.clear(verdict.suspects)
            verdict.attempt = None


def check_uninitialised(verdict: Verdict) -> None:
    """The tapped runs had zeros in new memory, and the untapped ones whatever happened to be there."""
    ours, theirs = verdict.case.ours, verdict.case.theirs
    if theirs.runner is None or (call := reads_uninitialised(theirs.runner, theirs.tape)) is None:
        return
    if ours.runner is not None and reads_uninitialised(ours.runner, ours.tape) is not None:
        verdict.notes.append(f"Both models read memory that they have not filled, as from {call.address}.")
        return
    cause = Cause("uninitialised", "The results depend on what happened to be in this new memory.")
    verdict.suspects += verdict.take([Suspect(call, cause, [], Judgement())])
