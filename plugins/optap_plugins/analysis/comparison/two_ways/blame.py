"""From the first rows that differ to the operator that is to blame for them, and the reason."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import ADVICE, Cause, evidence
from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.distance import Distance, distance
from optap_plugins.analysis.comparison.runs.options import differing_options
from optap_plugins.analysis.comparison.runs.tape import TapeCall, coarsest
from optap_plugins.analysis.comparison.two_ways.correspondence import Correspondence
from optap_plugins.analysis.comparison.two_ways.matching import Match, Pairs
from optap_plugins.analysis.comparison.two_ways.origins import Origin
from optap_plugins.analysis.comparison.two_ways.outside import OUTSIDE
from optap_plugins.analysis.comparison.two_ways.row_case import MARGIN, RowCase
from optap_plugins.analysis.comparison.two_ways.tensor_rows import comparable, row_errors
from optap_plugins.wording import count

BITS = Cause("bits", "It is the first whose rows are not those of the reference, bit for bit.")
_ROWS = "Check what this call sees besides its own row: the mask, the cache, the padding, the other samples."
_INDICES = "Check the positions or indices that it is given: they must skip padding, and go on after a cache."
_WEIGHTING = "Weight each part by its tokens: sum the losses, and divide by the count in the whole batch."
_USE = "Check which rows each run takes from here, how it combines them, and any detach or no_grad."


@attrs.frozen(eq=False)
class Blame:
    """A call of the candidate that may be at fault. `RowVerdict` tries to repair it."""

    call: TapeCall
    cause: Cause
    own: Distance | None
    origin: Origin
    phase: Literal["forward", "backward"] = "forward"
    case: RowCase | None = None
    """The run in which it was found."""
    gradients: Match | None = None
    """Where the rows agree and their gradients do not, those."""


class _Axis(NamedTuple):
    """An axis that counts rows: its size and one row's index along it, in the reference and the candidate."""

    sizes: tuple[int, int]
    indices: tuple[int, int]


def blame_for(case: RowCase, correspondence: Correspondence, origin: Origin) -> Blame:
    """An input can have counterparts for all its rows and be wrong, as a position given to another token.

    So one wrong row is followed back beside the reference's, as long as an input of its call differs.
    """
    found = [_follow(case, origin, *it) for it in _wrong_rows(case, correspondence, origin.call)]
    if found:
        blame = next((it for it in found if it.call not in case.group_of[origin.call].theirs), found[0])
        return attrs.evolve(blame, case=case)
    own = case.calls[origin.call].error
    cause = _own_cause(case, case.group_of[origin.call].ours[0], origin.call)
    return Blame(origin.call, cause, own, origin, case=case)


def wrong_pairs(correspondence: Correspondence, match: Match) -> Pairs | None:
    """The candidate's rows that have no counterpart, and the reference's that they stand for."""
    if not match.differs or (pairs := correspondence.pairs(match.ours, match.theirs)) is None:
        return None
    rows, others = (it[torch.isin(pairs[0], match.pairs[0][match.is_extra])] for it in pairs)
    return (rows, others) if len(rows) else None


def _wrong_rows(
    case: RowCase, correspondence: Correspondence, call: TapeCall
) -> Iterator[tuple[TapeCall, TapeCall, list[_Axis], Distance | None]]:
    """The call's worst row, and the last wrong one of its group, which has seen all of a cache."""
    group = case.group_of[call]
    for match in case.matches[group].values():
        if (pairs := wrong_pairs(correspondence, match)) is None:
            continue
        rows, others = pairs
        owners = match.theirs.owners[rows]
        first = (owners == owners[0]).nonzero()[:, 0]
        errors = row_errors(match.theirs, rows[first], match.ours, others[first])
        own = distance(*map(comparable, (match.theirs.take(rows[first]), match.ours.take(others[first]))))
        for at in (int((errors[:, 0] / errors[:, 2].clamp(min=1e-30)).argmax()), len(rows) - 1):
            a, *ours = match.ours.position(others[at, None])[0].tolist()
            b, *theirs = match.theirs.position(rows[at, None])[0].tolist()
            sizes = zip(match.ours.grids[a], match.theirs.grids[b], strict=True)
            axes = list(map(_Axis, sizes, zip(ours, theirs, strict=True)))
            yield group.ours[a], group.theirs[b], axes, own
        return


