"""Export a model once, and build its quantized variants for ONNX Runtime."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from torch import nn

import optap
from optap.tracing import tensors_in
from optap_plugins.backends.onnx_weights import write
from optap_plugins.examples import split_example
from optap_plugins.files import temporary_folder
from optap_plugins.targets.onnx_runtime.float_graph import FloatGraph
from optap_plugins.targets.onnx_runtime.replacements import BLOCK_BITS, NodeQuantizer
from optap_plugins.targets.onnx_runtime.running import CallForm, OnnxModule
from optap_plugins.targets.protocol import Offer, QuantizedModel, Weight

_ROWS, _RANGE = "int8(scaling=row)", "int8(affine=true)"
_SCALE_BYTES = 4
# Earlier releases have no 8-bit MatMulNBits on the CPU, and cannot look rows up in a weight packed for it.
_HAS_ALL_BLOCKS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 23)


def _exported(model: nn.Module, batches: Sequence[Any]) -> tuple[FloatGraph, CallForm]:
    """A graph for all the batches. Saved for a call of another size, a graph has that axis free as well."""
    example = max(batches, key=lambda batch: sum(it.numel() for it in tensors_in(split_example(batch))))
    offloaded = optap.offload(model, example, backend="onnxruntime", probe=False)

    def saved_for(batch: Any) -> tuple[onnx.ModelProto, CallForm]:
        args, kwargs = split_example(batch)
        with temporary_folder("optap-export-") as folder:
            exported = onnx.load(offloaded.save(folder / "model.onnx", *args, **kwargs))
        return exported, CallForm(model, example, exported.graph.input)

    exported, form = saved_for(example)
    for batch in batches:
        if not form.takes(batch):
            exported, form = saved_for(batch)
            form.feed(*split_example(example))  # raises if the size is fixed again, at the new value
    return FloatGraph(exported), form


class OnnxQuantizer:
    """The `Quantizer` of the ``onnxruntime`` target."""

    def __init__(
        self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any], block_size: int
    ) -> None:
        self._graph, self._form = graph, form = _exported(model, batches)
        self._block_size = block_size
        names = dict(model.named_parameters(remove_duplicate=False)).keys()
        self._nodes = {weight.name: graph.readers_of(weight.names, names) for weight in weights}
        for nodes in self._nodes.values():
            graph.tie(nodes)

        def feeds() -> Iterator[Any]:
            return (form.feed(*split_example(batch)) for batch in batches)

        self._quantizer = NodeQuantizer(graph, feeds, block_size)

    def offers(self, weight: Weight) -> list[Offer]:
        nodes = self._nodes[weight.name]
        found = [tensor for node in nodes if (tensor := self._graph.weight_of(node))]
        # If any other node needs the float weight, quantizing would only add a copy to the file.
        if not nodes or len(found) < len(nodes):
            return []
        kinds, elements = {node.op_type for node in nodes}, weight.tensor.numel()
        if "Conv" in kinds:
            # An output channel has scales and zero points for its weights and its bias.
            channels = len(weight.tensor)
            static = Offer("int8_static", elements + 13 * channels, _ROWS, _RANGE)
            # The dynamic convolution has one scale for all channels, and a slow kernel.
            dynamic = Offer("int8", elements + _SCALE_BYTES, "int8", _RANGE, default=False)
            return [static, dynamic] if kinds == {"Conv"} else []
        depth = found[0].dims[1 if nodes[0].op_type == "Gather" else 0]
        rows = elements // depth
        nbytes = elements + (_SCALE_BYTES + ("MatMul" in kinds)) * rows
        offers = [Offer("int8", nbytes, _ROWS, _RANGE), Offer("int8_static", nbytes, _ROWS, _RANGE, False)]
        size, blocks = self._block_size, math.ceil(depth / self._block_size)
        if "Gather" in kinds and (depth % size or not _HAS_ALL_BLOCKS):
            return offers
        for format, bits in BLOCK_BITS.items():
            if bits == 4 or _HAS_ALL_BLOCKS:
                row_bytes = blocks * (size * bits // 8 + _SCALE_BYTES) + math.ceil(blocks * bits / 8)
                blocked = f"scaling=block,block_size={size}"
                is_float = format == "int8_weight_only"
                simulated = f"int{bits}({blocked},affine=true)", None if is_float else f"int8({blocked})"
                offers.append(Offer(format, rows * row_bytes, *simulated, fallback=is_float))
        return offers

    def build(self, formats: Mapping[str, str]) -> QuantizedModel:
        replacements = {
            node.output[0]: self._quantizer.replacement(node, format)
            for name, format in formats.items()
            for node in self._nodes[name]
        }
        graph = self._graph

        def save(path: Path) -> None:
            write(graph.assemble(replacements), path)

        # What is measured is loaded from a file, as the user will load it.
        with temporary_folder("optap-model-") as folder:
            save(folder / "model.onnx")
            nbytes = sum(file.stat().st_size for file in folder.iterdir())
            return QuantizedModel(OnnxModule(folder / "model.onnx", self._form), nbytes, save)
