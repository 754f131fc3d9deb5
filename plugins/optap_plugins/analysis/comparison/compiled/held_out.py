"""Keep some nodes of a graph from the compiler, while all others are compiled as usual.

A graph break would make two graphs of one. So each such node becomes a custom operator, which the compiler
cannot look into, and which runs the node eagerly, forward and backward.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from optap.tracing import map_tensors, tensors_in
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.compilers import Compiler
from optap_plugins.analysis.comparison.compiled.graphs import NodeCall, NodeKey, Recording, Stored
from optap_plugins.analysis.comparison.compiled.groups import run_node
from optap_plugins.capture.generators import default_generators, save_torch_generators


@attrs.define(eq=False)
class _EagerNode:
    """What the custom operator runs for one node."""

    calls: list[NodeCall]
    """Those of the eager run. The n-th call now draws the random numbers that the n-th drew then."""
    repeats: bool
    """It also reads the values that it had then, and so makes the same choices."""
    as_outside: Callable[[], Any]
    made: int = 0
    flips: int = 0

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int], turn: int) -> list[Tensor]:
        call, rest = self.calls[turn], (iter(tensors), iter(sizes))

        def actual(leaf: Any) -> Any:
            return next(rest[0]) if isinstance(leaf, Stored) else next(rest[1]) if type(leaf) is int else leaf

        values = {node: map_aggregate(value, actual) for node, value in call.inputs.items()}
        values |= {node: map_tensors(values[node], Tensor.clone) for node in call.written}
        if call.generator is not None:
            default_generators([call.results[0].device])[-1].set_state(call.generator)
        with call.mode.entered():
            result = run_node(call, *torch.fx.map_arg((call.node.args, call.node.kwargs), values.__getitem__))
        return tensors_in([values[it] for it in call.written] if result is None else result)

    def inputs(self, tensors: Sequence[Tensor], turn: int) -> list[Tensor]:
        if not self.repeats:
            return [it.detach() for it in tensors]
        return [it.load(copy=True) for it in _leaves(self.calls[turn].inputs) if isinstance(it, Stored)]


_NODES: "weakref.WeakValueDictionary[int, _EagerNode]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def _leaves(values: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(list(values.values()) if isinstance(values, dict) else values, found.append)
    return found


def _forward(number: int, like: list[Tensor], tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    node = _NODES[number]
    turn, node.made = node.made % len(node.calls), node.made + 1
    with node.as_outside():
        results = node.run(node.inputs(tensors, turn), sizes, turn)
        if node.repeats:
            own = zip(node.run([it.detach() for it in tensors], sizes, turn), results, strict=True)
            node.flips += sum(int((a != b).sum()) for a, b in own if not a.is_floating_point())
    copies = [torch.empty_like(a).copy_(b.detach()) for a, b in zip(like, results, strict=True)]
    return [*copies, torch.tensor(turn, device="cpu")]


def _backward(
    number: int, turn: Tensor, tensors: list[Tensor], sizes: list[int], gradients: list[Tensor]
) -> list[Tensor]:
    node, restore = _NODES[number], save_torch_generators(it.device for it in tensors)
    with node.as_outside(), torch.enable_grad():
        recorded = [it for it in _leaves(node.calls[int(turn)].inputs) if isinstance(it, Stored)]
        inputs = node.inputs(tensors, int(turn))
        leaves = [
            it.requires_grad_() for it, then in zip(inputs, recorded, strict=True) if then.requires_grad
        ]
        pairs = zip(node.run(inputs, sizes, int(turn)), gradients, strict=True)
        roots = [it for it in pairs if it[0].requires_grad]
        if roots:
            torch.autograd.backward([it[0] for it in roots], [it[1] for it in roots], inputs=leaves)
    restore()
    found = [torch.zeros_like(it) for it in tensors]
    return [a if b.grad is None else a.copy_(b.grad.to_dense()) for a, b in zip(found, inputs, strict=True)]


@functools.cache
def _operator() -> Any:
    """Registered at its first use, so that importing optap adds nothing to torch."""
    forward: Any = torch.library.custom_op("optap::run_eagerly", _forward, mutates_args=())
    backward: Any = torch.library.custom_op("optap::run_eagerly_backward", _backward, mutates_args=())
    forward.register_fake(
        lambda _, like, *__: [*map(torch.empty_like, like), torch.empty((), dtype=torch.int64, device="cpu")]
    )
    backward.register_fake(lambda _, __, tensors, *___: list(map(torch.empty_like, tensors)))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.number, like, tensors, ctx.sizes = inputs
        ctx.results = len(like)
        ctx.save_for_backward(output[-1], *tensors)

    def differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        turn, *tensors = ctx.saved_tensors
        found = backward(ctx.number, turn, tensors, ctx.sizes, gradients[:-1])
        found = [it if x.requires_grad else None for it, x in zip(found, tensors, strict=True)]
        return None, [None] * ctx.results, found, None if ctx.sizes else []

    forward.register_autograd(differentiate, setup_context=remember)
    return forward


def run_eagerly(number: int, result: Any, values: list[Any]) -> Any:
    """The node that is put into the graph. The compiler's own `result` only lends its sizes and strides."""
    call = _NODES[number].calls[0]
    written = [value for node, value in zip(call.inputs, values, strict=True) if node in call.written]
    pairs = list(zip(_leaves(values), _leaves(call.inputs), strict=True))
    tensors = [it for it, then in pairs if isinstance(then, Stored)]
    tensors = [it.clone() if any(it is other for other in written) else it for it in tensors]
    like = [it.detach() for it in tensors_in(written or result)]
    results = iter(_operator()(number, like, tensors, [it for it, then in pairs if type(then) is int]))
    if written:
        return written[0].copy_(next(results))
    return map_tensors(result, lambda _: next(results))


def can_be_held_out(call: NodeCall) -> bool:
    is_simple_write = len(call.written) == len(call.results) == 1 and isinstance(
        call.inputs[call.written[0]], Stored
    )
    return not (call.only_unpacks or call.has_body) and (is_simple_write or not call.written)


class HeldOut:
    """A backend that gives the user's each graph, with the nodes of `calls` and `repeated` held out."""

    def __init__(
        self, recording: Recording, calls: Collection[NodeCall], repeated: Collection[NodeCall] = ()
    ):
        by_key: dict[NodeKey, list[NodeCall]] = defaultdict(list)
        for call in recording.calls:
            by_key[call.key].append(call)
        outside, repeats = _torch.dispatch_keys(), {it.key for it in repeated}
        self._nodes = {
            it.key: _EagerNode(by_key[it.key], it.key in repeats, outside)
            for it in (*repeated, *calls)
            if can_be_held_out(it)
        }

    @property
    def flips(self) -> int:
        """How many indices and booleans of the repeated nodes would have been others."""
        return sum(it.flips for it in self._nodes.values())

    def __call__(self, number: int, compiler: Compiler, graph: GraphModule, inputs: list[Any]) -> Any:
        for path, module in graph.named_modules():
            if isinstance(module, GraphModule):
                for node in list(module.graph.nodes):
                    if (eager := self._nodes.get((number, path, node.name))) is not None:
                        _hold_out(node, eager)
                module.recompile()
        return compiler.backend(graph, inputs)


def _hold_out(node: Node, eager: _EagerNode) -> None:
    _NODES[number := next(_NUMBERS)] = eager
    graph, users, values = node.graph, list(node.users), node.all_input_nodes
    with graph.inserting_after(node):
        new = graph.call_function(run_eagerly, (number, None if eager.calls[0].written else node, values))
    new.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, new)
    if eager.calls[0].written:
        graph.erase_node(node)
