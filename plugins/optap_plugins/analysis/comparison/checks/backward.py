"""Check the gradients of paired calls."""

from collections.abc import Callable, Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import Cause, cause_of
from optap_plugins.analysis.comparison.checks.forward import Check, error_between, judge_values
from optap_plugins.analysis.comparison.checks.judging import Judgement
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.distance import Distance


@attrs.frozen(eq=False)
class BackwardCheck:
    """The gradients of one paired call's inputs, given the candidate's gradients of its results."""

    forward: Check
    judgement: Judgement
    error: Distance | None


def check_backward(
    checks: list[Check], tangent: Callable[[int], torch.Tensor | None], tick: Callable[[], None]
) -> Iterator[BackwardCheck]:
    """From the candidate's last call to its first."""
    pairs = [(check, check.pair) for check in checks if check.pair is not None]
    for check, pair in sorted(pairs, key=lambda it: -it[1].candidate.number):
        tick()
        reference, candidate = check.replay.reference, check.replay.candidate
        ours, theirs = pair.reference, pair.candidate
        places = {
            at: place
            for at, place in enumerate(pair.operands or ())
            if at in ours.input_gradients and place in theirs.input_gradients
        }
        if not places or not check.is_direct:
            continue
        got = [theirs.input_gradients[place] for place in places.values()]
        recorded = [ours.input_gradients[at] for at in places]
        dtypes = [candidate.values[number].dtype for number in got]
        replay = attrs.evolve(
            check.replay, dtypes=dtypes, cotangents=theirs.output_gradients, wanted=list(places)
        )
        judgement = judge_values(replay, got, recorded, [tangent(ours.inputs[at]) for at in places])
        yield BackwardCheck(check, judgement, error_between(reference, recorded, candidate, got))


def backward_suspects(checks: list[BackwardCheck], blamed: set[Check], *, configured: bool) -> list[Suspect]:
    """The calls whose backward is wrong. One that is `blamed` for its forward is not blamed again."""
    found = []
    for it in checks:
        if it.judgement.failure and it.forward not in blamed and (pair := it.forward.pair) is not None:
            cause = cause_of(it.forward, pair, it.judgement, configured=configured)
            if cause.reason == "kernel":
                cause = Cause(
                    "kernel", "Its backward gives other gradients than the reference's, from the same values."
                )
            found.append(Suspect(pair.candidate, cause, [it.forward], it.judgement, phase="backward"))
    return found


def own_error_of_fused_layers(checks: list[BackwardCheck]) -> float:
    """The largest that passed among calls with many weights. An LSTM rounds at each of its time steps."""
    errors = [0.0]
    for it in checks:
        replay = it.forward.replay
        weights = sum(
            replay.reference.root(given.ours).origin == "parameter" for given in replay.inputs.values()
        )
        if weights > 2 and it.judgement.passed and it.judgement.own is not None:
            errors.append(it.judgement.own.rel_l2)
    return max(errors)
