"""Cut nodes out of a recorded graph, as a function of the values that they had in the eager run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.graphs import GraphCall, Mode, NodeCall, Stored, stored_in
from optap_plugins.analysis.comparison.compiled.wide import is_rounding_cast, widen
from optap_plugins.analysis.comparison.runs.tape import coarsest

_META = ("nn_module_stack", "source_fn_stack", "stack_trace", "custom")


@attrs.frozen
class Operand:
    """An input of a `Group`: a tensor, or a size that Dynamo has left open."""

    value: Stored | int
    node: Node
    symbolic_axes: tuple[int, ...] = ()

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.value, Stored) and self.value.requires_grad


@attrs.define(eq=False)
class Group:
    """Calls of one graph, in their order. They read recorded values in the place of all other nodes."""

    calls: list[NodeCall]
    operands: list[Operand] = attrs.field(init=False, factory=list)
    values: dict[Node, Any] = attrs.field(init=False, factory=dict)
    """For each other node that they read, its value, with an `Operand` for each input."""
    returned: list[tuple[Node, NodeCall]] = attrs.field(init=False, factory=list)
    """The nodes whose values are its results, each with the call that has their gradients."""

    def __attrs_post_init__(self) -> None:
        inside = {call.node for call in self.calls}
        for call in self.calls:
            for node, value in call.inputs.items():
                if node not in inside and node not in self.values:
                    self.values[node] = self._with_operands(node, value)
            if call.op == "setitem":
                self.returned += [(it, call) for it in call.written[:1]]
            elif not call.node.users or not inside.issuperset(call.node.users):
                self.returned.append((call.node, call))

    def _with_operands(self, node: Node, value: Any) -> Any:
        examples: list[Any] = []
        map_aggregate(node.meta.get("example_value"), examples.append)

        def operand(leaf: Any) -> Any:
            example = examples.pop(0) if examples else None
            if isinstance(leaf, Stored) or (isinstance(leaf, int) and _torch.is_symbolic(example)):
                self.operands.append(Operand(leaf, node, _torch.symbolic_axes(example)))
                return self.operands[-1]
            return leaf

        return map_aggregate(value, operand)

    @property
    def graph(self) -> GraphCall:
        return self.calls[0].graph

    @property
    def operators(self) -> list[NodeCall]:
        """Its calls, without those that only take a result out of a tuple."""
        return [it for it in self.calls if not it.only_unpacks] or self.calls

    @property
    def has_subgraphs(self) -> bool:
        """Whether it has a node such as ``cond``, which is given graphs to run."""
        return any(node.op == "get_attr" for node in self.values)

    @property
    def is_random(self) -> bool:
        return any(it.is_random for it in self.calls)

    @property
    def is_dynamic(self) -> bool:
        return any(it.symbolic_axes or isinstance(it.value, int) for it in self.operands)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest that it computes in."""
        tensors = [
            it for call in self.calls for it in (*call.results, *stored_in(list(call.inputs.values())))
        ]
        lowered = [dtype for call in self.calls if call.has_body for _, dtype in call.mode.autocast]
        return coarsest([*(it.dtype for it in tensors), *lowered])

    def load(
        self, change: Callable[[torch.Tensor], torch.Tensor] = lambda it: it
    ) -> tuple[list[Any], list[Any]]:
        """New arguments for one run, each tensor as `change` makes it, and the leaves among them."""
        writes = any(call.written for call in self.calls)
        args: list[Any] = []
        leaves = []
        for operand in self.operands:
            if isinstance(stored := operand.value, int):
                args.append(stored)
                continue
            tensor = change(stored.load(copy=writes or not stored.is_parameter))
            tensor = nn.Parameter(tensor, False) if stored.is_parameter else tensor
            if stored.requires_grad:
                leaves.append(tensor.requires_grad_())
                if writes and not stored.is_parameter:
                    with torch.enable_grad():
                        tensor = tensor.clone()  # autograd allows no write to a leaf
            args.append(tensor)
        return args, leaves

    def cotangents(self, results: list[Any]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The results that are differentiated, each with the gradient that it got in the eager run."""
        for (_, call), value in zip(self.returned, results, strict=True):
            for place, tensor in enumerate(tensors_in(value)):
                if place in call.gradients and tensor.requires_grad:
                    yield tensor, call.gradients[place].load(copy=True).to(tensor.dtype)

    def run(self, args: list[Any], wide: torch.dtype | None = None) -> list[Any]:
        """Eagerly: as the graph does, or with every float in the dtype `wide` and without autocast."""
        operands = dict(zip(map(id, self.operands), args, strict=True))
        values = {
            node: map_aggregate(value, lambda it: operands[id(it)] if isinstance(it, Operand) else it)
            for node, value in self.values.items()
        }
        for call in self.calls:
            given: Any = torch.fx.map_arg((call.node.args, call.node.kwargs), values.__getitem__)
            with (call.mode if wide is None else Mode(call.mode.grad, ())).entered():
                if wide is None:
                    values[call.node] = run_node(call, *given)
                elif is_rounding_cast(call.op, given[0]):
                    values[call.node] = given[0][0].to(wide)
                else:
                    given = widen(given, wide, keep=[values[it] for it in call.written])
                    values[call.node] = widen(run_node(call, *given), wide)
        return [values[node] for node, _ in self.returned]


def run_node(call: NodeCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target: Any = call.node.target
    if call.node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return (call.graph.module.get_submodule(target) if call.node.op == "call_module" else target)(
        *args, **kwargs
    )


def graph_of(groups: Sequence[Group]) -> GraphModule:
    """One graph that computes groups of one `GraphCall` side by side, each from inputs of its own."""
    graph, whole = Graph(), groups[0].graph
    inputs = {id(it): graph.placeholder(f"{it.node.name}_in") for group in groups for it in group.operands}
    for node in inputs.values():
        node.target = node.name
    outputs = []
    for group in groups:
        nodes: dict[Node, Any] = {
            node: graph.get_attr(str(node.target))
            if isinstance(value, nn.Module)
            else map_aggregate(value, lambda it: inputs[id(it)] if isinstance(it, Operand) else it)
            for node, value in group.values.items()
        }
        for call in group.calls:
            leave = _switch_mode(graph, whole.mode, call.mode)
            nodes[call.node] = graph.node_copy(call.node, nodes.__getitem__)
            nodes[call.node].meta = {key: call.node.meta[key] for key in _META if key in call.node.meta}
            nodes[call.node].type = None
            leave()
        outputs.append([nodes[node] for node, _ in group.returned])
    graph.output(outputs)
    return GraphModule(whole.module, graph)


def _switch_mode(graph: Graph, outer: Mode, inner: Mode) -> Callable[[], None]:
    """Add the nodes that go from one mode to another. What is returned adds those that go back."""
    before, after = dict(outer.autocast), dict(inner.autocast)
    entered = [
        graph.call_function(_torch.enter_autocast, (kind, after.get(kind), kind in after, None))
        for kind in before | after
        if before.get(kind) != after.get(kind)
    ]
    if inner.grad != outer.grad:
        graph.call_function(_torch.set_grad_enabled, (inner.grad,))

    def leave() -> None:
        if inner.grad != outer.grad:
            graph.call_function(_torch.set_grad_enabled, (outer.grad,))
        for node in reversed(entered):
            graph.call_function(_torch.exit_autocast, (node,))

    return leave
