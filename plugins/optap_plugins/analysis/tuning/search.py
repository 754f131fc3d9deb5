"""Find a cheap choice of formats that meets the budget. Estimates give the order; real runs decide."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

Choice: TypeAlias = dict[str, int | None]


@attrs.frozen
class Option:
    """One way to run one operator. `level` is the place of a format, or None for its own precision."""

    level: int | None
    cost: float
    harm: float


@attrs.frozen
class Move:
    """One operator's step to a wider format."""

    address: str
    before: Option
    after: Option
    gain: float  # harm removed for each unit of cost


def _climb(address: str, options: Sequence[Option]) -> tuple[Option, list[Move]]:
    """The cheapest option, and the steps from it along the lower convex hull of harm against cost."""
    start = here = min(options, key=lambda option: (option.cost, option.harm))
    moves: list[Move] = []
    while ahead := [o for o in options if o.cost > here.cost and o.harm <= here.harm]:
        gains = [0 if o.harm == here.harm else (here.harm - o.harm) / (o.cost - here.cost) for o in ahead]
        gain, best = max(zip(gains, ahead, strict=True), key=lambda p: (p[0], -p[1].cost, -p[1].harm))
        # Rounding must not put an operator's later step in front of its earlier one.
        moves.append(Move(address, here, best, min(gain, moves[-1].gain) if moves else gain))
        here = best
    return start, moves


class Ladder:
    """All moves, the most useful first. Each prefix of them is a choice to try."""

    def __init__(self, options: Mapping[str, Sequence[Option]]) -> None:
        climbs = {address: _climb(address, choices) for address, choices in options.items()}
        self._start = {address: start for address, (start, _) in climbs.items()}
        moves = itertools.chain.from_iterable(moves for _, moves in climbs.values())
        self.moves = sorted(moves, key=lambda move: -move.gain)

    def options(self, moves: Iterable[Move]) -> dict[str, Option]:
        return self._start | {move.address: move.after for move in moves}

    def choice(self, moves: Iterable[Move]) -> Choice:
        return {address: option.level for address, option in self.options(moves).items()}

    def harm(self, length: int) -> float:
        """The estimate after the first `length` moves."""
        return sum(option.harm for option in self.options(self.moves[:length]).values())


@attrs.define
class Search:
    measure: Callable[[Choice], float]
    """The metric in a real run."""
    budget: float
    predict: Callable[[float], float] | None
    """The metric for an estimated harm, if the two are of one kind."""
    prune_runs: int
    tried: list[tuple[Choice, float]] = attrs.field(init=False, factory=list)

    def figure(self, choice: Choice) -> float:
        for earlier, figure in self.tried:
            if earlier == choice:
                return figure
        self.tried.append((choice, self.measure(choice)))
        return self.tried[-1][1]

    def _passes(self, ladder: Ladder, moves: Iterable[Move]) -> bool:
        return self.figure(ladder.choice(moves)) <= self.budget

    def shortest(self, ladder: Ladder) -> list[Move] | None:
        """A prefix that meets the budget while one move fewer does not; None if even all moves miss it."""
        moves, predict = ladder.moves, self.predict
        if self._passes(ladder, []):
            return []
        if not moves:
            return None
        guess = 1
        if predict is not None:
            lengths = range(len(moves) + 1)
            guess = bisect.bisect_left(lengths, True, key=lambda n: predict(ladder.harm(n)) <= self.budget)
        # Stride away from the guess until the answer is enclosed, and then halve.
        failed, passed = 0, None
        length = min(max(guess, 1), len(moves))
        stride = max(1, length // 8)
        while passed is None or passed - failed > 1:
            if self._passes(ladder, moves[:length]):
                passed, length = length, max(length - stride, (failed + length) // 2)
            elif length == len(moves):
                return None
            else:
                limit = len(moves) if passed is None else (length + passed + 1) // 2
                failed, length = length, min(length + stride, limit)
            stride *= 2
        return moves[:passed]

    def prune(self, ladder: Ladder, moves: list[Move]) -> list[Move]:
        """Take back the moves that real runs show to be needless, the least useful first."""
        # The last move is known to be needed. Where there are too many to try singly, groups go first.
        doubtful = moves[-2::-1]
        size = (
            1 if len(doubtful) <= self.prune_runs else math.ceil(len(doubtful) / max(1, self.prune_runs // 3))
        )
        waiting = collections.deque(doubtful[at : at + size] for at in range(0, len(doubtful), size))
        limit, last, length = len(self.tried) + self.prune_runs, moves[-1:], len(moves)
        while len(self.tried) < limit:
            if not waiting:
                if not last or len(moves) == length:
                    break
                waiting, last = collections.deque([last]), []  # needed then, but perhaps not now
            group = waiting.popleft()
            if (fewer := _without(moves, group)) == moves:
                continue
            if self._passes(ladder, fewer):
                moves = fewer
            elif len(group) > 1:
                waiting += group[: len(group) // 2], group[len(group) // 2 :]
        return moves


def _without(moves: Sequence[Move], group: Collection[Move]) -> list[Move]:
    """A move stays while a later move of its operator builds on it."""
    dropped, built_on, rest = set(group), set(), []
    for move in reversed(moves):
        if move not in dropped or move.address in built_on:
            built_on.add(move.address)
            rest.append(move)
    return rest[::-1]
