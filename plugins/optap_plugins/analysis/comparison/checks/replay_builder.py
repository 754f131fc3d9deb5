"""Set up replays: which of the reference's calls run, on whose values, and in which dtypes."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import attrs
import torch

from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.checks.quantized_calls import QuantizedCall
from optap_plugins.analysis.comparison.checks.replay import Link, Randomness, Replay, ReplayInput
from optap_plugins.analysis.comparison.runs.shortcuts import slack_of
from optap_plugins.analysis.comparison.runs.tape import (
    CallKey,
    Tape,
    TapeCall,
    Value,
    coarsest,
    is_narrow,
    unit,
)

_SMALL = 1 << 14  # elements, up to which float64 costs next to nothing
_SPARE_BYTES = 128e6  # what one replay may take in any case


@functools.cache
def is_usable(device: str) -> bool:
    """Whether this machine has the device of a saved run."""
    try:
        torch.empty(0, device=device)
    except Exception:  # torch raises a different type for each kind of missing device
        return False
    return True


class ReplayBuilder:
    """Knows which of the candidate's values stand for the reference's, and makes replays that start there."""

    def __init__(
        self, reference: Tape, candidate: Tape, quantized: Mapping[CallKey, QuantizedCall] | None = None
    ) -> None:
        self.reference, self.candidate, self._quantized = reference, candidate, quantized or {}
        self._counterparts: dict[int, list[int]] = defaultdict(list)
        self._links: set[Link] = set()
        self._linked: set[int] = set()  # the candidate's values, and their roots
        sizes = (math.prod(it.shape) * it.dtype.itemsize for it in reference.values)
        self._room = max(_SPARE_BYTES, max(sizes, default=0))
        for a, b in zip(reference.example, candidate.example, strict=False):
            self.link(a, b)

    def link(self, a: int, b: int) -> None:
        """From now on, the candidate's value `b` stands for the reference's `a`."""
        roots = self.reference.values[a].root, self.candidate.values[b].root
        self._counterparts[a].append(b)
        if roots not in self._links and roots[0] != a and not self.reference.values[roots[0]].is_state:
            self._counterparts[roots[0]].append(b)
        self._links.add(roots)
        self._linked.update((b, roots[1]))

    def is_linked(self, a: int, b: int) -> bool:
        """Whether `b` is known to stand for `a`, and has not been rounded since it was checked."""
        ours, theirs = self.reference.root(a), self.candidate.root(b)
        if ours.is_state and theirs.is_state:
            return True
        is_copy = b in self._linked or self.candidate.values[b].narrowest == theirs.narrowest
        return is_copy and (ours.root, theirs.root) in self._links

    def has_counterpart(self, b: int) -> bool:
        return b in self._linked

    def direct(self, pair: Pair) -> Replay | None:
        """The reference's operator, weights and options on the inputs of the candidate's call."""
        reference, candidate = self.reference, self.candidate
        ours, theirs = pair.reference, pair.candidate
        if pair.operands is None:
            return None
        dtypes = [candidate.values[number].dtype for number in theirs.outputs]
        inputs = {}
        for at, (a, place) in enumerate(zip(ours.inputs, pair.operands, strict=True)):
            value, b = reference.values[a], None if place is None else theirs.inputs[place]
            if b is None:  # a weight that the candidate lacks
                dtype = dtypes[0] if value.is_float and dtypes[0].is_floating_point else value.dtype
                inputs[at] = ReplayInput(a, None, dtype, dtype)
                continue
            other = candidate.values[b]
            # Autocast rounds the inputs of the operators that it runs in its dtype.
            rounds = dtypes[0] == theirs.autocast and not theirs.is_cast and other.dtype.is_floating_point
            if b in candidate.store and not self._is_own_weight(a, b):
                inputs[at] = ReplayInput(
                    a, b, other.dtype, dtypes[0] if rounds else other.dtype, 0.0, other.dtype
                )
            elif value.is_float and other.is_float:
                narrowest = max(other.narrowest, dtypes[0], key=unit) if rounds else other.narrowest
                doubt = 0.0 if value.narrowest == narrowest else unit(value.narrowest)
                inputs[at] = ReplayInput(a, None, other.dtype, narrowest, doubt, other.narrowest)
            else:
                inputs[at] = ReplayInput(a, None, value.dtype, value.dtype)
        wide = self._wide([ours], inputs.values(), coarsest(dtypes))
        replay = Replay(
            reference,
            candidate,
            [ours],
            inputs,
            ours.outputs,
            dtypes,
            wide,
            theirs,
            by_place=True,
            slack=max(slack_of(reference, [ours]), slack_of(candidate, [theirs])),
            quantized=self._quantized,
        )
        return (
            attrs.evolve(replay, randomness=randomness_of(candidate, theirs)) if theirs.is_random else replay
        )

    def _is_own_weight(self, a: int, b: int) -> bool:
        """Whether both are weights, or casts of weights that have had no check of their own."""
        theirs = self.candidate.root(b)
        is_checked = b != theirs.root and b in self._linked
        return self.reference.root(a).is_state and theirs.is_state and not is_checked

    def their_calls(self, got: list[int]) -> list[TapeCall]:
        """The candidate's calls that made these values from the nearest that have counterparts."""
        return self.candidate.ancestors(got, self._linked.__contains__, kernels=True)

    def segment(
        self,
        expected: list[int],
        got: list[int],
        theirs: list[TapeCall],
        *,
        may_start: Callable[[int, int], bool] | None = None,
    ) -> Replay:
        """The reference's calls that made `expected` from the nearest values that have counterparts.

        `theirs` are the candidate's calls that made `got`. With `may_start`, which says whether a value and
        its counterpart will do as a start, each Function is one call, as a replay for gradients needs it.
        """
        reference, candidate = self.reference, self.candidate
        used = {candidate.values[n].root for n in (*got, *(n for call in theirs for n in call.inputs))}

        def counterpart(number: int) -> int | None:
            found = self._counterparts.get(number, ())
            if may_start is not None:
                found = [it for it in found if may_start(number, it)]
            return next(
                (it for it in found if candidate.values[it].root in used), found[0] if found else None
            )

        calls = reference.ancestors(
            expected, lambda it: counterpart(it) is not None, whole_functions=may_start is not None
        )
        working, weights = self._dtypes(calls, theirs, got)
        made = {number for call in calls for number in call.outputs}
        inputs = {}
        for number in (*(number for call in calls for number in call.inputs), *expected):
            value = reference.values[number]
            if (b := counterpart(number)) is not None:
                inputs[number] = ReplayInput(number, b, candidate.values[b].dtype, candidate.values[b].dtype)
            elif number not in made:
                dtype = weights.get(value.origin, working) if value.is_float else value.dtype
                inputs[number] = ReplayInput(number, None, dtype, max(dtype, value.narrowest, key=unit))
        dtypes = [candidate.values[number].dtype for number in got]
        last = coarsest((candidate.values[number].narrowest for number in got), working)
        wide = self._wide(calls, inputs.values(), working)
        return Replay(
            reference,
            candidate,
            calls,
            inputs,
            expected,
            dtypes,
            wide,
            None,
            working,
            last,
            slack=max(slack_of(reference, calls), slack_of(candidate, theirs)),
            quantized=self._quantized,
        )

    def _dtypes(
        self, ours: list[TapeCall], theirs: list[TapeCall], got: list[int]
    ) -> tuple[torch.dtype, dict[str, torch.dtype]]:
        """The dtype in which the candidate computes a segment, and those of its parameters and buffers."""
        reference, candidate = self.reference, self.candidate
        if not candidate.knows_inputs:  # a runtime is held to the module's dtypes
            numbers = (number for call in ours for number in (*call.inputs, *call.outputs))
            return coarsest(reference.values[number].dtype for number in numbers), {}
        inputs = [candidate.values[n] for n in (*got, *(n for call in theirs for n in call.inputs))]
        roots = [(candidate.values[it.root], it) for it in inputs]
        weights = {
            origin: coarsest(found)
            for origin in ("parameter", "buffer")
            if (found := [it.narrowest for root, it in roots if root.origin == origin and it.is_float])
        }
        computed = [n for call in theirs if call.computes for n in call.outputs]
        # What a custom kernel or a hook has made was computed somewhere too.
        computed += [it.root for root, it in roots if root.origin == "unseen"]
        between = [
            it.narrowest
            for root, it in roots[len(got) :]
            if root.root not in self._linked and not root.is_state
        ]
        dtypes = [candidate.values[number].dtype for number in computed] + between
        is_double = any(it.dtype == torch.float64 for it in inputs)
        return coarsest(dtypes, torch.float64 if is_double else torch.float32), weights

    def _wide(self, calls: list[TapeCall], inputs: Iterable[ReplayInput], dtype: torch.dtype) -> torch.dtype:
        """float64, unless float32 is exact enough and much quicker, or the tensors are among the largest."""
        numbers = [*(it.ours for it in inputs), *(number for call in calls for number in call.outputs)]
        values: list[Value] = [self.reference.values[number] for number in numbers]
        size = max((math.prod(it.shape) for it in values), default=0)
        if dtype == torch.float64 or any(it.dtype == torch.float64 for it in values):
            return torch.float64
        is_needless = is_narrow(dtype) and size > _SMALL
        return torch.float32 if is_needless or 8 * size > self._room else torch.float64


def randomness_of(tape: Tape, call: TapeCall) -> Randomness | None:
    """None if the call ran on a device that this machine lacks."""
    device = tape.values[call.outputs[0]].device
    state = None if call.generator is None else tape.store.get(call.generator)
    return Randomness(torch.device(device), state, call.seed) if is_usable(device) else None


def own_replay(tape: Tape, call: TapeCall) -> Replay:
    """A call on the values that it had in its own run."""
    values = [tape.values[number] for number in call.inputs]
    inputs = {
        at: ReplayInput(number, None, value.dtype, value.dtype)
        for at, (number, value) in enumerate(zip(call.inputs, values, strict=True))
    }
    dtypes = [tape.values[number].dtype for number in call.outputs]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    randomness = randomness_of(tape, call) if call.is_random else None
    return Replay(
        tape, tape, [call], inputs, call.outputs, dtypes, wide, by_place=True, randomness=randomness
    )
