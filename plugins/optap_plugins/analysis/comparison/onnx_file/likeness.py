"""What the weights say on whether a value of the graph stands for an unlike one of the reference."""

import torch
from onnx import TensorProto

from optap_plugins.analysis.comparison.onnx_file.graph import Graph, Node, to_tensor
from optap_plugins.analysis.comparison.runs.tape import Tape


def _stored_vectors(graph: Graph, node: Node | None) -> list[torch.Tensor]:
    stored = (graph.stored(it) for it in (node.inputs if node else ()))
    # A matrix is not decoded, which would take time.
    found = (to_tensor(it) if isinstance(it, TensorProto) and len(it.dims) == 1 else it for it in stored)
    return [it for it in found if isinstance(it, torch.Tensor) and it.dim() == 1 and it.is_floating_point()]


def _vectors(tape: Tape, number: int) -> list[torch.Tensor]:
    """The biases and gains of the call that makes this value."""
    call = tape.producer(number)
    numbers = [it for it in (call.inputs if call else ()) if tape.values[it].origin == "parameter"]
    return tape.tensors(it for it in numbers if len(tape.values[it].shape) == 1 and tape.store.has_plain(it))


def share_a_vector(graph: Graph, name: str, tape: Tape, number: int) -> bool:
    """Whether the node and the call that make the two have the same bias or gain, and not a uniform one."""
    return any(
        theirs.shape == ours.shape
        and torch.allclose(theirs.float(), ours.float().cpu(), rtol=1e-2, atol=1e-6)
        for theirs in _stored_vectors(graph, graph.producer(name))
        for ours in _vectors(tape, number)
        if ours.numel() and ours.min() < ours.max()
    )


def comes_too_early(graph: Graph, name: str, tape: Tape, number: int) -> bool:
    """Whether the graph's next node still does a part of the work of the call that makes the reference's.

    It picks the rows of a table, or it is a fused node that adds a product's bias, and has zeros for that.
    """
    call, node, readers = tape.producer(number), graph.producer(name), graph.readers.get(name, ())
    if call is not None and call.op == "embedding" and graph.stored(name) is not None:
        return any(it.op == "Gather" for it in readers)
    if node is None or "MatMul" not in node.op or _stored_vectors(graph, node):
        return False
    shapes = {it.shape for it in _vectors(tape, number) if it.any()}
    return any(
        it.shape in shapes and not it.any() for reader in readers for it in _stored_vectors(graph, reader)
    )
