"""Run a graph on a backend: as it is, with further values exposed, or with some values replaced."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import onnx
import torch
from onnx import helper

import optap
from optap.runtime import BackendError, Descriptor
from optap_plugins.analysis.comparison.onnx_file.graph import Graph
from optap_plugins.backends.onnx_graph import OnnxBackend, OnnxRunner

Tensors = dict[str, torch.Tensor]

# Their results are sequences or optional values, which no descriptor holds.
_NO_TENSORS = frozenset(
    """
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence Optional
    """.split()  # noqa: SIM905
)


@attrs.define(eq=False)
class GraphRunner:
    """Runs graphs that have the file's inputs, on one backend."""

    backend: OnnxBackend
    name: str
    precision: str | None = None
    """What the backend said that it computes in, at the last run."""
    script_runner: OnnxRunner | None = None

    def run(self, graph: Graph, feeds: Tensors) -> Tensors:
        """The outputs of the graph as it is."""
        model = onnx.ModelProto()
        model.CopyFrom(graph.header)
        model.graph.node.extend(it.proto for it in graph.nodes)
        return self._execute(model, graph, graph.initializers, feeds)

    def values(
        self, graph: Graph, feeds: Tensors, names: Iterable[str], replaced: Tensors | None = None
    ) -> Tensors:
        """The values of these `names`. Those in `replaced` are given in place of what the graph has."""
        given, names = {**feeds, **(replaced or {})}, list(dict.fromkeys(names))
        found = {name: given[name] for name in names if name in given}
        found |= {
            name: it for name in names if name not in given and (it := graph.constant(name)) is not None
        }
        if not (wanted := [name for name in names if name not in found]):
            return found
        model = onnx.ModelProto(ir_version=graph.header.ir_version, opset_import=graph.header.opset_import)
        model.graph.name = graph.header.graph.name
        model.graph.sparse_initializer.extend(graph.header.graph.sparse_initializer)
        nodes = graph.ancestors(wanted, given.__contains__)
        for node in nodes:
            model.graph.node.append(node.proto)
            for at, name in enumerate(node.proto.output):
                if name in given:  # another result of this node is still needed
                    model.graph.node[-1].output[at] = f"{name}/replaced"
        read = dict.fromkeys(name for node in nodes for name in node.inputs)
        for name, tensor in given.items():
            if name in read:
                element = Descriptor.of_tensor(tensor).dtype
                model.graph.input.append(helper.make_tensor_value_info(name, element, tensor.shape))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        used = [name for name in read if name in graph.initializers and name not in given]
        return found | self._execute(model, graph, used, given)

    def _execute(
        self, model: onnx.ModelProto, graph: Graph, initializers: Iterable[str], given: Tensors
    ) -> Tensors:
        inputs = [Descriptor.of_tensor(given[it.name].contiguous(), it.name) for it in model.graph.input]
        weights = []
        for name in initializers:
            if isinstance(stored := graph.initializers[name], torch.Tensor):
                weights.append(Descriptor.of_tensor(stored.contiguous(), name))
            else:
                model.graph.initializer.append(stored)
        try:
            with self._compiled(model, inputs, weights) as executable:
                results = executable.run(inputs, None, None) or ()
        except optap.OptapError:
            raise
        except Exception as error:
            raise BackendError(f"{self.name} cannot run it: {str(error).strip()}") from error
        return {it.name: result.to_tensor() for it, result in zip(model.graph.output, results, strict=True)}

    @contextlib.contextmanager
    def _compiled(
        self, model: onnx.ModelProto, inputs: Sequence[Descriptor], weights: Sequence[Descriptor]
    ) -> Iterator[Any]:
        executable = self.backend.compile_model(model, inputs, weights)
        self.precision = getattr(executable, "precision", None)
        self.script_runner = getattr(executable, "script_runner", None)
        try:
            yield executable
        finally:
            getattr(executable, "close", lambda: None)()


def exposable(graph: Graph) -> list[str]:
    """The tensors that nodes compute on the way to the outputs, in order."""
    lists: set[str] = set()
    names = []
    for node in graph.ancestors(graph.outputs):
        passes_list = node.op in ("Identity", "If", "Loop") and not lists.isdisjoint(node.inputs)
        if node.op in _NO_TENSORS or passes_list:
            lists.update(node.outputs)
        elif graph.stored(node.outputs[0]) is None:
            names += [it for it in node.outputs if it in graph.readers or it in graph.outputs]
    return names
