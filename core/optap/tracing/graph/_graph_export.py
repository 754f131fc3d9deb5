"""A graph as JSON, DOT, Mermaid and HTML. Module names are users' text, and stay text in each."""

import html
import json
import math
from collections.abc import Iterator
from typing import Any, Protocol

import attrs

from optap.tracing.graph._nodes import Edge, Node, TensorInfo

_ROWS_IN_NOTEBOOK = 500


class GraphData(Protocol):
    """The attributes of a `Graph` that are exported. `Graph` passes itself to the functions below."""

    name: str
    nodes: list[Node]
    edges: list[Edge]
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


def _plain(value: Any) -> Any:
    if isinstance(value, TensorInfo):
        named = {"parameter": value.parameter} if value.parameter else {}
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch."), **named}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return {"repr": repr(value)}


def to_json(graph: GraphData) -> str:
    data = {
        "version": 1,
        "model": graph.name,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "nodes": [{"id": node.id, **attrs.asdict(node, recurse=False)} for node in graph.nodes],
        "edges": [edge._asdict() for edge in graph.edges],
    }
    return json.dumps(_plain(data), allow_nan=False)


def _shapes(node: Node) -> str:
    return ", ".join(map(repr, node.outputs))


def _boxes(graph: GraphData) -> Iterator[tuple[str, str, list[str], bool]]:
    """For each box of a drawing: its id, a safe name, its lines of text, and whether it is an operator."""
    used = {end for edge in graph.edges for end in (edge.source, edge.target)}
    for number, (key, info) in enumerate((graph.inputs | graph.outputs).items()):
        if key in used:
            yield key, f"p{number}", [key, repr(info)], False
    for number, node in enumerate(graph.nodes):
        yield node.id, f"n{number}", [node.id, _shapes(node) + f" x{node.calls}" * (node.calls > 1)], True


def _arrows(graph: GraphData, names: dict[str, str]) -> dict[tuple[str, str], None]:
    return dict.fromkeys((names[edge.source], names[edge.target]) for edge in graph.edges)


def to_dot(graph: GraphData) -> str:
    def quoted(text: str) -> str:
        text = "".join(c if c.isprintable() else " " for c in text)
        return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    lines, names = ["digraph {", '  node [shape=box, fontname="monospace"];'], {}
    for key, name, text, is_operator in _boxes(graph):
        names[key] = name
        label = "\\n".join(map(quoted, text))
        lines.append(f'  {name} [label="{label}"{"" if is_operator else ", shape=ellipse"}];')
    lines += (f"  {source} -> {target};" for source, target in _arrows(graph, names))
    return "\n".join([*lines, "}"])


def to_mermaid(graph: GraphData) -> str:
    def quoted(text: str) -> str:
        return "".join(c if c.isalnum() or c in " ./,:_-" else f"#{ord(c)};" for c in text)

    lines, names = ["flowchart TD"], {}
    for key, name, text, is_operator in _boxes(graph):
        names[key] = name
        label = '"' + "<br>".join(map(quoted, text)) + '"'
        lines.append(f"  {name}[{label}]" if is_operator else f"  {name}([{label}])")
    lines += (f"  {source} --> {target}" for source, target in _arrows(graph, names))
    return "\n".join(lines)


def to_html(graph: GraphData) -> str:
    def row(tag: str, *cells: object) -> str:
        items = (f'<{tag} style="text-align:left">{html.escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(items)}</tr>"

    rows = [row("th", "address", "inputs", "outputs", "calls", "source")]
    for node in graph.nodes[:_ROWS_IN_NOTEBOOK]:
        inputs = ", ".join(map(repr, node.inputs))
        rows.append(row("td", node.id, inputs, _shapes(node), node.calls, node.source or ""))
    caption = f"{graph.name}: {len(graph.nodes)} operators, {len(graph.edges)} edges"
    if len(graph.nodes) > _ROWS_IN_NOTEBOOK:
        caption += f". These are the first {_ROWS_IN_NOTEBOOK}: narrow them with graph.select(...)"
    return f"<table><caption>{html.escape(caption)}</caption>{''.join(rows)}</table>"
