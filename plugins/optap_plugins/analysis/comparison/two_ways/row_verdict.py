"""Judge two runs that split the data differently, explain what sets them apart, and test the explanation."""

import contextlib

import torch

from optap_plugins.analysis.comparison import precision
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.checks.causes import Cause
from optap_plugins.analysis.comparison.culprit import Attempt
from optap_plugins.analysis.comparison.experiments.choices import imposing
from optap_plugins.analysis.comparison.experiments.repair import reads_uninitialised
from optap_plugins.analysis.comparison.experiments.scores import Errors, largest
from optap_plugins.analysis.comparison.experiments.shares import Lookup
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall
from optap_plugins.analysis.comparison.two_ways.blame import BITS, Blame, blame_for, blame_for_use
from optap_plugins.analysis.comparison.two_ways.correspondence import Correspondence
from optap_plugins.analysis.comparison.two_ways.matching import NARROW, CallMatch, Match
from optap_plugins.analysis.comparison.two_ways.origins import (
    Origin,
    find_origins,
    forward_origins,
    readers_in,
)
from optap_plugins.analysis.comparison.two_ways.row_case import UNUSED, RowCase, by_call
from optap_plugins.analysis.comparison.two_ways.row_runs import RowRuns
from optap_plugins.analysis.comparison.two_ways.splicing import (
    Splice,
    reference_choices,
    repairs_for,
    splicing,
)
from optap_plugins.analysis.comparison.verdict import NO_RESULTS, RANDOM, no_noise

_MOST_ROUNDS = 3
_MOST_TRIED = 3
_HELPS = 0.75  # a repair that leaves less of the error than this has removed a part of it


