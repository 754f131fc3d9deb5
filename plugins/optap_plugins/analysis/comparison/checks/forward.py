"""Check the candidate's forward pass piece by piece, each against a replay on the candidate's own values.

A paired call is checked alone. Where its input does not come from a paired call, the segment that made it
is checked as one piece, which covers the calls that only one side makes.
"""

import math
from collections.abc import Callable, Mapping

import attrs
import torch

from optap_plugins.analysis.comparison.checks.judging import Judgement, attempt, floor_of, judge
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.checks.quantized_calls import QuantizedCall
from optap_plugins.analysis.comparison.checks.replay import Link, Replay
from optap_plugins.analysis.comparison.checks.replay_builder import ReplayBuilder, own_replay
from optap_plugins.analysis.comparison.checks.splitting import shared_values, sound_tail
from optap_plugins.analysis.comparison.distance import NONE, Distance, worst
from optap_plugins.analysis.comparison.runs.shortcuts import slack_of
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall, coarsest

_LONG_SEGMENT = 8  # calls that compute, from which the noise of a segment could hide a fault
_UNSEEN_MARGIN = 5


@attrs.define(eq=False)
class Check:
    """Some of the candidate's values, judged against a replay of the reference."""

    replay: Replay
    got: list[int]
    theirs: list[TapeCall]
    """The candidate's calls that it covers."""
    judgement: Judgement
    pair: Pair | None = None
    """The calls whose results these are. None for the input of a call, or a result of the model."""
    reader: Pair | None = None
    """For the input of a call, that call."""
    error: Distance | None = None
    """The accumulated error: against the reference's own run."""

    @property
    def is_direct(self) -> bool:
        return self.replay.counterpart is not None

    @property
    def links(self) -> list[Link]:
        reference, candidate = self.replay.reference, self.replay.candidate
        pairs = zip(self.replay.outputs, self.got, strict=False)
        return [(reference.values[a].root, candidate.values[b].root) for a, b in pairs]


def error_between(reference: Tape, expected: list[int], candidate: Tape, got: list[int]) -> Distance | None:
    if reference.has_plain(expected) and candidate.has_plain(got):
        return worst(candidate.tensors(got), reference.tensors(expected))
    return None


def judge_values(
    replay: Replay,
    got: list[int],
    recorded: list[int],
    sensitivities: list[torch.Tensor | None],
    *,
    is_equal: bool = False,
) -> Judgement:
    """`judge`, but a failure counts only where the replay can be trusted."""
    reference, candidate = replay.reference, replay.candidate
    if not (candidate.has_plain(got) and reference.has_plain(recorded)):
        return Judgement(unchecked="its result is no plain dense tensor")
    judgement = judge(replay, candidate.tensors(got), recorded, sensitivities, is_equal=is_equal)
    if is_equal and judgement.own is not None and judgement.own.rel_l2 > 100 * floor_of(replay.dtype):
        # Either the operator amplifies rounding, or the replay is not what ran. The control tells which.
        judgement = judge(replay, candidate.tensors(got), recorded, sensitivities)
    if judgement.failure is None:
        return judgement
    if replay.is_random and replay.randomness is None and (replay.working is None or _draws(replay, got)):
        return Judgement(unchecked="its random numbers cannot be drawn again")
    for call in replay.calls:
        if not _is_reproducible(reference, call):
            return Judgement(unchecked=f"{call.address} gives another result when it is run again")
    return judgement


def _draws(replay: Replay, got: list[int]) -> bool:
    """Whether the candidate's side of a segment is random too."""
    starts = {it.theirs for it in replay.inputs.values()}
    return any(call.is_random for call in replay.candidate.ancestors(got, starts.__contains__))


def _is_reproducible(tape: Tape, call: TapeCall) -> bool:
    replay = own_replay(tape, call)
    if isinstance(results := attempt(replay, "reference"), Exception) or not tape.has_plain(call.outputs):
        return False
    error = worst(results, tape.tensors(call.outputs))
    return error is not None and error.rel_l2 <= 4 * max(
        floor_of(coarsest(replay.dtypes)), slack_of(tape, [call])
    )


