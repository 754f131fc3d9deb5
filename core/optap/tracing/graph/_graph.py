"""`Graph` and `trace`: the operator calls of a model, merged over any number of traced calls."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import attrs
from torch import nn

from optap._errors import ConfigError, suggest
from optap.tracing._index import ModuleIndex
from optap.tracing._rules import Rules
from optap.tracing._selectors import Selector, SelectorLike, as_selector
from optap.tracing.graph import _graph_export
from optap.tracing.graph._builder import GraphBuilder
from optap.tracing.graph._nodes import Edge, Node, TensorInfo


def trace(model: nn.Module, /, *args: Any, **kwargs: Any) -> "Graph":
    """Call ``model(*args, **kwargs)`` once, and return the graph of its operators."""
    return Graph(model).trace(*args, **kwargs)


class Graph:
    """The operator calls of a model, and the tensors between them. It keeps none of those alive.

    Args:
        model: The model that `trace` calls.
        rules: Third parties' operator rules to apply, as under ``rules:`` in a config.
        open: Composites to open, such as ``"scaled_dot_product_attention"``.

    Attributes:
        nodes: In call order. The inner operators of an opened composite come before it.
        edges: Each once.
        inputs: The model's input tensors, by ``input:NAME``.
        outputs: Its results, by ``output:NAME``.
    """

    name: str
    nodes: list[Node]
    edges: list[Edge]
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]

    def __init__(self, model: nn.Module, *, rules: Iterable[str] = (), open: Iterable[str] = ()) -> None:
        self.name = type(model).__name__
        self.nodes, self.edges, self.inputs, self.outputs = [], [], {}, {}
        self._model = model
        self._is_copy = False
        self._rules = Rules(rules)
        self._selector = Selector(
            ["*", *(f"*/{name}.*" for name in ([open] if isinstance(open, str) else open))]
        )
        self._by_id: dict[str, Node] = {}

    def trace(self, /, *args: Any, **kwargs: Any) -> Self:
        """Call the model again. Known nodes count the call; new branches go in where they were taken."""
        if self._is_copy:
            raise ConfigError("This graph is a folded or selected copy. Trace into the original.")
        known = {(node.address, node.visit): node for node in self.nodes}
        builder = GraphBuilder(self._model, self._rules, known)
        builder.run(self._selector, args, kwargs)

        following: dict[Node | None, list[Node]] = {}  # new nodes, by the known one that ran before them
        anchor = None
        for node in builder.nodes:
            if (node.address, node.visit) in known:
                anchor = node
            elif not node.calls:
                following.setdefault(anchor, []).append(node)
            node.calls += 1
        nodes = [*following.get(None, ()), *(n for old in self.nodes for n in (old, *following.get(old, ())))]
        self.name = builder.name
        self._fill(nodes, [*self.edges, *builder.edges])
        self.inputs = builder.inputs | self.inputs
        self.outputs = builder.outputs | self.outputs
        return self

    def _fill(self, nodes: list[Node], edges: Iterable[Edge]) -> None:
        self.nodes, self.edges = nodes, list(dict.fromkeys(edges))
        self._by_id = {node.id: node for node in nodes}

    def _derive(self, nodes: list[Node], edges: Iterable[Edge]) -> "Graph":
        graph = copy.copy(self)
        graph._is_copy = True
        graph._fill(nodes, edges)
        return graph

    def __getitem__(self, address: str) -> Node:
        """The node at ``address`` or ``address@visit``."""
        node = self._by_id.get(address.removesuffix("@0"))
        if node is None:
            raise _NoNode(f"{self.name} has no operator {address!r}.{suggest(address, self._by_id)}")
        return node

    def __contains__(self, address: str) -> bool:
        return address.removesuffix("@0") in self._by_id

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def folded(self) -> "Graph":
        """A copy with one node for each address, which counts the calls of all visits."""
        first: dict[str, Node] = {}
        for node in self.nodes:
            if node.address not in first:
                first[node.address] = attrs.evolve(node, visit=0, calls=0)
            first[node.address].calls += node.calls
        renamed = {node.id: node.address for node in self.nodes}
        edges = (
            Edge(renamed.get(e.source, e.source), renamed.get(e.target, e.target), e.output, e.input)
            for e in self.edges
        )
        return self._derive(list(first.values()), edges)

    def select(self, selector: SelectorLike) -> "Graph":
        """A copy with the selected nodes, and the edges that have no other node at either end."""
        selector = as_selector(selector)
        index = ModuleIndex(self._model, self._rules)
        for message in index.complaints(selector).values():
            raise ConfigError(message)
        matches = {index.nodes[key].paths[0]: match for key, match in index.match(selector).items()}
        nodes = [
            node
            for node in self.nodes
            if node.module in matches
            and matches[node.module].takes(node.op, int(node.address.rpartition("/")[2]), node.visit)
        ]
        if not nodes:
            ops = {node.op for node in self.nodes if node.module in matches}
            wanted = next((p.op_glob for p in selector._patterns()[0] if p.op_glob), "")
            texts = ", ".join(map(repr, selector.select))
            raise ConfigError(f"{texts} matches no operator that ran in {self.name}.{suggest(wanted, ops)}")
        gone = self._by_id.keys() - {node.id for node in nodes}
        return self._derive(nodes, (e for e in self.edges if e.source not in gone and e.target not in gone))

    def to_json(self) -> str:
        return _graph_export.to_json(self)

    def to_dot(self) -> str:
        """For Graphviz."""
        return _graph_export.to_dot(self)

    def to_mermaid(self) -> str:
        return _graph_export.to_mermaid(self)

    def _repr_html_(self) -> str:
        return _graph_export.to_html(self)

    def __repr__(self) -> str:
        return f"<Graph of {self.name}: {len(self.nodes)} nodes, {len(self.edges)} edges>"


class _NoNode(ConfigError, KeyError):
    """What indexing a `Graph` with an unknown address raises. Unlike a KeyError, it prints unquoted."""

    __str__ = Exception.__str__
