"""Pair the parameters, the data and the operator calls of two updates. The calls pair as in `compare`."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import attrs
import torch

from optap_plugins.analysis.comparison.checks.pairing import pair_calls, prefix_lengths
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, Value
from optap_plugins.analysis.diffing.data import is_same_data
from optap_plugins.capture import TensorStore
from optap_plugins.features.record.sketch import Sketch
from optap_plugins.features.record.stored import Node, Parameter, Update
from optap_plugins.operator_names import CASTS

_T = TypeVar("_T")


@attrs.define(eq=False)
class Side:
    """One run's update, with what is looked up about it."""

    update: Update
    nodes: list[Node] = attrs.field(init=False)
    readers: dict[int, list[int]] = attrs.field(init=False, factory=lambda: defaultdict(list))
    """By place in `nodes`, the places of the calls that take its results."""
    users: dict[Parameter, list[int]] = attrs.field(init=False, factory=lambda: defaultdict(list))
    calls: dict[int, TapeCall] = attrs.field(init=False, factory=dict)
    _named: dict[tuple[str | None, str], Parameter] = attrs.field(init=False, factory=dict)

    def __attrs_post_init__(self) -> None:
        self.nodes = self.update.nodes
        for parameter in self.update.parameters:
            for name in (parameter.name, *parameter.aliases):
                self._named[parameter.model, name] = parameter
                self._named.setdefault((None, name), parameter)
        visits: Counter[str] = Counter()
        for place, node in enumerate(self.nodes):
            for source in self.sources(place):
                self.readers[source].append(place)
            for parameter in self.parameters_of(place):
                self.users[parameter].append(place)
            if node.origin == "op":
                call = TapeCall(
                    len(self.calls), node.address, visits[node.address], node.source, [], [], node.options
                )
                call.is_cast = call.op in CASTS and not node.results
                self.calls[place] = call
                visits[node.address] += 1

    def sources(self, place: int) -> list[int]:
        return list(dict.fromkeys(source for source, _ in self.nodes[place].inputs if source >= 0))

    def results(self, place: int) -> dict[int, Sketch]:
        """Those of a node. For dropout that is off, and has passed its input on, that input."""
        node, index = self.nodes[place], 0
        if node.results or "drop" not in node.op:
            return node.results
        while not node.results and len(node.inputs) == 1 and node.inputs[0][0] >= 0:
            node, index = self.nodes[node.inputs[0][0]], node.inputs[0][1]
        return {0: node.results[index]} if index in node.results else {}

    def parameter(self, node: Node, name: str) -> Parameter | None:
        return self._named.get((node.model, name)) or self._named.get((None, name))

    def parameters_of(self, place: int) -> list[Parameter]:
        node = self.nodes[place]
        return [found for name in node.weights if (found := self.parameter(node, name)) is not None]

    def places(self, origin: str) -> list[int]:
        return [place for place, node in enumerate(self.nodes) if node.origin == origin]


@attrs.frozen
class Pairing:
    """What corresponds in two updates."""

    parameters: list[tuple[Parameter, Parameter]]
    """A weight that is tied in one run only is in several pairs."""
    nodes: dict[int, int]
    """For a place among the candidate's nodes, that among the reference's."""


def pair(a: Side, b: Side) -> Pairing:
    parameters = _pair_parameters(a.update.parameters, b.update.parameters)
    tensors = _pair_data(a, b)
    tensors += _match(
        a.places("buffer"), b.places("buffer"), _keys(a, b, lambda node: node.address.split(".")[-2:])
    )
    if not (a.calls and b.calls):
        return Pairing(parameters, {theirs: ours for ours, theirs in tensors})
    (ours, our_values), (theirs, their_values) = _tape(a), _tape(b)
    data = [(at, to) for at, to in tensors if a.nodes[at].origin == "data"]
    ours.example, theirs.example = (
        [our_values[at, 0] for at, _ in data],
        [their_values[to, 0] for _, to in data],
    )
    known = [*parameters, *(((at, 0), (to, 0)) for at, to in tensors if (at, to) not in data)]
    weights = {our_values[x]: their_values[y] for x, y in known if x in our_values and y in their_values}
    ends = [[at for at in side.calls if side.nodes[at].gradients] for side in (a, b)]
    outputs = [(our_values[ends[0][-1], 0], their_values[ends[1][-1], 0])] if all(ends) else []
    places = [{call: place for place, call in side.calls.items()} for side in (a, b)]
    nodes = {theirs: ours for ours, theirs in tensors}
    for found in pair_calls(ours, theirs, outputs, weights):
        at, to = places[0][found.reference], places[1][found.candidate]
        nodes[to] = at
        # A tensor from nowhere is known by the call that takes it.
        for (x, _), (y, _) in zip(a.nodes[at].inputs, b.nodes[to].inputs, strict=False):
            if min(x, y) >= 0 and a.nodes[x].origin == b.nodes[y].origin == "unseen":
                nodes.setdefault(y, x)
    # Losses of one kind correspond, however each run goes on to scale its own.
    lone = [
        [at for at in found if at not in taken and is_scalar(side.nodes[at])]
        for side, found, taken in zip((a, b), ends, (set(nodes.values()), set(nodes)), strict=True)
    ]
    nodes |= {to: at for at, to in _match(lone[0], lone[1], _keys(a, b, lambda node: node.op))}
    return Pairing(parameters, nodes)


