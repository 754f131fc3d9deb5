"""Quantize one node at a time with ONNX Runtime's quantizers.

Each of them takes a model and gives it one format. Given a model of one node, its result can be kept, and
combined with those of others. So a search pays for each weight and format once, at any size of the model.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import onnx
from onnx import helper, numpy_helper

from optap_plugins.backends.onnx_graph import require
from optap_plugins.backends.onnx_weights import rename, write
from optap_plugins.files import temporary_folder
from optap_plugins.targets.onnx_runtime.float_graph import FloatGraph, Replacement

BLOCK_BITS = {"int4": 4, "int8_block": 8, "int8_weight_only": 8}
"""The formats that become ``MatMulNBits``."""
_INT8_COMPUTE = 4  # the accuracy_level at which MatMulNBits rounds blocks of its input to int8, and is fast
_FLOAT_COMPUTE = 1


@contextlib.contextmanager
def _quantizers(module: str = "") -> Iterator[Any]:
    """ONNX Runtime's quantization package. It logs for each node, and would configure the root logger."""
    root, handler, before = logging.getLogger(), logging.NullHandler(), logging.root.manager.disable
    root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield require(f"onnxruntime.quantization{module}", "--upgrade onnxruntime")
    finally:
        logging.disable(before)
        root.removeHandler(handler)


