"""Sketch the results and the gradients of operator calls, and keep those that a backward pass depends on.

Whether a call is part of training shows only later: evaluation, logging and metrics run operators too. So a
call waits, for as long as its result lives. When a gradient arrives, the whole call of that model counts, and
so does everything that it was computed from.
"""

import functools
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.features import FeatureTap
from optap.tracing import Call, GradientWatch, named_tensors, tensors_in
from optap_plugins._torch import WRAPPER_PACKAGES, backward_id, function_of
from optap_plugins.features.record import _torch
from optap_plugins.features.record.partial import NodeSums, UpdatePartial
from optap_plugins.features.record.sketching import (
    DeviceSketch,
    Rows,
    part_of,
    sketch_activation,
    sketch_gradient,
    sketch_result,
)
from optap_plugins.features.record.stored import Node, Origin
from optap_plugins.kernels import Kernels
from optap_plugins.operator_names import CASTS, MOVES, RESHAPES

_KEY = "optap.record"  # in the metadata of autograd's nodes
_MOST_WITHOUT_GRADIENTS = 4  # calls of one module between two backward passes; more are taken for evaluation
_MOST_HOPS = 6  # through autograd nodes that no recorded call has made
_PASSED_BY = (
    "optap.",
    "optap_plugins.",
    "torch._ops",
    "torch._tensor",
    "torch.overrides",
    "torch.functional",
)
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


@attrs.define(eq=False)
class _Group:
    """The calls that count together or not at all: one call of a model, or one operator outside."""

    calls: "list[_Seen]" = attrs.Factory(list)
    arguments: dict[int, str] = attrs.Factory(dict)
    """The names of the model's arguments, by the ids of the tensors."""
    update: UpdatePartial | None = None
    """The latest one that it counts for."""


@attrs.define(eq=False)
class _Seen:
    """One call, or one tensor from elsewhere."""

    node: Node
    group: _Group
    number: int
    step: int
    name: Hashable
    """With `Node.visit`, this is the same in each micro-batch and on each rank."""
    inputs: "list[tuple[_Seen | None, int]]" = attrs.Factory(list)
    results: dict[int, DeviceSketch] = attrs.Factory(dict)
    gradients: dict[int, DeviceSketch] = attrs.Factory(dict)
    rows: dict[int, Rows | None] = attrs.Factory(dict)
    """Of each result, until its gradient has come."""
    live: dict[int, torch.Tensor] = attrs.Factory(dict)
    is_blank: bool = False
    """Its result may hold uninitialised memory."""
    key: Hashable = None
    sums: NodeSums | None = None
    """Where it has been added, in the update of its group."""


@attrs.frozen
class Begun:
    """What `CallRecorder.begin` hands to `CallRecorder.end`."""

    seen: _Seen
    watch: GradientWatch | None


