"""Make the reference take the candidate's choices: its top-k, its thresholds and its random numbers.

Rounding may flip a choice between near ties, and from there on two healthy runs have little in common.
"""

from functools import partial
from typing import Any, Literal

import attrs
import torch

from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.comparison.checks.forward import error_between, judge_values
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.checks.replay_builder import ReplayBuilder, is_usable
from optap_plugins.analysis.comparison.distance import Distance
from optap_plugins.analysis.comparison.runs.runner import Hook
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall, key_of
from optap_plugins.capture.generators import default_generators

_WITH_VALUES = frozenset({"topk", "sort", "max", "min", "kthvalue", "median", "mode"})
_OTHER_DRAWS = 0.2  # an accumulated error that rounding does not give


@attrs.frozen(eq=False)
class Choice:
    """The outcome of one of the candidate's calls, which another run can be given."""

    pair: Pair
    candidate: Tape
    kind: Literal["discrete", "mask", "generator", "result"]
    differs: bool
    """The reference has chosen otherwise."""
    error: Distance
    """Against the reference's own choice."""

    def impose(self, call: Call, run: Run) -> Any:
        tape, theirs = self.candidate, self.pair.candidate
        if self.kind == "generator":
            assert theirs.generator is not None
            generator = call.kwargs.get("generator") or default_generators({call.tensors[0].device})[-1]
            generator.set_state(tape.store.get(theirs.generator))
            return run()
        result = run()
        own, chosen = tensors_in(result), tape.tensors(theirs.outputs)
        if [it.shape for it in own] != [it.shape for it in chosen]:
            return result
        chosen = [it.to(like, copy=True) for it, like in zip(chosen, own, strict=True)]
        if self.kind == "mask":
            is_kept = (chosen[0] != 0) | (tape.store.get(theirs.inputs[0]) == 0).to(own[0].device)
            chance = call.kwargs.get("p", call.args[1] if len(call.args) > 1 else 0.5)
            chosen[0] = call.tensors[0] * is_kept / max(1 - chance, 1e-30)
        elif self.kind == "discrete":
            chosen = [ours if ours.is_floating_point() else it for ours, it in zip(own, chosen, strict=True)]
            if call.op in _WITH_VALUES and len(own) == 2:
                chosen[0] = _values_at(call, chosen[1])
        replacements = iter(chosen)
        return map_tensors(result, lambda _: next(replacements))


def _values_at(call: Call, indices: torch.Tensor) -> torch.Tensor:
    source, place = call.tensors[0], 2 if call.op in ("topk", "kthvalue") else 1
    dim = call.kwargs.get("dim", call.args[place] if len(call.args) > place else -1)
    if indices.dim() == source.dim():
        return source.gather(dim, indices)
    return source.gather(dim, indices.unsqueeze(dim)).squeeze(dim)


def find_choices(reference: Tape, candidate: Tape, pairs: list[Pair], *, draws: bool) -> list[Choice]:
    """The paired calls that choose, and do so rightly for their own inputs. With `draws`, the random too."""

    def is_discrete(call: TapeCall) -> bool:
        has_floats = any(reference.values[it].is_float and it in activations for it in call.inputs)
        return call.computes and has_floats and not all(reference.values[it].is_float for it in call.outputs)

    activations, builder = reference.activations(), None
    found = []
    for pair in pairs:
        ours, theirs = pair.reference, pair.candidate
        is_random = draws and ours.is_random and theirs.is_random
        if pair.operands is None or not (is_random or is_discrete(ours)):
            continue
        if (error := error_between(reference, ours.outputs, candidate, theirs.outputs)) is None:
            continue
        differs = bool(error.mismatches) or (is_random and error.rel_l2 > _OTHER_DRAWS)
        differs |= is_random and not has_same_state(reference, candidate, pair)
        if differs:
            builder = builder or ReplayBuilder(reference, candidate)
            replay = builder.direct(pair)
            if replay is None or judge_values(replay, theirs.outputs, ours.outputs, []).failure:
                continue
        found.append(
            Choice(
                pair,
                candidate,
                _kind(reference, candidate, pair) if is_random else "discrete",
                differs,
                error,
            )
        )
    return found


def _kind(reference: Tape, candidate: Tape, pair: Pair) -> Literal["mask", "generator", "result"]:
    ours, theirs = pair.reference, pair.candidate
    if "dropout" in ours.op and "alpha" not in ours.op:
        return "mask"
    devices = reference.values[ours.outputs[0]].device, candidate.values[theirs.outputs[0]].device
    has_state = theirs.generator is not None and devices[0] == devices[1] and is_usable(devices[1])
    return "generator" if has_state and ours.input_gradients else "result"


def has_same_state(reference: Tape, candidate: Tape, pair: Pair) -> bool:
    """Whether two random calls began with the generator in one state."""
    ours, theirs = pair.reference.generator, pair.candidate.generator
    if ours is None or theirs is None:
        return False
    return torch.equal(reference.store.get(ours), candidate.store.get(theirs))


def reseeded_call(reference: Tape, candidate: Tape, pairs: list[Pair]) -> Pair | None:
    """The first random call whose generator is in another state, though both sides have drawn alike."""
    paired = {pair.reference: pair for pair in pairs}
    draws = [[call for call in tape.calls if call.is_random] for tape in (reference, candidate)]
    for ours, theirs in zip(*draws, strict=False):
        a, b = reference.values[ours.outputs[0]], candidate.values[theirs.outputs[0]]
        pair = paired.get(ours)
        if pair is None or pair.candidate is not theirs or theirs.generator is None or a.device != b.device:
            break
        if not has_same_state(reference, candidate, pair):
            return pair
        # How much a call takes from the generator may depend on its dtype.
        if (
            a.shape != b.shape
            or ours.options != theirs.options
            or (a.dtype != b.dtype and "dropout" not in ours.op)
        ):
            break
    return None


def imposing(choices: list[Choice], *, on_reference: bool) -> list[Hook]:
    """The hook, if one is needed, that gives a run of either side these choices."""
    by_key: dict[CallKey, Choice] = {
        (it.pair.reference if on_reference else it.pair.candidate).key: it
        for it in choices
        if on_reference or it.kind == "discrete"
    }
    return [partial(_impose, by_key)] if by_key else []


def _impose(choices: dict[CallKey, Choice], call: Call, run: Run) -> Any:
    choice = choices.get(key_of(call))
    return run(in_place=True) if choice is None else choice.impose(call, run)