def is_scalar(node: Node) -> bool:
    """One number for each call, such as a loss. Each split of a batch makes other ones."""
    return bool(node.results) and all(sketch.count == node.calls for sketch in node.results.values())


def _keys(a: Side, b: Side, key: Callable[[Node], Any]) -> tuple[Callable[[int], Hashable], ...]:
    return lambda at: repr(key(a.nodes[at])), lambda at: repr(key(b.nodes[at]))


def _match(
    ours: Iterable[_T], theirs: Iterable[_T], keys: tuple[Callable[[_T], Hashable], ...]
) -> list[tuple[_T, _T]]:
    """The pairs with equal keys. Several with one key pair in order, if both sides have as many."""
    found: dict[Hashable, tuple[list[_T], list[_T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((ours, theirs)):
        for item in items:
            found[keys[side](item)][side].append(item)
    return [one for x, y in found.values() if len(x) == len(y) for one in zip(x, y, strict=True)]


def _pair_data(a: Side, b: Side) -> list[tuple[int, int]]:
    """By their content, then by their names, and then in order."""
    ours, theirs = ([at for at in side.places("data") if side.nodes[at].results] for side in (a, b))
    pairs = []
    for is_named in (True, False):
        for at in list(ours):
            x = a.nodes[at]
            fitting = (to for to in theirs if (x.address == b.nodes[to].address) == is_named)
            if (
                to := next((to for to in fitting if is_same_data(x.results[0], b.nodes[to].results[0])), None)
            ) is not None:
                pairs.append((at, to))
                ours.remove(at)
                theirs.remove(to)
    keys: list[Callable[[Node], Any]] = [lambda node: (node.address, "float" in node.dtype)]
    # Without operators, a run lacks the loss's arguments, and has those that the model does not use.
    for key in [*keys, lambda node: "float" in node.dtype] if a.calls and b.calls else keys:
        for at, to in _match(ours, theirs, _keys(a, b, key)):
            pairs.append((at, to))
            ours.remove(at)
            theirs.remove(to)
    return pairs


def _pair_parameters(ours: list[Parameter], theirs: list[Parameter]) -> list[tuple[Parameter, Parameter]]:
    """By their names, less a common beginning; then by their values; and then by their shapes, in order."""
    drops = prefix_lengths(*([one.name for one in side] for side in (ours, theirs)))
    named = [
        [(tuple(name.split(".")[drop:]), one) for one in side for name in (one.name, *one.aliases)]
        for side, drop in zip((ours, theirs), drops, strict=True)
    ]
    by_name = _match(named[0], named[1], (operator.itemgetter(0),) * 2)
    pairs = [(x, y) for (_, x), (_, y) in by_name]

    def value(one: Parameter) -> Hashable:
        found = one.tensors.get("value")
        return found and (found.mean.shape, found.mean.checksum)

    def shape(one: Parameter) -> Hashable:
        return (found := one.tensors.get("value")) and found.mean.shape

    # Layers may have been renumbered, as by one more in a Sequential: then a name is another weight's.
    counts = [Counter(map(value, side)) for side in (ours, theirs)]
    unique = {key for key in counts[0] if key and counts[0][key] == counts[1][key] == 1}
    if any(value(x) != value(y) and value(x) in unique and value(y) in unique for x, y in pairs) and {
        one.name for one in ours
    } != {one.name for one in theirs}:
        pairs = []
    for key in (value, shape):
        taken = {one for both in pairs for one in both}
        left = [[one for one in side if one not in taken] for side in (ours, theirs)]
        pairs += _match(left[0], left[1], (key, key))
    order = {one: place for place, one in enumerate(theirs)}
    return sorted(dict.fromkeys(pairs), key=lambda both: order[both[1]])


def _tape(side: Side) -> tuple[Tape, dict[Any, int]]:
    """The update as a tape of `compare`, and its values' numbers by node and result, or by parameter."""
    tape = Tape(TensorStore())
    numbers: dict[Any, int] = {}

    def add(key: Any, origin: Any, dtype: str, width: int, made_by: int | None = None) -> int:
        # The batch's length is not known, so a shape is only that of the last axis.
        kind = torch.float32 if "float" in dtype else torch.int64
        numbers[key] = number = len(tape.values)
        tape.values.append(Value(origin, kind, (width,), "", number, kind, None, made_by))
        return number

    for place, node in enumerate(side.nodes):
        if (call := side.calls.get(place)) is None:
            add((place, 0), "example" if node.origin == "data" else node.origin, node.dtype, 0)
            continue
        for source, index in node.inputs:
            key = (
                (source, index)
                if source >= 0
                else side.parameter(node, node.weights[index]) or node.weights[index]
            )
            if key not in numbers and source >= 0:
                key = source, 0
            call.inputs.append(numbers[key] if key in numbers else add(key, "parameter", "float", 0))
        for index in range(1 + max(node.results, default=0)):
            dtype = node.results[index].dtype if index in node.results else node.dtype
            call.outputs.append(add((place, index), "op", dtype, node.width, call.number))
        if call.is_cast and call.inputs:
            tape.values[call.outputs[0]].root = tape.values[call.inputs[0]].root
        tape.calls.append(call)
    return tape, numbers
