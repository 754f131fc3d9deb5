"""Go through the paired calls in order, and find those whose own error rounding does not explain.

A value of the reference is *anchored* once it has a counterpart in the candidate. A call whose inputs are
the counterparts of the reference's is judged alone. Any other is judged together with the reference's
calls since the last anchors, which covers the calls that only one side makes.
"""

import math
from collections.abc import Callable

import attrs
import torch

from optap.tracing import Selector
from optap_plugins.analysis.comparison.alignment import Pair, is_same_line
from optap_plugins.analysis.comparison.causes import Cause, cause_of, evidence
from optap_plugins.analysis.comparison.distance import Distance, distance, is_real, worst
from optap_plugins.analysis.comparison.judging import Verdict, floor_of, judge
from optap_plugins.analysis.comparison.replay import Replay
from optap_plugins.analysis.comparison.replay_builder import ReplayBuilder
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, unit
from optap_plugins.capture import CapturedCall
from optap_plugins.capture.arguments import TensorSlot
from optap_plugins.capture.tensors import dtype_name

JUMP = 30
"""How much larger than all earlier errors one must be, to be blamed where no replay is possible."""


@attrs.define
class Finding:
    """What is known of one call. Either side may be missing."""

    reference: TapeCall | None
    candidate: TapeCall | None
    verdict: Verdict = attrs.Factory(Verdict)
    error: Distance | None = None
    cause: Cause | None = None
    remark: str | None = None
    is_direct: bool = False
    follows_sizes: bool = False


