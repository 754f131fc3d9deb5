"""Watch the gradients of one call without changing the autograd graph.

Another node in the graph could change the order in which gradients are summed, and with it their
last bits. So this only puts hooks on the nodes that the call itself made.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import torch

from optap import _torch
from optap.tracing._call import Call
from optap.tracing._in_place import is_plain_view_of

Receiver: TypeAlias = Callable[[int, torch.Tensor], None]


@attrs.frozen
class _ViewGeometry:
    """Where a view lies in its base. `GradientWatch` uses it to cut a view's gradient from its base's."""

    base_strides: tuple[int, ...]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def of(self, gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient.detach()
        if gradient.stride() != self.base_strides:
            gradient = gradient.new_empty_strided(gradient.shape, self.base_strides).copy_(gradient)
        return gradient.as_strided(self.shape, self.strides, gradient.storage_offset() + self.offset)


def _through_base(tensor: torch.Tensor) -> tuple[torch.Tensor, _ViewGeometry] | None:
    """The base of a view and where the view lies in it, if its gradient can be read from the base's."""
    base = _torch.base_of(tensor)
    if base is None or type(tensor) is not torch.Tensor or not is_plain_view_of(tensor, base):
        return None
    if base.grad_fn is None or base.is_nested or base.layout is not torch.strided or _torch.is_transformed():
        return None
    offset = int(tensor.storage_offset() - base.storage_offset())
    return base, _ViewGeometry(base.stride(), tensor.shape, tensor.stride(), offset)


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """A key for where the tensor's gradient goes: an autograd node and its output, or a leaf's id."""
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn is not None else (id(tensor), 0)


class GradientWatch:
    """Reports the gradients of one call. Make it in an ``around`` hook before the operator runs.

    Receivers get a place and a gradient, during backward. A result that is one of the call's own
    inputs, as from ``contiguous`` on a contiguous tensor, has no gradient of its own.
    """

    def __init__(self, call: Call) -> None:
        self._in_place = call.in_place
        self._edges: dict[tuple[Any, int], list[tuple[int, _ViewGeometry | None]]] = {}
        self._dtypes: dict[int, torch.dtype] = {}
        # Each thread numbers its nodes from 0, so an input from another thread may look new by its number.
        self._older: list[Any] = []
        for place, tensor in enumerate(call.tensors):
            if tensor.requires_grad:
                base = _torch.base_of(tensor)
                self._older += tensor.grad_fn, None if base is None else base.grad_fn
                self._dtypes[place] = tensor.dtype
                # autograd records a write to a view as a write to its base.
                based = _through_base(tensor) if place == 0 and self._in_place else None
                source, geometry = based or (tensor, None)
                self._edges.setdefault(_edge(source), []).append((place, geometry))
        self._first = _torch.sequence_number()

    def _made_here(self, node: Any) -> bool:
        """Whether this autograd node was made since the watch was, and so by the call."""
        if node is None or node in self._older:
            return False
        return self._first <= _torch.node_number(node) < _torch.sequence_number()

    def _sources(
        self, outputs: Sequence[torch.Tensor]
    ) -> Iterator[tuple[int, Any, int, _ViewGeometry | None]]:
        """For each output: its place, the autograd node and output that get its gradient, and its view."""
        for place, tensor in enumerate(outputs):
            # A later in-place operator would cut a view's own node out of the graph, but not its base's.
            based = _through_base(tensor) if tensor.requires_grad and len(outputs) == 1 else None
            if based and self._made_here(based[0].grad_fn):
                yield place, based[0].grad_fn, based[0].output_nr, based[1]
            elif self._made_here(tensor.grad_fn):
                yield place, tensor.grad_fn, tensor.output_nr, None

    def on_outputs(self, outputs: Sequence[torch.Tensor], receive: Receiver) -> None:
        """Report the gradient of each of `outputs`, by its place there."""
        for place, node, number, geometry in self._sources(outputs):
            node.register_prehook(partial(_pass_on, receive, place, number, geometry))

    def on_inputs(
        self, outputs: Sequence[torch.Tensor], receive: Receiver, places: Sequence[int] | None = None
    ) -> None:
        """Report this call's share of the gradient of each input, by its place in ``call.tensors``."""
        found: dict[tuple[Any, int], list[tuple[Any, int]]] = {}
        seen: set[Any] = set()
        for _, node, _, _ in self._sources(outputs):
            self._search(node, seen, found)
        for edge, uses in found.items():
            inputs = self._edges[edge]
            # One tensor in several places, as in x * x: each place has its own edge, in order.
            shares = [[use] for use in uses] if len(uses) == len(inputs) else [uses]
            for (place, geometry), share in zip(inputs, shares, strict=False):
                if places is None or place in places:
                    total = _Sum(partial(receive, place), len(share), geometry, self._dtypes[place])
                    for node, number in share:
                        node.register_hook(partial(total.add, number))

    def _search(self, node: Any, seen: set[Any], found: dict[tuple[Any, int], list[tuple[Any, int]]]) -> None:
        """Walk back through the call's own nodes, and collect in `found` the edges to its inputs."""
        if node in seen:
            return
        seen.add(node)
        for number, (following, output) in enumerate(node.next_functions):
            leaf = _torch.leaf_of(following)
            edge = (following, output) if leaf is None else (id(leaf), 0)
            if edge not in self._edges and _torch.is_cast_node(following):
                # Autocast casts a weight once for all its uses, so the share is what flows into the cast.
                leaf = _torch.leaf_of(following.next_functions[0][0])
                edge = edge if leaf is None else (id(leaf), 0)
            if edge in self._edges:
                found.setdefault(edge, []).append((node, number))
            elif leaf is None and self._made_here(following):
                self._search(following, seen, found)


def _readable(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None or _torch.is_batch_of_gradients(gradient) else gradient


def _pass_on(
    receive: Receiver, place: int, number: int, geometry: _ViewGeometry | None, gradients: Any
) -> None:
    if (gradient := _readable(gradients[number])) is not None:
        receive(place, geometry.of(gradient) if geometry else gradient)


@attrs.define
class _Sum:
    """Adds up the gradients on the edges from one call to one input, for `GradientWatch.on_inputs`."""

    receive: Callable[[torch.Tensor], None]
    edges: int
    geometry: _ViewGeometry | None
    dtype: torch.dtype
    parts: list[torch.Tensor | None] = attrs.Factory(list)

    def add(self, number: int, gradients: Any, _: Any) -> None:
        self.parts.append(_readable(gradients[number]))
        if len(self.parts) == self.edges:
            self.finish()
        elif len(self.parts) == 1:  # some of the call's nodes may not run
            _torch.after_backward(self.finish)

    def finish(self) -> None:
        parts, self.parts = [part.detach() for part in self.parts if part is not None], []
        if parts:
            total = sum(parts[1:], parts[0]).to(self.dtype)
            self.receive(self.geometry.of(total) if self.geometry else total)
