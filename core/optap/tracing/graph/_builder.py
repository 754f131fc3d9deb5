"""Run a model once with a hook on every operator, and collect the nodes and edges of that call."""

import inspect
import itertools
import numbers
from collections.abc import Iterator
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import nn

from optap import _torch
from optap._errors import OptapError
from optap.tracing._call import Call
from optap.tracing._hooks import Run
from optap.tracing._rules import Rules
from optap.tracing._selectors import Selector, escape
from optap.tracing._state import Paused, state
from optap.tracing._tensor_tree import PLAIN_TENSORS, named_tensors, tensors_in
from optap.tracing._tracer import Tracer
from optap.tracing.graph._dataflow import Dataflow, Origin
from optap.tracing.graph._nodes import Edge, Node, TensorInfo, info_of, node_id

_KEPT = {
    bool,
    int,
    float,
    str,
    NoneType,
    EllipsisType,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}


class GraphBuilder:
    """Collects the nodes of one call of a model, in call order, and the edges between them.

    `Graph.trace` makes one for each call and merges what it found. The nodes in `known` are reused.
    """

    def __init__(self, model: nn.Module, rules: Rules, known: dict[tuple[str, int], Node]) -> None:
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self.inputs: dict[str, TensorInfo] = {}
        self.outputs: dict[str, TensorInfo] = {}
        self._known = dict(known)
        self._flow = Dataflow()
        self._tracer = Tracer(model, rules)
        self._tracer.single_use = True
        self.name = self._tracer.index.name
        self._of_weights: set[str] = set()  # the nodes that may give a cast or a view of a parameter
        self._names: dict[int, str] = {}  # of parameters and buffers
        self._buffers: set[int] = set()
        for node in self._tracer.index.nodes.values():
            parameters, buffers = _torch.own_tensors(node.module)
            for name, tensor in (*parameters.items(), *buffers.items()):
                if tensor is not None:
                    self._names.setdefault(id(tensor), f"{node.paths[0]}.{name}" if node.paths[0] else name)
            if buffers:
                self._buffers.update(map(id, buffers.values()))

    def run(self, selector: Selector, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracer = self._tracer
        if isinstance(state.scope, Paused):
            raise OptapError("In a hook or in optap.untraced(), no operator is seen. Trace outside it.")
        for name, value in (*zip(_positional_names(tracer.model), args, strict=False), *kwargs.items()):
            for path, tensor in named_tensors(value, name, objects=True):
                self.inputs[key := f"input:{escape(path)}"] = info_of(tensor)
                self._flow.made(tensor, (*self._flow.origins(tensor), (key, 0)))
        try:
            tracer.on_unaddressed_call = self._pass_on
            tracer.hook("around", selector, self._record)
            result = tracer.model(*args, **kwargs)
        finally:
            tracer.close()
            tracer.on_unaddressed_call = None
        for path, tensor in named_tensors(result, objects=True):
            self.outputs[key := f"output:{escape(path or '0')}"] = info_of(tensor)
            self.edges += _edges_from(self._flow.origins(tensor), key)

    def _record(self, call: Call, run: Run) -> Any:
        """The ``around`` hook: add the call's node, and an edge from the origin of each input."""
        if call.recomputing:
            return run(in_place=True)
        flow, tensors, nodes, edges = self._flow, call.tensors, self.nodes, self.edges
        key, before = (call.address, call.visit), len(nodes)
        node = self._known.get(key)
        name = node_id(*key)
        infos, parameters = [], []
        for place, tensor in enumerate(tensors):
            origins = flow.origins(tensor)
            for source, output in origins:
                edges.append(Edge(source, name, output, place))
            if node is None:
                if (stored := self._names.get(id(tensor))) is not None:
                    info = info_of(tensor, stored)
                else:
                    # What was made of activations alone is no cast or view of a parameter.
                    is_plain = origins and origins[0][0] not in self._of_weights
                    info = info_of(tensor) if is_plain else self._describe(call, tensor)
                infos.append(info)
                if info.parameter and id(tensor) not in self._buffers and info.parameter not in parameters:
                    parameters.append(info.parameter)
        if node is None:
            waiting = iter(infos)
            args, kwargs = _plain(call.args, waiting), _plain(call.kwargs, waiting) if call.kwargs else {}
            node = self._known[key] = Node(
                *key, call.module, call.op, args, kwargs, tuple(infos), (), tuple(parameters), call.source
            )
        if node.parameters and (len(tensors) == 1 or call._op.keeps_weight):
            self._of_weights.add(name)
        try:
            result = run(in_place=True)
        finally:  # the model may catch the error, and go on
            opened = len(nodes) > before
            nodes.append(node)
        outputs = (result,) if type(result) is torch.Tensor else tensors_in(result)
        node.outputs = node.outputs or tuple(map(info_of, outputs))
        written = call.in_place or "out" in call.kwargs
        for place, tensor in enumerate(outputs):
            if opened:  # the composite stands for what its inner operators made
                edges += _edges_from(flow.origins(tensor), name)
            flow.made(tensor, ((name, place),), written)
        return result

    def _describe(self, call: Call, tensor: torch.Tensor) -> TensorInfo:
        if (name := self._names.get(id(call.parameter_of(tensor)))) is not None:
            return info_of(tensor, name)
        if tensor.grad_fn is not None and not self._flow.knows(tensor):
            self._tracer.notify(
                "unseen",
                f"An input of {call.address} was computed where optap cannot see, such as in "
                "another thread or before this call. The graph lacks that edge.",
            )
        return info_of(tensor)

    def _pass_on(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """For a call without an address, give its results the origins of its inputs, so edges go through."""
        if outputs := tensors_in(result):
            found: dict[Origin, None] = {}
            for tensor in tensors_in((args, kwargs)):
                found |= dict.fromkeys(self._flow.origins(tensor))
            for tensor in outputs:
                self._flow.made(tensor, tuple(found))


def _edges_from(origins: tuple[Origin, ...], target: str) -> list[Edge]:
    return [Edge(source, target, output) for source, output in origins]


def _plain(value: Any, infos: Iterator[TensorInfo]) -> Any:
    """`value` without tensors, nor anything that might hold one."""
    if type(value) in _KEPT:
        return value
    if isinstance(value, (tuple, list)):
        items = [
            item
            if type(item) in _KEPT
            else next(infos)
            if type(item) in PLAIN_TENSORS
            else _plain(item, infos)
            for item in value
        ]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, torch.Tensor):
        return next(infos)
    if isinstance(value, numbers.Number | str):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, infos) for key, item in value.items()}
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        return slice(*(info_of(part) if isinstance(part, torch.Tensor) else part for part in parts))
    return f"<{type(value).__name__}>"


def _positional_names(model: nn.Module) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(names, map(str, itertools.count(len(names))))
