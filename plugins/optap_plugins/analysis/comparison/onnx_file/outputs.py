"""Which output of the file is which result of the reference."""

import math
import re
from collections.abc import Collection

import attrs

from optap_plugins.analysis.comparison.onnx_file.binding import error_of
from optap_plugins.analysis.comparison.onnx_file.graph import Graph
from optap_plugins.analysis.comparison.onnx_file.running import Tensors
from optap_plugins.analysis.comparison.runs.tape import Tape

_UNLIKE = 0.5  # a relative error from which on the values do not say whether two tensors belong together
_NUMBERED = re.compile(r"out(put)?s?|results?|y|.*\d", re.IGNORECASE)  # a name that nobody has chosen


@attrs.define
class OutputPairs:
    """What `pair_outputs` has decided."""

    names: dict[str, str]
    """For each result of the reference that is compared, the file's output."""
    notes: list[str] = attrs.Factory(list)
    doubt: str | None = None
    """Why there can be no all-clear: an output may be a result gone wrong, or something else."""


def pair_outputs(tape: Tape, graph: Graph, expected: Tensors, got: Tensors) -> OutputPairs:
    """By name, then by values. Of those that are left, by order, unless their names or weights differ."""
    found = OutputPairs(paired := {name: name for name in expected if name in got})
    fitting = [
        (error_of(theirs, ours), a, b)
        for a, ours in expected.items()
        for b, theirs in got.items()
        if a not in paired and b not in paired
        if ours.squeeze().shape == theirs.squeeze().shape
        and ours.is_floating_point() == theirs.is_floating_point()
    ]
    doubtful = []
    # Of outputs that are like no result, the order says more than the size of the error.
    for error, a, b in sorted(fitting, key=lambda it: min(it[0], _UNLIKE)):
        if a in paired or b in paired.values():
            continue
        if error < _UNLIKE or not _are_chosen(tape, a, b):
            paired[a] = b
            continue
        ours, theirs = _weights_of_result(tape, a, expected), _weights_of_output(graph, b)
        if ours & theirs or len(expected) == len(got) == 1:
            paired[a] = b
            found.notes.append(f"The file's output {b} was taken for {a}, although their names differ.")
        elif bool(ours) == bool(theirs):
            doubtful.append((a, b))
    left, right = [it for it in expected if it not in paired], [it for it in got if it not in paired.values()]
    if not paired and not doubtful:
        paired |= zip(left, right, strict=False)
    elif len(left) == len(right):
        paired |= {a: b for a, b in zip(left, right, strict=True) if not _are_chosen(tape, a, b)}
    for a, b in [(a, b) for a, b in doubtful if a not in paired and b not in paired.values()][:1]:
        found.doubt = (
            f"The file's output {b} has the shape of {a}, with another name and other values. It may be that "
            "result gone wrong, or something else. Pass a run_reference that returns a dict with the file's "
            f"names: with {b} if the two should be equal, and else without {a}."
        )
    found.names = {name: paired[name] for name in expected if name in paired}
    return found


def _are_chosen(tape: Tape, *names: str) -> bool:
    """Whether people have named these. An exporter numbers an output, or names it after its operator."""
    ops = {it.op for it in tape.calls}
    return not any(_NUMBERED.fullmatch(it) or it in ops for it in names)


def _weights_of_result(tape: Tape, name: str, names: Collection[str]) -> set[int]:
    """The sizes of the weight matrices that only this result depends on."""
    outputs = tape.tapped.outputs
    shared = set(tape.ancestors([outputs[it] for it in names if it != name], lambda _: False))
    calls = (it for it in tape.ancestors([outputs[name]], lambda _: False) if it not in shared)
    values = (tape.values[number] for call in calls for number in call.inputs)
    return {math.prod(it.shape) for it in values if it.origin == "parameter" and _is_matrix(it.shape)}


def _weights_of_output(graph: Graph, name: str) -> set[int]:
    shared = set(graph.ancestors(it for it in graph.outputs if it != name))
    nodes = (it for it in graph.ancestors([name]) if it not in shared)
    constants = (graph.constant(it) for node in nodes for it in node.inputs)
    return {it.numel() for it in constants if it is not None and _is_matrix(it.shape)}


def _is_matrix(shape: Collection[int]) -> bool:
    return sum(size > 1 for size in shape) > 1
