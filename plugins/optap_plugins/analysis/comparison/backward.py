"""Judge the gradients of the paired calls, from the last call to the first."""

import math
from collections.abc import Callable, Iterator

import attrs

from optap_plugins.analysis.comparison.causes import Cause, cause_of
from optap_plugins.analysis.comparison.forward import JUMP, Finding, Walk
from optap_plugins.analysis.comparison.judging import Verdict, floor_of
from optap_plugins.analysis.comparison.tape import Step


def walk_backward(walk: Walk, tick: Callable[[], None]) -> Iterator[Finding]:
    """A call's own error is that of the gradients of its inputs, given the candidate's of its results."""
    reference, candidate = walk.reference, walk.candidate
    forward = {it.reference: it for it in walk.findings if it.candidate is not None}
    level = 0.0
    for pair in sorted(walk.matched, key=lambda pair: -pair.candidate.number):
        ours, theirs = pair.reference, pair.candidate
        tick()
        places = sorted(ours.input_gradients.keys() & theirs.input_gradients.keys())
        got = [theirs.input_gradients[place] for place in places]
        recorded = [ours.input_gradients[place] for place in places]
        finding = Finding(ours, theirs, error=walk.error_of(got, recorded))
        if (before := forward.get(ours)) is not None and pair.firm:
            finding.cause = _unseen_change(walk, ours, theirs, level)
        # What flows on counts, and a weight's gradient does not: one that should be zero is all noise.
        for place, a, b in zip(places, got, recorded, strict=True):
            if not reference.root(ours.inputs[place]).is_state:
                error = finding.error if len(places) == 1 else walk.error_of([a], [b])
                level = max(level, error.rel_l2 if error else math.inf)
        if before is None or not (places or finding.cause):
            continue
        trial = walk.trials.direct(ours, theirs, follow_sizes=before.follows_sizes)
        if not places:
            level = math.inf
        elif trial is None or not before.is_direct:
            finding.verdict = Verdict(unchecked="the two calls take different inputs")
        else:
            trial = attrs.evolve(
                trial,
                dtypes=[candidate.values[number].dtype for number in got],
                cotangents={at: candidate.store.get(it) for at, it in theirs.output_gradients.items()},
                wanted=places,
            )
            finding.verdict = walk.judge(trial, got, recorded)
            if finding.verdict.failure:
                sides = reference, ours, candidate, theirs
                finding.cause = cause_of(finding.verdict, *sides, configured=walk.configured)
        yield finding


def _unseen_change(walk: Walk, ours: Step, theirs: Step, level: float) -> Cause | None:
    """The backward of an autograd.Function is no operator. Only a leap in the error gives it away."""
    if walk.first_flip is not None or ours.is_cast:
        return None
    for at, expected in ours.output_gradients.items():
        if at not in theirs.output_gradients:
            # A result that is the call's own input has no gradient, and neither has one of frozen weights.
            is_new = at < len(theirs.outputs) and (it := theirs.outputs[at]) == walk.candidate.values[it].root
            if is_new and ours.computes and math.isfinite(level):
                return Cause(
                    "gradient", "No gradient reaches it in the candidate, and one does in the reference."
                )
            continue
        got = theirs.output_gradients[at]
        dtypes = walk.candidate.values[got].dtype, walk.reference.values[expected].dtype
        limit = max(JUMP * max(level, *map(floor_of, dtypes)), walk.tolerance)
        if (error := walk.error_of([got], [expected])) is not None and error.rel_l2 > limit:
            return Cause(
                "gradient",
                f"Something unseen has changed the gradient of its result by {error.rel_l2:.1e}.",
            )
    return None