class RowVerdict:
    """The conclusions of one comparison by rows. `compare_rows` turns them into a `Comparison`."""

    def __init__(self, stack: contextlib.ExitStack, ours: Side, theirs: Side, settings: Settings) -> None:
        self.ours, self.theirs, self.settings = ours, theirs, settings
        self.suspects: list[Blame] = []
        """The culprit first."""
        self.attempt: Attempt | None = None
        self.repaired: list[Splice] = []
        """What the `attempt` has repaired."""
        self.accepted: list[Blame] = []
        """Differences that the user's selectors or tolerance pass over."""
        self.backward: dict[TapeCall, CallMatch] = {}
        self.hidden = False
        self.unknown: str | None = None
        self.notes: list[str] = []

        self.runs = RowRuns(stack, ours, theirs, settings)
        self.real_errors = self.runs.real_errors
        self.errors = self.runs.errors
        """Those of the tapped runs, with the same choices on both sides."""
        self.case = self.runs.examine(theirs.tape)

    def conclude(self) -> None:
        self.unknown = self._obstacle()
        if self.unknown is None and (real := self.runs.wrong(self.real_errors)):
            if self._is_random():
                self.unknown = RANDOM
            elif self.runs.noise.failure and not self.settings.strict:
                self.unknown = no_noise(self.runs.noise)
            elif not self.runs.wrong(self.errors):
                self._blame_tapping(real)
            elif not self._flips_explain():
                self._explain(self.runs.wrong(self.errors))
        elif self.unknown is None:
            self._check_ruin()
        if (call := reads_uninitialised(self.runs.runner, self.theirs.tape)) is not None:
            cause = Cause("uninitialised", "The results depend on what happened to be in this new memory.")
            self.suspects.append(Blame(call, cause, None, Origin(call)))

    def _obstacle(self) -> str | None:
        """Why the results cannot be judged."""
        reference, candidate = self.ours.tape, self.theirs.tape
        for a, b in self.runs.outputs.items():
            right, got = (
                list(it.values[it.tapped.outputs[n]].shape) for it, n in ((reference, a), (candidate, b))
            )
            if right != got:
                return (
                    f"The result {a} has the shape {got} in the candidate and {right} in the reference. Pass "
                    "run_reference and run_candidate that return the same positions, without the padding."
                )
        return None if self.runs.outputs else NO_RESULTS

    def _is_random(self) -> bool:
        sides = (self.ours.tape, self.case.yardstick.relevance), (self.theirs.tape, self.case.relevance)
        return any(
            call.is_random
            and (gradient(call.outputs[0]) is not None or not tape.values[call.outputs[0]].is_float)
            for tape, gradient in sides
            for call in tape.calls
        )

    def _blame_tapping(self, real: Errors) -> None:
        self.hidden = True
        self.notes.append(
            f"The error is {largest(real, real):.1e} in an ordinary run, and "
            f"{largest(self.errors, real):.1e} when the operators are exposed. "
            "That turns off fusion, compilation and fast paths, so the rows "
            "describe another computation: look for the fault in those."
        )

    def _check_ruin(self) -> None:
        for item, error in self.real_errors.items():
            if item.kind == "result" and error > precision.RUINOUS and self.runs.scorer.sizes[item] >= 16:
                self.unknown = (
                    f"The result {item.name} is off by {error:.2g}, and rounding alone can do as much. "
                    "Compare the two ways in a wider dtype."
                )

    def _flips_explain(self) -> bool:
        """Rounding may flip a choice between near ties, so the candidate is given the reference's."""
        choices = [] if self.settings.strict else reference_choices(self.case, Correspondence(self.case))
        flipped = [it.pair.candidate for it in choices if it.differs]
        hooks = imposing(choices, on_reference=False)
        if not flipped or (case := self.runs.rerun(*hooks)) is None:
            return False
        errors = self.runs.scorer.of_tape(case.candidate, case.candidate.tapped)
        if is_right := not self.runs.wrong(errors):
            if (
                not _inputs_agree(case, {it.pair.candidate.key for it in choices})
                or self._is_untapped_worse()
            ):
                return False  # a fault may do its harm through the choices
            first = min(flipped, key=lambda it: it.number).address
            error = largest(errors, (it for it in errors if it.kind == "result"))
            self.notes.append(
                f"{first} is the first whose indices or booleans flip with the rounding of its inputs. "
                f"With the reference's choices, the error of the results is {error:.1e}."
            )
        self.case, self.errors, self.runs.hooks = case, errors, hooks
        return is_right

    def _is_untapped_worse(self) -> bool:
        real = self.real_errors
        return bool(
            self.runs.wrong({it: real[it] for it in real if not real[it] <= 2 * self.errors.get(it, 0.0)})
        )

    def _explain(self, wrong: Errors) -> None:
        are_results = next(iter(wrong)).kind == "result"
        if are_results and self.settings.strict:
            self._find_first_bit()
        elif are_results:
            self._explain_forward(wrong)
        # The gradients show how the rows are used as well as the results do, and can be repaired.
        if not (self.suspects or self.accepted) and (gradients := self.runs.wrong(self.errors, ["gradient"])):
            self._explain_backward(gradients)
        if are_results and not (self.suspects or self.accepted):
            self._explain_use(wrong)
        if not (self.suspects or self.accepted or self.unknown):
            self.hidden = True
            self.notes.append(
                "No operator's rows are seen to differ. Look at how the run functions "
                + (
                    "make their results from the model's."
                    if are_results
                    else "add up and clear the gradients."
                )
            )

    def _find_first_bit(self) -> None:
        """In strict mode, any difference is a fault, and the first is the culprit."""
        case = self.case
        calls = (it for it in case.candidate.calls if it in case.calls and self.settings.selects(it))
        if (call := next((it for it in calls if case.calls[it].state == "differs"), None)) is not None:
            blame = blame_for(case, Correspondence(case), origin := Origin(call))
            if not self.settings.selects(blame.call):
                blame = Blame(call, BITS, case.calls[call].error, origin)
            self.suspects = [blame]

    def _may_blame(self, blame: Blame) -> bool:
        is_tolerated = blame.own is not None and 0 < blame.own.rel_l2 <= self.settings.tolerance
        return self.settings.selects(blame.call) and not is_tolerated

    def _explain_forward(self, wrong: Errors) -> None:
        """Repair the likeliest origin. If the error stays, look at the run with that repair for the next."""
        case: RowCase | None = self.case
        passed: list[Splice] = []  # the repairs of what the user accepts
        repaired: dict[Blame, list[Splice]] = {}  # those of suspects, which were not enough
        doubtful: set[Blame] = set()
        for _ in range(_MOST_ROUNDS):
            if case is None or not (origins := forward_origins(case, self.runs.outputs.values())):
                break
            correspondence, readers = Correspondence(case), readers_in(case.candidate)
            blames = [blame_for(case, correspondence, it) for it in origins[:_MOST_TRIED]]
            repairs = [list(repairs_for(case, correspondence, it.call, readers)) for it in blames]
            if not self._may_blame(first := blames[0]):
                self.accepted.append(first)
                passed += repairs[0][0] if repairs[0] else []
                attempt = self.runs.attempt(passed, wrong) if repairs[0] else None
                if attempt is not None and attempt.is_within_noise:
                    return
            else:
                sure = [it for it in self.suspects if it not in doubtful]
                attempts = []
                for blame, options in zip(blames, repairs, strict=True):
                    for splices in options if self._may_blame(blame) else ():
                        splices = [*(splice for it in sure for splice in repaired[it]), *splices]
                        attempt = self.runs.attempt([*passed, *splices], wrong)
                        if attempt is not None and attempt.removes:
                            self.suspects, self.attempt, self.repaired = [*sure, blame], attempt, splices
                            return
                        attempts += [(attempt, splices)] if blame is first and attempt else []
                if attempts and not self.suspects:
                    self.attempt, self.repaired = attempts[-1]
                self.suspects.append(first)
                repaired[first] = repairs[0][-1] if repairs[0] else []
                # Other positions may be undone by the very call that is at fault, where that cannot be seen.
                is_position = first.call.outputs[0] not in case.candidate.activations()
                helps = any(it.after < _HELPS * it.before for it, _ in attempts)
                if first.origin.is_undone or (is_position and not helps):
                    doubtful.add(first)
            if not repairs[0]:
                break
            case = self.runs.rerun(splicing([*passed, *(it for found in repaired.values() for it in found)]))
        self._settle_unconfirmed(wrong)

    def _settle_unconfirmed(self, wrong: Errors) -> None:
        """A difference that is seen to be undone is blamed only if its repair helps."""
        likely = [it for it in self.suspects if it.origin.reaches and not it.origin.is_undone]
        likely = likely or [it for it in self.suspects if not it.origin.is_undone]
        if likely[:1] != self.suspects[:1]:
            self.attempt = None
        self.suspects = likely
        if self.accepted and not likely:
            self.unknown = (
                f"select, exclude or tolerance passed over {self.accepted[0].call.address}, and the error of "
                f"{largest(wrong, wrong):.1e} could not be put down to that. Compare again without them."
            )

    def _wide_matches(self) -> list[tuple[int, Match]]:
        found = ((at, it) for matches in self.case.matches.values() for at, it in matches.items())
        return [(at, it) for at, it in found if it.ours.width >= NARROW and not it.differs]

    def _explain_use(self, wrong: Errors) -> None:
        """All rows agree, so the fault lies after the last of them, as in the weights of a loss."""
        case = self.case
        if not (matches := self._wide_matches()):
            return
        _, last = max(matches, key=lambda it: it[1].group.theirs[-1].number)
        limit = 4 * max(self.runs.noise.limit(it) for it in wrong)
        gradients = case.match_gradients(last, (self.case.yardstick.relevance, case.relevance), limit)
        if gradients is not None and gradients.differs:
            call = next(call for call, it in by_call([gradients]).items() if it.state == "differs")
            self._take(blame_for_use(case, Origin(call), gradients, readers_in(case.candidate), "forward"))

    def _take(self, blame: Blame) -> bool:
        (self.suspects if self._may_blame(blame) else self.accepted).append(blame)
        return bool(self.suspects)

    def _explain_backward(self, wrong: Errors) -> None:
        """The results are right, so the first gradients of rows that differ lead to the fault."""
        case = self.case
        limits = sorted(self.runs.noise.limit(it) for it in self.errors if it.kind == "gradient")
        limit = 0.0 if self.settings.strict else 2 * limits[len(limits) // 2]
        lookups = _gradients(case.reference), _gradients(case.candidate)
        found = {
            (it.group, at): gradients
            for at, it in self._wide_matches()
            if (gradients := case.match_gradients(it, lookups, limit)) is not None
        }
        self.backward, readers = by_call(list(found.values())), readers_in(case.candidate)
        calls = case.candidate.calls
        origins = find_origins(
            reversed(calls), lambda it: readers.get(it, []), self.backward, case.group_of, ()
        )
        for origin in origins[:_MOST_TRIED]:
            group = case.group_of[origin.call]
            gradients = next(it for (of, _), it in found.items() if of is group and it.differs)
            if not self._take(blame := blame_for_use(case, origin, gradients, readers, "backward")):
                return
            if self.settings.strict:
                return
            line = group.theirs[0].op, group.theirs[0].source
            splices = [
                Splice(of, place, it.ours, it.theirs, it.pairs, True)
                for (of, place), it in found.items()
                if it.differs and (of.theirs[0].op, of.theirs[0].source) == line
            ]
            attempt = self.runs.attempt(splices, wrong)
            if origin is origins[0] or (attempt is not None and attempt.removes):
                self.attempt, self.repaired = attempt, splices
            if attempt is not None and attempt.removes:
                self.suspects = [blame]
                return
        self.suspects = self.suspects[:1]


def _inputs_agree(case: RowCase, keys: set[CallKey]) -> bool:
    """Whether the floats that these calls read are seen to be the reference's, but for rounding."""
    tape = case.candidate
    for call in (it for it in tape.calls if it.key in keys):
        for value in map(tape.root, call.inputs):
            if value.is_float and (maker := tape.producer(value.root)) is not None:
                match = case.calls.get(maker)
                is_unused = case.group_of.get(maker) and case.unchecked.get(case.group_of[maker]) == UNUSED
                if not is_unused and (match is None or match.state == "differs"):
                    return False
    return True


def _gradients(tape: Tape) -> Lookup:
    def lookup(number: int) -> torch.Tensor | None:
        found = tape.gradient_of(number)
        return None if found is None else tape.store.get(found)

    return lookup