def _follow(
    case: RowCase, origin: Origin, ours: TapeCall, theirs: TapeCall, axes: list[_Axis], own: Distance | None
) -> Blame:
    reference, candidate = case.reference, case.candidate
    while True:
        inputs = (
            (place, a, b, parts)
            for place, (a, b) in enumerate(zip(ours.inputs, theirs.inputs, strict=False))
            if (parts := _differing_parts(case, a, b, axes)) is not None
        )
        if (found := next(inputs, None)) is None:
            return Blame(theirs, _own_cause(case, ours, theirs), own, origin)
        place, a, b, (right, got) = found
        left, maker = (
            reference.producer(reference.values[a].root),
            candidate.producer(candidate.values[b].root),
        )
        if not got.is_floating_point() or got.numel() == 1:
            at = int((got.to(right.device) != right).flatten().nonzero()[0])
            numbers = (f"{float(it.flatten()[at]):.6g}" for it in (got, right))
            detail = "For the same row, its input {} is {} in the candidate and {} in the reference."
            return Blame(theirs, Cause("input", detail.format(place, *numbers), _INDICES), own, origin)
        if maker is None or left is None or (maker.module == OUTSIDE) != (theirs.module == OUTSIDE):
            detail = f"Its input {place} differs already as it comes from {_source(maker)}."
            return Blame(theirs, Cause("input", detail), own, origin)
        if maker not in case.group_of:
            detail = f"Only the candidate makes this call, and with it {theirs.address} gets other rows."
            return Blame(maker, Cause("structure", detail), distance(got, right), origin)
        if case.group_of[maker] is not case.group_of.get(left):
            detail = f"Its input {place} comes from {maker.address}, and the reference's from {left.address}."
            return Blame(theirs, Cause("input", detail), own, origin)
        ours, theirs, own = left, maker, distance(got, right)


def _source(maker: TapeCall | None) -> str:
    if maker is None:
        return "outside the operators that were seen"
    return f"{maker.address} at {maker.source}" if maker.source else maker.address


def _indices(shapes: tuple[tuple[int, ...], ...], axes: list[_Axis]) -> list[tuple[int | slice, ...]] | None:
    """Where two other tensors have the row: along their axes of the same sizes. None if they do not fit."""
    if len(shapes[0]) != len(shapes[1]):
        return None
    flat = _Axis(
        (math.prod(it.sizes[0] for it in axes), math.prod(it.sizes[1] for it in axes)),
        (_flat_index(axes, 0), _flat_index(axes, 1)),
    )
    left, found = list(axes), []
    for place, sizes in enumerate(zip(*shapes, strict=True)):
        axis = next((it for it in (*left, flat) if it.sizes == sizes), None)
        # Sizes that agree may do so by chance, except on the first axis or where the row has moved.
        if axis is not None and (sizes[0] != sizes[1] or not place or axis.indices[0] != axis.indices[1]):
            found.append(axis.indices)
            left = [] if axis is flat else [it for it in left if it is not axis]
            flat = _Axis((-1, -1), (0, 0))
        elif sizes[0] == sizes[1]:
            found.append((slice(None), slice(None)))  # type: ignore[arg-type]
        else:
            return None
    return [tuple(it[side] for it in found) for side in (0, 1)]


def _flat_index(axes: list[_Axis], side: int) -> int:
    index = 0
    for axis in axes:
        index = index * axis.sizes[side] + axis.indices[side]
    return index


