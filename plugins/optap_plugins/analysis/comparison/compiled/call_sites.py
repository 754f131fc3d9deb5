"""Where in a running program a graph is called, and the addresses that its nodes have there.

A graph knows only the modules that Dynamo has inlined into it. Layers may share it, and the call of a module
may have begun before it: in other graphs, or eagerly. So the addresses come from a tapped run of that module.
"""

import contextlib
import io
import re
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self, TypeAlias

import attrs
import torch
from torch import nn
from torch.fx import GraphModule, Node

import optap
from optap.provisional import get_logger, has_process_group, module_paths, newer_taps_only
from optap.tracing import Call, map_tensors, tensors_in
from optap_plugins._torch import is_compile_wrapper
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.compilers import run_eagerly
from optap_plugins.analysis.comparison.compiled.graphs import (
    OPENED,
    Mode,
    NodeCall,
    Recording,
    op_of,
    source_of,
)
from optap_plugins.analysis.comparison.runs.runner import describe
from optap_plugins.capture import preserve_model
from optap_plugins.capture.tensors import is_plain

ModelOf: TypeAlias = Callable[[nn.Module], tuple[str, nn.Module]]
"""The name and the root of the model that holds a module."""

_VARIABLE = re.compile(r"([LG])\['(\w+)'\]")
_PART = re.compile(r"\.([^.\[]+)|\['([^']*)'\]|\[(-?\d+)\]")


@attrs.define(eq=False)
class _ModuleCall:
    """A call of a module that Dynamo has not inlined, and the graphs that have run directly inside it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    graphs: "list[_Graph]" = attrs.Factory(list)


@attrs.frozen(eq=False)
class _Graph:
    """One call of a graph."""

    module: GraphModule
    variables: dict[str, Any]
    """Those of the calling function through which it reaches modules, by names such as ``L['self']``."""

    def resolve(self, expression: str, kind: type) -> nn.Module | None:
        """The module that an expression such as ``L['self'].layers.0`` stands for in this call."""
        if (variable := _VARIABLE.match(expression)) is None:
            return None
        found = self.variables.get(variable[0])
        try:
            for name, key, index in _PART.findall(expression, variable.end()):
                found = getattr(found, name) if name else found[int(index) if index else key]  # type: ignore[index]
        except (AttributeError, LookupError, TypeError):
            return None
        return found if isinstance(found, kind) and isinstance(found, nn.Module) else None

    def owner(self, node: Node) -> nn.Module | None:
        """The innermost inlined module around a node."""
        return next((self.resolve(*it[1:]) for it in reversed(_torch.modules_of(node))), None)


@attrs.frozen(eq=False)
class CallSite:
    """One call of a graph, and the module call that is running around it."""

    graph: _Graph
    around: _ModuleCall | None
    is_start: bool
    """The graph is the beginning of that module's ``forward``."""
    outermost: list[tuple[str, type]]

    def outermost_modules(self) -> list[nn.Module]:
        """The modules that the program calls from outside any other, inside this graph."""
        inlined = () if self.around else (self.graph.resolve(*it) for it in self.outermost)
        return [it for it in inlined if it is not None]


class CallSites(threading.local):
    """Finds the `CallSite` of each call of a graph from the stack. `GraphWatch` has one."""

    def __init__(self) -> None:
        self._running: dict[FrameType, _ModuleCall] = {}

    def finder(self, graph: GraphModule) -> Callable[[FrameType | None], CallSite]:
        """A function that gives the site of a call of `graph`, from a frame inside that call."""
        stacks = list(map(_torch.modules_of, _nodes_of(graph)))
        names = {it.groups() for stack in stacks for _, path, _ in stack if (it := _VARIABLE.match(path))}
        outermost = list({key: (path, kind) for stack in stacks for key, path, kind in stack[:1]}.values())

        def find(frame: FrameType | None) -> CallSite:
            while frame is not None and not _torch.is_graphs_caller(frame):
                frame = frame.f_back
            scopes = {"L": frame.f_locals, "G": frame.f_globals} if frame else {"L": {}, "G": {}}
            call = _Graph(graph, {f"{scope}['{name}']": scopes[scope].get(name) for scope, name in names})
            if (around := self._innermost_call(frame)) is None or frame is None:
                return CallSite(call, None, False, outermost)
            around.graphs.append(call)
            is_forward = frame.f_code.co_name == "forward" and scopes["L"].get("self") is around.module
            return CallSite(call, around, is_forward and len(around.graphs) == 1, outermost)

        return find

    def _innermost_call(self, frame: FrameType | None) -> _ModuleCall | None:
        running = {}
        while frame is not None:
            if frame in self._running:
                running[frame] = self._running[frame]
            elif (found := _torch.module_call_in(frame)) is not None:
                module = next(found[0].children()) if is_compile_wrapper(found[0]) else found[0]
                running[frame] = _ModuleCall(module, *found[1:])
            frame = frame.f_back
        self._running = running
        return next(iter(running.values()), None)


@attrs.frozen
class _Tapped:
    """What lasts of a `Call` after its hook."""

    owner: nn.Module
    op: str
    source: str | None
    address: str
    visit: int

    @classmethod
    def of(cls, call: Call) -> Self:
        return cls(call.owner, call.op, call.source, call.address, call.visit)


