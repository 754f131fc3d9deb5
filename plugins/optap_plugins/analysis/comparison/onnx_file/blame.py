"""Which call and which node of a failed segment are at fault, and why."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from onnx import TensorProto

from optap_plugins.analysis.comparison.checks.causes import ADVICE, Cause, overflow
from optap_plugins.analysis.comparison.onnx_file.constants import WeightPair
from optap_plugins.analysis.comparison.onnx_file.graph import Graph, Node, type_name
from optap_plugins.analysis.comparison.onnx_file.lowering import StaticRange
from optap_plugins.analysis.comparison.onnx_file.segments import Segment
from optap_plugins.analysis.comparison.onnx_file.values import GraphValues
from optap_plugins.analysis.comparison.runs import _torch
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, is_narrow
from optap_plugins.capture.tensors import dtype_name

_WEIGHT_ADVICE = "Export the file again from this checkpoint, and check each tool that has changed it since."
_OPTION_ADVICE = "Give the node the reference's value, or export the file again."
_NODE_ADVICE = "Check this node's attributes and inputs in the file. If they are right, try another backend."
_MOST_LISTED = 10
_MOST_CALLS = 24  # that compute, in a segment that one fused node could stand for

# For the calls whose names are not those of their nodes: words in the types of the nodes that do their work.
_KINDS = {
    "linear": ("matmul", "gemm"),
    "addmm": ("matmul", "gemm"),
    "bmm": ("matmul",),
    "mm": ("matmul", "gemm"),
    "embedding": ("gather",),
    "scaled_dot_product_attention": ("attention", "softmax"),
    "multi_head_attention_forward": ("attention", "softmax"),
    "softmax": ("softmax", "attention"),
    "layer_norm": ("layernorm", "reducemean"),
    "rms_norm": ("rmsnorm", "layernorm", "reducemean"),
    "group_norm": ("groupnorm", "instancenorm"),
    "gelu": ("gelu", "erf", "tanh"),
    "silu": ("sigmoid", "quickgelu", "swish"),
    "adaptive_avg_pool": ("averagepool", "reducemean"),
    "avg_pool": ("averagepool",),
    "permute": ("transpose",),
    "interpolate": ("resize",),
}
_OPTIONS = {"epsilon": ("eps",), "alpha": ("negative_slope",), "approximate": ("approximate",)}


@attrs.frozen(eq=False)
class Blame:
    """The call, the node and the cause for one segment."""

    segment: Segment
    call: TapeCall
    node: Node | None
    cause: Cause
    is_evident: bool = False
    """The file holds another weight or option than the reference, whatever that does to this example."""
    is_narrowed: bool = True
    """False if the segment is so long that replacing it would confirm nothing about the call."""
    rounded: StaticRange | None = None
    """The range that is at fault, if it is one."""

    def is_like(self, other: "Blame") -> bool:
        return (self.call.op, self.cause.reason) == (other.call.op, other.cause.reason)


def _affinity(call: TapeCall, node: Node) -> int:
    """0 if the node is not known to do the call's work, and more for a more telling name."""
    op = call.op.removesuffix("_").removesuffix("1d").removesuffix("2d").removesuffix("3d")
    kind, words = node.kind.lower(), _KINDS.get(op, (op.replace("_", ""),))
    if not any(word in kind for word in words):
        return 0
    return 3 if "attention" in kind or "softmax" in kind else 1 if op in ("add", "mul", "embedding") else 2


def principal(segment: Segment, node: Node | None = None) -> tuple[TapeCall, Node | None]:
    """The call and the node that do the segment's main work; or the call that `node` belongs to."""
    calls = [it for it in segment.main_calls if it.computes and it.op != "dropout"]
    calls = calls or [it for it in segment.calls if it.op == "embedding"] or segment.calls[-1:]
    if len(calls) > _MOST_CALLS:
        calls = calls[:4]  # after the fault, nothing was found again
    nodes = [node] if node else segment.main_nodes
    ranked = [(_affinity(call, it), call, it) for call in calls for it in nodes]
    if (best := max(ranked, key=lambda it: it[0], default=None)) is not None and best[0]:
        return best[1], best[2]
    return calls[-1], nodes[-1] if nodes else None


def where(segment: Segment, node: Node | None) -> str:
    """A sentence that names the node, and the others that were checked with it."""
    if node is None:
        return f"ONNX value: {segment.match.name}."
    others = list(dict.fromkeys(str(it) for it in segment.main_nodes if it.name != node.name))
    if len(others) > _MOST_LISTED:
        others = [*others[-_MOST_LISTED:], f"{len(others) - _MOST_LISTED:,} more before those"]
    return f"ONNX node: {node}" + (f", checked together with {', '.join(others)}." if others else ".")


