"""Put weights into an exported ONNX model, for a transform or a file, and take them out again."""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper

import optap
from optap.runtime import Descriptor, ElementType
from optap_plugins.files import atomic_write, temporary_folder

LARGEST = 1_800_000_000
"""Bytes of weights, beyond which a model comes near to the 2 GiB that one protobuf message can have."""
_SMALL = 1024  # bytes, up to which an initializer stays in the model in any case


def with_weights(model: onnx.ModelProto, weights: Mapping[str, Descriptor]) -> onnx.ModelProto:
    """A copy of the model, in which these inputs are initializers, and their views as `add_weights` makes."""
    model = copy.deepcopy(model)
    add_weights(model.graph, weights, with_views=True)
    _replace(model.graph.input, [it for it in model.graph.input if it.name not in weights])
    remove_unused(model.graph)
    return model


def add_weights(
    graph: onnx.GraphProto, weights: Mapping[str, Descriptor], *, with_views: bool
) -> dict[str, str]:
    """Give these inputs an initializer each. No input and no node is removed.

    A quantizer takes only a product whose factor is an initializer. So `with_views`, a weight's transpose is
    computed here, as ``NAME.T``, and so is one expert's part of a stacked weight, as ``NAME.3``. Other nodes
    then read that. Returns for each such initializer the value that it stands for.
    """
    tensors = {name: weight.to_tensor() for name, weight in weights.items()}
    outputs, indices = {it.name for it in graph.output}, dict(_scalar_indices(graph))
    views: dict[str, str] = {}
    for node in graph.node if with_views else ():
        source = views.get(node.input[0], node.input[0]) if node.input else ""
        found = _folded(node, tensors[source], indices) if source in tensors else None
        if found is not None and node.output[0] not in outputs:
            views[node.output[0]] = name = f"{source}.{found[0]}"
            tensors[name] = found[1]
    # A quantizer may transpose an initializer, and the old shape would then contradict it.
    _replace(graph.value_info, [it for it in graph.value_info if it.name not in tensors])
    read = redirect(graph, views, but=views)
    for name, tensor in tensors.items():
        if name in weights or name in read:
            data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            graph.initializer.add(
                name=name, data_type=ElementType.of(tensor.dtype), dims=tensor.shape, raw_data=data
            )
    return {name: value for value, name in reversed(views.items()) if name in read}


def redirect(graph: onnx.GraphProto, names: Mapping[str, str], but: Collection[str] = ()) -> set[str]:
    """Have the nodes read other values, `but` for those that make these. Returns all that they now read."""
    nodes = [node for it in _graphs(graph) for node in it.node if not any(it in but for it in node.output)]
    for node in nodes:
        node.input[:] = [names.get(it, it) for it in node.input]
    return {name for node in nodes for name in node.input}


def remove_unused(graph: onnx.GraphProto) -> None:
    """The nodes and the initializers that lead to no output."""
    used = {it.name for it in graph.output}
    makers = {name: node for node in graph.node for name in node.output if name}
    waiting = list(used)
    while waiting:
        if (node := makers.get(waiting.pop())) is not None:
            inner = [each for it in _bodies(node) for each in _graphs(it)]
            read = {*node.input, *(name for it in inner for each in it.node for name in each.input)}
            read |= {value.name for it in inner for value in it.output}
            waiting += read - used
            used |= read
    used.discard("")
    _replace(graph.node, [it for it in graph.node if not used.isdisjoint(it.output)])
    _replace(graph.initializer, [it for it in graph.initializer if it.name in used])
    _replace(graph.value_info, [it for it in graph.value_info if it.name in used])


def _replace(field: "Sequence[object]", items: Sequence[object]) -> None:
    """Keep only `items` in a repeated field, without copying them."""
    keep = set(map(id, items))
    for at in reversed([at for at, it in enumerate(field) if id(it) not in keep]):
        del field[at]  # type: ignore[attr-defined]


