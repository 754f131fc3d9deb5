"""Read an ONNX file, and say what is wrong with one that cannot be used."""

import heapq
import math
from pathlib import Path
from typing import TypeVar

import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, external_data_helper

import optap
from optap_plugins.analysis.comparison.onnx_file.graph import Graph, Node, is_torch_type, to_tensor

_LARGE = 1 << 18  # elements
_LFS = b"version https://git-lfs"
_M = TypeVar("_M", bound=Message)


def read_graph(path: Path) -> Graph:
    """The file's main graph with all its data. Calls of the file's own functions are inlined."""
    model = _parse(path)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    initializers = {it.name: _initializer(it, path) for it in model.graph.initializer}
    nodes = []
    for at, proto in enumerate(model.graph.node):
        _load_attributes(proto := _copy(proto), path)
        nodes.append(Node(proto, proto.name or f"#{at}", proto.op_type))
    # Old files list their initializers among the inputs too.
    inputs = [_copy(it) for it in model.graph.input if it.name not in initializers]
    for field in ("node", "initializer", "input"):
        model.graph.ClearField(field)
    header = _copy(model)  # parts of a message keep all of it in memory, and copies do not
    header.graph.input.extend(inputs)
    header.ir_version = max(header.ir_version, 4)
    known = {
        *initializers,
        *(it.name for it in inputs),
        *(it.values.name for it in header.graph.sparse_initializer),
    }
    return Graph(header, _in_order(nodes, known, [it.name for it in header.graph.output], path), initializers)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise optap.ConfigError(f"The ONNX file {path} cannot be read: {error.strerror}.") from error
    _check_is_no_pointer(path, data)
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise _damaged(path, f"its {len(data):,} bytes do not parse") from error
    if not model.graph.output:
        raise _damaged(path, "it has no graph with outputs" if data else "it is empty")
    if not model.opset_import:
        raise _damaged(path, "it names no operator set")
    return model


def _check_is_no_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS):
        raise optap.OptapError(f"{path} is a Git LFS pointer, and not the file itself. Run: git lfs pull")


def _damaged(path: Path, why: str) -> optap.OptapError:
    return optap.OptapError(f"{path} is truncated, damaged or no ONNX model: {why}. Export or copy it again.")


def _copy(message: _M) -> _M:
    copy: _M = type(message)()
    copy.CopyFrom(message)
    return copy


def _initializer(proto: TensorProto, path: Path) -> TensorProto | torch.Tensor:
    _load_external(proto := _copy(proto), path)
    try:
        tensor = to_tensor(proto)
    except (ValueError, TypeError, KeyError) as error:
        raise _damaged(path, f"the data of {proto.name!r} do not fit its type and shape") from error
    is_large = math.prod(proto.dims) >= _LARGE and is_torch_type(proto.data_type)
    return tensor if tensor is not None and is_large else proto


def _load_attributes(node: onnx.NodeProto, path: Path) -> None:
    for attribute in node.attribute:
        graphs = [attribute.g, *attribute.graphs]
        for tensor in (
            attribute.t,
            *attribute.tensors,
            *(it for graph in graphs for it in graph.initializer),
        ):
            _load_external(tensor, path)
        for inner in (it for graph in graphs for it in graph.node):
            _load_attributes(inner, path)


def _load_external(tensor: TensorProto, path: Path) -> None:
    if not external_data_helper.uses_external_data(tensor):
        return
    location = next((it for it in tensor.external_data if it.key == "location" and it.value), None)
    if location is None:
        raise _damaged(path, f"it names no file for the external data of {tensor.name!r}")
    if not (path.parent / location.value).is_file():
        location.value = location.value.replace("\\", "/")  # as written on Windows
    folders = [it for it in (path.parent, path.resolve().parent) if (it / location.value).is_file()]
    if not folders:
        raise optap.OptapError(
            f"{path} keeps {tensor.name!r} in the external data file {path.parent / location.value}, which "
            "is missing. Copy that file too, under the same name."
        )
    file = (folder := folders[0]) / location.value
    # The cache of the Hugging Face Hub links both files into one other folder, and onnx follows no link.
    if file.is_symlink() and path.is_symlink() and file.resolve().parent == path.resolve().parent:
        folder, location.value = file.resolve().parent, file.resolve().name
    try:
        with file.open("rb") as data:
            _check_is_no_pointer(file, data.read(len(_LFS)))
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except onnx.checker.ValidationError as error:
        raise optap.OptapError(
            f"onnx refuses the external data file {file}. It takes only a plain file in or below the "
            f"model's folder, under a relative name, so copy it there. {error}"
        ) from error
    except (OSError, ValueError) as error:
        raise optap.OptapError(
            f"The external data file {file} is truncated or cannot be read, at {tensor.name!r}: {error}"
        ) from error
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _in_order(nodes: list[Node], known: set[str], outputs: list[str], path: Path) -> list[Node]:
    """Each after those that it reads from, and else as they are. Some optimizers append their new nodes."""
    places = {name: at for at, node in enumerate(nodes) for name in node.outputs}
    for name in (*(name for node in nodes for name in node.inputs), *outputs):
        if name not in places and name not in known:
            raise _damaged(path, f"it uses {name!r}, which is no input, no initializer and no node's result")
    needs = [{places[name] for name in node.inputs if name in places} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for at, earlier in enumerate(needs):
        for other in earlier:
            readers[other].append(at)
    ready, ordered = [at for at, earlier in enumerate(needs) if not earlier], []
    while ready:
        ordered.append(nodes[at := heapq.heappop(ready)])
        for reader in readers[at]:
            needs[reader].remove(at)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        raise _damaged(path, "its nodes form a cycle")
    return ordered
