"""Find each row's counterpart on the other side by its values, and say which rows have none."""

import math
from typing import Literal, TypeAlias

import attrs
import torch

from optap_plugins.analysis.comparison.distance import Distance
from optap_plugins.analysis.comparison.two_ways.groups import Group
from optap_plugins.analysis.comparison.two_ways.tensor_rows import TensorRows, row_errors

Pairs: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""Rows of the candidate, and for each the reference's row that it stands for."""
State = Literal["agrees", "differs", "open"]

_BLOCK = 256
_WINDOW = 2048
NARROW = 8
"""Rows of fewer numbers find a counterpart by chance, so that proves nothing."""


def nearest(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """For each query, the closest key. Among many, only those with a similar first number are looked at."""
    if len(keys) <= 2 * _WINDOW:
        return torch.cat([_closest(block, keys) for block in queries.split(_BLOCK)])
    firsts, order = keys[:, 0].sort()
    found = torch.empty(len(queries), dtype=torch.long, device="cpu")
    places = torch.searchsorted(firsts, queries[:, 0].contiguous())
    ranked = places.argsort()
    counts = (places[ranked] // _WINDOW).unique_consecutive(return_counts=True)[1]
    for block in (it for part in ranked.split(counts.tolist()) for it in part.split(_BLOCK)):
        window = order[max(int(places[block[0]]) - _WINDOW, 0) : int(places[block[-1]]) + _WINDOW]
        found[block] = window[_closest(queries[block], keys[window])]
    return found


def _closest(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    # The form with a matrix product cancels, which loses differences of a rounding in float64.
    is_small = len(queries) * len(keys) <= 1 << 14
    mode = "donot_use_mm_for_euclid_dist" if is_small else "use_mm_for_euclid_dist"
    return torch.cdist(queries, keys, compute_mode=mode).argmin(1)


@attrs.frozen(eq=False)
class Match:
    """The rows of one result of a group, or of its gradient, each beside its nearest counterpart."""

    group: Group
    ours: TensorRows
    theirs: TensorRows
    limits: torch.Tensor
    """For each of the reference's rows, the largest norm of an error that rounding explains."""
    needed: torch.Tensor
    """The reference's rows that matter."""
    missing: torch.Tensor
    """Those of them that have no counterpart."""
    pairs: Pairs
    """The candidate's rows that matter, and the nearest of the reference."""
    errors: torch.Tensor
    """The `row_errors` of the pairs."""

    @property
    def is_extra(self) -> torch.Tensor:
        """For each pair, whether the candidate's row has no counterpart."""
        return self.errors[:, 0] > self.limits[self.pairs[1]]

    @property
    def differs(self) -> bool:
        """Rows that only one side has are other data, such as padding that leaks, and no other result."""
        return bool(len(self.missing)) and bool(self.is_extra.any())

    def by_call(self) -> list["CallMatch"]:
        """For each of the candidate's calls."""
        places, limits = self.theirs.owners[self.pairs[0]], self.limits[self.pairs[1]]
        is_extra = self.is_extra
        counted = ~is_extra | self.differs
        columns = [*self.errors[:, :3].square().unbind(1), limits.square(), torch.ones_like(limits)]
        terms = torch.cat([torch.stack(columns, 1) * counted[:, None], is_extra[:, None]], 1)
        sums = terms.new_zeros(len(self.theirs.numbers), 6).index_add_(0, places, terms)
        largest = terms.new_zeros(len(sums)).scatter_reduce_(0, places, self.errors[:, 3] * counted, "amax")
        found, differs = [], self.differs
        for (errors, got, expected, limit, count, extra), most in zip(
            sums.tolist(), largest.tolist(), strict=True
        ):
            if not count:
                found.append(CallMatch("open", None, None, int(extra)))
                continue
            # Far below the limit, the rows are surely the same. Near it, a difference may only be diluted.
            is_sure = not extra and self.theirs.width >= NARROW and 4 * errors <= limit
            state: State = "differs" if extra and differs else "agrees" if is_sure else "open"
            explained = math.sqrt(limit / expected) if expected else None
            found.append(CallMatch(state, _distance(errors, got, expected, most), explained, int(extra)))
        return found


@attrs.frozen
class CallMatch:
    """What the rows of one of the candidate's calls say. `Match.by_call` makes it."""

    state: State
    error: Distance | None
    """None if none of its rows that matter has a counterpart."""
    explained: float | None
    extra: int
    """How many of its rows that matter have no counterpart."""


def _distance(errors: float, got: float, expected: float, largest: float) -> Distance:
    if not errors:
        return Distance(0.0, 0.0, 1.0)
    norms = math.sqrt(got * expected)
    cosine = max(-1.0, min(1.0, (got + expected - errors) / 2 / norms)) if norms else 0.0
    return Distance(largest, math.sqrt(errors / expected) if expected else math.inf, cosine)


def match_rows(
    group: Group,
    sides: tuple[TensorRows, TensorRows],
    sketches: tuple[torch.Tensor, torch.Tensor],
    needed: tuple[torch.Tensor, torch.Tensor],
    limits: torch.Tensor,
) -> Match:
    """`needed` are the rows that matter on each side. Their counterparts may be any rows."""
    ours, theirs = sides
    partners = nearest(sketches[1][needed[1]], sketches[0])
    errors = row_errors(theirs, needed[1], ours, partners)
    is_found = torch.zeros(len(ours), dtype=torch.bool, device="cpu")
    is_found[partners[errors[:, 0] <= limits[partners]]] = True
    missing = needed[0][~is_found[needed[0]]]
    if len(missing):  # among equal rows, only the first is anyone's nearest
        others = nearest(sketches[0][missing], sketches[1])
        missing = missing[row_errors(theirs, others, ours, missing)[:, 0] > limits[missing]]
    return Match(group, ours, theirs, limits, needed[0], missing, (needed[1], partners), errors)
