"""Which row of the reference a wrong row stands for. Its values cannot say, so a tensor that agrees does."""

from collections import defaultdict

import attrs
import torch

from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.analysis.comparison.two_ways.matching import NARROW, Match, Pairs
from optap_plugins.analysis.comparison.two_ways.row_case import RowCase
from optap_plugins.analysis.comparison.two_ways.tensor_rows import TensorRows, row_errors

_MOST_SOURCES = 3  # from each end of the run
_MOST_TIES = 1 << 19
_BLOCK = 256


class Correspondence:
    """Gives a tensor the pairs of rows of another with as many rows in each visit, such as its input."""

    def __init__(self, case: RowCase) -> None:
        self._activations, self._from_example = case.candidate.activations(), _from_example(case.candidate)
        self._sources: dict[object, list[Match]] = defaultdict(list)
        self._known: dict[object, Pairs | None] = {}
        for match in (it for found in case.matches.values() for it in found.values()):
            # Positions agree with other positions, and say nothing of the tokens that they are given to.
            if (
                not match.differs
                and match.ours.width >= NARROW
                and match.theirs.numbers[0] in self._activations
            ):
                self._sources[match.ours.counts, match.theirs.counts].append(match)

    def pairs(self, ours: TensorRows, theirs: TensorRows) -> Pairs | None:
        """None if no tensor that agrees has such rows."""
        key = _grids(ours), _grids(theirs)
        if key not in self._known:
            sources = [
                it
                for it in self._sources[ours.counts, theirs.counts]
                if _is_same_order(it.ours, ours) and _is_same_order(it.theirs, theirs)
            ]
            best: tuple[int, bool, int, bool] = (0, False, 0, False)
            self._known[key] = None
            for source in dict.fromkeys(sources[:_MOST_SOURCES] + sources[-_MOST_SOURCES:]):
                pairs, distinct = _assign(source)
                is_whole = not (len(source.missing) or source.is_extra.any())
                # Rows that share a counterpart may be equal by accident, as after a product with zero.
                score = distinct, source.theirs.numbers[0] in self._from_example, -len(pairs[0]), is_whole
                if distinct and score >= best:
                    best, self._known[key] = score, pairs
        return self._known[key]


def recheck(case: RowCase) -> None:
    """A wrong row can equal another token's, as when attention sees only the first key.

    Then only one side has a row without a counterpart. Such rows are held to the rows that they stand for.
    """
    correspondence = Correspondence(case)
    for found in case.matches.values():
        for at, match in found.items():
            is_extra = match.is_extra
            if bool(len(match.missing)) == bool(is_extra.any()):
                continue
            if (pairs := correspondence.pairs(match.ours, match.theirs)) is None:
                continue
            rows, others = pairs
            is_lone = torch.isin(rows, match.pairs[0][is_extra]) & (others.bincount()[others] == 1)
            is_lone |= torch.isin(others, match.missing)
            is_lone &= torch.isin(rows, match.pairs[0]) & torch.isin(others, match.needed)
            if is_lone.any():
                places = torch.searchsorted(match.pairs[0].contiguous(), rows[is_lone])
                partners, errors = match.pairs[1].clone(), match.errors.clone()
                partners[places] = others[is_lone]
                errors[places] = row_errors(match.theirs, rows[is_lone], match.ours, others[is_lone])
                missing = torch.cat([match.missing, others[is_lone]]).unique()
                found[at] = attrs.evolve(
                    match, missing=missing, pairs=(match.pairs[0], partners), errors=errors
                )


def _grids(rows: TensorRows) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(size for size in grid if size != 1) for grid in rows.grids)


def _is_same_order(a: TensorRows, b: TensorRows) -> bool:
    """Flattening keeps the order of the rows, and a transpose does not."""
    return all(x == y or min(len(x), len(y)) < 2 for x, y in zip(_grids(a), _grids(b), strict=True))


def _from_example(tape: Tape) -> set[int]:
    found = set(tape.example)
    for call in tape.calls:
        if not found.isdisjoint(call.inputs):
            found.update(call.outputs)
    return found


def _assign(match: Match) -> tuple[Pairs, int]:
    """One counterpart for each row that has any, and how many different ones those are.

    A token that occurs twice gives equal rows. The right one lies at the same offset as its neighbours' do.
    """
    rows, partners = (it[~match.is_extra] for it in match.pairs)
    if not len(rows):
        return (rows, partners), 0
    sketches, needed = match.ours.sketches(), match.needed
    ties, count = [torch.stack([rows, partners], 1)], 0
    for block, nearest in zip(rows.split(_BLOCK), partners.split(_BLOCK), strict=True):
        if count < _MOST_TIES:
            distances = torch.cdist(
                sketches[nearest], sketches[needed], compute_mode="donot_use_mm_for_euclid_dist"
            )
            a, b = (distances <= match.limits[needed] / 2).nonzero().unbind(1)
            ties.append(torch.stack([block[a], needed[b]], 1))
            count += len(a)
    theirs, ours = torch.cat(ties).unique(dim=0).unbind(1)
    a, b = match.theirs.position(theirs), match.ours.position(ours)
    offsets = torch.cat([a[:, :1], b[:, :1], a[:, 1:] - b[:, 1:]], 1)
    _, kinds, votes = offsets.unique(dim=0, return_inverse=True, return_counts=True)
    # A row that does not matter is the last choice.
    order = (votes[kinds] * torch.isin(ours, needed)).argsort(descending=True, stable=True)
    ranked = list(zip(theirs[order].tolist(), ours[order].tolist(), strict=True))
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    for row, other in ranked:
        if row not in chosen and other not in taken:
            chosen[row] = other
            taken.add(other)
    for row, other in ranked:  # a run without a cache computes the same row many times
        chosen.setdefault(row, other)
    left, right = torch.tensor(sorted(chosen.items()), device="cpu").unbind(1)
    return (left, right), len(taken)
