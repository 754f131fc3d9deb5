"""`OnnxNodes`: a program that builds a few nodes of an ONNX graph, and runs them in a runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs
import torch

from optap_plugins.repro.literals import Variable, arguments, comment, literal, plain
from optap_plugins.repro.program import Input, NotReproducibleError, Resize, Source, Tensors

if TYPE_CHECKING:
    import onnx

_SPELLED = 8  # elements, up to which a constant stands in the script
# For each operator, the place of the input that holds sizes.
_SIZES = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Split": 1, "Slice": 2}

_MODEL = '''def onnx_model(nodes, inputs, constants, outputs, opsets):
    """`inputs` and `constants` hold tensors by name."""
    arrays = {name: array_of(it) for name, it in inputs.items()}
    types = {name: helper.np_dtype_to_tensor_dtype(it.dtype) for name, it in arrays.items()}
    graph = helper.make_graph(
        nodes,
        "repro",
        [helper.make_tensor_value_info(name, types[name], it.shape) for name, it in arrays.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(array_of(it), name) for name, it in constants.items()],
    )
    opsets = [helper.make_opsetid(*it) for it in opsets.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), arrays


def array_of(tensor):
    return tensor.cpu().contiguous().numpy()'''


@attrs.frozen
class OnnxRunner:
    """How a script runs an ONNX model. `onnx_runtime` makes one, and a backend may make its own."""

    lines: tuple[str, ...]
    """Given ``model`` and ``arrays``, its inputs by name, they leave a list of arrays in ``results``."""
    imports: tuple[str, ...]
    settings: dict[str, Any] = attrs.field(factory=dict, converter=plain)
    """Variables that the lines read. The user's options go here, and never into the lines."""


def onnx_runtime(
    providers: Sequence[Any] = ("CPUExecutionProvider",), level: str = "ORT_ENABLE_ALL"
) -> OnnxRunner:
    """ONNX Runtime, with the name of a ``GraphOptimizationLevel``."""
    assert level.isidentifier()
    providers = [it if isinstance(it, str) else (it[0], dict(it[1])) for it in providers]
    lines = (
        "options = onnxruntime.SessionOptions()",
        f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}",
        "options.log_severity_level = 4",
        "session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)",
        "results = session.run(None, arrays)",
    )
    return OnnxRunner(lines, ("import onnxruntime",), {"providers": providers})


@attrs.frozen
class _Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    """With the domain, if that is not the default one."""
    comment: str


