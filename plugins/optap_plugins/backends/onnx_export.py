"""From an exported program to an ONNX model without weights. Importing this takes a second or two."""

import ast
import contextlib
import json
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import cattrs
import onnx_ir as ir
import torch
from onnxscript import optimizer

from optap_plugins.backends.labels import exported_calls, open_composites
from optap_plugins.backends.onnx_operators import translations


def translate(program: torch.export.ExportedProgram) -> bytes:
    """Each node's doc string names the node of `program` that it comes from."""
    open_composites(program)
    with _quiet():
        # The optimizer would fold weights into the graph, and fuse what has addresses of its own.
        table = translations(program) or None
        exported = torch.onnx.export(
            program, dynamo=True, optimize=False, verbose=False, custom_translation_table=table
        )
        assert exported is not None
        assert exported.exported_program is not None
        model, graph = exported.model, exported.model.graph
        model.metadata_props["optap.inputs"] = str(len(graph.inputs))
        calls = exported_calls(exported.exported_program)
        model.metadata_props["optap.calls"] = json.dumps(cattrs.unstructure(calls))
        for node in graph:
            scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
            node.metadata_props.clear()
            node.doc_string = scopes[-1]
        signature = exported.exported_program.graph_signature
        _make_inputs(graph, [*signature.parameters, *signature.buffers])
        _transpose_keys_at_once(graph)
        _zero_hidden_rows(graph)
        # Arithmetic on sizes folds only here, where they are known.
        optimizer.fold_constants(model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(model)
        _compute_every_output(graph)
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def _make_inputs(graph: ir.Graph, weights: list[str]) -> None:
    for name in weights:
        if (value := graph.initializers.pop(name, None)) is not None:
            value.const_value = None
            if value.uses() or value.is_graph_output():
                graph.inputs.append(value)


def _transpose_keys_at_once(graph: ir.Graph) -> None:
    """Attention is exported with its keys reshaped, transposed and reshaped back, where one node will do."""
    for node in list(graph):
        origin = node.doc_string or ""
        if node.op_type != "Transpose" or not origin.startswith("scaled_dot_product_attention"):
            continue
        around = [*node.predecessors(), *node.successors()]
        if [(it.op_type, it.doc_string) for it in around] != [("Reshape", origin)] * 2:
            continue
        keys, result = around[0].inputs[0], around[1].outputs[0]
        if (
            keys is not None
            and keys.shape is not None
            and list(node.attributes["perm"].as_ints()) == [0, 2, 1]
        ):
            *leading, rows, columns = range(len(keys.shape))
            order = {"perm": [*leading, columns, rows]}
            direct = ir.node("Transpose", [keys], order, name=f"{node.name}_keys", doc_string=origin)
            graph.insert_after(around[1], direct)
            ir.convenience.replace_all_uses_with(result, direct.outputs[0])


def _zero_hidden_rows(graph: ir.Graph) -> None:
    """A query that may see no key gets zeros in PyTorch. As exported, it sees all keys, or gets NaN."""
    for node in list(graph):
        if node.op_type == "Softmax" and (node.doc_string or "").startswith("scaled_dot_product_attention"):
            scores = _source(node, 0)
            if scores is not None and scores.op_type == "Add":
                _zero_rows_of(graph, node, scores)


def _source(node: ir.Node, index: int) -> ir.Node | None:
    """The node that makes an input of `node`, if both come from one operator."""
    value = node.inputs[index]
    found = None if value is None else value.producer()
    return found if found is not None and found.doc_string == node.doc_string else None


def _zero_rows_of(graph: ir.Graph, softmax: ir.Node, scores: ir.Node) -> None:
    added: list[ir.Node] = []

    def add(op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        name = f"{softmax.name}_hidden_{len(added)}"
        outputs = [ir.Value(name=f"optap_{name}")]
        added.append(
            ir.node(op, inputs, attributes, outputs=outputs, name=name, doc_string=softmax.doc_string)
        )
        return outputs[0]

    mask, maker = scores.inputs[1], _source(scores, 1)
    # For a boolean mask, the exporter zeroes every NaN: that misses these rows, and hides true NaNs.
    patch = next((it for it in softmax.successors() if it.op_type == "Where"), None)
    product = next(
        (it for it in (softmax if patch is None else patch).successors() if it.op_type == "MatMul"), None
    )
    if product is None or (maker is not None and (maker.op_type != "Where" or patch is None)):
        return  # with is_causal, each query sees itself
    if maker is None:
        hidden = add("Equal", mask, add("CastLike", add("Constant", value_float=-math.inf), mask))
    else:
        hidden = add("Not", maker.inputs[0])
    share = add("ReduceMin", add("Cast", hidden, to=ir.DataType.FLOAT), add("Constant", value_ints=[-1]))
    zero = add("CastLike", add("Constant", value_float=0.0), mask)
    # After the product, where it leaves the pattern that runtimes fuse alone.
    result = product.outputs[0]
    users = list(result.uses())
    zeroed = add("Where", add("Cast", share, to=ir.DataType.BOOL), zero, result)
    zeroed.type, zeroed.shape = result.type, result.shape
    zeroed.name, result.name = result.name, zeroed.name  # addresses find a value by its name
    for user, index in users:
        user.replace_input_with(index, zeroed)
    for index, output in enumerate(list(graph.outputs)):
        if output is result:
            graph.outputs[index] = zeroed
    product.replace_input_with(0, softmax.outputs[0])
    graph.insert_after(product, added)


def _compute_every_output(graph: ir.Graph) -> None:
    """Each output has a buffer of its own, which stays unwritten unless a node computes it."""
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            copy = ir.Value(name=f"optap_output_{index}", type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=f"node_{copy.name}"))
            graph.outputs[index] = copy


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter tells of its own deprecations, and of optional packages that the model does not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="onnx")
            yield
    finally:
        logger.setLevel(level)
