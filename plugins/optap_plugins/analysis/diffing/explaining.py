"""Choose among the explanations that `blame` can give for one update."""

from collections.abc import Iterator

import attrs

from optap_plugins.analysis.diffing import blame, clipping
from optap_plugins.analysis.diffing.gaps import FLOOR, limit_of
from optap_plugins.analysis.diffing.pairing import is_scalar
from optap_plugins.analysis.diffing.parameters import GradientCheck
from optap_plugins.analysis.diffing.parting import Parting, times
from optap_plugins.analysis.diffing.sweeps import Sweeps
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.wording import listed

_TIGHT = 1e-4  # tensors that are this close have come from the same computation


def before_the_loss(step: int, both: UpdatePair, is_wrong: bool, distance: float) -> Parting | None:
    """The data, an operator or the random draws. The gradients are `distance` apart.

    Unless that `is_wrong`, it takes a difference beyond doubt.
    """
    sweeps = both.sweeps
    for place, parting in blame.data_partings(sweeps, step):
        (ours, theirs), partner = sweeps.sketches(place)[0], sweeps.partner(place)
        is_named_alike = partner is not None and partner.address == sweeps.b.nodes[place].address
        is_alike = is_named_alike and (ours.count, ours.shape) == (theirs.count, theirs.shape)
        readers = [sweeps.forward[at].gap for at in sweeps.computing_readers(place)]
        is_undone = bool(readers) and all(gap is not None and gap.size < _TIGHT for gap in readers)
        if not is_undone and (is_wrong or (is_alike and distance > _TIGHT)):
            return parting
    drawn = blame.other_draws(sweeps) if distance > _TIGHT else None
    compared = [one for one in sweeps.backward if one.gap is not None]
    # If each result's gradient is right, the cause of a wrong parameter's lies later.
    is_later = len(compared) > 2 and not any(one.exceeds for one in compared)
    for place, reading in enumerate(sweeps.forward[:drawn]):
        if distance > _TIGHT and (found := blame.other_batch_statistics(sweeps, place)):
            return found
        if reading.is_suspect and sweeps.b.nodes[place].origin != "data":
            explains = is_wrong and not is_later and _reaches_the_loss(sweeps, place)
            if explains or _is_beyond_doubt(sweeps, place, distance):
                return blame.forward_parting(sweeps, place)
    if drawn is not None or (distance > _TIGHT and _draw_unlike_without_operators(both)):
        return blame.draws_parting(sweeps, drawn)
    if not is_wrong:
        return None
    return (
        blame.other_argument(sweeps) if sweeps.is_padded and not is_later else blame.mismatched_rows(sweeps)
    )


def _reaches_the_loss(sweeps: Sweeps, place: int, *, is_alone: bool = False) -> bool:
    """Whether a suspect's difference lasts. That of a wrong pair, or of a shard, is soon undone.

    With `is_alone`, the difference need not stay above the limit: it only must not vanish.
    """
    gap = sweeps.forward[place].gap
    assert gap is not None
    size, is_sure = min(gap.size, 1.0), sweeps.is_sure(place)
    seen, waiting = {place}, [place]
    while waiting:
        at = waiting.pop()
        node, reading = sweeps.b.nodes[at], sweeps.forward[at]
        found = None if at == place or reading.exceeds else reading.gap
        if found is not None and found.size < size / (1000 if is_sure or is_alone else 30):
            continue
        if node.gradients and (is_scalar(node) or not sweeps.b.readers[at]):
            return True
        waiting += (one for one in sweeps.b.readers[at] if one not in seen)
        seen.update(sweeps.b.readers[at])
    return False


def _is_beyond_doubt(sweeps: Sweeps, place: int, distance: float) -> bool:
    """Whether a suspect is a fault although the gradients, which are `distance` apart, may be right.

    It takes a call that is surely the same, and differs with no noise to explain it or with other
    arguments. A difference so large that the gradients would show it is rather one of layout.
    """
    waiting = [place]
    for at in waiting:
        reading = sweeps.forward[at]
        if reading.gap and reading.exceeds and sweeps.is_sure(at) and reading.gap.size < 30 * distance:
            is_clear = reading.inherited <= 10 * FLOOR and reading.gap.size < max(0.3, 5 * distance)
            if (is_clear or sweeps.options(at)) and _reaches_the_loss(sweeps, at, is_alone=True):
                return True
        waiting += (
            one
            for one in sweeps.b.readers[at]
            if sweeps.forward[one].is_tainted and one not in waiting and len(waiting) < 64
        )
    return False


