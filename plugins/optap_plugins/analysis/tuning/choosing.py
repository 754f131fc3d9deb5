"""From the scores to a choice of formats, and the curve of quality against cost."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from optap_plugins.analysis.tuning.formats import CandidateFormat
from optap_plugins.analysis.tuning.plan import CurvePoint
from optap_plugins.analysis.tuning.ranking import OperatorScore
from optap_plugins.analysis.tuning.search import Choice, FormatOption, MoveOrder, Search
from optap_plugins.analysis.tuning.switchable_quant import RoundedOperator

_CURVE_POINTS = 40


def count_kept(choice: Choice) -> int:
    return list(choice.values()).count(None)


@attrs.frozen
class FormatChooser:
    """Chooses a format for each operator, for `tune`. It gives `Search` the costs and the scores."""

    scored: Mapping[str, OperatorScore]
    operators: Mapping[str, RoundedOperator]
    formats: Sequence[CandidateFormat]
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

    def _move_order(self, may_keep: Collection[str]) -> MoveOrder:
        """The cost is the number of operators kept if there is one format, and else the bits."""

        def option(address: str, level: int | None) -> FormatOption:
            cost = self._size(address, level) if len(self.formats) > 1 else float(level is None)
            return FormatOption(level, cost, 0.0 if level is None else self.scored[address].raw_losses[level])

        levels = range(len(self.formats))
        return MoveOrder(
            {
                a: [option(a, level) for level in ([*levels, None] if a in may_keep else levels)]
                for a in self.scored
            }
        )

    def _solve(self, order: MoveOrder) -> Choice | None:
        moves = self.search.shortest(order)
        return None if moves is None else order.choice(self.search.prune(order, moves))

    def choose(self, max_keep: int | None) -> Choice:
        """The cheapest choice found within the budget, or else the best that was tried."""
        limit = len(self.scored) if max_keep is None else max_keep
        choice = self._solve(self._move_order(self.scored))
        if limit < (len(self.scored) if choice is None else count_kept(choice)):
            most_harmed = sorted(self.scored, key=lambda address: -min(self.scored[address].raw_losses))
            choice = self._solve(self._move_order(set(most_harmed[:limit])))
        # One format everywhere is the plan to beat, and estimates that are off can lose to it.
        for level in range(len(self.formats)):
            plain: Choice = dict.fromkeys(self.scored, level)
            cheaper = choice is None or (self.bits(plain) or 0) < (self.bits(choice) or 0)
            if cheaper and self.search.reported_value(plain) <= self.search.budget:
                return plain
        allowed = [pair for pair in self.search.tried if count_kept(pair[0]) <= limit]
        return choice or min(allowed, key=lambda pair: pair[1])[0]

    def curve(self, chosen: Choice, value: float) -> list[CurvePoint]:
        """Every choice that was run, and estimates along the `MoveOrder`, most of them near its start."""
        order = self._move_order(self.scored)
        predict = self.search.reported_value_of if self.search.predicts else None
        lengths = {round((len(order.moves) + 1) ** (n / _CURVE_POINTS)) - 1 for n in range(_CURVE_POINTS + 1)}
        values: dict[tuple[int | None, ...], float | None] = {}
        if predict is not None:
            values = {tuple(order.choice(order.moves[:n]).values()): None for n in sorted(lengths)}
        values |= {tuple(choice.values()): result for choice, result in (*self.search.tried, (chosen, value))}
        points = []
        for levels, measured in values.items():
            choice = dict(zip(self.scored, levels, strict=True))
            raw_loss = sum(
                self.scored[a].raw_losses[level] for a, level in choice.items() if level is not None
            )
            points.append(
                CurvePoint(
                    kept=count_kept(choice),
                    bits=self.bits(choice),
                    estimate=predict(raw_loss) if predict else None,
                    measured=measured,
                    chosen=choice == chosen,
                )
            )
        if len(self.formats) == 1:
            return sorted(points, key=lambda point: (point.kept, point.bits or 0))
        return sorted(points, key=lambda point: (point.bits or 0, point.kept))
