"""Rewrite a quantized graph into one that computes in floats, and keeps every scale and zero point.

The *float form* has the decoded weights, and its activations' codes are not rounded. So it must agree with
the reference on those weights as closely as any float32 file. The *simulated form* rounds the codes, and
shows how much error that explains.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from onnx import TensorProto, helper, numpy_helper

from optap_plugins.analysis.comparison.onnx_file import decoding
from optap_plugins.analysis.comparison.onnx_file.decoding import QuantizedConstant, UnreadFormatError
from optap_plugins.analysis.comparison.onnx_file.graph import Graph, Node

_MICROSOFT = "com.microsoft"
_UNREAD = ("Quantiz", "QLinear", "QOrdered", "Bnb4", "NBits", "FpQ4", "QMoE", "QAttention", "QEmbed", "QGemm")
_MOVES = frozenset({"Gather", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Expand", "Flatten"})


@attrs.frozen(eq=False)
class StaticRange:
    """The range to which the file rounds an activation, as calibration has fixed it."""

    node: Node
    value: str
    """The float form's value that is rounded."""
    codes: str
    parameters: tuple[str, ...]
    """The names of its scale and its zero point."""
    low: float
    high: float


@attrs.define(eq=False)
class Lowered:
    """A graph in floats, from `lower`. For a file without quantized nodes it is that file's graph."""

    graph: Graph
    constants: dict[str, QuantizedConstant] = attrs.Factory(dict)
    """By the name of the initializer of `graph` that stands for it."""
    steps: dict[str, torch.Tensor] = attrs.Factory(dict)
    """For each of those initializers, how much it changes from one code to the next."""
    ranges: list[StaticRange] = attrs.Factory(list)
    codes: set[str] = attrs.Factory(set)
    """The values that are codes or steps on the way, and so are nothing that the reference computes."""
    stored_as: dict[str, tuple[str, float, float]] = attrs.Factory(dict)
    """For a result that the file has only as codes: their name, the scale and the zero point."""
    unread: list[Node] = attrs.Factory(list)
    is_quantized: bool = False

    def dithered(self, names: Collection[str]) -> Graph:
        """With each element of these constants moved by half a step, up or down."""
        generator, changed = torch.Generator().manual_seed(0), {}
        for name in names:
            tensor = decoding.required(self.graph, name)
            signs = torch.randint(2, tensor.shape, generator=generator) - 0.5
            changed[name] = _stored(name, (tensor + signs * self.steps[name]).to(tensor.dtype))
        return Graph(self.graph.header, self.graph.nodes, self.graph.initializers | changed)


def lower(
    graph: Graph, bounds: Collection[float], *, rounds: Callable[[str], bool] = lambda _: False
) -> Lowered:
    """The float form, or the simulated form where `rounds` says so of the name of an activation's codes.

    A quantizer drops a ReLU or a clip that the end of a range can stand for. So the float form still clips
    at an end that is one of the reference's `bounds`.
    """
    rewriter = _Rewriter(graph, bounds, rounds)
    for node in graph.nodes:
        rewriter.rewrite(node)
    lowered = rewriter.lowered
    if lowered.is_quantized:
        lowered.graph = Graph(graph.header, rewriter.nodes, graph.initializers | rewriter.initializers)
    return lowered


def _stored(name: str, tensor: torch.Tensor) -> TensorProto | torch.Tensor:
    return tensor if tensor.numel() > 4096 else numpy_helper.from_array(tensor.numpy(), name)


