"""From the scores to a choice of formats, and the curve of quality against cost."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from optap_plugins.analysis.tuning.plan_data import CurvePoint
from optap_plugins.analysis.tuning.search import Choice, FormatOption, MoveOrder, Search

_CURVE_POINTS = 40


def count_kept(choice: Choice) -> int:
    return list(choice.values()).count(None)


@attrs.frozen
class FormatChooser:
    """Chooses a format for each operator, or with a target for each weight. It drives `Search`."""

    raw_losses: Mapping[str, Sequence[float]]
    """Each one's score in each format."""
    sizes: Mapping[str, Mapping[int | None, float]]
    """Each one's bits at the levels that it has, the narrowest first, and last under None as it is."""
    elements: int | None
    """How many elements they have in all; None if the format does not tell its size."""
    by_size: bool
    """Whether the cost is the bits. If not, it is the number kept."""
    search: Search

    @property
    def untuned(self) -> Choice:
        return {name: next(iter(self.sizes[name])) for name in self.raw_losses}

    def bits(self, choice: Choice) -> float | None:
        """The mean over all elements."""
        return (
            self.elements and sum(self.sizes[name][level] for name, level in choice.items()) / self.elements
        )

    def _options(self, name: str, *, may_keep: bool) -> list[FormatOption]:
        return [
            FormatOption(
                level,
                size if self.by_size else float(level is None),
                0.0 if level is None else self.raw_losses[name][level],
            )
            for level, size in self.sizes[name].items()
            if may_keep or level is not None
        ]

    def _move_order(self, may_keep: Collection[str]) -> MoveOrder:
        return MoveOrder({name: self._options(name, may_keep=name in may_keep) for name in self.raw_losses})

    def _least_raw_loss(self, name: str) -> float:
        return min(option.raw_loss for option in self._options(name, may_keep=False))

    def _solve(self, order: MoveOrder) -> Choice | None:
        moves = self.search.shortest(order)
        return None if moves is None else order.choice(self.search.prune(order, moves))

    def choose(self, max_keep: int | None) -> Choice:
        """The cheapest choice found within the budget, or else the best that was tried."""
        limit = len(self.raw_losses) if max_keep is None else max_keep
        choice = self._solve(self._move_order(self.raw_losses))
        if limit < (len(self.raw_losses) if choice is None else count_kept(choice)):
            most_harmed = sorted(self.raw_losses, key=lambda name: -self._least_raw_loss(name))
            choice = self._solve(self._move_order(set(most_harmed[:limit])))
        # One format everywhere is the plan to beat, and estimates that are off can lose to it.
        for level in range(max(map(len, self.raw_losses.values()))):
            plain = {name: level if level in self.sizes[name] else it for name, it in self.untuned.items()}
            cheaper = choice is None or (self.bits(plain) or 0) < (self.bits(choice) or 0)
            if cheaper and self.search.reported_value(plain) <= self.search.budget:
                return plain
        allowed = [pair for pair in self.search.tried if count_kept(pair[0]) <= limit]
        return choice or min(allowed, key=lambda pair: pair[1])[0]

    def choose_with_fallbacks(self, max_keep: int | None, fallbacks: Mapping[str, Collection[int]]) -> Choice:
        """As `choose`, but a weight gets one of its `fallbacks` only if it would otherwise be kept.

        If the budget is missed without them, every weight may have them.
        """

        def choose(allowed: Collection[str]) -> Choice:
            sizes = {
                name: {k: bits for k, bits in each.items() if name in allowed or k not in fallbacks[name]}
                for name, each in self.sizes.items()
            }
            return attrs.evolve(self, sizes=sizes).choose(max_keep)

        def cost(choice: Choice) -> tuple[bool, float]:
            value = self.search.reported_value(choice)
            return (False, self.bits(choice) or 0) if value <= self.search.budget else (True, value)

        first = choose(())
        is_missed = cost(first)[0]
        allowed = [name for name, level in first.items() if fallbacks[name] and (is_missed or level is None)]
        return min(first, choose(allowed), key=cost) if allowed else first

    def curve(self, chosen: Choice, value: float) -> list[CurvePoint]:
        """Every choice that was run, and estimates along the `MoveOrder`, most of them near its start."""
        order = self._move_order(self.raw_losses)
        predict = self.search.reported_value_of if self.search.predicts else None
        lengths = {round((len(order.moves) + 1) ** (n / _CURVE_POINTS)) - 1 for n in range(_CURVE_POINTS + 1)}
        values: dict[tuple[int | None, ...], float | None] = {}
        if predict is not None:
            values = {tuple(order.choice(order.moves[:n]).values()): None for n in sorted(lengths)}
        values |= {tuple(choice.values()): result for choice, result in (*self.search.tried, (chosen, value))}
        points = []
        for levels, measured in values.items():
            choice = dict(zip(self.raw_losses, levels, strict=True))
            raw_loss = sum(self.raw_losses[a][level] for a, level in choice.items() if level is not None)
            points.append(
                CurvePoint(
                    kept=count_kept(choice),
                    bits=self.bits(choice),
                    estimate=predict(raw_loss) if predict else None,
                    measured=measured,
                    chosen=choice == chosen,
                )
            )
        if not self.by_size:
            return sorted(points, key=lambda point: (point.kept, point.bits or 0))
        return sorted(points, key=lambda point: (point.bits or 0, point.kept))