class ForwardChecker:
    """Makes the `checks` of one comparison, in the reference's order."""

    def __init__(
        self,
        reference: Tape,
        candidate: Tape,
        sensitivity: Callable[[int], torch.Tensor | None],
        quantized: Mapping[CallKey, QuantizedCall],
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.builder = ReplayBuilder(reference, candidate, quantized)
        self.checks: list[Check] = []
        self._sensitivity = sensitivity
        self._equal: set[Link] = set()  # the values that are the same on both sides, bit for bit
        self._level = 0.0  # the largest accumulated error so far

    def run(self, pairs: list[Pair], outputs: list[tuple[int, int]], tick: Callable[[], None]) -> None:
        for pair in pairs:
            self._check_pair(pair)
            tick()
        for a, b in outputs:
            if not self.builder.is_linked(a, b):
                self._accept(self._check_segment([a], [b]))

    def _check_pair(self, pair: Pair) -> None:
        ours, theirs = pair.reference, pair.candidate
        if pair.operands is None:
            if len(ours.outputs) == len(theirs.outputs):
                self._accept(self._check_segment(ours.outputs, theirs.outputs), pair)
            return
        edges = [
            (ours.inputs[at], theirs.inputs[it]) for at, it in enumerate(pair.operands) if it is not None
        ]
        failed = []
        for a, b in dict.fromkeys(edges):
            if not self.builder.is_linked(a, b):
                check = self._check_segment([a], [b], pair)
                if check.judgement.failure:
                    failed.append(check)
                else:
                    self._accept(check)
        if failed and not pair.is_sure:
            # The two calls may merely look alike, as parts of two ways to write one formula.
            whole = self._check_segment(ours.outputs, theirs.outputs, narrows_down=False)
            if whole.judgement.passed:
                return self._accept(whole, pair)
            if len(failed) == len(edges) > 1 and all(it.theirs or it.replay.calls for it in failed):
                return self._accept(whole)
        for check in failed:
            self._accept(check)
        replay = self.builder.direct(pair)
        assert replay is not None
        error = error_between(self.reference, ours.outputs, self.candidate, theirs.outputs)
        is_equal = self._is_equal(error, ours.outputs, theirs.outputs) and self._equal.issuperset(
            replay.links
        )
        judgement = self._judge(replay, theirs.outputs, is_equal=is_equal)
        self._accept(Check(replay, theirs.outputs, [theirs], judgement, error=error), pair)

    def _is_equal(self, error: Distance | None, expected: list[int], got: list[int]) -> bool:
        pairs = zip(expected, got, strict=False)
        return error is NONE and all(
            self.reference.values[a].dtype == self.candidate.values[b].dtype for a, b in pairs
        )

    def _check_segment(
        self, expected: list[int], got: list[int], reader: Pair | None = None, *, narrows_down: bool = True
    ) -> Check:
        """A segment that is long or fails is split first, and the checks of its early parts are kept."""
        check = self._new_segment(expected, got)
        is_long = sum(call.computes for call in check.replay.calls) > _LONG_SEGMENT
        if not is_long:
            self._judge_segment(check)
        if is_long or (check.judgement.failure and check.replay.calls and check.theirs):
            count = len(self.checks)
            for a, b in shared_values(check.replay, check.theirs, got):
                if self._judge_segment(part := self._new_segment([a], [b])).passed:
                    self._accept(part)
            if is_long or len(self.checks) > count:
                self._judge_segment(check := self._new_segment(expected, got))
        own, limit = check.judgement.own, check.judgement.explained or 0.0
        if narrows_down and check.judgement.failure and own is not None and own.rel_l2 > 2 * limit:
            start = sound_tail(check.replay, check.theirs, got, limit)
            if (
                start is not None
                and self._judge_segment(head := self._new_segment([start[0]], [start[1]])).failure
            ):
                head.reader = reader
                self._accept(head)
                self._judge_segment(check := self._new_segment(expected, got))
        check.reader = reader
        return check

    def _new_segment(self, expected: list[int], got: list[int]) -> Check:
        theirs = self.builder.their_calls(got)
        return Check(self.builder.segment(expected, got, theirs), got, theirs, Judgement())

    def _judge_segment(self, check: Check) -> Judgement:
        replay = check.replay
        judgement = self._judge(replay, check.got)
        own = [it.ours for it in replay.inputs.values() if it.theirs is None]
        if judgement.failure and any(self.reference.root(it).origin in ("unseen", "example") for it in own):
            # The replay began from the reference's own value, so its result holds all earlier errors too.
            limit = _UNSEEN_MARGIN * max(self._level, floor_of(replay.dtype))
            if judgement.own is not None and judgement.own.rel_l2 <= limit:
                judgement = Judgement(unchecked="an input of it changed where no operator was seen")
            elif judgement.own is not None:
                judgement = attrs.evolve(judgement, explained=limit)
        check.judgement = judgement
        return judgement

    def _judge(self, replay: Replay, got: list[int], *, is_equal: bool = False) -> Judgement:
        sensitivities = list(map(self._sensitivity, replay.outputs))
        return judge_values(replay, got, replay.outputs, sensitivities, is_equal=is_equal)

    def _accept(self, check: Check, pair: Pair | None = None) -> None:
        """Keep a check. Even if it failed, later ones start from its values, so a fault is blamed once."""
        check.pair = pair
        if not check.is_direct:
            check.error = error_between(self.reference, check.replay.outputs, self.candidate, check.got)
        if self._is_equal(check.error, check.replay.outputs, check.got):
            self._equal.update(check.links)
        else:
            self._equal.difference_update(check.links)
        self.checks.append(check)
        for a, b in zip(check.replay.outputs, check.got, strict=False):
            self.builder.link(a, b)
        if check.error and math.isfinite(check.error.rel_l2) and self.candidate.values[check.got[0]].is_float:
            self._level = max(self._level, check.error.rel_l2)