class KeptSite:
    """What it takes to give addresses to a graph's nodes later, when the program has changed its modules."""

    def __init__(self, site: CallSite, mode: Mode, model_of: ModelOf) -> None:
        self._site, self._mode, around = site, mode, site.around
        graphs = around.graphs[: around.graphs.index(site.graph) + 1] if around else [site.graph]
        self._owners = [[(it, graph.owner(it)) for it in _nodes_of(graph.module)] for graph in graphs]
        modules = {id(it): it for _, it in self._owners[-1] if it is not None}
        modules |= {id(around.module): around.module} if around else {}
        self._models = {key: model_of(it) for key, it in modules.items()}
        self._state: dict[str, torch.Tensor] | None = None
        if around is not None:
            state = dict((*around.module.named_parameters(), *around.module.named_buffers()))
            if all(map(is_plain, (*state.values(), *tensors_in((around.args, around.kwargs))))):
                self._state, self._arguments = map_tensors((state, (around.args, around.kwargs)), _copy)
                self._training = [(it, it.training) for it in around.module.modules()]

    def assign_addresses(self, recording: Recording) -> dict[NodeCall, str]:
        """Returns the name of the model of each call that has got one. The others are named by their line."""
        tapped, models = self._tapped_calls(), {}
        places = self._counted() if tapped is None else self._paired(tapped)
        for call in recording.calls:
            call.source = source_of(call.node)
            if call.node in places:
                models[call], call.address, call.visit = places[call.node]
            else:
                call.address = f"{call.op} at {call.source or 'an unknown line'}"
        return models

    def _tapped_calls(self) -> list[_Tapped] | None:
        """Run the module eagerly once more. Not on one of several ranks, as it may wait for the others."""
        around = self._site.around
        if around is None or self._state is None or _is_one_of_several_ranks():
            return None
        calls: list[_Tapped] = []
        try:
            with (
                run_eagerly(),
                newer_taps_only(),
                preserve_model(around.module, copy_mb=0),
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
                optap.attach(self._models[id(around.module)][1], group=False) as tap,
                self._mode.entered(),
            ):
                for module, is_training in self._training:
                    module.training = is_training
                tap.before("*", lambda it: calls.append(_Tapped.of(it)))
                torch.func.functional_call(around.module, self._state, *self._arguments)
        except Exception as error:  # as with a cache that has grown since
            get_logger("optap.analysis").info("no tapped run for the addresses", error=describe(error))
            return None
        return calls

    def _paired(self, tapped: list[_Tapped]) -> dict[Node, tuple[str, str, int]]:
        """The n-th node of a module, an operator and a line is the n-th such call."""
        around = self._site.around
        assert around is not None
        name, root = self._models[id(around.module)]
        is_whole = module_paths(root).get(id(around.module)) == ""
        by_op: dict[str, list[_Tapped]] = defaultdict(list)
        for call in tapped:
            by_op[call.op].append(call)
        counts: Counter[object] = Counter()
        places: dict[Node, tuple[str, str, int]] = {}
        for nodes in self._owners:
            places.clear()  # only the last graph is wanted, and the others may have the same nodes
            for node, owner in nodes:
                owner = owner if _torch.modules_of(node) else around.module
                key = op, source = op_of(node), source_of(node)
                alike = [it for it in by_op[op] if source in (None, it.source)]
                calls = [it for it in alike if it.owner is owner]
                if not calls and source and len({id(it.owner) for it in alike}) == 1:
                    calls = alike  # as when the module's forward is called directly
                turn = counts[id(owner), key]
                counts[id(owner), key] += 1
                if turn < len(calls):
                    # Visits count from the call of the whole model.
                    places[node] = name, calls[turn].address, calls[turn].visit * is_whole
        return places

    def _counted(self) -> dict[Node, tuple[str, str, int]]:
        """Without a tapped run, the nodes of the module calls that begin in this graph can be counted."""
        site, places = self._site, {}
        paths = {id(root): module_paths(root) for _, root in self._models.values()}
        counts: Counter[object] = Counter()
        for node, owner in self._owners[-1]:
            if not (inlined := _torch.modules_of(node)) and site.is_start and site.around:
                owner = site.around.module
            if owner is None or op_of(node) == OPENED:
                continue
            (name, root), key = self._models[id(owner)], (tuple(it[0] for it in inlined), op_of(node))
            if (path := paths[id(root)].get(id(owner))) is not None:
                places[node] = name, f"{path}/{key[1]}/{counts[key]}", 0
            counts[key] += 1
        return places


def _nodes_of(graph: GraphModule) -> Iterator[Node]:
    """Those that call an operator on tensors, in the order of a run, with those in a checkpoint."""
    for node in graph.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        args = [getattr(graph, it.target) if getattr(it, "op", "") == "get_attr" else it for it in node.args]
        if _torch.inputs_of_body(node.target, tuple(args)) is not None:
            yield from _nodes_of(args[0])
        elif _is_operator(node):
            yield node


def _is_operator(node: Node) -> bool:
    """Arithmetic on sizes is none, nor is taking one of another node's results."""
    given = [it.meta.get("example_value") for it in node.all_input_nodes]
    if op_of(node) == "getitem" and not isinstance(given[0], torch.Tensor):
        return False
    return bool(tensors_in([node.meta.get("example_value"), given]))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()


def _is_one_of_several_ranks() -> bool:
    return has_process_group() and torch.distributed.get_world_size() > 1