@attrs.define
class ForwardChecker:
    reference: Tape
    candidate: Tape
    selector: Selector
    tolerance: float
    configured: bool
    precision: torch.dtype | None = None
    """What a runtime says that it computes in, if that is coarser than the module's dtype."""
    findings: list[Finding] = attrs.Factory(list)
    matched: list[Pair] = attrs.Factory(list)
    first_flip: TapeCall | None = None
    unexplained: str | None = None
    """A difference in the results that no operator can be blamed for."""
    _anchors: dict[int, int] = attrs.Factory(dict)
    _links: set[tuple[int, int]] = attrs.Factory(set)  # of roots
    _linked: set[int] = attrs.Factory(set)  # the candidate's side of those
    _judged: set[int] = attrs.Factory(set)
    _pending: dict[TapeCall, tuple[Pair, Verdict]] = attrs.Factory(dict)
    _level: float = 0.0

    @property
    def replays(self) -> ReplayBuilder:
        return ReplayBuilder(self.reference, self.candidate, self._anchors, self._judged)

    def run(self, pairs: list[Pair], outputs: list[tuple[int, int]], tick: Callable[[], None]) -> None:
        self._anchor(self.reference.example, self.candidate.example)
        for pair in pairs:
            self._visit(pair)
            tick()
        for ours, theirs in outputs:
            self._visit_output(ours, theirs)

    def judge(self, replay: Replay, got: list[int], recorded: list[int]) -> Verdict:
        """The verdict on the candidate's values `got`, where the reference had `recorded`."""
        reference, candidate = self.reference, self.candidate
        if not all((*map(candidate.store.has_plain, got), *map(reference.store.has_plain, recorded))):
            return Verdict(unchecked="its result is no plain dense tensor")
        verdict = judge(replay, candidate.tensors(got), reference.tensors(recorded))
        if verdict.failure is None:
            return verdict
        if verdict.own is not None and self.tolerance and verdict.own.rel_l2 <= self.tolerance:
            return Verdict(verdict.own, self.tolerance)
        if replay.is_random and (replay.working or candidate.values[got[0]].device != str(replay.device)):
            return Verdict(unchecked="its random numbers cannot be drawn again")
        for call in replay.calls:
            if call.number >= 0 and not self.replays.repeats(reference.calls[call.number]):
                return Verdict(unchecked=f"{call.address} gives another result when it is run again")
        return verdict

    def error_of(self, got: list[int], expected: list[int]) -> Distance | None:
        reference, candidate = self.reference, self.candidate
        if all((*map(candidate.store.has_plain, got), *map(reference.store.has_plain, expected))):
            return worst(candidate.tensors(got), reference.tensors(expected))
        return None

    def _visit(self, pair: Pair) -> None:
        ours, theirs = pair.reference, pair.candidate
        if not self._is_selected(theirs) and (pair.exact_match or is_same_line(ours, theirs)):
            self._accept(pair, None)
            return
        replay = self.replays.direct(ours, theirs, follow_sizes=self.first_flip is not None)
        alone = Verdict(unchecked="its inputs are unknown")
        if replay is not None:
            alone = self.judge(replay, theirs.outputs, ours.outputs)
        finding = Finding(ours, theirs, alone, is_direct=replay is not None)
        finding.follows_sizes = replay is not None and replay.follow_sizes
        if replay is not None and self._is_wired(ours, theirs):
            if alone.failure and not pair.exact_match and (self.first_flip or not is_same_line(ours, theirs)):
                self._pending[ours] = pair, alone
                return
            finding.cause = self._cause(pair, alone) or self._unseen_change(ours, theirs)
            self._accept(pair, finding)
            return

        segment, whole = self._judge_segment(ours, theirs)
        if whole.failure and not pair.exact_match:
            self._pending[ours] = pair, alone
            return
        if pair.exact_match and replay is not None:
            finding.cause = self._cause(pair, alone)
        if finding.cause is None and not alone.passed:
            finding.verdict, finding.is_direct = whole, False
        if whole.failure and segment is not None:
            if finding.cause is None:
                self._blame(segment, whole, pair, finding)
            self._settle(segment)
            if replay is not None:  # so that the other readers of these inputs are not blamed again
                self._anchor(ours.inputs, theirs.inputs)
        elif whole.unchecked and finding.cause is None:
            if not pair.exact_match and not alone.passed:
                return
            finding.verdict = attrs.evolve(finding.verdict, unchecked=whole.unchecked)
        self._accept(pair, finding)

    def _visit_output(self, ours: int, theirs: int) -> None:
        """Calls after the last pair have no later pair that would cover them."""
        reference, candidate = self.reference, self.candidate
        if self._is_linked(ours, theirs):
            return
        identity = CapturedCall(lambda it: it, (TensorSlot(0),), {}, written=())
        end = TapeCall(-1, "/output/0", 0, None, [ours], [ours], captured=identity)
        twin = TapeCall(-1, "/output/0", 0, None, [theirs], [theirs])
        segment, whole = self._judge_segment(end, twin)
        if whole.failure and segment is not None:
            finding = Finding(None, None, whole)
            self._blame(segment, whole, Pair(end, twin, True), finding)
            self._settle(segment)
            self._anchor([ours], [theirs])
            if finding.cause is None:
                return
            if not candidate.knows_inputs and (made_by := reference.values[ours].made_by) is not None:
                finding.reference = reference.calls[made_by]
                if not any(it.cause and it.reference is finding.reference for it in self.findings):
                    self._report(finding)
            else:
                self.unexplained = (
                    "The candidate returns another tensor than the reference does, or a hook or a custom "
                    "kernel changes its result after the last operator."
                )

    def _cause(self, pair: Pair, verdict: Verdict) -> Cause | None:
        sides = self.reference, pair.reference, self.candidate, pair.candidate
        if verdict.failure:
            return cause_of(verdict, *sides, configured=self.configured)
        if verdict.passed and not verdict.is_control and not self.tolerance:
            # Too small to stand out from rounding, but the result differs, and there is a reason.
            return evidence(*sides, sure=True)
        return None

    def _judge_segment(self, ours: TapeCall, theirs: TapeCall) -> tuple[Replay | None, Verdict]:
        candidate = self.candidate
        numbers = [
            n for call in (*self._their_segment(theirs), theirs) for n in (*call.inputs, *call.outputs)
        ]
        dtypes = [candidate.values[number].dtype for number in numbers]
        if not candidate.knows_inputs:
            calls = [*self.reference.ancestors(ours.inputs, self.replays.is_anchored), ours]
            dtypes = [self.reference.values[n].dtype for call in calls for n in (*call.inputs, *call.outputs)]
        working = max((it for it in dtypes if it.is_floating_point), key=unit, default=torch.float32)
        if (replay := self.replays.segment(ours, theirs, working)) is None:
            return None, Verdict(unchecked="an input is no plain dense tensor")
        verdict = self.judge(replay, theirs.outputs, ours.outputs)
        if verdict.failure and self.replays.is_blind(replay):
            return None, Verdict(unchecked="an input of it changed where no operator was seen")
        if verdict.failure and self.first_flip is not None and candidate.knows_inputs:
            return None, Verdict(unchecked=f"the runs take different paths since {self.first_flip.address}")
        return replay, verdict

    def _their_segment(self, theirs: TapeCall) -> list[TapeCall]:
        values = self.candidate.values
        return self.candidate.ancestors(theirs.inputs, lambda n: n in self._linked and values[n].root == n)

    def _blame(self, segment: Replay, verdict: Verdict, pair: Pair, finding: Finding) -> None:
        """Name the call that stands for a segment whose result is wrong."""
        if not self.candidate.knows_inputs:
            finding.cause = self._blame_runtime(segment, verdict, pair)
            return
        guesses = [self._pending[call] for call in segment.calls if call in self._pending]
        for guess, alone in guesses:
            if alone.failure and is_same_line(guess.reference, guess.candidate):
                return self._promote(guess, alone, self._cause(guess, alone))
        paired = {
            call for guess, alone in guesses if alone.passed for call in (guess.reference, guess.candidate)
        }
        ours = [call for call in segment.calls[:-1] if call not in paired and not call.is_cast]
        theirs = [
            call for call in self._their_segment(pair.candidate) if call not in paired and not call.is_cast
        ]
        if not (ours or theirs):
            finding.verdict = verdict
            finding.cause = Cause("input", "It is given another tensor than the reference's call is.")
            return
        # Masks and positions are made far from where they are used, so the nearest module comes first.
        named = [call for call in theirs or ours if call.computes] or theirs or ours
        if theirs and not any(call.computes for call in theirs) and any(call.computes for call in ours):
            named = [call for call in ours if call.computes]
        first = next(call for call in named if call.module == named[-1].module)
        for guess, alone in guesses:
            if guess.candidate is first and len(ours) == len(theirs) == 1:
                return self._promote(guess, alone, self._cause(guess, alone))
        ops = [_names(calls) for calls in (theirs, ours)]
        cause = Cause("structure", f"Here the candidate runs {ops[0]}, and the reference {ops[1]}.")
        is_theirs = first in theirs
        self._pending = {key: it for key, it in self._pending.items() if it[0].candidate is not first}
        self._report(
            Finding(None if is_theirs else first, first if is_theirs else None, verdict, None, cause)
        )

    def _blame_runtime(self, segment: Replay, verdict: Verdict, pair: Pair) -> Cause:
        ours, theirs = pair.reference, pair.candidate
        if self.precision is not None:
            coarse = attrs.evolve(segment, working=self.precision)
            if self.judge(coarse, theirs.outputs, ours.outputs).passed:
                return Cause(
                    "precision",
                    f"The runtime computes in {dtype_name(self.precision)}, a lower precision than the "
                    f"module's {dtype_name(segment.working or torch.float32)}.",
                )
        cause = cause_of(verdict, self.reference, ours, self.candidate, theirs, configured=False)
        if hidden := [call.address for call in segment.calls[:-1] if call.computes]:
            listed = ", ".join(hidden[-4:]) + (f" and {len(hidden) - 4} more" if len(hidden) > 4 else "")
            return Cause(
                cause.reason, f"{cause.detail} It shows no result for {listed}, which this includes."
            )
        return cause

    def _settle(self, segment: Replay) -> None:
        """Once a segment has its culprit, the guesses in it that hold by themselves are pairs after all."""
        for call in segment.calls:
            if call in self._pending and self._pending[call][1].passed:
                self._promote(*self._pending[call], None)

    def _promote(self, pair: Pair, verdict: Verdict, cause: Cause | None) -> None:
        del self._pending[pair.reference]
        self._accept(pair, Finding(pair.reference, pair.candidate, verdict, None, cause, is_direct=True))

    def _unseen_change(self, ours: TapeCall, theirs: TapeCall) -> Cause | None:
        """An input that no recorded operator made has no replay. Only a leap in its error gives it away."""
        reference, candidate = self.reference, self.candidate
        for a, b in zip(ours.inputs, theirs.inputs, strict=True):
            if reference.values[a].origin == "unseen" and a not in self._anchors:
                self._anchor([a], [b])
                error, dtype = self.error_of([b], [a]), candidate.values[b].dtype
                usual = max(self._level, floor_of(dtype), floor_of(reference.values[a].dtype))
                if error and not self.first_flip and error.rel_l2 > max(JUMP * usual, self.tolerance):
                    return Cause(
                        "input",
                        f"An input differs by {error.rel_l2:.1e}, and no operator that was seen did that.",
                    )
        return None

    def _is_wired(self, ours: TapeCall, theirs: TapeCall) -> bool:
        return all(map(self._is_linked, ours.inputs, theirs.inputs))

    def _is_linked(self, ours: int, theirs: int) -> bool:
        a, b = self.reference.root(ours), self.candidate.root(theirs)
        if not self.candidate.knows_inputs:
            return False
        return a.is_state or a.origin == b.origin == "unseen" or (a.root, b.root) in self._links

    def _anchor(self, ours: list[int], theirs: list[int]) -> None:
        reference, candidate = self.reference, self.candidate
        for a, b in zip(ours, theirs, strict=False):
            if not reference.values[a].is_state and b in candidate.store:
                self._anchors.setdefault(a, b)
                self._links.add((reference.values[a].root, candidate.values[b].root))
                self._linked.add(candidate.values[b].root)

    def _accept(self, pair: Pair, finding: Finding | None) -> None:
        ours, theirs = pair.reference, pair.candidate
        self.matched.append(pair)
        self._judged.update(theirs.outputs)
        self._anchor(ours.outputs, theirs.outputs)
        error = self.error_of(theirs.outputs, ours.outputs)
        floats = [self.candidate.values[number].dtype.is_floating_point for number in theirs.outputs]
        if error is not None and any(floats) and math.isfinite(error.rel_l2):
            self._level = max(self._level, error.rel_l2)
        is_sound = finding is None or finding.cause is None
        if self.first_flip is None and is_sound and not all(floats) and self._flips(ours, theirs):
            self.first_flip = theirs
        if finding is not None:
            finding.error = error
            self._report(finding)

    def _flips(self, ours: TapeCall, theirs: TapeCall) -> bool:
        for a, b in zip(ours.outputs, theirs.outputs, strict=False):
            if self.candidate.store.has_plain(b) and self.reference.store.has_plain(a):
                got = self.candidate.store.get(b)
                if not is_real(got) and (it := distance(got, self.reference.store.get(a))) and it.mismatches:
                    return True
        return False

    def _report(self, finding: Finding) -> None:
        call = finding.candidate or finding.reference
        if call is not None and self._is_selected(call):
            self.findings.append(finding)

    def _is_selected(self, call: TapeCall) -> bool:
        return self.selector.matches(call.address, call.visit)


def _names(calls: list[TapeCall]) -> str:
    names = [call.op for call in calls if call.computes] or [call.op for call in calls]
    return ("..., " if len(names) > 8 else "") + ", ".join(names[-8:]) or "nothing"