@attrs.frozen
class OnnxNodes:
    """The `Program` of a runtime that reads ONNX. `between` makes it."""

    feeds: tuple[Input, ...]
    """The inputs of the graph."""
    weights: tuple[Input, ...]
    """Its initializers. A runtime may optimize a constant otherwise than an input."""
    _constants: dict[str, tuple[Any, torch.dtype]]
    _nodes: tuple[_Node, ...]
    _outputs: tuple[str, ...]
    _opsets: dict[str, int]
    _runner: OnnxRunner

    is_slow = False

    @classmethod
    def between(
        cls,
        model: "onnx.ModelProto",
        starts: Mapping[str, Input],
        outputs: Sequence[str],
        tensors: Tensors,
        runner: OnnxRunner,
        weight: Callable[[str], torch.Tensor | None] = lambda _: None,
    ) -> Self:
        """The nodes of `model` that compute the values `outputs` from the values `starts`.

        Args:
            starts: By the name of a value, the input that holds it. Those that no node needs are left out.
            tensors: Gets the initializers.
            weight: Is asked first for each value that no node makes, as for one that is stored elsewhere.
        """
        graph = model.graph
        makers = {name: at for at, node in enumerate(graph.node) for name in node.output}
        stored = {it.name: it for it in graph.initializer}
        names: dict[str, str] = {"": ""}  # the script's own, so that none comes from the file
        feeds: dict[Input, None] = {}
        weights: dict[Input, None] = {}
        constants: dict[str, tuple[Any, torch.dtype]] = {}
        needed: set[int] = set()

        def keep(name: str, tensor: torch.Tensor) -> None:
            if tensor.numel() <= _SPELLED and (not tensor.is_floating_point() or tensor.numel() == 1):
                constants[names.setdefault(name, f"c{len(constants)}")] = tensor.tolist(), tensor.dtype
            else:
                weights[found := tensors.add(tensor, "w", name)] = None
                names[name] = found.name

        waiting = list(outputs)
        while waiting:
            if (name := waiting.pop()) in names:
                continue
            node = graph.node[makers[name]] if name in makers else None
            if name in starts:
                names[name], feeds[starts[name]] = starts[name].name, None
            elif node is not None and node.op_type == "Constant" and node.attribute[0].name == "value":
                keep(name, _tensor_of(node.attribute[0].t))
            elif node is not None:
                names |= {it: f"v{len(names) + at}" for at, it in enumerate(node.output) if it not in names}
                needed.add(makers[name])
                waiting += node.input
            elif (tensor := weight(name)) is not None or name in stored:
                keep(name, _tensor_of(stored[name]) if tensor is None else tensor)
            else:
                raise NotReproducibleError(
                    f"the ONNX nodes read {name}, whose value the runtime did not show"
                )
        nodes = tuple(_node_of(graph.node[at], names, starts) for at in sorted(needed))
        used = {"", *(it.attributes.get("domain") for it in nodes)}
        opsets = {it.domain: it.version for it in model.opset_import if it.domain in used | {"ai.onnx"}}
        feeds = {it.name: it for it in feeds}.values()  # type: ignore[assignment]
        weights = {it.name: it for it in weights}.values()  # type: ignore[assignment]
        return cls(
            tuple(feeds),
            tuple(weights),
            constants,
            nodes,
            tuple(map(names.__getitem__, outputs)),
            opsets,
            runner,
        )

    @property
    def inputs(self) -> tuple[Input, ...]:
        return (*self.feeds, *self.weights)

    def resized(self, resize: Resize) -> Self:
        sizes = {name for it in self._nodes if it.op in _SIZES for name in it.inputs[_SIZES[it.op] :][:1]}
        for node in reversed(self._nodes):  # a shape is often joined from constants
            if node.op in ("Concat", "Cast", "Unsqueeze") and sizes.intersection(node.outputs):
                sizes.update(node.inputs if node.op == "Concat" else node.inputs[:1])
        constants = dict(self._constants)
        for name in sizes & constants.keys():
            values, dtype = constants[name]
            is_list = isinstance(values, list)
            constants[name] = list(map(resize.size, values)) if is_list else resize.size(values), dtype
        return attrs.evolve(self, constants=constants)

    def source(self) -> Source:
        lines = ["nodes = ["]
        for node in self._nodes:
            call = arguments((node.op, node.inputs, node.outputs), node.attributes)
            lines.append(f"    helper.make_node({call}),  {comment(node.comment)}".rstrip(" #").rstrip())
        constants = {it.name: Variable(it.name) for it in self.weights}
        for name, (values, dtype) in self._constants.items():
            constants[name] = Variable(f"torch.tensor({literal(values)}, dtype={literal(dtype)})")
        feeds = {it.name: Variable(it.name) for it in self.feeds}
        given = arguments((Variable("constants"), list(self._outputs), self._opsets), {})
        lines += [
            "]",
            f"constants = {literal(constants)}",
            f"model, arrays = onnx_model(nodes, {literal(feeds)}, {given})",
            *(f"{name} = {literal(it)}" for name, it in self._runner.settings.items()),
            *self._runner.lines,
            "return [torch.tensor(it) for it in results]",
        ]
        imports = ("import onnx", "from onnx import helper, numpy_helper", *self._runner.imports)
        return Source(lines, imports, (_MODEL,))


def _tensor_of(proto: "onnx.TensorProto") -> torch.Tensor:
    from onnx import numpy_helper

    try:
        return torch.from_numpy(numpy_helper.to_array(proto).copy())
    except TypeError as error:
        raise NotReproducibleError(f"safetensors has no type for the ONNX tensor {proto.name}") from error


def _node_of(node: "onnx.NodeProto", names: Mapping[str, str], starts: Mapping[str, Input]) -> _Node:
    from onnx import AttributeProto, helper

    attributes: dict[str, Any] = {"domain": node.domain} if node.domain else {}
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            tensor = _tensor_of(value)
            array = f"torch.tensor({literal(tensor.tolist())}, dtype={literal(tensor.dtype)}).numpy()"
            value = Variable(f"numpy_helper.from_array({array})")
        elif attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            raise NotReproducibleError(f"the ONNX node {node.name or node.op_type} holds a graph of its own")
        if value != []:  # an empty list has no type
            attributes[attribute.name] = plain(value)
    # A node with several results may also make one that the script is given.
    outputs = [f"unused_{names[it]}" if it in starts else names[it] for it in node.output]
    return _Node(node.op_type, [names[it] for it in node.input], outputs, attributes, node.name)
