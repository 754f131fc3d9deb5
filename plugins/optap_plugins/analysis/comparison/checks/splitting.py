"""Find the values inside a segment that both sides compute, so that it can be checked in parts."""

import math
from collections import defaultdict

import numpy as np
import torch

from optap_plugins.analysis.comparison.checks.judging import shaped_like
from optap_plugins.analysis.comparison.checks.replay import Replay
from optap_plugins.analysis.comparison.distance import sample_of, worst
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, is_narrow

_LARGEST = 1e4  # beyond it, a value may be a mask, whose size means nothing
_MOST_CALLS = 40
_MOST_TRIES = 24


def _sample(tensor: torch.Tensor) -> np.ndarray:
    part = sample_of(tensor).cpu()
    part = part.abs() if part.is_complex() else part
    return part.double().nan_to_num(0).clamp(-_LARGEST, _LARGEST).numpy()


class ValueIndex:
    """Finds the value of a tape that is nearest to a tensor, by a few of its elements."""

    def __init__(self, tape: Tape, numbers: list[int]) -> None:
        self._tape = tape
        self._numbers: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for number in filter(tape.store.has_plain, numbers):
            value = tape.values[number]
            self._numbers[math.prod(value.shape), value.is_float].append(number)
        self._samples: dict[tuple[int, bool], np.ndarray] = {}

    def take(self, tensor: torch.Tensor, tolerance: float) -> int | None:
        """The nearest value within a relative `tolerance`. It is not found a second time."""
        key = tensor.numel(), tensor.is_floating_point() or tensor.is_complex()
        if not tensor.numel() or not (numbers := self._numbers.get(key)):
            return None
        if key not in self._samples:
            self._samples[key] = np.stack([_sample(it) for it in map(self._tape.store.get, numbers)])
        samples, wanted = self._samples[key], _sample(tensor)
        errors = np.linalg.norm(samples - wanted, axis=1)
        at = int(errors.argmin())
        if not errors[at] <= (tolerance if key[1] else 0) * np.linalg.norm(wanted):
            return None
        samples[at] = np.inf
        return numbers[at]


def tolerance_of(replay: Replay) -> float:
    """A loose limit for a first guess, which a check then has to bear out."""
    return 0.05 if is_narrow(replay.dtype) else 1e-3


def shared_values(replay: Replay, theirs: list[TapeCall], got: list[int]) -> list[tuple[int, int]]:
    """Guesses at values of both sides that are the same, in the reference's order.

    The replay goes on from the candidate's value at each of them, so that rounding errors do not add up.
    """
    reference, candidate = replay.reference, replay.candidate
    ends = {candidate.values[number].root for number in got}
    made = [n for call in theirs for n in call.outputs if candidate.values[n].root == n]
    index, found = ValueIndex(candidate, made), []
    ours = {reference.values[number].root for number in replay.outputs}

    def visit(number: int, tensor: torch.Tensor) -> torch.Tensor:
        if reference.values[number].root != number:
            return tensor
        if (other := index.take(tensor, tolerance_of(replay))) is None:
            return tensor
        if number in ours and other in ends:  # which is the whole segment
            return tensor
        found.append((number, other))
        return candidate.store.get(other).to(tensor).reshape(tensor.shape)

    try:
        replay.run("exact", visit=visit)
    except Exception:  # the check of the whole segment reports that it cannot be run
        return found
    return found


def sound_tail(
    replay: Replay, theirs: list[TapeCall], got: list[int], limit: float
) -> tuple[int, int] | None:
    """For a segment that fails, the earliest values of both sides from which on it would not.

    The fault lies before them, as where a norm is skipped in front of a fused layer.
    """
    reference, candidate = replay.reference, replay.candidate
    if len(replay.calls) > _MOST_CALLS or not candidate.has_plain(got):
        return None
    results = candidate.tensors(got)

    def read(tape: Tape, calls: list[TapeCall]) -> list[int]:
        numbers = dict.fromkeys(number for call in calls if call.computes for number in call.inputs)
        return [it for it in numbers if tape.values[it].is_float and not tape.root(it).is_state]

    starts = {it.ours: it.theirs for it in replay.inputs.values()}
    options = [
        (a, b)
        for a in read(reference, replay.calls)
        for b in filter(candidate.store.has_plain, read(candidate, theirs))
        if math.prod(reference.values[a].shape) == math.prod(candidate.values[b].shape)
        and not (a in starts and b in starts.values())
    ]
    for a, b in options[:_MOST_TRIES]:
        other = candidate.store.get(b).reshape(reference.values[a].shape)
        try:
            exact = replay.run(
                "exact",
                substitute=lambda it: other if it.ours == a else None,  # noqa: B023
                visit=lambda number, it: other.to(it) if number == a else it,  # noqa: B023
            )
        except Exception:  # then these two do not correspond
            continue
        if (error := worst(results, shaped_like(exact, results))) is not None and error.rel_l2 <= limit:
            return a, b
    return None
