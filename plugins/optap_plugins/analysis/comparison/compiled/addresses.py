"""Give the nodes of Dynamo's graphs the addresses of the eager run's calls.

A graph that runs eagerly gives the same bits as the model, so a node is known by its result. That holds
across graph breaks and shared blocks, where a node's own record of its module is partial.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable

import torch

from optap_plugins.analysis.comparison.compiled.graphs import NodeCall, Recording, source_of
from optap_plugins.analysis.comparison.distance import is_same, sample_of
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall


def _fingerprint(tensor: torch.Tensor) -> Hashable:
    sample = sample_of(tensor, 16).resolve_conj().resolve_neg().cpu().contiguous()
    return tuple(tensor.shape), tensor.dtype, sample.view(torch.uint8).numpy().tobytes()


def assign_addresses(recording: Recording, tape: Tape) -> None:
    by_value: dict[Hashable, list[TapeCall]] = defaultdict(list)
    by_name: dict[Hashable, list[TapeCall]] = defaultdict(list)
    for call in tape.calls:
        by_name[call.op, tape.values[call.outputs[0]].shape].append(call)
        if tape.store.has_plain(call.outputs[0]):
            by_value[_fingerprint(tape.store.get(call.outputs[0]))].append(call)

    last, unnamed = -1, []
    for ours in recording.calls:
        result, op, source = ours.results[0].load(), ours.op, source_of(ours.node)
        equal = by_value.get(_fingerprint(result), [])
        ours.is_as_eager = any(is_same(result, tape.store.get(it.outputs[0])) for it in reversed(equal))
        if ours.only_unpacks or ours.has_body:
            found = next((it for it in reversed(equal) if it.number <= last), None)
        else:
            alike = [it for it in by_name[op, ours.results[0].shape] if source in (None, it.source)]
            # Without an equal result, the kernel is not deterministic, or Dynamo has changed the code.
            found = (
                _next([it for it in equal if it.op == op], last) or _next(alike, last) or _next(equal, last)
            )
        if found is None:
            unnamed.append((ours, last))
        else:
            last = max(last, found.number)
            _take_address(ours, found)
    for ours, before in unnamed:
        # Dynamo has split a call into several nodes, or has traced code that eager does not run.
        source = source_of(ours.node)
        near = tape.calls[max(before, 0) : before + 2]
        if found := next((it for it in reversed(near) if it.source == source), None):
            _take_address(ours, found)
        else:
            ours.address, ours.source = f"{near[0].module if near else ''}/{ours.op}/0", source


def _next(calls: list[TapeCall], after: int) -> TapeCall | None:
    at = bisect.bisect_right(calls, after, key=lambda it: it.number)
    return calls[at] if at < len(calls) else None


def _take_address(ours: NodeCall, call: TapeCall) -> None:
    ours.address, ours.visit, ours.forward = call.address, call.visit, call.forward
    ours.source = call.source or source_of(ours.node)


def first_departure(recording: Recording) -> NodeCall | None:
    """The node from which on the graphs, run eagerly, no longer give the values of the eager run."""
    for graph in recording.graphs:
        departed = {it.node: it for it in graph.calls if not it.is_as_eager}
        # Where Dynamo splits a call, the values in between are new too. But those lead to a known one.
        lasting = set()
        for node in reversed(departed):
            if departed[node].written or any(it in lasting or it.op == "output" for it in node.users):
                lasting.add(node)
        if found := next((it for it in graph.calls if it.node in lasting and not it.has_body), None):
            return found
    return None
