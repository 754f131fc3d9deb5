"""The exported float model, in the form that ONNX Runtime's quantizers take, and its variants."""

import collections
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy
import onnx
from onnx import helper, numpy_helper

from optap_plugins.backends.onnx_weights import names_read

WEIGHT_INPUT = {"MatMul": 1, "Conv": 1, "Gather": 0}
"""The nodes that can be quantized, and which of their inputs is the weight."""
_DERIVED = re.compile(r"\.(T|\d+)$")  # the ending that `with_weights` gives a transpose or one expert
_INT4_IR_VERSION = 10


@attrs.frozen(eq=False)
class Replacement:
    """The quantized form of one node. `FloatGraph.assemble` puts it in that node's place."""

    nodes: Sequence[onnx.NodeProto]
    initializers: Sequence[onnx.TensorProto]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {it.name: helper.get_attribute_value(it) for it in node.attribute}


class FloatGraph:
    """An ONNX model with its nodes and initializers held apart, so that variants of it are cheap to make.

    Each ``Gemm`` with a weight becomes a ``MatMul`` and an ``Add``, and batch norms go into convolutions.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.tensors = {it.name: it for it in graph.initializer}
        self._outputs = {it.name for it in graph.output}
        self._empty = helper.make_model(
            helper.make_graph([], graph.name, graph.input, graph.output, value_info=graph.value_info),
            opset_imports=[*model.opset_import, helper.make_opsetid("com.microsoft", 1)],
            ir_version=max(model.ir_version, _INT4_IR_VERSION),
            functions=model.functions,
        )
        self.opsets = self._empty.opset_import
        self.ir_version = self._empty.ir_version
        self._transposes: dict[str, str] = {}
        self._set_nodes([part for node in graph.node for part in self._without_gemm(node)])
        self._fold_batch_norms()

    def _set_nodes(self, nodes: list[onnx.NodeProto]) -> None:
        self.nodes = nodes
        self._readers: dict[str, list[onnx.NodeProto]] = collections.defaultdict(list)
        for node in nodes:
            for name in names_read([node]):
                self._readers[name].append(node)

    def array(self, name: str) -> numpy.ndarray:
        return numpy_helper.to_array(self.tensors[name])

    def only_reader(self, value: str, op_type: str) -> onnx.NodeProto | None:
        """The node of this type that reads `value`, if nothing else needs that value."""
        readers = self._readers[value]
        is_only = len(readers) == 1 and value not in self._outputs and readers[0].op_type == op_type
        return readers[0] if is_only else None

    def transposed(self, name: str) -> str:
        """The name of an initializer that is the transpose of this one. It is made if there is none."""
        if name not in self._transposes:
            self._transposes[name] = made = f"{name}.T"
            if made not in self.tensors:
                self.tensors[made] = numpy_helper.from_array(self.array(name).T, made)
        return self._transposes[name]

    def _without_gemm(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.op_type != "Gemm" or node.input[1] not in self.tensors:
            return [node]
        given = _attributes(node)
        if given.get("transA") or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
            return [node]
        factors = [node.input[0], self.transposed(node.input[1]) if given.get("transB") else node.input[1]]
        if not any(node.input[2:]):
            return [helper.make_node("MatMul", factors, node.output, node.name)]
        product = f"{node.output[0]}.product"
        return [
            helper.make_node("MatMul", factors, [product], node.name),
            helper.make_node("Add", [product, node.input[2]], node.output, f"{node.name}.bias"),
        ]

    def _fold_batch_norms(self) -> None:
        """A calibrated convolution rounds its result, whose channels are of one size only after the norm."""
        folded = set()
        for conv in (it for it in self.nodes if it.op_type == "Conv"):
            norm = self.only_reader(conv.output[0], "BatchNormalization")
            if (
                norm is None
                or _attributes(norm).get("training_mode")
                or len(self._readers[conv.input[1]]) > 1
            ):
                continue
            if not all(name in self.tensors for name in filter(None, [*conv.input[1:], *norm.input[1:]])):
                continue
            weight, bias = self.array(conv.input[1]), self.array(conv.input[2]) if any(conv.input[2:]) else 0
            gain, shift, mean, variance = (self.array(name).astype(numpy.float64) for name in norm.input[1:])
            factor = gain / numpy.sqrt(variance + _attributes(norm).get("epsilon", 1e-5))
            results = {
                conv.input[1]: weight * factor.reshape(-1, *[1] * (weight.ndim - 1)),
                f"{conv.input[1]}.folded_bias": (bias - mean) * factor + shift,
            }
            self.tensors |= {
                n: numpy_helper.from_array(a.astype(weight.dtype), n) for n, a in results.items()
            }
            conv.input[1:], conv.output[0] = list(results), norm.output[0]
            folded.add(norm.output[0])
        self._set_nodes(
            [it for it in self.nodes if it.op_type != "BatchNormalization" or it.output[0] not in folded]
        )

    def readers_of(self, parameters: Collection[str], others: Collection[str]) -> list[onnx.NodeProto]:
        """The nodes that read a parameter with these names. `others` are the names of all parameters."""

        def source(name: str) -> str:
            while name not in others and _DERIVED.search(name):
                name = _DERIVED.sub("", name)
            return name

        stems = tuple(parameters)
        held = [name for name in self.tensors if name.startswith(stems) and source(name) in parameters]
        return list({id(node): node for name in held for node in self._readers[name]}.values())

    def weight_of(self, node: onnx.NodeProto) -> onnx.TensorProto | None:
        """The node's float32 weight, if it is a node that can be quantized."""
        if node.op_type not in WEIGHT_INPUT or (node.op_type == "Gather" and _attributes(node).get("axis")):
            return None
        if node.op_type != "Gather" and node.input[0] in self.tensors:
            return None
        tensor = self.tensors.get(node.input[WEIGHT_INPUT[node.op_type]])
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT:
            return None
        return tensor if node.op_type == "Conv" or len(tensor.dims) == 2 else None

    def tie(self, nodes: Sequence[onnx.NodeProto]) -> None:
        """Note which of the products among `nodes` has the transpose of a table that another looks up."""
        products = [it.input[1] for it in nodes if it.op_type == "MatMul" and self.weight_of(it)]
        for table in (it.input[0] for it in nodes if it.op_type == "Gather" and self.weight_of(it)):
            for name in products:
                if numpy.array_equal(self.array(table).T, self.array(name)):
                    self._transposes[table] = name

    def assemble(self, replacements: Mapping[str, Replacement]) -> onnx.ModelProto:
        """The model, with each replacement in the place of the node whose output is its key."""
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        tensors = self.tensors | {it.name: it for one in replacements.values() for it in one.initializers}
        nodes = list(self._nodes_with(replacements))
        read = names_read(nodes) | self._outputs
        # A tied weight that stays in float32 is stored once.
        for name, transposed in self._transposes.items():
            if name in read and transposed in read:
                nodes.insert(0, helper.make_node("Transpose", [name], [transposed], f"{transposed}.tied"))
                del tensors[transposed]
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(tensors[name] for name in sorted(read & tensors.keys()))
        return model

    def _nodes_with(self, replacements: Mapping[str, Replacement]) -> Iterator[onnx.NodeProto]:
        """A value that is there already is not computed again: products that share an input round it once."""
        computed: set[str] = set()
        for original in self.nodes:
            replacement = replacements.get(original.output[0])
            for node in [original] if replacement is None else replacement.nodes:
                if node.output[0] not in computed:
                    computed.update(filter(None, node.output))
                    yield node