@attrs.frozen(eq=False)
class Blamer:
    """Explains the segments of one comparison."""

    reference: Tape
    file: Graph
    values: GraphValues
    segments: Sequence[Segment]
    dtype: torch.dtype

    def blame(self, segment: Segment) -> Blame | None:
        """None for a segment that passes, and has no weight or option that is plainly wrong."""
        if not segment.fails:
            pair = next((it for it in segment.pairs if it.is_locally_wrong), None)
            # Converters to 16 bits raise an epsilon that would be rounded to zero.
            return (
                self._weight(segment, pair)
                if pair
                else None
                if is_narrow(self.dtype)
                else self._option(segment)
            )
        is_long = sum(it.computes for it in segment.calls) > _MOST_CALLS
        faulty = [it for it in segment.pairs if it.fault and it not in segment.quantized]
        # A long segment has many weights that are left over, and pair by chance.
        faulty = [it for it in faulty if it.rough_error < 0.9 or not is_long or not it.got.isfinite().all()]
        found = self._weight(segment, faulty[0]) if faulty else self._option(segment)
        found = found or self._against_siblings(segment) or self._missing(segment) or self._other(segment)
        return attrs.evolve(found, is_narrowed=not is_long)

    def _weight(self, segment: Segment, pair: WeightPair) -> Blame:
        assert pair.fault is not None
        constant = pair.constant
        stored = constant.quantized.names[:2] if constant.quantized else (constant.name,)
        names = " with ".join(map(repr, stored))
        part = "A part of the" if pair.their_part else "The"
        detail = f"{part} initializer {names}, which stands for {pair.weight.name}, {pair.fault.how}"
        node = constant.node
        readers = (it for name in stored for it in self.file.readers.get(name, ()) if it.name != node.name)
        if constant.quantized and (decoder := next(readers, None)) is not None:
            detail += f" It is decoded with {decoder}."
        cause = Cause("weight", detail, _WEIGHT_ADVICE)
        return Blame(
            segment, pair.weight.call, node, cause, pair.fault.is_sure or constant.quantized is not None
        )

    def _option(self, segment: Segment) -> Blame | None:
        """An attribute that is another than the option of the one call that has such an option."""
        for key, names in _OPTIONS.items():
            theirs = list(_attribute(self.values.graph, segment.nodes, key))
            ours = [(call, it) for call in segment.calls for it in _options(call, names)]
            if len(theirs) == len(ours) == 1:
                (node, got), (call, right) = theirs[0], ours[0]
                if got != right and not (isinstance(right, float) and abs(got - right) <= 0.01 * abs(right)):
                    detail = (
                        f"{key} is {_shown(got)} in the file, and {names[0]} is {right!r} in the reference."
                    )
                    return Blame(segment, call, node, Cause("option", detail, _OPTION_ADVICE), True)
        return None

    def _missing(self, segment: Segment) -> Blame | None:
        """A bias that the nodes lack, where they have the weight that goes with it."""
        paired = {it.weight.number for it in segment.pairs}
        # Zeros, such as the first state of an LSTM, are no weight that a bias goes with.
        weights = [it for it in segment.pairs if it.weight.factors is None and it.right.any()]
        for pair in (it for it in weights if it.rough_error < 0.3):
            for number in (it for it in pair.weight.call.inputs if it not in paired):
                value = self.reference.values[number]
                if (
                    value.origin == "parameter"
                    and len(value.shape) == 1 < value.shape[0]
                    and self.reference.store.get(number).any()
                ):
                    detail = f"These nodes have {pair.weight.name}, and nothing like {value.name}."
                    after = self.values.graph.readers.get(segment.match.name, ())
                    detail += "".join(f" It may belong in {it}, which comes next." for it in after[:1])
                    return Blame(
                        segment, pair.weight.call, pair.constant.node, Cause("weight", detail, _WEIGHT_ADVICE)
                    )
        return None

    def _against_siblings(self, segment: Segment) -> Blame | None:
        """What sets a segment apart from right ones that do the same, as in the other layers."""

        def form(it: Segment) -> object:
            return [node.op for node in it.nodes], [(call.op, call.options) for call in it.calls]

        siblings = [it for it in self.segments if it.judgement.passed and form(it) == form(segment)]
        differences = [list(self._differences(segment, it)) for it in siblings]
        if not differences or len(fewest := min(differences, key=len)) != 1:
            return None
        node, what, got, right = fewest[0]
        detail = f"{what} is {got}. It is {right} where the file does the same elsewhere, and is right."
        return Blame(segment, principal(segment, node)[0], node, Cause("option", detail, _OPTION_ADVICE))

    def _differences(self, segment: Segment, other: Segment) -> Iterator[tuple[Node, str, str, str]]:
        graph = self.values.graph
        for ours, theirs in zip(segment.nodes, other.nodes, strict=True):
            if ours.op == "Constant" or ours is theirs:
                continue
            sides = [
                {f"The attribute {key}": _shown(it) for key, it in node.attributes.items()}
                for node in (ours, theirs)
            ]
            for a, b in (
                zip(ours.proto.input, theirs.proto.input, strict=False) if ours.op == ours.kind else ()
            ):
                for side, tensor in zip(sides, (graph.constant(a), graph.constant(b)), strict=True):
                    if tensor is not None and tensor.numel() <= (1 if tensor.is_floating_point() else 8):
                        side[f"The constant {graph.source(a)!r}"] = _shown(tensor.tolist())
            for key in sides[0] | sides[1]:
                if sides[0].get(key) != sides[1].get(key):
                    yield ours, key, sides[0].get(key, "not given"), sides[1].get(key, "not given")

    def _other(self, segment: Segment) -> Blame:
        judgement = segment.judgement
        if judgement.failure == "overflow":
            call, node = principal(segment, next(filter(self._is_not_finite, segment.nodes), None))
            return Blame(segment, call, node, overflow(judgement, dtype_name(self.dtype)))
        call, node = principal(segment)
        if self.values.graph.stored(name := segment.match.name) is not None:
            detail = f"The exporter has stored this result as the constant {name!r}, which differs from it."
            reader = next(iter(self.values.graph.readers.get(name, ())), None)
            return Blame(segment, call, reader, Cause("weight", detail, _WEIGHT_ADVICE))
        if judgement.failure == "shape":
            shapes = list(segment.match.shape), list(self.reference.values[segment.number].shape)
            detail = (
                f"Its result has the shape {shapes[0]}, and the reference's {shapes[1]}.{_attributes(node)}"
            )
            return Blame(segment, call, node, Cause("shape", detail, _NODE_ADVICE))
        for cast in segment.nodes if not is_narrow(self.dtype) else ():
            if cast.kind == "Cast" and (to := cast.attributes["to"]) in (
                TensorProto.FLOAT16,
                TensorProto.BFLOAT16,
            ):
                detail = f"It casts to {type_name(to)}, although the file's weights are wider."
                return Blame(segment, call, cast, Cause("precision", detail, ADVICE["precision"]))
        detail = f"The file computes something else here, from the same inputs.{_attributes(node)}"
        return Blame(segment, call, node, Cause("structure", detail, _NODE_ADVICE))

    def _is_not_finite(self, node: Node) -> bool:
        tensors = [self.values.get(it) for it in node.outputs if it in self.values]
        return any(bool((it.isnan() | it.isposinf()).any()) for it in tensors if it.is_floating_point())


