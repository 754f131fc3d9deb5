"""Check the nodes between links against the reference's calls between the same links."""

import math
from collections.abc import Callable, Collection, Iterable

import attrs
import torch

from optap_plugins.analysis.comparison.checks.judging import Judgement, attempt, judge
from optap_plugins.analysis.comparison.checks.replay import Replay, ReplayInput
from optap_plugins.analysis.comparison.onnx_file import constants
from optap_plugins.analysis.comparison.onnx_file.constants import Substitutes, WeightPair
from optap_plugins.analysis.comparison.onnx_file.graph import Node, type_name
from optap_plugins.analysis.comparison.onnx_file.linking import Link, Linker
from optap_plugins.analysis.comparison.onnx_file.lowering import Lowered
from optap_plugins.analysis.comparison.onnx_file.values import GraphValues, Match
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, is_narrow
from optap_plugins.capture import TensorStore

Reader = Callable[[Match], torch.Tensor]
"""Gives a linked value as one run of the graph has it, in the reference's layout."""

_UNROUNDED_CODES = 1e-4  # a zero point costs the float form some of float32's digits
_UNSURE_MARGIN = 1.5
_PLUMBING = frozenset(
    """
    Constant Identity Cast Shape Reshape Squeeze Unsqueeze Flatten Expand
    QuantizeLinear DequantizeLinear DynamicQuantizeLinear
    """.split()  # noqa: SIM905
)


@attrs.define(eq=False)
class Segment:
    """A linked value, with what each side does to get it from the links before. `Checker` makes it."""

    number: int
    match: Match
    calls: list[TapeCall]
    nodes: list[Node]
    main_calls: list[TapeCall]
    main_nodes: list[Node]
    """Those of both that work on activations, and not on masks, shapes or codes."""
    pairs: list[WeightPair]
    quantized: list[WeightPair]
    """Those of the `pairs` that are the reference's weight in their format. Checks use them decoded."""
    unpaired: set[str]
    """The other quantized constants. All that is known of their error is its size."""
    judgement: Judgement = attrs.Factory(Judgement)

    @property
    def fails(self) -> bool:
        return self.judgement.failure is not None


