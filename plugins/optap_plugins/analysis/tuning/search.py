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
    """The harm in a real run. Operators that the choice does not list stay as they are."""
    figure_of: Callable[[float], float]
    """The metric for a harm."""
    budget: float
    predicts: bool
    """Whether the options' harms are of the kind that `measure` gives."""
    prune_runs: int
    _harms: list[tuple[Choice, float]] = attrs.field(init=False, factory=list)
    _runs_left: int = attrs.field(init=False, default=0)

    @property
    def tried(self) -> list[tuple[Choice, float]]:
        """Each choice that was run, with its figure."""
        return [(choice, self.figure_of(harm)) for choice, harm in self._harms]

    def _harm(self, choice: Choice) -> float:
        for earlier, harm in self._harms:
            if earlier == choice:
                return harm
        self._harms.append((choice, self._run(choice)))
        return self._harms[-1][1]

    def _run(self, choice: Choice) -> float:
        self._runs_left -= 1
        return self.measure(choice)

    def figure(self, choice: Choice) -> float:
        return self.figure_of(self._harm(choice))

    def _fits(self, harm: float) -> bool:
        return self.figure_of(harm) <= self.budget

    def _passes(self, ladder: Ladder, moves: Iterable[Move]) -> bool:
        return self._fits(self._harm(ladder.choice(moves)))

    def shortest(self, ladder: Ladder) -> list[Move] | None:
        """A prefix that meets the budget while one move fewer does not; None if even all moves miss it."""
        moves = ladder.moves
        if self._passes(ladder, []):
            return []
        if not moves:
            return None
        guess = 1
        if self.predicts:
            lengths = range(len(moves) + 1)
            guess = bisect.bisect_left(lengths, True, key=lambda n: self._fits(ladder.harm(n)))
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
        self._runs_left, last, length = self.prune_runs, moves[-1:], len(moves)
        while self._runs_left > 0:
            if not waiting:
                if not last or len(moves) == length:
                    break
                waiting, last = collections.deque([last]), []  # needed then, but perhaps not now
            group = waiting.popleft()
            if (fewer := _without(moves, group)) == moves:
                continue
            if self._passes(ladder, fewer) and not self._is_luck(ladder, moves, fewer):
                moves = fewer
            elif len(group) > 1:
                waiting += group[: len(group) // 2], group[len(group) // 2 :]
        return moves

    def _is_luck(self, ladder: Ladder, moves: list[Move], fewer: list[Move]) -> bool:
        """Whether `fewer` passes only because its new errors cancel others, which is chance."""
        if not self.predicts:
            return False
        now = self._harm(ladder.choice(moves))
        rise = self._harm(ladder.choice(fewer)) - now

        def cancels(added: float) -> bool:
            return rise < added / 2 and not self._fits(now + added)

        wide, narrow = ladder.options(moves), ladder.options(fewer)
        changed = [address for address in wide if wide[address] != narrow[address]]
        before = sum(wide[address].harm for address in changed)
        if not cancels(sum(narrow[address].harm for address in changed) - before):
            return False
        # Or the estimate is too high, which a run of these operators alone tells.
        alone = {address: narrow[address].level for address in changed}
        return self._runs_left <= 0 or cancels(self._run(alone) - before)


def _without(moves: Sequence[Move], group: Collection[Move]) -> list[Move]:
    """A move stays while a later move of its operator builds on it."""
    dropped, built_on, rest = set(group), set(), []
    for move in reversed(moves):
        if move not in dropped or move.address in built_on:
            built_on.add(move.address)
            rest.append(move)
    return rest[::-1]
