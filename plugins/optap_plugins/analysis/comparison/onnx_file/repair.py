"""Run a graph with the results of some segments replaced by those of the reference's calls."""

from collections.abc import Sequence

import torch

from optap.runtime import BackendError
from optap_plugins.analysis.comparison.onnx_file.case import FileCase
from optap_plugins.analysis.comparison.onnx_file.running import Tensors
from optap_plugins.analysis.comparison.onnx_file.segments import Segment
from optap_plugins.analysis.comparison.onnx_file.values import Match


def repaired(case: FileCase, segments: Sequence[Segment], *, as_it_is: bool = False) -> Tensors | None:
    """The outputs of the float form, or of the file `as_it_is`. None if it does not run with that repair.

    Each segment is repaired on the values of the run in which those before it are repaired.
    """
    graph, runner = case.file.graph if as_it_is else case.lowered.graph, case.file.runner
    replaced: Tensors = {}

    def name_of(match: Match) -> str | None:
        return case.name_in_file(match.name) if as_it_is else match.name

    case.settings.bars.stage("Trying a repair", None)
    try:
        for segment in _with_bypassing(case, segments):
            links = case.checker.links
            matches = {links[n].match for call in segment.calls for n in call.inputs if n in links}
            names = {match: name for match in matches if (name := name_of(match)) is not None}
            if (target := name_of(segment.match)) is None or len(names) < len(matches):
                return None
            stale = [name for name in names.values() if any(graph.follows(name, it) for it in replaced)]
            values = runner.values(graph, case.file.feeds, stale, replaced)
            inputs = {match: case.actual(match) if as_it_is else case.values.of(match) for match in matches}
            inputs |= {
                match: _laid_out(match, values[name]) for match, name in names.items() if name in values
            }
            right = case.checker.expected(segment, inputs.__getitem__, case.checker.decoded([segment]))
            if right is None:
                return None
            replaced[target] = segment.match.restored(right, case.values.get(segment.match.name))
        return runner.values(graph, case.file.feeds, case.file.outputs.values(), replaced)
    except BackendError:
        return None


def _with_bypassing(case: FileCase, segments: Sequence[Segment]) -> list[Segment]:
    """In order, with the right ones that follow them in the reference, and come from their nodes.

    A fused node may give both a sum and its norm, and replacing the one leaves the other as it was.
    """
    graph, chosen = case.lowered.graph, {it.number: it for it in segments}
    for segment in (it for it in case.segments if not it.fails):
        read = (chosen[n] for call in segment.calls for n in call.inputs if n in chosen)
        if any(graph.producer(segment.match.name) in it.main_nodes for it in read):
            chosen.setdefault(segment.number, segment)
    return sorted(chosen.values(), key=lambda it: it.number)


def _laid_out(match: Match, tensor: torch.Tensor) -> torch.Tensor:
    """The repair of a wrong shape changes the shapes that follow."""
    return match.laid_out(tensor) if tensor.numel() == torch.Size(match.shape).numel() else tensor