def _attribute(graph: Graph, nodes: Sequence[Node], key: str) -> Iterator[tuple[Node, Any]]:
    for node in nodes:
        if key in node.attributes and (key != "alpha" or node.op == "LeakyRelu"):
            value = node.attributes[key]
            yield node, value.decode() if isinstance(value, bytes) else value
        # Before opset 17, a layer norm is spelled out.
        elif (
            key == "epsilon"
            and node.op == "Add"
            and any(it.op == "Sqrt" for it in graph.readers.get(node.outputs[0], ()))
        ):
            found = map(graph.constant, node.inputs)
            yield from ((node, float(it)) for it in found if it is not None and it.numel() == 1)


def _options(call: TapeCall, names: Sequence[str]) -> Iterator[Any]:
    for path, value in call.options.items():
        if value is not None and (path in names or _torch.parameter_of(call.op, path)[0] in names):
            yield value


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, bytes):
        return repr(value.decode(errors="replace"))
    return (
        f"{value:.6g}" if isinstance(value, float) else repr(value) if isinstance(value, int | str) else "..."
    )


def _attributes(node: Node | None) -> str:
    shown = [f"{key}={_shown(it)}" for key, it in node.attributes.items()] if node else []
    return f" The node has {', '.join(shown)}." if shown else ""
