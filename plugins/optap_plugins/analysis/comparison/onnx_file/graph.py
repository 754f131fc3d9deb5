"""An ONNX graph in the form that a comparison needs: nodes in order, their dataflow, and the constants."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

_SHAPE_READERS = frozenset({"Shape", "Size"})


@attrs.frozen(eq=False)
class Node:
    """One node. Where a graph has been rewritten, several may stand for one node of the file."""

    proto: onnx.NodeProto
    name: str
    """The name of the file's node, or ``#`` and its place in the file if it has none."""
    kind: str
    """The operator type of the file's node."""
    inputs: tuple[str, ...] = attrs.field(init=False)
    """Also what its subgraphs read from outside. Inputs that are left out are not listed."""
    outputs: tuple[str, ...] = attrs.field(init=False)

    @inputs.default
    def _inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_reads(self.proto)))

    @outputs.default
    def _outputs(self) -> tuple[str, ...]:
        return tuple(filter(None, self.proto.output))

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def attributes(self) -> dict[str, Any]:
        return {it.name: helper.get_attribute_value(it) for it in self.proto.attribute}

    def input(self, place: int) -> str:
        """The empty string for one that is left out."""
        return self.proto.input[place] if place < len(self.proto.input) else ""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            own = {it.name for it in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            read = [
                *(name for inner in graph.node for name in _reads(inner)),
                *(it.name for it in graph.output),
            ]
            yield from (name for name in read if name not in own)


@attrs.define(eq=False, slots=False)
class Graph:
    """The main graph of a file, from `read_graph`, or a rewritten one. It is not changed once it is made."""

    header: onnx.ModelProto
    """The model without nodes and initializers: versions, inputs, outputs and declared types."""
    nodes: list[Node]
    """Each comes after those that it reads from."""
    initializers: dict[str, TensorProto | torch.Tensor]
    """Large ones are tensors, so that no size is too much for a protobuf."""

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return list(self.header.graph.input)

    @property
    def outputs(self) -> list[str]:
        return [it.name for it in self.header.graph.output]

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """For each value that a node makes, that node's place in `nodes`."""
        return {name: at for at, node in enumerate(self.nodes) for name in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.inputs:
                found.setdefault(name, []).append(node)
        return found

    def producer(self, name: str) -> Node | None:
        return self.nodes[self.places[name]] if name in self.places else None

    def source(self, name: str) -> str:
        """The value that `name` is a copy of. Exporters put an ``Identity`` in the place of equal weights."""
        while (node := self.producer(name)) is not None and node.op == "Identity":
            name = node.input(0)
        return name

    def stored(self, name: str) -> TensorProto | torch.Tensor | None:
        """What the file holds for an initializer or a ``Constant``. None for any other value."""
        name = self.source(name)
        if (node := self.producer(name)) is None or node.op != "Constant":
            return self.initializers.get(name)
        ((key, value),) = node.attributes.items()
        if key == "value":
            return value  # type: ignore[no-any-return]
        return torch.tensor(value) if key.startswith(("value_float", "value_int")) else None

    def constant(self, name: str) -> torch.Tensor | None:
        found = self.stored(name)
        return to_tensor(found) if isinstance(found, TensorProto) else found

    def ancestors(
        self, names: Iterable[str], stop: Callable[[str], bool] = lambda _: False, *, shapes: bool = True
    ) -> list[Node]:
        """The nodes that lead to these values, in order, as far back as values at which to `stop`.

        Without `shapes`, a value of which only the shape is read does not count as leading there.
        """
        found: set[int] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if (at := self.places.get(name)) is not None and at not in found and not stop(name):
                found.add(at)
                if shapes or self.nodes[at].op not in _SHAPE_READERS:
                    waiting += self.nodes[at].inputs
        return [self.nodes[at] for at in sorted(found)]

    @functools.cached_property
    def _lineage(self) -> dict[str, int]:
        """For each value, a bit for every node whose elements flow into it, and bit 0 for the inputs."""
        found = {it.name: 1 for it in self.inputs}
        for at, node in enumerate(self.nodes):
            bits = 2 << at
            for name in () if node.op in _SHAPE_READERS else node.inputs:
                bits |= found.get(name, 0)
            found.update(dict.fromkeys(node.outputs, bits))
        return found

    def varies(self, name: str) -> bool:
        """Whether the elements of an input flow into this value."""
        return bool(self._lineage.get(name, 0) & 1)

    def follows(self, name: str, earlier: str) -> bool:
        """Whether the node that makes `earlier` flows into `name`. True if no node makes it."""
        return earlier not in self.places or bool(
            self._lineage.get(name, 0) >> (self.places[earlier] + 1) & 1
        )


def to_tensor(proto: TensorProto) -> torch.Tensor | None:
    """Integers of under 8 bits become bytes, and floats of 8 or fewer float32. None for strings."""
    if proto.data_type == TensorProto.STRING:
        return None
    array = numpy_helper.to_array(proto)
    if proto.data_type == TensorProto.BFLOAT16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    if is_torch_type(proto.data_type):
        return torch.from_numpy(array.copy())
    name = type_name(proto.data_type)
    wider = np.uint8 if name.startswith("uint") else np.int8 if name.startswith("int") else np.float32
    return torch.from_numpy(array.astype(wider))


def type_name(element: int) -> str:
    """The name of an ONNX element type, such as ``int4``, or torch's name where that is another."""
    if element not in TensorProto.DataType.values():  # the file is damaged, or newer than onnx
        return "an unknown type"
    name = TensorProto.DataType.Name(element).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def is_torch_type(element: int) -> bool:
    """Whether torch computes with it, so that `to_tensor` keeps the type."""
    name = type_name(element)
    return name == "bool" or (not name.startswith("float8") and name.endswith(("8", "16", "32", "64")))