class _Rewriter:
    """Makes the nodes and the initializers of a `Lowered` graph. Each value of the file keeps its name."""

    def __init__(self, graph: Graph, bounds: Collection[float], rounds: Callable[[str], bool]) -> None:
        self.lowered = Lowered(graph)
        self.nodes: list[Node] = []
        self.initializers: dict[str, TensorProto | torch.Tensor] = {}
        self._graph, self._bounds, self._rounds = graph, bounds, rounds
        self._node: Node
        self._count = 0
        self._rules: dict[str, Callable[[Node], str]] = {
            "QuantizeLinear": self._quantize_linear,
            "DequantizeLinear": self._dequantize_linear,
            "DynamicQuantizeLinear": self._dynamic_quantize_linear,
            "MatMulInteger": self._integer_product,
            "ConvInteger": self._integer_product,
            "DynamicQuantizeMatMul": self._dynamic_quantize_matmul,
            "MatMulIntegerToFloat": self._matmul_integer_to_float,
            "MatMulNBits": self._matmul_n_bits,
            "GatherBlockQuantized": self._gather_blocks,
            "QAttention": self._attention,
            "QEmbedLayerNormalization": self._embed_layer_norm,
            "QGemm": self._gemm,
            "QLinearConv": self._convolution,
        }

    def rewrite(self, node: Node) -> None:
        self._node, self._count, before = node, 0, len(self.nodes)
        rule = self._rules.get(node.op, self._q_linear if node.op.startswith("QLinear") else None)
        try:
            if rule is not None:
                self.nodes.append(self._made("Identity", [rule(node)], node.outputs[:1]))
                self.lowered.is_quantized = True
                return
        except UnreadFormatError:
            del self.nodes[before:]
        if any(word in node.op for word in _UNREAD):
            self.lowered.unread.append(node)
        elif node.input(0) in self.lowered.codes and node.op not in ("Mul", "Add"):
            self.lowered.codes.update(node.outputs)
        self.nodes.append(node)

    # Building blocks. Each returns the name of its result.

    def _name(self) -> str:
        self._count += 1
        return f"{self._node.outputs[0]}/float{self._count}"

    def _made(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> Node:
        return Node(helper.make_node(op, inputs, outputs, **attributes), self._node.name, self._node.kind)

    def _add(self, op: str, *inputs: str, is_code: bool = False, **attributes: Any) -> str:
        self.nodes.append(self._made(op, inputs, [name := self._name()], **attributes))
        if is_code:
            self.lowered.codes.add(name)
        return name

    def _literal(self, value: torch.Tensor | float) -> str:
        name = self._name()
        self.initializers[name] = _stored(name, torch.as_tensor(value))
        return name

    def _float(self, name: str) -> str:
        return self._add("Cast", name, to=TensorProto.FLOAT, is_code=True)

    def _dtype(self, scale: str) -> torch.dtype:
        found = self._graph.constant(scale) if scale else None
        return torch.float16 if found is not None and found.dtype == torch.float16 else torch.float32

    def _weight(self, constant: QuantizedConstant, dtype: torch.dtype, *, scaled: bool = True) -> str:
        name = self._literal((constant.decoded() if scaled else constant.centred).to(dtype))
        self.lowered.constants[name] = constant
        self.lowered.steps[name] = constant.scales if scaled else torch.ones(())
        return name

    def _decoded(self, codes: str, scale: str, zero: str, axis: int = 1, block: int = 0) -> str:
        """Without a `scale`, the codes less their zero point."""
        graph = self._graph
        if graph.stored(codes) is not None:
            return self._weight(decoding.linear(graph, codes, scale, zero, axis, block), self._dtype(scale))
        maker = graph.producer(codes)
        if scale and maker and maker.op == "QuantizeLinear" and graph.stored(maker.input(0)) is not None:
            return self._weight(decoding.requantized(graph, maker, scale, zero), self._dtype(scale))
        if any(it.numel() > 1 for name in (scale, zero) if name and (it := graph.constant(name)) is not None):
            raise UnreadFormatError
        if (table := self._table(codes)) is not None:  # rows are picked before they are decoded
            source, moves = table
            name = self._weight(decoding.linear(graph, source, scale, zero), self._dtype(scale))
            for move in moves:
                name = self._add(move.op, name, *move.proto.input[1:], **move.attributes)
            return name
        name = self._float(codes)
        name = self._add("Sub", name, self._float(zero), is_code=True) if zero else name
        name = self._add("Mul", name, self._float(scale)) if scale else name
        return (
            self._add("Cast", name, to=TensorProto.FLOAT16) if self._dtype(scale) == torch.float16 else name
        )

    def _table(self, codes: str) -> tuple[str, list[Node]] | None:
        moves: list[Node] = []
        while self._graph.stored(codes) is None:
            if (node := self._graph.producer(codes)) is None or node.op not in _MOVES:
                return None
            moves.insert(0, node)
            codes = node.input(0)
        return codes, moves

    def _encoded(self, value: str, scale: str, zero: str) -> str:
        """The codes of an activation, as floats."""
        graph, codes = self._graph, self._node.outputs[0]
        sizes = [decoding.required(graph, it) for it in (scale, zero) if it]
        if any(it.numel() > 1 for it in sizes) or self._node.attributes.get("output_dtype"):
            raise UnreadFormatError
        step, offset = float(sizes[0]), float(sizes[1]) if zero else 0.0
        first, last = decoding.code_range(decoding.stored_type(graph, zero) if zero else "uint8")
        low, high = (first - offset) * step, (last - offset) * step
        self.lowered.codes.add(codes)
        name = self._float(value)
        for op, end in (("Max", low), ("Min", high)):
            if (bound := next((it for it in self._bounds if abs(it - end) <= abs(step)), None)) is not None:
                if value not in graph.places:
                    self.lowered.codes.add(value)  # the file has no such value, not even as codes
                name = value = self._add(op, name, self._literal(bound))
        parameters = tuple(graph.source(it) for it in (scale, zero) if it)
        self.lowered.ranges.append(StaticRange(self._node, value, codes, parameters, low, high))
        if value not in graph.places:
            self.lowered.stored_as[value] = codes, step, offset
        if self._rounds(codes):
            typed = (
                self._add("Cast", name, to=TensorProto.FLOAT16) if sizes[0].dtype == torch.float16 else name
            )
            return self._float(self._add("QuantizeLinear", *filter(None, (typed, scale, zero))))
        name = self._add("Div", name, self._literal(step), is_code=True)
        return self._add("Add", name, self._literal(offset), is_code=True)

    def _dynamic(self, value: str) -> str:
        """An activation that a kernel rounds to 8 bits by itself."""
        parts = [self._name() for _ in range(3)]
        self.nodes.append(self._made("DynamicQuantizeLinear", [value], parts))
        decoded = self._decoded(
            parts[0], parts[1], parts[2]
        )  # in both forms, so that their values have the same names
        return decoded if self._rounds(self._node.outputs[0]) else value

    def _biased(self, product: str, bias: str) -> str:
        return self._add("Add", product, bias) if bias else product

    def _integer_bias(self, codes: str, first: str, second: str) -> str:
        """A bias in int32, whose scale is the product of those of the two factors."""
        if not codes:
            return ""
        scales = decoding.required(self._graph, first) * decoding.required(self._graph, second)
        constant = attrs.evolve(decoding.linear(self._graph, codes, "", ""), scales=scales.float().squeeze())
        return self._weight(constant, torch.float32)

    # One rule for each type of node.

    def _quantize_linear(self, node: Node) -> str:
        if self._graph.stored(node.input(0)) is not None:
            decoding.requantized(
                self._graph, node, node.input(1), node.input(2)
            )  # it raises if it is not known
            self.lowered.codes.update(node.outputs)
            return self._float(self._add(node.op, *node.proto.input, is_code=True, **node.attributes))
        return self._encoded(node.input(0), node.input(1), node.input(2))

    def _dequantize_linear(self, node: Node) -> str:
        options, (codes, scale, zero) = node.attributes, map(node.input, range(3))
        axis, block = options.get("axis", 1), options.get("block_size", 0)
        if self._graph.producer(codes) in self.lowered.unread:
            raise UnreadFormatError
        return self._decoded(codes, scale, zero, axis, block)

    def _dynamic_quantize_linear(self, node: Node) -> str:
        _, scale, zero = node.proto.output
        self.nodes.append(self._made(node.op, node.inputs, [rounded := self._name(), scale, zero]))
        self.lowered.codes.update((rounded, *node.outputs))
        if self._rounds(node.outputs[0]):
            return self._float(rounded)
        name = self._add("Div", node.input(0), scale, is_code=True)
        return self._add("Add", name, self._float(zero), is_code=True)

    def _integer_product(self, node: Node) -> str:
        factors = []
        for place in (0, 1):
            codes, zero = node.input(place), node.input(place + 2)
            if self._graph.stored(codes) is None:
                factors.append(self._decoded(codes, "", zero))
                continue
            axis = -1 if node.op == "MatMulInteger" and place else 0
            constant = decoding.linear(self._graph, codes, self._later_scale(node), zero, axis)
            factors.append(self._weight(constant, torch.float32, scaled=False))
        self.lowered.codes.add(node.outputs[0])
        return self._add(node.op.removesuffix("Integer"), *factors, is_code=True, **node.attributes)

    def _later_scale(self, node: Node) -> str:
        """The weight's scale. The product is cast, and multiplied by that times the activation's scale."""
        graph = self._graph
        for op in ("Cast", "Mul"):
            node = next((it for it in graph.readers.get(node.outputs[0], ()) if it.op == op), node)
        others = [it.inputs for name in node.inputs if (it := graph.producer(name)) and it.op == "Mul"]
        names = (*node.inputs, *(name for inputs in others for name in inputs)) if node.op == "Mul" else ()
        return next((name for name in names if graph.stored(name) is not None), "")

    def _dynamic_quantize_matmul(self, node: Node) -> str:
        a, b, scale, zero, bias = map(node.input, range(5))
        return self._biased(self._add("MatMul", self._dynamic(a), self._decoded(b, scale, zero, -1)), bias)

    def _matmul_integer_to_float(self, node: Node) -> str:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = map(node.input, range(7))
        factors = self._decoded(a, a_scale, a_zero), self._decoded(b, b_scale, b_zero, -1)
        return self._biased(self._add("MatMul", *factors), bias)

    def _matmul_n_bits(self, node: Node) -> str:
        dtype = self._dtype(node.input(2))
        weight = self._add("Transpose", self._weight(decoding.matmul_n_bits(self._graph, node), dtype))
        in_int8 = node.attributes.get("accuracy_level") == 4 and dtype == torch.float32
        value = self._dynamic(node.input(0)) if in_int8 else node.input(0)
        return self._biased(self._add("MatMul", value, weight), node.input(5))

    def _gather_blocks(self, node: Node) -> str:
        table = self._weight(decoding.gather_blocks(self._graph, node), self._dtype(node.input(2)))
        return self._add("Gather", table, node.input(1), axis=node.attributes.get("gather_axis", 0))

    def _fused(self, op: str, inputs: list[str]) -> str:
        outputs = [self._name(), *self._node.proto.output[1:]]
        self.nodes.append(self._made(op, inputs, outputs, domain=_MICROSOFT, **self._node.attributes))
        return outputs[0]

    def _attention(self, node: Node) -> str:
        a, b, bias, a_scale, b_scale, mask, a_zero, b_zero, past = map(node.input, range(9))
        factors = self._decoded(a, a_scale, a_zero), self._decoded(b, b_scale, b_zero, -1)
        return self._fused("Attention", [*factors, bias, mask, past])

    def _embed_layer_norm(self, node: Node) -> str:
        tables = [
            node.input(at) and self._decoded(node.input(at), node.input(at + 6), node.input(at + 11))
            for at in range(2, 7)
        ]
        return self._fused("EmbedLayerNormalization", [node.input(0), node.input(1), *tables, node.input(7)])

    def _gemm(self, node: Node) -> str:
        given = [node.input(at) for at in range(9)]
        axis = 0 if node.attributes.get("transB") else 1
        factors = (
            self._decoded(given[0], given[1], given[2]),
            self._decoded(given[3], given[4], given[5], axis),
        )
        bias = self._integer_bias(given[6], given[1], given[4]) or self._literal(torch.zeros(1))
        result = self._add("Gemm", *factors, bias, beta=node.attributes.get("alpha", 1.0), **node.attributes)
        return self._encoded(result, given[7], given[8]) if given[7] else result

    def _convolution(self, node: Node) -> str:
        given = [node.input(at) for at in range(9)]
        if node.attributes.get("channels_last"):
            raise UnreadFormatError
        factors = self._decoded(given[0], given[1], given[2]), self._decoded(given[3], given[4], given[5], 0)
        bias = self._integer_bias(given[8], given[1], given[4])
        options = {key: it for key, it in node.attributes.items() if key != "channels_last"}
        return self._encoded(
            self._add("Conv", *filter(None, (*factors, bias)), **options), given[6], given[7]
        )

    def _q_linear(self, node: Node) -> str:
        """Any other ``QLinearX`` is ``X``, with a scale and a zero point for each input and the result."""
        op, given, options = node.op.removeprefix("QLinear"), list(node.proto.input), node.attributes
        if options.pop("channels_last", 0):
            raise UnreadFormatError
        options.pop("opset", None)
        if op == "Concat":  # it names those of the result first
            given = [*given[2:], *given[:2]]
        plain = [given.pop(0)] if op == "Where" else []
        given += [""] * (len(given) % 3 == 1)
        triples = zip(given[0:-2:3], given[1:-2:3], given[2:-2:3], strict=True)
        inputs = [self._decoded(codes, scale, zero, -1) for codes, scale, zero in triples]
        return self._encoded(self._add(op, *plain, *inputs, **options), given[-2], given[-1])
