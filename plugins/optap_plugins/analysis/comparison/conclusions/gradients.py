"""Conclusions about the gradients, where the results are right."""

from optap_plugins.analysis.comparison.checks.backward import own_error_of_fused_layers
from optap_plugins.analysis.comparison.checks.gradient_origins import GradientOrigins, may_break_ties
from optap_plugins.analysis.comparison.experiments.scores import Item
from optap_plugins.analysis.comparison.runs.tape import is_narrow
from optap_plugins.analysis.comparison.verdict import CLEARLY, Verdict


def explain_gradients(verdict: Verdict) -> None:
    gradients = {item: error for item, error in verdict.errors.items() if item.kind == "gradient"}
    if gradients and not any(gradients.values()):
        verdict.clear([it for it in verdict.suspects if it.phase == "backward"])
    if verdict.holds_accepted and not verdict.suspects:
        return
    search = verdict.search(list(gradients))
    least = 3 * own_error_of_fused_layers(verdict.case.backward)
    if not (
        wrong := verdict.noise.exceeding({item: it for item, it in gradients.items() if not it <= least})
    ):
        # A backward kernel whose error the gradients do not show has only rounded in another order.
        verdict.clear(
            [it for it in verdict.suspects if it.cause.reason == "kernel" and it.phase == "backward"]
        )
        if search and gradients and verdict.suspects and verdict.attempt is None:
            verdict.attempt = search.attempt(verdict.suspects[:1], verdict.accepted)
        return
    names = {
        name
        for it in verdict.case.parameters
        if Item("gradient", it.name) in wrong
        for name in (*it.ours, *it.theirs)
    }
    origins = GradientOrigins(verdict.case.checks, verdict.case.builder).suspects(names)
    origins = list(filter(None, map(verdict.take, origins)))
    if origins and is_narrow(verdict.declared) and may_break_ties(origins[0][0]):
        verdict.unknown = (
            f"After {origins[0][0].call.address}, the two sides choose with different operators, which may "
            "break ties differently, so the gradients cannot be judged. Compare them in float32."
        )
        return
    known = verdict.suspects
    search = verdict.search(list(wrong))
    attempt = search.run([known], verdict.accepted) if search and known else None
    for group in origins if search and not (attempt and attempt.removes) else ():
        assert search is not None
        for suspects in [group[:1], group][: len(group)]:
            if (found := search.attempt(suspects, verdict.accepted)) is not None and found.removes:
                verdict.suspects, verdict.attempt = [*known, *(it for it in suspects)], found
                return
            attempt = attempt or (found if not known else None)
    verdict.attempt = attempt
    if known:
        return
    if all(map(verdict.noise.drowns, wrong)):
        verdict.attempt = None
        verdict.unknown = (
            f"In the reference, the gradient of {next(iter(wrong)).name} is mostly rounding noise, so it "
            "cannot be judged. Pass a loss that depends on it more, or compare in a wider dtype."
        )
        return
    if max(wrong.values()) > (CLEARLY if verdict.repairer else 1.0) and not verdict.holds_accepted:
        verdict.suspects = origins[0][:1] if origins else []
        verdict.hidden = not origins
    if not verdict.suspects:
        verdict.attempt = None