class CallRecorder:
    """Follows the calls of all of a tap's models.

    Args:
        current: Gives the update to which a backward pass belongs that is running now.
        name_of: Gives the name of a parameter or a buffer, or None for any other tensor.
    """

    def __init__(
        self,
        current: Callable[[], UpdatePartial | None],
        name_of: Callable[[torch.Tensor], str | None],
        kernels: Kernels,
    ) -> None:
        self._current, self._name_of, self._kernels = current, name_of, kernels
        self._lock = threading.RLock()  # backward may run in one thread for each device
        self._numbers = itertools.count()
        self._groups: dict[FeatureTap, _Group | None] = {}  # of each model that is running
        self.start_step(-1)

    def start_step(self, step: int) -> None:
        self._step = step
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], _Seen, int]] = {}  # by the tensor's id
        # After a GradScaler has skipped an update, the next step begins just inside a call of the model.
        self._groups = {tap: group for tap, group in self._groups.items() if group and not group.calls}
        self._reached: list[_Seen] = []
        self._without_gradients: Counter[int] = Counter()

    def before_forward(self, tap: FeatureTap, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            self._without_gradients[id(module)] += 1
            if self._without_gradients[id(module)] > _MOST_WITHOUT_GRADIENTS:
                self._groups[tap] = None
                return
        self._groups[tap] = _Group(
            arguments={id(tensor): name for name, tensor in arguments_of(args, kwargs)}
        )

    def after_forward(self, tap: FeatureTap) -> None:
        if (group := self._groups.pop(tap, None)) is not None:
            group.arguments = {}

    def begin(self, tap: FeatureTap, call: Call) -> Begun | None:
        """Before the operator runs. None if it is not to be recorded."""
        if call.recomputing:  # a reentrant checkpoint has its gradients only now
            seen = call.memory.get(_KEY)
            return None if seen is None else Begun(seen, GradientWatch(call))
        if backward_id() != -1:
            return None
        self.flush()
        tensors, has_gradients = call.tensors, torch.is_grad_enabled()
        if not tap.is_outside:
            group = self._groups.get(tap)
        elif call.in_place and isinstance(next(iter(tensors), None), nn.Parameter):
            group = None  # it initialises a weight, or is the optimizer's
        elif any((has_gradients and one.requires_grad) or self._is_result(one) for one in tensors):
            group = _Group()
        else:
            group = None  # it loads data, or works on gradients
        if group is None:
            return None
        is_fed = any(id(one) in self._made or id(one) in group.arguments for one in tensors)
        if not is_fed and _module_of(calling_frame()).startswith(WRAPPER_PACKAGES):
            return None  # DDP or FSDP makes the call, as to gather weights, and not the model
        source = call.source
        node = Node(address=call.address, model=tap.name, source=source, options=_options(call))
        # Outside the models, an address counts from the start of the step.
        name = (call.op, source) if tap.is_outside else (tap.name, call.address)
        inputs = [self._input(tensor, place, node, name, group) for place, tensor in enumerate(tensors)]
        seen = call.memory[_KEY] = _Seen(node, group, next(self._numbers), self._step, name, inputs)
        group.calls.append(seen)
        return Begun(seen, GradientWatch(call) if has_gradients and all(map(_has_history, tensors)) else None)

    def end(self, begun: Begun, call: Call, result: Any, draws: int) -> None:
        seen, node, outputs = begun.seen, begun.seen.node, tensors_in(result)
        op = call.op.removesuffix("_")
        first = next(iter(call.tensors), None)
        is_same = op in RESHAPES or (len(outputs) == 1 and outputs[0] is first and not call.in_place)
        if op in CASTS and outputs and first is not None:
            is_same |= outputs[0].is_floating_point() or not first.is_floating_point()
        is_move = is_same or (op in MOVES and op != "embedding")
        if not call.recomputing:
            source = seen.inputs[0][0] if seen.inputs else None
            seen.is_blank = op in _UNINITIALISED or bool(
                source and source.is_blank and (is_move or call.in_place)
            )
            node.draws = draws
            if outputs:
                node.dtype = str(outputs[0].dtype).removeprefix("torch.")
                node.width = outputs[0].shape[-1] if outputs[0].dim() > 1 and not outputs[0].is_nested else 0
            is_weight = is_move and len(seen.inputs) == 1 and source is None
            for index, output in enumerate(outputs):
                self._remember(output, seen, index)
                if is_same or is_weight or seen.is_blank or (part := part_of(output)) is None:
                    continue
                if is_move or not output.is_floating_point():
                    seen.results[index] = sketch_activation(part, self._kernels)
                else:
                    seen.results[index], seen.rows[index] = sketch_result(part, self._kernels)
            if call.in_place and outputs and (base := _torch.base_of(outputs[0])) is not None:
                self._remember(base, seen, 0)
        if begun.watch is not None and any(output.requires_grad for output in outputs):
            begun.watch.on_outputs(outputs, functools.partial(self._on_gradient, seen, not is_move))

    def _remember(self, tensor: torch.Tensor, seen: _Seen, index: int) -> None:
        key, made = id(tensor), self._made
        made[key] = weakref.ref(tensor, lambda _: made.pop(key, None)), seen, index
        if (node := _node_of(tensor)) is not None:
            node.metadata.setdefault(_KEY, {})[tensor.output_nr] = seen, index

    def _is_result(self, tensor: torch.Tensor) -> bool:
        return (known := self._made.get(id(tensor))) is not None and known[1].node.origin == "op"

    def _input(
        self, tensor: torch.Tensor, place: int, node: Node, name: Hashable, group: _Group
    ) -> tuple[_Seen | None, int]:
        if isinstance(tensor, nn.Parameter):
            node.weights.append(self._name_of(tensor) or "")
            return None, len(node.weights) - 1
        known = self._made.get(id(tensor))
        found = known[1:] if known else self._through_autograd(tensor)
        function = function_of(_node_of(tensor)) if tensor.requires_grad else None
        if function is not None and not function.__module__.startswith("torch."):
            (known[1].node if known else node).function = function.__name__
        if found is not None:
            return found
        label = group.arguments.get(id(tensor))
        origin: Origin = "data" if label or (node.address.startswith("/") and not group.calls) else "unseen"
        if tensor.requires_grad or not tensor.dim():
            origin = "unseen"
        if label is None and (label := self._name_of(tensor)) is not None:
            origin = "buffer"
        own = Node(address=label or f"argument {place} of {node.op}", origin=origin, model=node.model)
        own.source, own.dtype = node.source, str(tensor.dtype).removeprefix("torch.")
        key = data_key(node.model, label, own.dtype) if label else (name, place)
        seen = _Seen(own, _Group(), next(self._numbers), self._step, key)
        seen.group.calls.append(seen)
        if (part := part_of(tensor)) is not None:
            seen.results[0] = sketch_activation(part, self._kernels, is_data=origin == "data")
        self._remember(tensor, seen, 0)
        return seen, 0

    def _through_autograd(self, tensor: torch.Tensor) -> tuple[_Seen, int] | None:
        """The call whose result this was before DDP, FSDP, a checkpoint or a DTensor wrapped it anew."""
        node, number = _node_of(tensor), tensor.output_nr
        for _ in range(_MOST_HOPS):
            if node is None:
                break
            if (found := node.metadata.get(_KEY, {}).get(number)) is not None:
                return found if found[0].step == self._step else None
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            node, number = edges[number if number < len(edges) else 0] if edges else (None, 0)
        base = _torch.base_of(tensor)
        return self._made[id(base)][1:] if base is not None and self._is_result(base) else None

    def _on_gradient(self, seen: _Seen, is_kept: bool, index: int, gradient: torch.Tensor) -> None:
        with optap.untraced(), self._lock:
            if (update := self._current()) is None or seen.step != self._step:
                return
            self._reach(seen.group, update)
            if is_kept and (part := part_of(gradient)) is not None:
                gradients = seen.gradients if seen.sums is None else seen.sums.gradients
                sketch, live = sketch_gradient(part, seen.rows.pop(index, None), self._kernels)
                gradients[index] = sketch.plus(gradients.get(index))
                if live is not None and seen.sums is None:
                    seen.live[index] = live
                elif live is not None and seen.sums is not None:
                    seen.sums.add_live(index, live)

    def _reach(self, group: _Group, update: UpdatePartial) -> None:
        waiting = [group]
        while waiting:
            if (group := waiting.pop()).update is not update:
                group.update = update
                self._reached += group.calls
                for seen in group.calls:
                    seen.sums = None
                    waiting += (source.group for source, _ in seen.inputs if source is not None)

    def flush(self) -> None:
        """Add the calls that a backward pass has reached to their update."""
        if not self._reached:
            return
        with self._lock:
            reached, self._reached = sorted(self._reached, key=lambda seen: seen.number), []
            self._without_gradients.clear()
            visits: Counter[Hashable] = Counter()
            for seen in reached:
                update, node = seen.group.update, attrs.evolve(seen.node, visit=visits[seen.name])
                assert update is not None
                # A step's data is one whole, however many calls it is given to.
                visits[seen.name] += node.origin != "data"
                seen.key = seen.name, node.visit
                inputs = [(source and source.key, index) for source, index in seen.inputs]
                sums = NodeSums(node, inputs, dict(seen.results), seen.gradients, seen.live)
                seen.gradients, seen.live = {}, {}
                seen.sums = update.nodes.setdefault(seen.key, sums)
                if seen.sums is not sums:
                    seen.sums.add(sums)


def _has_history(tensor: torch.Tensor) -> bool:
    """Not a view that was made without gradients and has been written to since, as in ``weight[0].zero_()``.

    torch raises for the mere question of its ``grad_fn``.
    """
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return False
    return True


def _node_of(tensor: torch.Tensor) -> Any:
    return tensor.grad_fn if _has_history(tensor) else None


def calling_frame() -> FrameType | None:
    """The frame of the code that makes the running operator call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(_PASSED_BY):
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType | None) -> str:
    return "" if frame is None else frame.f_globals.get("__name__", "")


def arguments_of(args: Any, kwargs: Any) -> list[tuple[str, torch.Tensor]]:
    """The tensors that a model is called with, each with a name."""
    return [*((f"argument {path}", tensor) for path, tensor in named_tensors(args)), *named_tensors(kwargs)]


def data_key(model: str | None, label: str, dtype: str) -> Hashable:
    return model, label, dtype


def _options(call: Call) -> dict[str, Any]:
    if call.op.removesuffix("_") in RESHAPES:  # their sizes depend on the batch
        return {}
    named = (*enumerate(call.args), *call.kwargs.items())
    return {str(name): value for name, value in named if type(value) in (bool, int, float, str)}