@attrs.frozen(eq=False)
class Checker:
    """Makes and judges the segments of one comparison."""

    reference: Tape
    lowered: Lowered
    links: dict[int, Link]
    varying: Collection[int]
    dtype: torch.dtype
    """The coarsest dtype that either side declares."""
    doubt: float
    """The error of a value that no call of the reference made, which is used as it was recorded."""

    def segment(self, linker: Linker, number: int) -> Segment:
        calls, nodes = linker.calls_of(number), linker.nodes_of(number)
        is_folded = not any(it.op == "BatchNormalization" for it in nodes)
        weights = constants.weights_of(self.reference, calls, self.varying, folded=is_folded)
        found = constants.constants_of(self.lowered, nodes)
        pairs = constants.pair_weights([it for it in weights if it.number not in self.links], found)
        quantized = [
            it
            for it in pairs
            if it.constant.quantized and it.weight.number is not None and not (it.fault and it.fault.is_sure)
        ]
        main_calls = [it for it in calls if it.outputs[0] in linker.activations] or calls
        segment = Segment(
            number,
            self.links[number].match,
            calls,
            nodes,
            main_calls,
            self._main(nodes),
            pairs,
            quantized,
            set(),
        )
        if any(it.fault for it in quantized) and not self._is_as_good_as_rounding(segment, linker.values.of):
            segment.quantized = [it for it in quantized if not it.fault]
        read = {self.lowered.graph.source(name) for node in nodes for name in node.inputs} | {
            segment.match.name
        }
        known = {it.constant.name for it in pairs if it in quantized or (it.fault and it.rough_error < 0.5)}
        segment.unpaired = (read & self.lowered.constants.keys()) - known
        return segment

    def _main(self, nodes: list[Node]) -> list[Node]:
        """Nodes on floats that come from a link, a weight or a float input."""
        linked, graph = {it.match.name for it in self.links.values()}, self.lowered.graph
        data, found = (
            linked | {it.name for it in graph.inputs if "float" in type_name(it.type.tensor_type.elem_type)},
            [],
        )
        for node in nodes:
            stored = (
                graph.constant(it) for it in node.inputs if node.op in ("Gather", "EmbedLayerNormalization")
            )
            if not data.isdisjoint(node.inputs) or any(
                it is not None and it.is_floating_point() for it in stored
            ):
                if node.op != "Shape":
                    data.update(node.outputs)
                found.append(node)
        working = [it for it in found or nodes if it.op not in _PLUMBING and it.kind not in _PLUMBING]
        return working or found or nodes

    def _is_as_good_as_rounding(self, segment: Segment, read: Reader) -> bool:
        """GPTQ and clipping move weights further than rounding does, for the sake of the result."""
        right = self.expected(segment, read, {})
        theirs, fresh = (
            self.expected(segment, read, constants.substitutes(self.reference, segment.quantized, afresh=it))
            for it in (False, True)
        )
        if right is None or theirs is None or fresh is None:
            return False
        return bool((theirs - right).norm() <= _UNSURE_MARGIN * (fresh - right).norm())

    def decoded(self, segments: Iterable[Segment]) -> Substitutes:
        found: Substitutes = {}
        for segment in segments:
            found |= constants.substitutes(self.reference, segment.quantized)
        return found

    def replay(self, segment: Segment, read: Reader, weights: Substitutes) -> Replay:
        reference, theirs = self.reference, Tape(TensorStore())
        given = {number: tensor for (_, number), tensor in weights.items()}
        calls = reference.ancestors(
            [segment.number], lambda it: it != segment.number and (it in self.links or it in given)
        )
        made, inputs = {n for call in calls for n in call.outputs}, {}
        for number in dict.fromkeys(n for call in calls for n in call.inputs):
            if number in self.links:
                given[number] = read(self.links[number].match)
            elif number in made:
                continue
            value, place = reference.values[number], None
            if number in given:
                theirs.store.refer(place := theirs.add(given[number], "op"), given[number])
            dtype = self.dtype if value.is_float else value.dtype
            inputs[number] = ReplayInput(number, place, dtype, dtype, self.doubt * (value.origin == "unseen"))
        own = reference.values[segment.number].dtype
        wide = torch.float32 if is_narrow(self.dtype) else torch.float64
        dtypes = [self.dtype if own.is_floating_point else own]
        return Replay(reference, theirs, calls, inputs, [segment.number], dtypes, wide, working=self.dtype)

    def expected(self, segment: Segment, read: Reader, weights: Substitutes) -> torch.Tensor | None:
        """The exact result of the reference's calls on one run's values. None if they cannot run on those."""
        results = attempt(self.replay(segment, read, weights), "exact")
        return None if isinstance(results, Exception) or not results else results[0].cpu()

    def check(self, segment: Segment, values: GraphValues, dithered: GraphValues | None) -> Judgement:
        """`dithered` is a run with the constants that are `unpaired` moved by half a step."""
        weights, got = self.decoded([segment]), values.of(segment.match)
        found = judge(self.replay(segment, values.of, weights), [got], [segment.number])
        if found.failure != "error" or found.own is None or not self.lowered.is_quantized:
            return found
        allowed = max(_UNROUNDED_CODES, found.explained or 0.0)
        if segment.unpaired and dithered is not None:
            allowed += self.added_error(segment, values.of, dithered.of, weights) * margin_for(got.numel())
        return attrs.evolve(
            found, explained=allowed, failure=None if found.own.rel_l2 <= allowed else "error"
        )

    def added_error(self, segment: Segment, plain: Reader, noisy: Reader, weights: Substitutes) -> float:
        """The relative error that the segment's nodes add in the `noisy` run, and not in the `plain`."""
        before, after = (self.expected(segment, read, weights) for read in (plain, noisy))
        if before is None or after is None or not before.is_floating_point():
            return 0.0
        errors = [read(segment.match) for read in (plain, noisy)]
        if any(it.shape != before.shape for it in (*errors, after)):
            return 0.0
        is_data = before.abs() < 9000  # and no mask
        change = ((errors[1] - after) - (errors[0] - before))[is_data].nan_to_num(0, 0, 0)
        return float(change.norm()) / (float(before[is_data].norm()) or math.inf)


def margin_for(size: int) -> float:
    """By how much an error may exceed one sample of its noise. A few elements can be unlucky all at once."""
    return 2 + 8 / math.sqrt(max(size, 1))
