"""Search among the suspects for the one whose repair removes the difference."""

import math
from collections.abc import Collection, Iterator, Sequence

import attrs

from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.experiments.noise import Noise
from optap_plugins.analysis.comparison.experiments.repair import Repairer
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item, Scorer, largest
from optap_plugins.analysis.comparison.runs.runner import Hook

_MOST_TRIED = 4
_FALL = 10  # a repair that divides the error by this has removed the difference, even if some is left
_FALL_TO_NOISE = 1.5


@attrs.frozen(eq=False)
class Attempt:
    """What one repair did to the errors that were in question."""

    suspects: Sequence[Suspect]
    """Those that were repaired. The first is the one that it speaks for."""
    items: Collection[Item]
    before: float
    after: float
    is_within_noise: bool
    was_wrong: bool = True
    """The errors were beyond the noise before, so that there was something to remove."""
    is_apart: bool = False
    """Both errors are without that of the quantized layers, which were repaired in both runs."""

    @property
    def removes(self) -> bool:
        if not (self.was_wrong and math.isfinite(self.after)):
            return False
        return (
            self.before >= self.after * (_FALL_TO_NOISE if self.is_within_noise else _FALL)
            and self.before > 0
        )

    @property
    def harms(self) -> bool:
        return self.after > 2 * self.before and not self.is_within_noise


def effect_of(suspect: Suspect) -> float:
    """To first order, how much of the squared error of the results is the suspect's."""
    if suspect.phase == "backward":
        return abs(suspect.judgement.effect)
    return sum(abs(check.judgement.effect) for check in suspect.checks)


@attrs.frozen(eq=False)
class CulpritSearch:
    """Repairs suspects, and measures the errors of `items` against those before. `Verdict` makes one."""

    repairer: Repairer
    scorer: Scorer
    noise: Noise
    hooks: list[Hook]
    errors: Errors
    items: Collection[Item]

    def attempt(self, suspects: Sequence[Suspect], known: Sequence[Suspect] = ()) -> Attempt | None:
        """None if the candidate cannot run with this repair. The `known` differences are repaired too."""
        if not all(it.checks for it in suspects):
            return None
        gradients = any(item.kind == "gradient" for item in self.items)
        errors = self.repairer.errors([*suspects, *known], self.scorer, self.hooks, gradients=gradients)
        if errors is None or not (items := [item for item in self.items if item in errors]):
            return None
        is_within_noise = all(errors[item] <= self.noise.limit(item) for item in items)
        if math.isinf(largest(errors, items)) and math.isfinite(largest(self.errors, items)):
            return None  # the reference's result does not fit in there, as with another shape
        was_wrong = any(self.noise.is_worth_repairing(item, self.errors[item]) for item in items)
        before, after = largest(self.errors, items), largest(errors, items)
        return Attempt(suspects, items, before, after, is_within_noise, was_wrong)

    def attempt_apart(self, suspects: Sequence[Suspect], known: Sequence[Suspect]) -> Attempt | None:
        """As `attempt`, but the error before is measured with the `known` differences repaired too."""
        gradients = any(item.kind == "gradient" for item in self.items)
        if (errors := self.repairer.errors(known, self.scorer, self.hooks, gradients=gradients)) is None:
            return None
        search = attrs.evolve(self, errors=errors)
        attempt = search.run([list(suspects)], known)
        return attempt and attrs.evolve(attempt, is_apart=True)

    def run(self, ranks: list[list[Suspect]], known: Sequence[Suspect]) -> Attempt | None:
        """The first repair that removes the difference, or else that of the first suspect.

        `ranks` has the suspects in groups, from the likeliest down. Each group is in the order of the run.
        """
        first = None
        tried: set[frozenset[Suspect]] = set()
        for suspects in self._repairs(ranks):
            if (key := frozenset(suspects)) not in tried:
                tried.add(key)
                attempt = self.attempt(suspects, known)
                if attempt is not None and attempt.removes:
                    return attempt
                first = first if len(tried) > 1 else attempt
        return first

    def _repairs(self, ranks: list[list[Suspect]]) -> Iterator[list[Suspect]]:
        so_far: list[Suspect] = []
        for suspects in filter(None, ranks):
            groups: list[list[Suspect]] = []
            for suspect in suspects:
                if (group := next((it for it in groups[:64] if it[0].is_like(suspect)), None)) is None:
                    groups.append(group := [])
                group.append(suspect)
            weighty = max(groups, key=lambda group: sum(map(effect_of, group)))
            for group in [groups[0], weighty, *groups[1 : _MOST_TRIED - 1]]:
                group = _first_that_matters(group)
                yield group[:1]
                yield group
            so_far += suspects
            yield _first_that_matters(so_far)


def _first_that_matters(suspects: list[Suspect]) -> list[Suspect]:
    """With the first in front whose share is not negligible, or cannot be told."""
    most = max(map(effect_of, suspects))
    first = next(it for it in suspects if not 0 < effect_of(it) < most / 1000)
    return [first, *(it for it in suspects if it is not first)]
