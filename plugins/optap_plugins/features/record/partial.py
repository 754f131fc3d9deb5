"""Collect one `Update` on this rank's devices, and merge it with those of the other ranks."""

import math
from collections.abc import Hashable
from typing import Any, Self

import attrs
import numpy as np
import torch

from optap_plugins.features.record.sketch import BUCKETS, Sketch
from optap_plugins.features.record.sketching import DeviceSketch
from optap_plugins.features.record.stored import VERSION, Copies, Live, Node, Parameter, Update, to_values

_MOST_ODD_RANKS = 4


@attrs.define(eq=False)
class NodeSums:
    """A `Node` while its calls are still being added up."""

    node: Node
    inputs: list[tuple[Hashable | None, int]]
    """As `Node.inputs`, with keys of `UpdatePartial.nodes` for the places, and None for -1."""
    results: dict[int, Any] = attrs.Factory(dict)
    """Each a `DeviceSketch`, and on the host a `Sketch`."""
    gradients: dict[int, Any] = attrs.Factory(dict)
    live: dict[int, Any] = attrs.Factory(dict)
    """Each a tensor, and on the host a list."""

    def add(self, other: "NodeSums") -> None:
        self.node.calls += other.node.calls
        self.node.draws = (self.node.draws + other.node.draws) % 2**32
        for ours, theirs in ((self.results, other.results), (self.gradients, other.gradients)):
            for index, sketch in theirs.items():
                ours[index] = sketch.plus(ours.get(index))
        for index, numbers in other.live.items():
            self.add_live(index, numbers)

    def add_live(self, index: int, numbers: Any) -> None:
        if (earlier := self.live.get(index)) is None:
            self.live[index] = numbers
        elif isinstance(numbers, torch.Tensor):
            self.live[index] = earlier + numbers.to(earlier)
        else:
            self.live[index] = [x + y for x, y in zip(earlier, numbers, strict=True)]


@attrs.define(eq=False)
class _Version:
    """One value of one piece of a parameter's tensor, and the ranks that hold it."""

    sketch: Sketch
    ranks: list[int]


@attrs.define(eq=False)
class ParameterPieces:
    """A `Parameter` while the ranks' pieces of it are still being gathered."""

    parameter: Parameter
    group: dict[str, Any] | None = None
    local: dict[str, tuple[Hashable, DeviceSketch]] = attrs.Factory(dict)
    """By tensor: where this rank's piece lies, and its sketch."""
    pieces: dict[str, dict[Hashable, dict[Hashable, _Version]]] = attrs.Factory(dict)
    """On the host: by tensor, by where the piece lies, and by its bits."""

    def on_host(self, rank: int) -> None:
        for tensor, (where, on_device) in self.local.items():
            sketch = on_device.on_host(0)
            # A checksum alone is blind to an even number of flipped signs.
            bits = sketch.checksum, sketch.numbers[:BUCKETS].tobytes()
            self.pieces[tensor] = {where: {bits: _Version(sketch, [rank])}}
        self.local = {}

    def add(self, other: "ParameterPieces") -> None:
        self.group = self.group or other.group
        for tensor, pieces in other.pieces.items():
            for where, versions in pieces.items():
                ours = self.pieces.setdefault(tensor, {}).setdefault(where, {})
                for bits, version in versions.items():
                    ours.setdefault(bits, _Version(version.sketch, [])).ranks += version.ranks