def _scalar_indices(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    constants = [(it.name, it) for it in graph.initializer]
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value_int":
            yield node.output[0], node.attribute[0].i
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            constants.append((node.output[0], node.attribute[0].t))
    for name, tensor in constants:
        if not tensor.dims and tensor.data_type == onnx.TensorProto.INT64:
            yield name, int(numpy_helper.to_array(tensor))


def _folded(
    node: onnx.NodeProto, weight: torch.Tensor, indices: Mapping[str, int]
) -> tuple[str, torch.Tensor] | None:
    """The ending for its name and the view that the node gives of a weight, if it is such a node."""
    attributes = {it.name: helper.get_attribute_value(it) for it in node.attribute}
    if node.op_type == "Transpose" and weight.dim() >= 2:
        *leading, rows, columns = range(weight.dim())
        if attributes.get("perm", [*reversed(range(weight.dim()))]) == [*leading, columns, rows]:
            return "T", weight.mT
    is_expert = node.op_type == "Gather" and weight.dim() == 3 and not attributes.get("axis")
    if is_expert and node.input[1] in indices:
        return str(indices[node.input[1]]), weight[indices[node.input[1]]]
    return None


def take_weights(model: onnx.ModelProto, names: Collection[str]) -> dict[str, Descriptor]:
    """Make inputs of the initializers with these names, and return their data.

    Those that a transform has made stay unless they are too large, as a runtime may need constants.
    """
    graph, found = model.graph, {}
    is_large = sum(len(it.raw_data) for it in graph.initializer if it.name not in names) > LARGEST
    for tensor in graph.initializer:
        element = ElementType(tensor.data_type) if tensor.data_type in _WHOLE_BYTES else None
        if (
            element
            and tensor.raw_data
            and (tensor.name in names or (is_large and len(tensor.raw_data) > _SMALL))
        ):
            data = torch.frombuffer(bytearray(tensor.raw_data), dtype=element.torch_dtype)
            found[tensor.name] = Descriptor.of_tensor(data.reshape(tuple(tensor.dims)), tensor.name)
    _replace(graph.initializer, [it for it in graph.initializer if it.name not in found])
    graph.input.extend(helper.make_tensor_value_info(it.name, it.dtype, it.shape) for it in found.values())
    return found


_WHOLE_BYTES = frozenset(
    int(it) for it in ElementType if it and it.bits >= 8 and not it.name.startswith("COMPLEX")
)


def checked(result: object, inputs: Sequence[str], outputs: int) -> onnx.ModelProto:
    """What a transform has returned, with no initializer among its inputs."""
    if not isinstance(result, onnx.ModelProto):
        raise optap.ConfigError(
            f"transform returns an onnx.ModelProto or None, not a {type(result).__name__}. "
            "If it has written a file, return onnx.load(file)."
        )
    graph = result.graph
    # A transform may have added an initializer for a weight, unaware that it has one.
    stored = {it.name: it for it in graph.initializer}
    _replace(graph.initializer, list(stored.values()))
    _replace(graph.input, [it for it in graph.input if it.name not in stored])
    if len(graph.input) < len(inputs) or len(graph.output) != outputs:
        raise optap.ConfigError(
            f"transform must keep the graph's {len(inputs)} inputs and {outputs} outputs, "
            f"and left {len(graph.input)} and {len(graph.output)}."
        )
    if lost := [it.name for it in graph.initializer if it.data_location == onnx.TensorProto.EXTERNAL]:
        raise optap.ConfigError(
            f"transform has left the data of {lost[0]} in a file. Return onnx.load(file) of what it wrote."
        )
    return result


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and those within its nodes, which may read its values."""
    yield graph
    for inner in (it for node in graph.node for it in _bodies(node)):
        yield from _graphs(inner)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [inner for it in node.attribute for inner in (*it.graphs, *[it.g] * it.HasField("g"))]


def names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The values that these nodes read, themselves or in the graphs within them."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *(names_read(graph.node) for graph in _bodies(node)))
    return names


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for each in _graphs(graph):
        for value in (*each.input, *each.output, *each.value_info, *each.initializer):
            value.name = names.get(value.name, value.name)
        for field in (it for node in each.node for it in (node.input, node.output)):
            field[:] = [names.get(it, it) for it in field]


def name_values(
    graph: onnx.GraphProto, wanted: Mapping[str, str], axes: Mapping[tuple[int, int], str]
) -> None:
    """Give values the `wanted` names, and these axes of the inputs theirs. Each name stays unique."""
    every = [
        name for it in _graphs(graph) for node in it.node for name in (*node.input, *node.output) if name
    ]
    names: dict[str, str] = {}
    taken: set[str] = set()
    for old in dict.fromkeys([*wanted, *every]):
        new = wanted.get(old, old)
        while new in taken:
            new += "_"
        taken.add(names.setdefault(old, new))
    rename(graph, names)
    symbols: dict[str, str] = {}
    for (index, axis), name in axes.items():
        if (symbol := graph.input[index].type.tensor_type.shape.dim[axis].dim_param).isidentifier():
            symbols.setdefault(symbol, name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = re.sub(r"\w+", lambda it: symbols.get(it[0], it[0]), dim.dim_param)


def write(model: onnx.ModelProto, path: Path) -> None:
    """One file; or, if that would be too large, a second one with the ending ``.data`` for the weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if sum(len(it.raw_data) for it in model.graph.initializer) <= LARGEST:
        with atomic_write(path) as draft:
            draft.write_bytes(model.SerializeToString())
        return
    data = f"{path.name}.data"
    with temporary_folder(".optap-", path.parent) as folder:
        onnx.save(model, folder / path.name, "protobuf", save_as_external_data=True, location=data)
        for name in (data, path.name):
            (folder / name).replace(path.with_name(name))