class NodeQuantizer:
    """Makes the `Replacement` of a node in a format, for `OnnxQuantizer`, and remembers it."""

    def __init__(self, graph: FloatGraph, feeds: Callable[[], Iterator[Any]], block_size: int) -> None:
        self._graph, self._feeds, self._block_size = graph, feeds, block_size
        self._made: dict[tuple[str, str], Replacement] = {}
        self._ranges: Any = None

    def replacement(self, node: onnx.NodeProto, format: str) -> Replacement:
        key = node.output[0], format
        if key not in self._made:
            self._made[key] = (self._lookup if node.op_type == "Gather" else self._product)(node, format)
        return self._made[key]

    def _product(self, node: onnx.NodeProto, format: str) -> Replacement:
        if format != "int8_static":
            return self._quantized([node], format, self._blocks if format in BLOCK_BITS else self._dynamic)
        # Rounding to a range that starts at zero does the work of a ReLU, and the result stays in int8.
        relu = self._graph.only_reader(node.output[0], "Relu") if node.op_type == "Conv" else None
        return self._quantized([node] if relu is None else [node, relu], format, self._static)

    def _quantized(
        self, nodes: Sequence[onnx.NodeProto], format: str, quantize: Callable[[Any, str], onnx.ModelProto]
    ) -> Replacement:
        tensors, result = self._graph.tensors, nodes[-1].output[0]
        given = list(dict.fromkeys(filter(None, nodes[0].input)))
        inputs, outputs, between = (
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
            for names in (
                [it for it in given if it not in tensors],
                [result],
                nodes[0].output[: len(nodes) - 1],
            )
        )
        weights = [tensors[name] for name in given if name in tensors]
        small = helper.make_graph(nodes, "node", inputs, outputs, weights, value_info=between)
        model = helper.make_model(small, opset_imports=self._graph.opsets, ir_version=self._graph.ir_version)
        graph = quantize(model, format).graph
        # Two quantizers give one name to different things, such as the scale of an input that they share.
        new = {it.name for it in graph.initializer if it.name not in given}
        new |= {name for node in graph.node for name in node.output if name != result}
        # A bias that two calls share is quantized for each, since its scale follows from the input's.
        biases = tuple(filter(None, nodes[0].input[2:]))
        rename(graph, {name: f"{name}.{result if name.startswith(biases) else format}" for name in new})
        for node in graph.node:
            node.name = f"{node.op_type}.{node.output[0]}"
        # A part of a message keeps all of it alive, the float weight included, and a copy does not.
        return Replacement(
            [onnx.NodeProto.FromString(it.SerializeToString()) for it in graph.node],
            [
                onnx.TensorProto.FromString(it.SerializeToString())
                for it in graph.initializer
                if it.name not in given
            ],
        )

    def _dynamic(self, model: onnx.ModelProto, format: str) -> onnx.ModelProto:
        with _quantizers() as tools, temporary_folder("optap-quantize-") as folder:
            write(model, folder / "float.onnx")
            tools.quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", per_channel=True)
            return onnx.load(folder / "int8.onnx")

    def _blocks(self, model: onnx.ModelProto, format: str) -> Any:
        with _quantizers(".matmul_nbits_quantizer") as tools:
            level = _FLOAT_COMPUTE if format == "int8_weight_only" else _INT8_COMPUTE
            config = tools.DefaultWeightOnlyQuantConfig(
                block_size=self._block_size, accuracy_level=level, bits=BLOCK_BITS[format]
            )
            quantizer = tools.MatMulNBitsQuantizer(model, algo_config=config)
            quantizer.process()
        return quantizer.model.model

    def _static(self, model: onnx.ModelProto, format: str) -> Any:
        with _quantizers() as tools:
            if self._ranges is None:
                self._ranges = self._calibrated(tools)
            names = [it.name for it in (*model.graph.input, *model.graph.value_info, *model.graph.output)]
            quantizer = tools.QDQQuantizer(
                model,
                per_channel=True,
                reduce_range=False,
                weight_qType=tools.QuantType.QInt8,
                activation_qType=tools.QuantType.QUInt8,
                tensors_range=tools.TensorsData(
                    tools.CalibrationMethod.MinMax, {name: self._ranges[name] for name in names}
                ),
                nodes_to_quantize=[],
                nodes_to_exclude=[],
                op_types_to_quantize=["MatMul", "Conv", "Relu"],
                # There is a kernel for a product with a float result, but none for such a convolution.
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
            )
            quantizer.quantize_model()
        quantizer.model.topological_sort()
        return quantizer.model.model

    def _calibrated(self, tools: Any) -> Any:
        """The least and the greatest value of each input and result, over all batches."""
        feeds = self._feeds()
        reader = type("Reader", (tools.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
        with temporary_folder("optap-calibrate-") as folder:
            write(self._graph.assemble({}), folder / "float.onnx")
            calibrator = tools.create_calibrator(
                folder / "float.onnx",
                ["MatMul", "Conv", "Relu"],
                augmented_model_path=str(folder / "observed.onnx"),
                use_external_data_format=True,
            )
            calibrator.collect_data(reader)
            return calibrator.compute_data()

    def _lookup(self, node: onnx.NodeProto, format: str) -> Replacement:
        """An embedding reads rows of its table as quantized for a product.

        So each row has scales of its own, and a table that is tied to the output layer is stored once.
        """
        (table, indices), (result,) = node.input, node.output
        matrix = self._graph.transposed(table)
        product = helper.make_node("MatMul", [f"{table}.input", matrix], [f"{table}.product"], "product")
        quantized = self._quantized(
            [product], format, self._blocks if format in BLOCK_BITS else self._dynamic
        )
        nodes, tensors = list[onnx.NodeProto](), list(quantized.initializers)

        def add(op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
            output = output or f"{result}.{len(nodes)}"
            nodes.append(helper.make_node(op_type, inputs, [output], f"{op_type}.{output}", **attributes))
            return output

        def by_rows(name: str) -> str:
            shape = numpy.array([self._graph.tensors[table].dims[0], -1])
            tensors.append(numpy_helper.from_array(shape, f"{table}.rows"))
            return add("Reshape", name, tensors[-1].name)

        if format in BLOCK_BITS:
            codes, scales, zero_points = map(by_rows, quantized.nodes[0].input[1:])
            sizes = {"bits": BLOCK_BITS[format], "block_size": self._block_size, "quantize_axis": 1}
            inputs = codes, indices, scales, zero_points
            add("GatherBlockQuantized", *inputs, output=result, domain="com.microsoft", **sizes)
        else:
            rows = add("Gather", add("Transpose", f"{matrix}_quantized.{format}"), indices)
            scales = add("Gather", by_rows(f"{matrix}_scale.{format}"), indices)
            add("Mul", add("Cast", rows, to=onnx.TensorProto.FLOAT), scales, output=result)
        return Replacement(nodes, tensors)
