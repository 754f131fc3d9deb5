"""What a comparison has concluded so far, and the tools that the steps in `conclusions` share."""

from functools import partial

from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.downcasts import declared_dtype
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.checks.undone import mark_undone
from optap_plugins.analysis.comparison.culprit import Attempt, CulpritSearch
from optap_plugins.analysis.comparison.experiments.choices import imposing
from optap_plugins.analysis.comparison.experiments.noise import Noise
from optap_plugins.analysis.comparison.experiments.repair import Repairer
from optap_plugins.analysis.comparison.experiments.scores import Item, Scorer
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, coarsest

CLEARLY = 4.0  # times the limit of the noise: an error that needs no suspect to be believed


class Verdict:
    """The conclusions of one `Case`. `conclude` draws them, and `assemble` turns them into rows."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.suspects: list[Suspect] = []
        """In the order of the run."""
        self.attempt: Attempt | None = None
        """The repair that confirms the culprit, or else the one that was tried for the first suspect."""
        self.harmless: list[Suspect] = []
        """Differences that do not reach the results."""
        self.accepted: list[Suspect] = []
        """Differences that the user's selectors or tolerance pass over."""
        self.unread: list[Suspect] = []
        """Differences at quantized layers whose format is not known."""
        self.hidden = False
        self.unknown: str | None = None
        self.notes: list[str] = []

        reference, candidate = case.reference, case.candidate
        self.declared = coarsest(map(declared_dtype, (reference, candidate)))
        self.scorer = Scorer(reference, reference.tapped, case.outputs, case.parameters)
        self.errors = self.scorer.of_tape(candidate, candidate.tapped)
        """Those of the tapped runs, with the same choices on both sides and without accepted differences."""
        self.tapped_errors, self.set_aside = self.errors, 0
        self.noise = self.new_noise(self.scorer, aligned=True)
        natural = case.ours.tape
        self.real_scorer = Scorer(natural, _untapped(natural), case.outputs, case.parameters)
        is_real = reference is natural and natural.is_faithful and candidate.is_faithful
        self.real_errors = (
            self.errors if is_real else self.real_scorer.of_tape(candidate, _untapped(candidate))
        )
        """Those of the untapped runs."""
        self.repairer = None
        if case.theirs.runner is not None:
            announce = partial(case.settings.bars.stage, "Trying a repair", None)
            self.repairer = Repairer(
                case.theirs.runner, candidate, case.checks, case.settings.memory_mb, announce
            )

    def new_noise(self, scorer: Scorer, *, aligned: bool) -> Noise:
        case = self.case
        assert case.ours.runner is not None
        hooks = imposing(case.choices, on_reference=True) if aligned else []
        announce = partial(case.settings.bars.stage, "Measuring the rounding noise", None)
        return Noise(
            case.ours.runner, scorer, case.checks, self.declared, hooks, case.settings.memory_mb, announce
        )

    def search(self, items: list[Item]) -> CulpritSearch | None:
        if self.repairer is None:
            return None
        hooks = imposing(self.case.choices, on_reference=False)
        return CulpritSearch(self.repairer, self.scorer, self.noise, hooks, self.errors, items)

    def take(self, suspects: list[Suspect]) -> list[Suspect]:
        """Those that may be blamed. The others are `accepted`."""
        settings = self.case.settings
        taken: list[Suspect] = []
        for suspect in suspects:
            own = suspect.judgement.own
            is_tolerated = settings.tolerance and own is not None and own.rel_l2 <= settings.tolerance
            (self.accepted if is_tolerated or not settings.selects(suspect.call) else taken).append(suspect)
        return taken

    def clear(self, suspects: list[Suspect]) -> None:
        self.harmless += suspects
        self.suspects = [it for it in self.suspects if it not in set(suspects)]

    @property
    def holds_accepted(self) -> bool:
        """Whether `errors` include those of an accepted difference, and so prove nothing."""
        return len(self.accepted) > self.set_aside

    def mark_undone(self, suspects: list[Suspect], known: set[Check]) -> None:
        case = self.case
        case.settings.bars.stage("Following the differences", None)
        results = {(case.reference.values[a].root, case.candidate.values[b].root) for a, b in case.results}
        mark_undone(case.checks, suspects, results, known)


NO_RESULTS = (
    "The results were not judged, or not all: they are no plain tensors or numbers that correspond. "
    "Pass run_reference and run_candidate that return the tensors to compare."
)
RANDOM = (
    "The two runs draw other random numbers, so their results cannot be compared. "
    "Call eval() on both models, or set their dropout to 0."
)


def no_noise(noise: Noise) -> str:
    return f"The rounding noise could not be measured ({noise.failure}), so the results were not judged."


def _untapped(tape: Tape) -> Results:
    return tape.untapped or tape.tapped
