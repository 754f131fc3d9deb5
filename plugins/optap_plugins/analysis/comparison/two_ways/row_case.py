"""The matched rows of all operators, for one run of the candidate."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.experiments.shares import Lookup
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, coarsest
from optap_plugins.analysis.comparison.two_ways.groups import Group
from optap_plugins.analysis.comparison.two_ways.matching import NARROW, CallMatch, Match, match_rows
from optap_plugins.analysis.comparison.two_ways.tensor_rows import TensorRows, feature_axes, row_errors

MARGIN = 3.0
"""How many times its rounding noise a row may be off."""
UNUSED = "it does not reach the results"
_NEGLIGIBLE = 1e-6  # of the largest gradient among the rows, which is what cancellation leaves
_MOST_ROWS = 1 << 16


@attrs.frozen(eq=False)
class Yardstick:
    """What is known of the reference, against which each run of the candidate is matched."""

    tape: Tape
    relevance: Lookup
    noisy: Lookup | None
    """Its values in a run with rounding noise. None in strict mode, which allows no error."""
    last_only: bool
    """The tensors of both sides have the same shapes, so those do not tell which axes count rows."""


class RowCase:
    """The `Match` of each result of each group. `RowVerdict` makes one for each run of the candidate."""

    def __init__(
        self,
        yardstick: Yardstick,
        candidate: Tape,
        relevance: Lookup,
        groups: list[Group],
        tick: Callable[[], None],
    ) -> None:
        self.yardstick, self.reference, self.candidate = yardstick, yardstick.tape, candidate
        self.relevance, self.groups = relevance, groups
        self.group_of = {call: group for group in groups for call in (*group.ours, *group.theirs)}
        self.matches: dict[Group, dict[int, Match]] = defaultdict(dict)
        """By the place of the result."""
        self.weights: dict[Group, float] = defaultdict(float)
        """To first order, how much the squared error of the results grows with that of the group."""
        self.unchecked: dict[Group, str] = {}
        tables = [(group, at, rows) for group in groups for at, rows in self._tables(group)]
        self._token_counts = {_counts(rows) for _, _, rows in tables if rows[0].width >= NARROW}
        for group, at, rows in tables:
            self._match(group, at, rows)
            tick()

    @functools.cached_property
    def calls(self) -> dict[TapeCall, CallMatch]:
        """For the candidate's calls. Read it once the `matches` are final."""
        return by_call([it for found in self.matches.values() for it in found.values()])

    def rows_of(self, group: Group, at: int) -> tuple[TensorRows, TensorRows] | None:
        """None if the tensors are not plain, or if either side has no element."""
        tapes = self.reference, self.candidate
        numbers = [[call.outputs[at] for call in calls] for calls in (group.ours, group.theirs)]
        if not all(tape.has_plain(it) for tape, it in zip(tapes, numbers, strict=True)):
            return None
        shapes = [tape.shapes(it) for tape, it in zip(tapes, numbers, strict=True)]
        features = feature_axes(shapes[0] + shapes[1], last_only=self.yardstick.last_only)
        ours, theirs = (TensorRows(numbers[it], shapes[it], features, tapes[it].store.get) for it in (0, 1))
        return (ours, theirs) if len(ours) and len(theirs) and ours.width else None

    def _tables(self, group: Group) -> Iterator[tuple[int, tuple[TensorRows, TensorRows]]]:
        call = group.ours[0]
        if (
            call.inputs
            and all(self.reference.root(number).is_state for number in call.inputs)
            and not call.computes
        ):
            return  # a view of a weight
        for at, number in enumerate(call.outputs):
            if self.reference.values[number].is_float:
                if (rows := self.rows_of(group, at)) is None:
                    self.unchecked[group] = "its result is empty, or no plain dense tensor"
                else:
                    yield at, rows

    def _match(self, group: Group, at: int, rows: tuple[TensorRows, TensorRows]) -> None:
        ours, theirs = rows
        sizes = ours.like(self.yardstick.relevance).norms(), theirs.like(self.relevance).norms()
        if (needed := _needed(sizes)) is None:
            self.unchecked[group] = UNUSED
            return
        # Single numbers, such as a variance, count only if there is one for each row of a wider tensor.
        if not ours.axes or (ours.width < 4 and _counts(rows) not in self._token_counts):
            self.unchecked[group] = "its rows cannot be told apart, so the next operator covers it"
            return
        if max(map(len, rows)) > _MOST_ROWS:
            self.unchecked[group] = "it has too many rows, so the next operator covers it"
            return
        limits = torch.zeros(len(ours), dtype=torch.float64, device="cpu")
        if self.yardstick.noisy is not None:
            every = torch.arange(len(ours), device="cpu")
            noise, _, norms, _ = row_errors(ours.like(self.yardstick.noisy), every, ours, every).unbind(1)
            dtypes = (
                self.reference.values[ours.numbers[0]].dtype,
                self.candidate.values[theirs.numbers[0]].dtype,
            )
            # One sample can be lucky in one row, so each gets at least the noise of most rows.
            limits = MARGIN * noise.clamp(min=noise[needed[0]].quantile(0.75))
            limits += floor_of(coarsest(dtypes)) * norms.clamp(min=norms[needed[0]].median())
        match = match_rows(group, rows, (ours.sketches(), theirs.sketches()), needed, limits)
        self.matches[group][at] = match
        self.weights[group] += float((sizes[1][needed[1]] * match.errors[:, 2]).square().sum()) / ours.width

    def match_gradients(self, match: Match, lookups: tuple[Lookup, Lookup], limit: float) -> Match | None:
        """Each row's gradient against that of the row with the same values. `limit` is relative."""
        values = match.ours, match.theirs
        ours, theirs = match.ours.like(lookups[0]), match.theirs.like(lookups[1])
        sizes = ours.norms(), theirs.norms()
        if (needed := _needed(sizes)) is None or self.reference.values[ours.numbers[0]].dtype.is_complex:
            return None
        typical = float(torch.cat([sizes[0][needed[0]], sizes[1][needed[1]]]).mean())
        blur = max(float(match.limits.median()), 1e-6 * float(match.errors[:, 2].mean()), 1e-30)
        # The gradients only choose among rows of equal values.
        left, right = (
            torch.cat([a.sketches() / blur, 2 * b.sketches() / typical], 1)
            for a, b in zip(values, (ours, theirs), strict=True)
        )
        return match_rows(
            match.group, (ours, theirs), (left, right), needed, limit * sizes[0].clamp(min=typical)
        )


def _counts(rows: tuple[TensorRows, TensorRows]) -> tuple[tuple[int, ...], ...]:
    return tuple(it.counts for it in rows)


def _needed(sizes: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The rows that matter on each side. Where a write through a view has hidden that, all do."""
    if not any(it.any() for it in sizes):
        return None
    ours, theirs = (((it > _NEGLIGIBLE * it.max()) | ~it.any()).nonzero()[:, 0] for it in sizes)
    return ours, theirs


def by_call(matches: list[Match]) -> dict[TapeCall, CallMatch]:
    """For each of the candidate's calls, the worst among its results."""

    def rank(it: CallMatch) -> tuple[int, float]:
        return ("agrees", "open", "differs").index(
            it.state
        ) if it.error else -1, it.error.rel_l2 if it.error else 0

    found: dict[TapeCall, CallMatch] = {}
    for match in matches:
        for call, it in zip(match.group.theirs, match.by_call(), strict=True):
            found[call] = max(found.get(call, it), it, key=rank)
    return found