def _draw_unlike_without_operators(both: UpdatePair) -> bool:
    a, b = both.a, both.b
    have_drawn = all(one.draws or any(node.draws for node in one.nodes) for one in (a, b))
    return have_drawn and a.draws != b.draws


def from_the_loss(both: UpdatePair, check: GradientCheck, noise: float) -> Parting:
    """For gradients that differ: the loss, an operator's backward, or else the parameter."""
    assert check.parting is not None
    sweeps = both.sweeps
    found = _by_the_loss(both, limit_of(noise) / 3, check.factor)
    found = found or blame.backward_parting(sweeps, {one.theirs for one in check.wrong})
    if found is None:
        return attrs.evolve(check.parting, cause=f"{check.parting.cause} {_hint(both, check)}".strip())
    computing = (at for at in sweeps.b.calls if sweeps.computes(at) and not is_scalar(sweeps.b.nodes[at]))
    if sweeps.live_gaps or (not sweeps.is_padded and any(sweeps.forward[at].gap for at in computing)):
        return found
    why = "they are padded differently" if sweeps.is_padded else "they are not recorded"
    doubt = f"It may begin earlier: the operators' results cannot be compared, as {why}."
    return attrs.evolve(found, cause=f"{found.cause} {doubt}")


def _by_the_loss(both: UpdatePair, limit: float, factor: float | None) -> Parting | None:
    """The loss, if it differs by more than convention and the gradients follow it."""
    ratio, sweeps = both.loss_ratio, both.sweeps
    if ratio is None or not both.loss_differs(limit):
        return None
    sweeps.run_backward([*both.factors, both.factors[0] * abs(ratio)])
    is_scaled = any(one.gap for one in sweeps.backward) and not any(one.is_suspect for one in sweeps.backward)
    # Clipping may take back some of the factor.
    follows = factor is not None and min(1, ratio) * (1 - limit) <= factor <= max(1, ratio) * (1 + limit)
    if is_scaled and not follows and abs(ratio - 1) > 0.2:
        return None  # a script may scale its loss as it likes, if it scales the gradients back
    return blame.loss_parting(sweeps, ratio, limit, factor if follows else None)


def _hint(both: UpdatePair, check: GradientCheck) -> str:
    if not check.wants_hint:
        return ""
    if words := clipping.clipping_words(both, check.factor):
        return words
    if not any(one.gap for one in both.sweeps.backward):
        return "It may begin earlier: the operators' gradients are not there to compare."
    start = "Those of the operators' results agree, so look at"
    if check.factor is None:
        return f"{start} how it is accumulated, zeroed, reduced or clipped."
    if both.shares != 1 and any(abs(check.factor * by - 1) < 0.02 for by in (both.shares, 1 / both.shares)):
        return f"{start} whether the ranks' are summed or averaged."
    return f"{start} what scales them later: clipping, unscaling, or averaging over ranks."


def notes_on_conventions(both: UpdatePair, noise: float) -> Iterator[str]:
    """For gradients that agree: what differs all the same, and what was not compared."""
    if both.loss_ratio is not None and both.loss_differs(max(limit_of(noise), 0.01)):
        yield f"The loss is {times(both.loss_ratio)} times as large, but the gradients agree."
    if both.sweeps.is_padded and not both.sweeps.live_gaps:
        yield "The data is the same but for its padding, so the operators' results are not compared."
    yield from list(blame.option_notes(both.sweeps))[:3]
    if names := [one.theirs.name for one in both.pairs if "grad" in one.gaps and one.gaps["grad"].by_norm]:
        yield f"Only the norms of {listed(names, 2)} are compared, since the runs lay them out differently."
