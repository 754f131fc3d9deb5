"""Find the few operators whose rounding ruins a result, although each does right by its dtype."""

import math

from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.causes import MORE_PRECISION, Cause
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.suspects import Suspect, principal_call
from optap_plugins.analysis.comparison.distance import sums_of
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item
from optap_plugins.analysis.comparison.runs.tape import TapeCall, coarsest, unit
from optap_plugins.capture.tensors import dtype_name

HARMFUL = 0.05
"""The error of a result from which one operator's rounding is blamed, if it makes most of that error."""
RUINOUS = 0.5
"""The error from which a result is not called right, even if it comes from rounding in many operators."""
FALL = 3
"""By how much more precision in the blamed operators must divide the error."""
_MOST_PLACES = 4
_MOST_OF_IT = 0.8
_FEW_ELEMENTS = 16


def harmed_results(case: Case, errors: Errors) -> list[Item]:
    found = []
    for (a, _), name in zip(case.results, case.outputs, strict=True):
        item, value = Item("result", name), case.reference.values[a]
        if value.is_float and errors.get(item, 0.0) * _weight(case, a) > HARMFUL:
            found.append(item)
    return found


def _weight(case: Case, number: int) -> float:
    """A few numbers may be near zero by chance, so their error is set against what they were made from."""
    reference = case.reference
    if math.prod(reference.values[number].shape) >= _FEW_ELEMENTS:
        return 1.0
    calls = reference.ancestors([number], lambda it: math.prod(reference.values[it].shape) >= _FEW_ELEMENTS)
    inputs = [n for call in calls[-8:] for n in call.inputs if reference.values[n].is_float]
    sizes = [
        math.sqrt(sums_of(it, it).expected / max(it.numel(), 1))
        for it in reference.tensors(
            n for n in (number, *inputs) if reference.store.has_plain(n) and not reference.root(n).is_state
        )
    ]
    return sizes[0] / max(sizes) if sizes and sizes[0] else 0.0


def rounding_suspects(case: Case) -> tuple[list[Suspect], float]:
    """The calls whose rounding has the largest shares, in the order of the run, and their share together.

    Calls without weights that come from one source line count as one, as a formula in each layer does.
    """
    places: dict[object, list[tuple[Check, TapeCall]]] = {}
    for check in case.checks:
        call = check.pair.candidate if check.pair else _narrowing_call(check)
        is_rounding = not check.judgement.failure and check not in case.review.healthy
        if call is not None and check.judgement.effect and is_rounding:
            has_weights = any(
                case.candidate.root(n).origin == "parameter" for it in check.theirs for n in it.inputs
            )
            key = (
                call if has_weights or call.source is None else (call.source, call.address.partition("/")[2])
            )
            places.setdefault(key, []).append((check, call))
    ranked = sorted(places.values(), key=_effect, reverse=True)
    total, chosen = sum(map(_effect, ranked)), []
    for place in ranked[:_MOST_PLACES]:
        if _effect(place) >= _effect(ranked[0]) / 30:
            chosen.append(place)
    found = [it for place in chosen for it in place] + _before_flipped_constants(case)
    share = sum(map(_effect, chosen)) / total if total else 0.0
    suspects: dict[TapeCall, Suspect] = {}
    for check, call in sorted(found, key=lambda it: it[1].number):
        dtype = coarsest(
            [check.replay.dtype, *(it.narrowest for it in check.replay.inputs.values() if it.theirs is None)]
        )
        name = {"tf32": "TF32", "bf16": "bfloat16"}.get(call.shortcut or "") or dtype_name(dtype)
        detail = f"Rounding to {name} here is what ruins the result."
        cause = Cause("precision", detail, MORE_PRECISION)
        suspects.setdefault(call, Suspect(call, cause, [], check.judgement)).checks.append(check)
    return list(suspects.values()), 1.0 if len(found) > sum(map(len, chosen)) else share


def is_most(share: float) -> bool:
    return share >= _MOST_OF_IT


def _effect(place: list[tuple[Check, TapeCall]]) -> float:
    return sum(abs(check.judgement.effect) for check, _ in place)


def _narrowing_call(check: Check) -> TapeCall | None:
    """The candidate's first call of a segment that gives the segment's coarsest dtype."""
    values, coarse = check.replay.candidate.values, unit(check.replay.dtype)
    found = (call for call in check.theirs if any(unit(values[it].dtype) >= coarse for it in call.outputs))
    call = next(found, None) or principal_call(check)
    return call if call in check.theirs else None


def _before_flipped_constants(case: Case) -> list[tuple[Check, TapeCall]]:
    """The calls that round on the way to an index which depends on no activation, and yet differs."""
    reference, activations = case.reference, case.reference.activations()
    for check in case.checks:
        if check.error and check.error.mismatches and activations.isdisjoint(check.replay.outputs):
            before = set(reference.ancestors(check.replay.outputs, lambda _: False))
            return [
                (it, it.pair.candidate)
                for it in case.checks
                if it.pair and it.pair.reference in before and it.judgement.own and it.judgement.own.max_abs
            ]
    return []
