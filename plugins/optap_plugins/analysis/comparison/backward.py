"""Judge the gradients of the paired calls, from the last call to the first."""

import math
from collections.abc import Callable, Iterator

import attrs

from optap_plugins.analysis.comparison.causes import Cause, cause_of
from optap_plugins.analysis.comparison.forward import JUMP, Finding, ForwardChecker
from optap_plugins.analysis.comparison.judging import Verdict, floor_of
from optap_plugins.analysis.comparison.tape import TapeCall


def check_backward(checker: ForwardChecker, tick: Callable[[], None]) -> Iterator[Finding]:
    """A call's own error is that of the gradients of its inputs, given the candidate's of its results."""
    reference, candidate = checker.reference, checker.candidate
    forward = {it.reference: it for it in checker.findings if it.candidate is not None}
    level = 0.0
    for pair in sorted(checker.matched, key=lambda pair: -pair.candidate.number):
        ours, theirs = pair.reference, pair.candidate
        tick()
        places = sorted(ours.input_gradients.keys() & theirs.input_gradients.keys())
        got = [theirs.input_gradients[place] for place in places]
        recorded = [ours.input_gradients[place] for place in places]
        finding = Finding(ours, theirs, error=checker.error_of(got, recorded))
        if (before := forward.get(ours)) is not None and pair.exact_match:
            finding.cause = _unseen_change(checker, ours, theirs, level)
        # What flows on counts, and a weight's gradient does not: one that should be zero is all noise.
        for place, a, b in zip(places, got, recorded, strict=True):
            if not reference.root(ours.inputs[place]).is_state:
                error = finding.error if len(places) == 1 else checker.error_of([a], [b])
                level = max(level, error.rel_l2 if error else math.inf)
        if before is None or not (places or finding.cause):
            continue
        replay = checker.replays.direct(ours, theirs, follow_sizes=before.follows_sizes)
        if not places:
            level = math.inf
        elif replay is None or not before.is_direct:
            finding.verdict = Verdict(unchecked="the two calls take different inputs")
        else:
            replay = attrs.evolve(
                replay,
                dtypes=[candidate.values[number].dtype for number in got],
                cotangents={at: candidate.store.get(it) for at, it in theirs.output_gradients.items()},
                wanted=places,
            )
            finding.verdict = checker.judge(replay, got, recorded)
            if finding.verdict.failure:
                sides = reference, ours, candidate, theirs
                finding.cause = cause_of(finding.verdict, *sides, configured=checker.configured)
        yield finding


def _unseen_change(checker: ForwardChecker, ours: TapeCall, theirs: TapeCall, level: float) -> Cause | None:
    """The backward of an autograd.Function is no operator. Only a leap in the error gives it away."""
    if checker.first_flip is not None or ours.is_cast:
        return None
    for at, expected in ours.output_gradients.items():
        if at not in theirs.output_gradients:
            # A result that is the call's own input has no gradient, and neither has one of frozen weights.
            is_new = (
                at < len(theirs.outputs) and (it := theirs.outputs[at]) == checker.candidate.values[it].root
            )
            if is_new and ours.computes and math.isfinite(level):
                return Cause(
                    "gradient", "No gradient reaches it in the candidate, and one does in the reference."
                )
            continue
        got = theirs.output_gradients[at]
        dtypes = checker.candidate.values[got].dtype, checker.reference.values[expected].dtype
        limit = max(JUMP * max(level, *map(floor_of, dtypes)), checker.tolerance)
        if (error := checker.error_of([got], [expected])) is not None and error.rel_l2 > limit:
            return Cause(
                "gradient",
                f"Something unseen has changed the gradient of its result by {error.rel_l2:.1e}.",
            )
    return None
