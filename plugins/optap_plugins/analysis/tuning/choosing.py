"""From the scores to a choice of formats, and the curve of quality against cost."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from optap_plugins.analysis.tuning.formats import Candidate
from optap_plugins.analysis.tuning.plan import CurvePoint
from optap_plugins.analysis.tuning.ranking import Scored
from optap_plugins.analysis.tuning.search import Choice, Ladder, Option, Search
from optap_plugins.analysis.tuning.switch import Operator

_CURVE_POINTS = 40


def count_kept(choice: Choice) -> int:
    return list(choice.values()).count(None)


@attrs.frozen
class Chooser:
    scored: Mapping[str, Scored]
    operators: Mapping[str, Operator]
    formats: Sequence[Candidate]
    search: Search

    @property
    def untuned(self) -> Choice:
        return dict.fromkeys(self.scored, 0)

    def _size(self, address: str, level: int | None) -> float:
        operator = self.operators[address]
        return operator.elements * (operator.bits if level is None else self.formats[level].bits or 0)

    def bits(self, choice: Choice) -> float | None:
        """The mean over all elements; None if the format does not tell its size."""
        if self.formats[0].bits is None:
            return None
        elements = sum(operator.elements for operator in self.operators.values())
        return sum(self._size(address, level) for address, level in choice.items()) / elements

    def _ladder(self, may_keep: Collection[str]) -> Ladder:
        """With one format the cost is the number kept, and with several the bits."""

        def option(address: str, level: int | None) -> Option:
            cost = self._size(address, level) if len(self.formats) > 1 else float(level is None)
            return Option(level, cost, 0.0 if level is None else self.scored[address].harms[level])

        levels = range(len(self.formats))
        return Ladder(
            {
                a: [option(a, level) for level in ([*levels, None] if a in may_keep else levels)]
                for a in self.scored
            }
        )

    def _solve(self, ladder: Ladder) -> Choice | None:
        moves = self.search.shortest(ladder)
        return None if moves is None else ladder.choice(self.search.prune(ladder, moves))

    def choose(self, max_keep: int | None) -> Choice:
        """The cheapest choice found within the budget, or else the best that was tried."""
        limit = len(self.scored) if max_keep is None else max_keep
        choice = self._solve(self._ladder(self.scored))
        if limit < (len(self.scored) if choice is None else count_kept(choice)):
            neediest = sorted(self.scored, key=lambda address: -min(self.scored[address].harms))
            choice = self._solve(self._ladder(set(neediest[:limit])))
        # One format everywhere is the plan to beat, and estimates that are off can lose to it.
        for level in range(len(self.formats)):
            plain: Choice = dict.fromkeys(self.scored, level)
            cheaper = choice is None or (self.bits(plain) or 0) < (self.bits(choice) or 0)
            if cheaper and self.search.figure(plain) <= self.search.budget:
                return plain
        allowed = [pair for pair in self.search.tried if count_kept(pair[0]) <= limit]
        return choice or min(allowed, key=lambda pair: pair[1])[0]

    def curve(self, chosen: Choice, value: float) -> list[CurvePoint]:
        """Every choice that was run, and estimates along the ladder, which are densest at its start."""
        ladder = self._ladder(self.scored)
        predict = self.search.figure_of if self.search.predicts else None
        steps = range(_CURVE_POINTS + 1)
        lengths = {round((len(ladder.moves) + 1) ** (step / _CURVE_POINTS)) - 1 for step in steps}
        figures: dict[tuple[int | None, ...], float | None] = {}
        if predict is not None:
            figures = {tuple(ladder.choice(ladder.moves[:n]).values()): None for n in sorted(lengths)}
        figures |= {
            tuple(choice.values()): figure for choice, figure in (*self.search.tried, (chosen, value))
        }
        points = []
        for levels, figure in figures.items():
            choice = dict(zip(self.scored, levels, strict=True))
            harm = sum(self.scored[a].harms[level] for a, level in choice.items() if level is not None)
            points.append(
                CurvePoint(
                    kept=count_kept(choice),
                    bits=self.bits(choice),
                    estimate=predict(harm) if predict else None,
                    measured=figure,
                    chosen=choice == chosen,
                )
            )
        if len(self.formats) == 1:
            return sorted(points, key=lambda point: (point.kept, point.bits or 0))
        return sorted(points, key=lambda point: (point.bits or 0, point.kept))
