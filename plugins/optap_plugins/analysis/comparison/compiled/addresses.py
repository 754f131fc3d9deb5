"""Give the nodes of Dynamo's graphs the addresses of the eager run's calls.

A graph that runs eagerly gives the same bits as the model, so a node is known by its result. That holds
across graph breaks and shared blocks, where a node's own record of its module is partial.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable

import torch

from optap_plugins.analysis.comparison.compiled.graphs import NodeCall, Recording, source_of
from optap_plugins.analysis.comparison.distance import distance, sample_of
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, unit


def _fingerprint(tensor: torch.Tensor) -> Hashable:
    sample = sample_of(tensor, 16).cpu()
    sample = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)  # with a stride of 1
    return tuple(tensor.shape), tensor.dtype, sample.view(torch.uint8).numpy().tobytes()


def assign_addresses(recording: Recording, tape: Tape) -> None:
    by_value: dict[Hashable, list[TapeCall]] = defaultdict(list)
    by_name: dict[Hashable, list[TapeCall]] = defaultdict(list)
    for call in tape.calls:
        by_name[call.op, tape.values[call.outputs[0]].shape].append(call)
        if tape.store.has_plain(call.outputs[0]):
            by_value[_fingerprint(tape.store.get(call.outputs[0]))].append(call)

    # First the nodes that have a call on their own line. An equal result tells which of several; there is
    # none if the kernel is not deterministic, or if the model takes another path when it is compiled.
    equals = {it: by_value.get(_fingerprint(it.results[0].load()), []) for it in recording.calls}
    paired: dict[NodeCall, TapeCall] = {}
    last = -1
    for ours in (it for it in recording.calls if not (it.only_unpacks or it.has_body)):
        source, equal = source_of(ours.node), set(equals[ours])
        alike = [it for it in by_name[ours.op, ours.results[0].shape] if source in (None, it.source)]
        if found := _next([it for it in alike if it in equal], last) or _next(alike, last):
            paired[ours], last = found, found.number

    # Then the others, among the calls between their neighbours'.
    ends, last = iter([*(it.number for it in paired.values()), len(tape.calls)]), -1
    end = next(ends)
    for ours in recording.calls:
        if (found := paired.get(ours)) is not None:
            last, end = found.number, next(ends)
        else:
            found = _between(ours, equals[ours], tape.calls[max(last, 0) : end + 1], after=last)
        ours.departure = _departure(ours.results[0].load(), [*equals[ours], *filter(None, [found])], tape)
        ours.source = (found.source if found else None) or source_of(ours.node)
        if found is None:
            module = tape.calls[max(last, 0)].module if tape.calls else ""
            ours.address = f"{module}/{ours.op}/0"
        else:
            ours.address, ours.visit, ours.forward = found.address, found.visit, found.forward


def _between(ours: NodeCall, equal: list[TapeCall], near: list[TapeCall], after: int) -> TapeCall | None:
    """Dynamo has split a call into several nodes, or has traced code that eager does not run."""
    later, source = [it for it in near if it.number > after], source_of(ours.node)
    candidates = (
        *(it for it in later if it in equal and it.op == ours.op),
        *(it for it in near if it in equal),
        *(it for it in (*later, *near) if it.source == source),
    )
    return next(iter(candidates), None)


def _departure(result: torch.Tensor, calls: list[TapeCall], tape: Tape) -> float:
    """From the nearest of these calls' results."""
    least = math.inf
    for call in calls:
        if least and tape.store.has_plain(call.outputs[0]):
            error = distance(result, tape.store.get(call.outputs[0]))
            least = least if error is None else min(least, error.rel_l2)
    return least


def _next(calls: list[TapeCall], after: int) -> TapeCall | None:
    at = bisect.bisect_right(calls, after, key=lambda it: it.number)
    return calls[at] if at < len(calls) else None


def first_departure(recording: Recording) -> NodeCall | None:
    """The node from which on the graphs, run eagerly, no longer give the values of the eager run."""
    # A model may take another path to the same values when it is compiled, so small errors come second.
    for roundings, graph in itertools.product((1.0, 0.0), recording.graphs):
        departed = {
            it.node: it
            for it in graph.calls
            if it.departure > roundings * math.sqrt(unit(it.results[0].dtype)) and not it.only_unpacks
        }
        departed |= {it.node: it for it in graph.calls if it.only_unpacks and it.node.args[0] in departed}
        # Where Dynamo splits a call, the values in between are new too. But those lead to a known one.
        lasting = set()
        for node in reversed(departed):
            if departed[node].written or any(it in lasting or it.op == "output" for it in node.users):
                lasting.add(node)
        if found := next((it for it in graph.calls if it.node in lasting and not it.has_body), None):
            return found
    return None
