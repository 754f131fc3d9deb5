"""Conclusions about results that nothing but rounding has harmed."""

import attrs

from optap_plugins.analysis.comparison import precision, quantized
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.experiments.scores import Item, largest
from optap_plugins.analysis.comparison.verdict import Verdict


def explain_rounding(verdict: Verdict) -> None:
    """Nothing but rounding sets the results apart, and yet that may ruin them."""
    if not (harmed := precision.harmed_results(verdict.case, verdict.errors)):
        return
    if quantized.share_of_formats(verdict.case) > 0.5:
        verdict.notes.append(
            f"The formats make most of the results' error of {largest(verdict.errors, harmed):.2g}. "
            "If that is too much, keep the layers with the largest shares in a wider one."
        )
        return
    suspects, share = precision.rounding_suspects(verdict.case)
    suspects = [it for it in suspects if verdict.case.settings.selects(it.call)]
    error = largest(verdict.errors, harmed)
    if error <= verdict.case.settings.tolerance:
        return
    if suspects and (precision.is_most(share) or error > precision.RUINOUS):
        _confirm_rounding(verdict, suspects, share, harmed)
    if not verdict.suspects and error > precision.RUINOUS:
        verdict.hidden = True
        verdict.notes.append(
            "Each operator does right by its dtype, and yet rounding, in them or of the example, ruins "
            "the results. Keep those with the largest shares in a wider dtype, as `optap tune` does."
        )


def _confirm_rounding(verdict: Verdict, suspects: list[Suspect], share: float, harmed: list[Item]) -> None:
    """Blame the one with the largest share, or else all, if more precision there is enough."""
    search, attempt = verdict.search(harmed), None
    largest_share = max(suspects, key=lambda it: abs(it.judgement.effect))
    for chosen in ([largest_share], suspects)[: len(suspects)]:
        attempt = search.attempt(chosen) if search else None
        if attempt is not None and attempt.before >= precision.FALL * attempt.after:
            verdict.suspects, verdict.attempt = (
                chosen,
                attrs.evolve(attempt, is_within_noise=True, was_wrong=True),
            )
            return
    if attempt is None and share >= 1 - precision.FALL**-2:
        verdict.suspects = suspects