def _copies(pieces: dict[Hashable, dict[Hashable, _Version]]) -> Copies:
    total, most, spread = None, 1, 0.0
    odd: set[int] = set()
    for versions in pieces.values():
        usual, *others = sorted(versions.values(), key=lambda one: (-len(one.ranks), min(one.ranks)))
        mean = usual.sketch
        if len({one.sketch.checksum for one in others} - {mean.checksum}) or _spread(usual, others) > 1e-4:
            most, spread = max(most, len(versions)), max(spread, _spread(usual, others))
            if len(usual.ranks) > len(others[0].ranks):
                odd.update(rank for one in others for rank in one.ranks)
            with np.errstate(invalid="ignore"):
                numbers = np.mean([one.sketch.numbers for one in versions.values()], axis=0)
            checksum = sum(one.sketch.checksum for one in versions.values()) % 2**32
            count = -(-sum(one.sketch.count for one in versions.values()) // len(versions))
            mean = attrs.evolve(mean, numbers=numbers, checksum=checksum, count=count)
        total = mean.plus(total)
    assert total is not None
    return Copies(mean=total, versions=most, spread=spread, odd_ranks=sorted(odd)[:_MOST_ODD_RANKS])


def _spread(usual: _Version, others: list[_Version]) -> float:
    a, spread = usual.sketch, 0.0
    for b in (one.sketch for one in others):
        if a.is_finite and b.is_finite:
            length = float(np.linalg.norm(a.sums - b.sums)) / math.sqrt(2)
            spread = max(spread, length / (max(a.norm, b.norm) or 1.0))
        elif a.is_finite or b.is_finite:
            spread = math.inf
    return spread


@attrs.define(eq=False)
class UpdatePartial:
    """The partial of ``record``. It is given to the tap while empty, and filled until the step ends."""

    is_full: bool
    number: int
    rank: int
    settings: dict[str, Any] = attrs.Factory(dict)
    nodes: dict[Hashable, NodeSums] = attrs.Factory(dict)
    parameters: dict[tuple[str | None, str], ParameterPieces] = attrs.Factory(dict)
    groups: list[dict[str, Any]] = attrs.Factory(list)
    backwards: int = 0
    loss: Any = None
    """This rank's, and on the host the sum of the ranks'."""
    loss_scale: Any = None
    final_scale: Any = None
    """The loss scale as the step ends."""
    clipping: list[Any] = attrs.Factory(list)
    """The factor of each call on this rank, and on the host the least and the largest of the ranks'."""
    draws: int = 0
    has_stepped: bool = False
    """An optimizer has stepped, so another backward pass begins the next update."""
    ranks: int = 0
    """How many have been added up. It is 0 until the numbers are on the host."""
    ranks_with_loss: int = 0

    def on_host(self) -> Self:
        if self.ranks:
            return self
        self.ranks, self.ranks_with_loss = 1, int(self.loss is not None)
        self.loss, self.loss_scale = _number(self.loss), _number(self.loss_scale)
        self.final_scale = _number(self.final_scale)
        self.clipping = [min(map(_number, self.clipping))] if self.clipping else []
        for group in self.groups:
            group.update({name: _number(value) for name, value in group.items()})
        for sums in self.nodes.values():
            for sketches in (sums.results, sums.gradients):
                sketches.update({index: sketch.on_host(self.rank) for index, sketch in sketches.items()})
            sums.live = {index: numbers.tolist() for index, numbers in sums.live.items()}
        for pieces in self.parameters.values():
            pieces.on_host(self.rank)
        return self

    def merge(self, other: Self) -> Self:
        first, second = sorted((self.on_host(), other.on_host()), key=lambda one: one.rank)
        first.ranks += second.ranks
        first.draws = (first.draws + second.draws) % 2**32
        first.ranks_with_loss += second.ranks_with_loss
        factors = sorted(first.clipping + second.clipping)
        first.clipping = factors[:1] + factors[-1:]
        if second.loss is not None:
            first.loss = second.loss + (first.loss or 0.0)
        for name, value in second.settings.items():
            if first.settings.setdefault(name, value) != value:
                first.settings.setdefault(f"{name} on another rank", value)
        for key, sums in second.nodes.items():
            if first.nodes.setdefault(key, sums) is not sums:
                first.nodes[key].add(sums)
        for name_in_model, pieces in second.parameters.items():
            if first.parameters.setdefault(name_in_model, pieces) is not pieces:
                first.parameters[name_in_model].add(pieces)
        return first

    def result(self) -> dict[str, Any]:
        self.on_host()
        places = {None: -1} | {key: place for place, key in enumerate(self.nodes)}
        groups = list(self.groups)
        parameters = []
        for one in self.parameters.values():
            if one.group is not None and one.group not in groups:  # it is only on other ranks
                groups.append(one.group)
            group = None if one.group is None else groups.index(one.group)
            tensors = {tensor: _copies(pieces) for tensor, pieces in one.pieces.items()}
            parameters.append(attrs.evolve(one.parameter, group=group, tensors=tensors))
        nodes = [
            attrs.evolve(
                sums.node,
                inputs=[(places[key], index) for key, index in sums.inputs],
                results=sums.results,
                gradients=sums.gradients,
                live={index: _shortened(*numbers) for index, numbers in sums.live.items()},
            )
            for sums in self.nodes.values()
        ]
        update = Update(
            version=VERSION,
            is_full=self.is_full,
            number=self.number,
            ranks=self.ranks,
            backwards=self.backwards,
            loss=None if self.loss is None else self.loss / self.ranks_with_loss,
            loss_scale=self.loss_scale,
            scale_drops=self.final_scale is not None and self.final_scale < self.loss_scale,
            clipping=(self.clipping[0], self.clipping[-1]) if self.clipping else None,
            draws=self.draws,
            groups=groups,
            nodes=nodes,
            parameters=parameters,
            settings=self.settings,
        )
        return to_values(update)


def _shortened(count: float, total: float, squares: float) -> Live:
    """With no more digits than float32 has."""
    return count, float(f"{total:.8g}"), float(f"{squares:.8g}")


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
