"""Find a cheap choice of formats that meets the budget. Estimates give the order; real runs decide."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

Choice: TypeAlias = dict[str, int | None]
"""For each address, the index of its format, or None to keep its own precision."""


@attrs.frozen
class FormatOption:
    """One way to run one operator, with its cost and its score. `FormatChooser` lists them for `MoveOrder`.

    `level` is the index of a format, or None for the operator's own precision.
    """

    level: int | None
    cost: float
    raw_loss: float


@attrs.frozen
class Move:
    """The change of one operator to a wider format. `MoveOrder` sorts them, and `Search` tries them."""

    address: str
    before: FormatOption
    after: FormatOption
    gain: float  # raw loss removed for each unit of cost


def _hull_moves(address: str, options: Sequence[FormatOption]) -> tuple[FormatOption, list[Move]]:
    """The cheapest option, and the moves from it along the lower convex hull of raw loss against cost."""
    start = here = min(options, key=lambda option: (option.cost, option.raw_loss))
    moves: list[Move] = []
    while ahead := [o for o in options if o.cost > here.cost and o.raw_loss <= here.raw_loss]:
        gains = [
            0 if o.raw_loss == here.raw_loss else (here.raw_loss - o.raw_loss) / (o.cost - here.cost)
            for o in ahead
        ]
        gain, best = max(zip(gains, ahead, strict=True), key=lambda p: (p[0], -p[1].cost, -p[1].raw_loss))
        # Rounding must not put an operator's later move in front of its earlier one.
        moves.append(Move(address, here, best, min(gain, moves[-1].gain) if moves else gain))
        here = best
    return start, moves


class MoveOrder:
    """The moves of all operators, the most useful first. `Search` tries prefixes of them as choices."""

    def __init__(self, options: Mapping[str, Sequence[FormatOption]]) -> None:
        hulls = {address: _hull_moves(address, choices) for address, choices in options.items()}
        self._start = {address: start for address, (start, _) in hulls.items()}
        moves = itertools.chain.from_iterable(moves for _, moves in hulls.values())
        self.moves = sorted(moves, key=lambda move: -move.gain)

    def options(self, moves: Iterable[Move]) -> dict[str, FormatOption]:
        return self._start | {move.address: move.after for move in moves}

    def choice(self, moves: Iterable[Move]) -> Choice:
        return {address: option.level for address, option in self.options(moves).items()}

    def raw_loss(self, length: int) -> float:
        """The estimate after the first `length` moves."""
        return sum(option.raw_loss for option in self.options(self.moves[:length]).values())


@attrs.define
class Search:
    """Finds, by real runs, few moves that meet the budget. `FormatChooser` drives it."""

    measure: Callable[[Choice], float]
    """The raw loss in a real run. Operators that the choice does not list stay as they are."""
    reported_value_of: Callable[[float], float]
    """Turns a raw loss into the metric's value, which the budget bounds."""
    budget: float
    predicts: bool
    """Whether the sum of the options' raw losses estimates what `measure` gives."""
    prune_runs: int
    _raw_losses: list[tuple[Choice, float]] = attrs.field(init=False, factory=list)
    _runs_left: int = attrs.field(init=False, default=0)

    @property
    def tried(self) -> list[tuple[Choice, float]]:
        """Each choice that was run, with the metric's value."""
        return [(choice, self.reported_value_of(raw_loss)) for choice, raw_loss in self._raw_losses]

    def _raw_loss(self, choice: Choice) -> float:
        for earlier, raw_loss in self._raw_losses:
            if earlier == choice:
                return raw_loss
        self._raw_losses.append((choice, self._run(choice)))
        return self._raw_losses[-1][1]

    def _run(self, choice: Choice) -> float:
        self._runs_left -= 1
        return self.measure(choice)

    def reported_value(self, choice: Choice) -> float:
        return self.reported_value_of(self._raw_loss(choice))

    def _fits(self, raw_loss: float) -> bool:
        return self.reported_value_of(raw_loss) <= self.budget

    def _passes(self, order: MoveOrder, moves: Iterable[Move]) -> bool:
        return self._fits(self._raw_loss(order.choice(moves)))

    def shortest(self, order: MoveOrder) -> list[Move] | None:
        """A prefix that meets the budget while one move fewer does not; None if even all moves miss it."""
        moves = order.moves
        if self._passes(order, []):
            return []
        if not moves:
            return None
        guess = 1
        if self.predicts:
            lengths = range(len(moves) + 1)
            guess = bisect.bisect_left(lengths, True, key=lambda n: self._fits(order.raw_loss(n)))
        # Stride away from the guess until the answer is enclosed, and then halve.
        failed, passed = 0, None
        length = min(max(guess, 1), len(moves))
        stride = max(1, length // 8)
        while passed is None or passed - failed > 1:
            if self._passes(order, moves[:length]):
                passed, length = length, max(length - stride, (failed + length) // 2)
            elif length == len(moves):
                return None
            else:
                limit = len(moves) if passed is None else (length + passed + 1) // 2
                failed, length = length, min(length + stride, limit)
            stride *= 2
        return moves[:passed]

    def prune(self, order: MoveOrder, moves: list[Move]) -> list[Move]:
        """Take back the moves that real runs show to be needless, the least useful first."""
        # The last move is known to be needed. Where there are too many to try singly, groups go first.
        doubtful = moves[-2::-1]
        size = (
            1 if len(doubtful) <= self.prune_runs else math.ceil(len(doubtful) / max(1, self.prune_runs // 3))
        )
        waiting = collections.deque(doubtful[at : at + size] for at in range(0, len(doubtful), size))
        self._runs_left, last, length = self.prune_runs, moves[-1:], len(moves)
        while self._runs_left > 0:
            if not waiting:
                if not last or len(moves) == length:
                    break
                waiting, last = collections.deque([last]), []  # needed then, but perhaps not now
            group = waiting.popleft()
            if (fewer := _without(moves, group)) == moves:
                continue
            if self._passes(order, fewer) and not self._passes_by_cancellation(order, moves, fewer):
                moves = fewer
            elif len(group) > 1:
                waiting += group[: len(group) // 2], group[len(group) // 2 :]
        return moves

    def _passes_by_cancellation(self, order: MoveOrder, moves: list[Move], fewer: list[Move]) -> bool:
        """Whether `fewer` passes only because its new errors cancel others, which is chance."""
        if not self.predicts:
            return False
        now = self._raw_loss(order.choice(moves))
        rise = self._raw_loss(order.choice(fewer)) - now

        def cancels(added: float) -> bool:
            return rise < added / 2 and not self._fits(now + added)

        wide, narrow = order.options(moves), order.options(fewer)
        changed = [address for address in wide if wide[address] != narrow[address]]
        before = sum(wide[address].raw_loss for address in changed)
        if not cancels(sum(narrow[address].raw_loss for address in changed) - before):
            return False
        # Or the estimate is too high, which a run of these operators alone tells.
        alone = {address: narrow[address].level for address in changed}
        return self._runs_left <= 0 or cancels(self._run(alone) - before)


def _without(moves: Sequence[Move], group: Collection[Move]) -> list[Move]:
    """`moves` without `group`, except for those that a later move of the same operator builds on."""
    dropped, built_on, rest = set(group), set(), []
    for move in reversed(moves):
        if move not in dropped or move.address in built_on:
            built_on.add(move.address)
            rest.append(move)
    return rest[::-1]
