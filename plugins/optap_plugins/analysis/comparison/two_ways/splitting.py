"""Tell from two tapes whether the runs split or pad the data differently."""

from collections import Counter, defaultdict

import torch

from optap_plugins.analysis.comparison.case import Side
from optap_plugins.analysis.comparison.distance import sorted_elements
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.analysis.comparison.two_ways.groups import same_weights

_ATTENTION = ("scaled_dot_product_attention", "softmax", "multi_head_attention_forward")


def splits_otherwise(ours: Side, theirs: Side) -> bool:
    """Whether calls correspond many to one throughout, so that they cannot be paired.

    A part that works in chunks, and experts that get other tokens, do not count: segments cover them.
    """
    reference, candidate = ours.tape, theirs.tape
    if not (reference.calls and candidate.calls):
        return False
    if len({it.forward for it in reference.calls}) != len({it.forward for it in candidate.calls}):
        return True
    uses = _uses(reference), _uses(candidate)
    # In the order in which the candidate first uses them.
    weights = same_weights(reference, candidate)
    shared = [(uses[0][weights[b]], calls) for b, calls in uses[1].items() if weights.get(b) in uses[0]]
    if not shared:
        return _has_function(ours, theirs) and _shapes(reference, reference.calls[:1]) != _shapes(
            candidate, candidate.calls[:1]
        )
    split = [_shapes(reference, a) != _shapes(candidate, b) for a, b in shared]
    if _has_function(ours, theirs) and (split[0] or is_rearranged(reference, candidate)):
        return True
    # A model that decodes or pads within its own forward.
    attention = [sum(call.op in _ATTENTION for call in tape.calls) for tape in (reference, candidate)]
    is_repeated = 2 * sum(len(a) != len(b) for a, b in shared) > len(shared)
    return all(attention) and (all(split) or (is_repeated and attention[0] != attention[1]))


def is_rearranged(reference: Tape, candidate: Tape) -> bool:
    """Whether the first layer gets the same numbers in other places, as with left against right padding."""
    tensors = []
    for tape in (reference, candidate):
        calls = next(iter(_uses(tape).values()), [])
        if len(calls) != 1 or not tape.has_plain(numbers := _data(tape, calls[0])[:1]):
            return False
        tensors += tape.tensors(numbers)
    ours, theirs = tensors[0], tensors[1].to(tensors[0])
    if ours.shape != theirs.shape or torch.equal(ours, theirs):
        return False
    return torch.equal(sorted_elements([ours]), sorted_elements([theirs]))


def _has_function(*sides: Side) -> bool:
    return any(side.runner is not None and side.runner.options.function is not None for side in sides)


def _data(tape: Tape, call: TapeCall) -> list[int]:
    return [number for number in call.inputs if not tape.root(number).is_state]


def _uses(tape: Tape) -> dict[int, list[TapeCall]]:
    """For each parameter, the calls that apply it to data."""
    found = defaultdict(list)
    for call in tape.calls:
        for root in map(tape.root, call.inputs):
            if root.origin == "parameter" and not call.is_cast and _data(tape, call):
                found[root.root].append(call)
    return dict(found)


def _shapes(tape: Tape, calls: list[TapeCall]) -> Counter[tuple[tuple[int, ...], ...]]:
    return Counter(tuple(tape.shapes(_data(tape, call)[:1])) for call in calls)