def _differing_parts(
    case: RowCase, a: int, b: int, axes: list[_Axis]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """What the two values hold for the row, if that differs by more than rounding."""
    reference, candidate, yardstick = case.reference, case.candidate, case.yardstick
    ours, theirs = reference.values[a], candidate.values[b]
    indices = _indices((ours.shape, theirs.shape), axes)
    if indices is None or reference.root(a).is_state or ours.is_float != theirs.is_float:
        return None
    if not (reference.store.has_plain(a) and candidate.store.has_plain(b)):
        return None
    right, got = reference.store.get(a)[indices[0]], candidate.store.get(b)[indices[1]]
    if not ours.is_float:
        return None if torch.equal(got.to(right), right) else (right, got)
    noisy = None if yardstick.noisy is None else yardstick.noisy(ours.root)
    parts = [right, got, right if noisy is None else noisy[indices[0]]]
    if (gradient := yardstick.relevance(a)) is not None and gradient[indices[0]].any():
        parts = [it[(gradient[indices[0]] != 0).to(it.device)] for it in parts]  # padding may hold anything
    error, noise = distance(parts[1], parts[0]), distance(parts[2], parts[0])
    limit = floor_of(coarsest((ours.narrowest, theirs.narrowest))) + MARGIN * (noise.rel_l2 if noise else 0.0)
    if error is None or error.rel_l2 <= (0 if yardstick.noisy is None else 2 * limit):
        return None
    return (torch.view_as_real(right), torch.view_as_real(got)) if right.is_complex() else (right, got)


def _own_cause(case: RowCase, ours: TapeCall, theirs: TapeCall) -> Cause:
    if case.yardstick.noisy is None:
        return BITS
    if len(ours.inputs) == len(theirs.inputs):
        pair = Pair(ours, theirs, list(range(len(ours.inputs))))
        if (found := evidence(case.reference, case.candidate, pair, sure=True)) is not None:
            return found
    rows = (
        count(case.calls[theirs].extra, "row")
        if theirs in case.calls and case.calls[theirs].extra
        else "rows"
    )
    detail = f"It gives {rows} other than the reference's, and no input is seen to differ."
    # Sizes differ freely between the two ways, and a flag may do so rightly.
    for name, (right, got) in differing_options(ours, theirs).items():
        if isinstance(got, bool | float) and not name[0].isdigit():
            detail += f" {name} is {got!r} here, and {right!r} in the reference."
    return Cause("rows", detail, _ROWS)


def blame_for_use(
    case: RowCase,
    origin: Origin,
    gradients: Match,
    readers: dict[TapeCall, list[TapeCall]],
    phase: Literal["forward", "backward"],
) -> Blame:
    """The rows agree and their gradients do not, so the fault lies with the call that uses them."""
    states = zip(gradients.group.theirs, gradients.by_call(), strict=True)
    first, match = next(it for it in states if it[1].state == "differs")
    call = _user_of(first, readers)
    errors, got, right, _ = gradients.errors.unbind(1)
    is_scaled = ((errors - (got - right).abs()).abs() <= gradients.limits[gradients.pairs[1]] / 2).all()
    own = match.error if phase == "backward" else None
    what = "gradients" if phase == "backward" else "results"
    if is_scaled and right.all() and got.all():
        least, most = (f"{float(it):.2g}" for it in (got / right).aminmax())
        factor = least if least == most else f"{least} to {most}"
        detail = f"Its input rows are right, and count {factor} times as much in the {what} as they should."
        return Blame(call, Cause("weighting", detail, _WEIGHTING), own, origin, phase, case, gradients)
    detail = f"Its input rows are right, and go into the {what} in another way than the reference's."
    cause = (
        Cause("gradient", detail, ADVICE["gradient"]) if phase == "backward" else Cause("rows", detail, _USE)
    )
    return Blame(call, cause, own, origin, phase, case, gradients)


def _user_of(call: TapeCall, readers: dict[TapeCall, list[TapeCall]]) -> TapeCall:
    """The nearest call that computes with the results or detaches them; or else the first that picks rows."""
    following = readers.get(call, [])
    picking = next((it for it in following if not it.is_cast), call)
    while following:
        if found := [it for it in following if it.detaches] or [it for it in following if it.computes]:
            return found[0]
        following = list(dict.fromkeys(it for other in following for it in readers.get(other, ())))
    return picking
