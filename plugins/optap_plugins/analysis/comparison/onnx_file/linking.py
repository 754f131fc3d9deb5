"""Link the reference's values to a graph's, by running the reference's calls on the graph's values.

Each call gets the graph's values for its inputs, so no error adds up, and a right result is found almost
exactly. A wrong one is not found. Then `Linker.split` looks for the value that the graph has in its place:
the one with which the calls that follow are found again.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import attrs
import torch

from optap_plugins.analysis.comparison.distance import is_same, sample_of
from optap_plugins.analysis.comparison.onnx_file.constants import Substitutes
from optap_plugins.analysis.comparison.onnx_file.graph import Node
from optap_plugins.analysis.comparison.onnx_file.likeness import comes_too_early, share_a_vector
from optap_plugins.analysis.comparison.onnx_file.reference import is_view_of, replayed
from optap_plugins.analysis.comparison.onnx_file.values import (
    GraphValues,
    Match,
    relative_error,
    without_masks,
)
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.capture import TensorStore
from optap_plugins.operator_names import RESHAPES

_CLAMPS = frozenset({"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clip"})
_FALL = 4  # by how much a link must divide the error of a later value, to count as its explanation
_MOST_CANDIDATES = 48  # on each side, for one split
_LOOKAHEAD = 32  # calls
_LOOKAHEAD_WEIGHTS = 7  # calls that read a weight, as in a fused attention with its norms


@attrs.frozen
class Link:
    """The graph's value for one of the reference's."""

    match: Match
    error: float
    """Against the reference's calls since the links before, on those links' values."""
    is_pinned: bool = False
    """It holds whatever its error is: for a result, and where a split has put it."""


@attrs.define(eq=False)
class Linker:
    """Finds the `links` of one comparison, with `run`."""

    reference: Tape
    values: GraphValues
    weights: Substitutes
    codes: set[str]
    """Values of the graph that stand for none of the reference's."""
    exact: float
    """An error up to this needs no explanation."""
    close: float
    """The largest error with which a value counts as found."""
    store: TensorStore
    """For the values that the calls give on the graph's values. The others are as recorded."""
    tick: Callable[[], None]
    links: dict[int, Link] = attrs.Factory(dict)
    _sources: dict[int, frozenset[str]] = attrs.Factory(dict)
    """For each value, the names of the nearest links that it depends on."""
    _banned: set[int] = attrs.Factory(set)
    _tried: set[tuple[int, Match]] = attrs.Factory(set)
    activations: set[int] = attrs.field(init=False)

    def run(self, results: Mapping[int, Match]) -> None:
        self.activations = self.reference.activations()
        self.links = {n: Link(it, math.inf, True) for n, it in results.items() if self.reference.producer(n)}
        self._walk(None)
        settled: dict[int, Link] = {}
        while number := next((n for n in sorted(self.links) if self._is_open(n, settled)), None):
            if not (self._drop(number, results) or self._split(number)):
                settled[number] = self.links[number]
        for number, link in settled.items():
            if self.links.get(number) == link:
                self.links[number] = attrs.evolve(link, match=self._extended(link.match))

    def _extended(self, match: Match) -> Match:
        """Past a bias of zeros or a gain of ones, which may be what is wrong with the value."""
        graph, taken = self.values.graph, {it.match.name for it in self.links.values()}
        name, tensor = match.name, self.values.get(match.name)
        while len(readers := [it for it in graph.readers.get(name, ()) if it.op != "Shape"]) == 1:
            node, name = readers[0], readers[0].outputs[0]
            others = [it for it in node.inputs if graph.varies(it)]
            if len(others) > 1 or name in taken or name not in self.values:
                break
            if name not in self.codes:
                if relative_error(self.values.get(name), tensor) > self.exact:
                    break
                if node.op == node.kind and node.op in ("Add", "Mul"):
                    match = attrs.evolve(match, name=name)
        return match

    def _is_open(self, number: int, settled: dict[int, Link]) -> bool:
        return not self.links[number].error <= self.exact and settled.get(number) != self.links[number]

    def calls_of(self, number: int) -> list[TapeCall]:
        """The calls that lead to a value from the links before it."""
        return self.reference.ancestors([number], lambda it: it != number and it in self.links)

    def nodes_of(self, number: int) -> list[Node]:
        """The nodes that lead to a link's value from the links before it."""
        name = self.links[number].match.name
        # A graph may make a view of the value first, and the value from that.
        others = {
            it.match.name
            for n, it in self.links.items()
            if n < number or (it.match.name != name and not is_view_of(self.reference, n, number))
        }
        return self.values.graph.ancestors([name], others.__contains__, shapes=False)

    def current(self, number: int) -> torch.Tensor:
        if number in self.links:
            return self.values.of(self.links[number].match)
        return self._computed(number)

    def _computed(self, number: int) -> torch.Tensor:
        return (self.store if number in self.store else self.reference.store).get(number)

    def _replayed(self, call: TapeCall, changed: Mapping[int, torch.Tensor]) -> list[torch.Tensor] | None:
        def read(number: int) -> torch.Tensor:
            found = self.weights.get((call, number), changed.get(number))
            return self.current(number) if found is None else found

        return replayed(self.reference, call, read)

    def _walk(self, changed: set[int] | None) -> None:
        """Bring the links up to date: all, or those that depend on the values that have `changed`."""
        tape = self.reference
        for call in tape.calls:
            if changed is not None and changed.isdisjoint((*call.inputs, *call.outputs)):
                continue
            sources = frozenset().union(*(self._sources.get(it, ()) for it in call.inputs))
            results = self._replayed(call, {})
            for at, number in enumerate(call.outputs):
                if not tape.store.has_plain(number):
                    continue
                self.store.put(number, result := tape.store.get(number) if results is None else results[at])
                before = self.links.pop(number, None)
                if before is not None and before.is_pinned:
                    self.links[number] = attrs.evolve(
                        before, error=relative_error(self.values.of(before.match), result)
                    )
                elif found := self._search(call, number, result, sources):
                    self.links[number] = Link(*found)
                after = self.links.get(number)
                # The graph may read past a transpose, from the value before it.
                kept = sources if after is None or not call.computes else frozenset()
                self._sources[number] = kept | {after.match.name} if after else kept
                if changed is not None and not (before and after and before.match == after.match):
                    changed.add(number)
            if changed is None:
                self.tick()

    def _search(
        self, call: TapeCall, number: int, result: torch.Tensor, sources: frozenset[str]
    ) -> tuple[Match, float] | None:
        tape, graph = self.reference, self.values.graph
        if (
            call.is_cast
            or number in self._banned
            or (call.op in RESHAPES and self._is_linked(call.inputs[0]))
        ):
            return None
        if not result.is_floating_point() and (number not in self.activations or not call.computes):
            return None  # positions and masks, which a graph makes in its own way
        alike = [it for it in call.inputs if math.prod(tape.values[it].shape) == result.numel()]
        if call.op not in RESHAPES and any(
            tape.store.has_plain(it) and is_same(result, self.current(it)) for it in alike[:2]
        ):
            return None  # as dropout in evaluation, it has done nothing
        taken = {it.match.name for n, it in self.links.items() if n < number}

        def allows(name: str) -> bool:
            is_free = name not in taken and name not in self.codes
            return is_free and (not sources or any(graph.follows(name, it) for it in sources))

        # In some layout, any transpose equals any other.
        return self.values.nearest(result, self.close, allows, any_layout=call.computes or not alike)

    def _is_linked(self, number: int) -> bool:
        """Whether it has a link in some layout. A fused attention shows its result only reshaped."""
        while number not in self.links:
            if (call := self.reference.producer(number)) is None or not call.inputs:
                return True
            if call.computes:
                return False
            number = call.inputs[0]
        return True

    def _following(
        self, number: int, tensor: torch.Tensor
    ) -> Iterator[tuple[TapeCall, int, torch.Tensor, bool]]:
        """With `tensor` for this value: the next ones up to the links, and whether each is computed."""
        tape, changed, computed = self.reference, {number: tensor}, set[int]()
        calls, weighted, maker = 0, 0, tape.producer(number)
        for call in tape.calls[maker.number + 1 if maker else 0 :]:
            if changed.keys().isdisjoint(call.inputs):
                continue
            for output, result in zip(call.outputs, self._replayed(call, changed) or (), strict=False):
                if call.computes or not computed.isdisjoint(call.inputs):
                    computed.add(output)
                yield call, output, result, output in computed
                if output not in self.links:
                    changed[output] = result
            calls += call.computes
            weighted += any(tape.values[it].is_state for it in call.inputs)
            if calls >= _LOOKAHEAD or weighted >= _LOOKAHEAD_WEIGHTS:
                return

    def _drop(self, number: int, results: Mapping[int, Match]) -> bool:
        """Undo a link with which later values are further off: two values were merely alike."""
        if number in results or self.links[number].is_pinned:
            return False
        before = after = 0.0
        for _, later, result, _ in self._following(number, self._computed(number)):
            if later in self.links:
                before += self.links[later].error
                after += relative_error(self.current(later), result)
        if not after < before / 2:
            return False
        self._banned.add(number)
        self._walk({number})
        return True

    def _split(self, end: int) -> bool:
        """Link one more value on the way to `end`, if that explains later values better."""
        for number, match in self._candidates(end):
            if (number, match) not in self._tried:
                self._tried.add((number, match))
                if self._explains(number, match):
                    self.links[number := self._after_clamp(number, match)] = Link(match, math.inf, True)
                    self._walk({number})
                    return True
        return False

    def _after_clamp(self, number: int, match: Match) -> int:
        """A value that the graph has clamped already would also pass for the one before the clamp."""
        tensor = self.values.of(match)
        for call, later, result, _ in itertools.islice(self._following(number, tensor), 1):
            is_clamp = call.op.removesuffix("_") in _CLAMPS and self.links.keys().isdisjoint((number, later))
            if (
                is_clamp
                and is_same(result, tensor)
                and not is_same(self.current(later), self.current(number))
            ):
                return later
        return number

    def _explains(self, number: int, match: Match) -> bool:
        for call, later, result, has_computed in self._following(number, self.values.of(match)):
            if later in self.links:
                is_after = self.values.graph.follows(self.links[later].match.name, match.name)
                error = relative_error(self.current(later), result)
                if is_after and error <= min(self.close, self.links[later].error / _FALL):
                    return not self.links[later].error <= self.exact
            elif has_computed and (found := self._search(call, later, result, frozenset({match.name}))):
                before = relative_error(self.values.of(found[0]), self._computed(later))
                if found[0].name != match.name and found[1] <= before / _FALL and not before <= self.exact:
                    return True
        return False

    def _candidates(self, end: int) -> Iterator[tuple[int, Match]]:
        """Values that may stand for each other, in the graph's order and then the likest first."""
        ours, names = self._suspected_values(end), self._suspected_names(end)
        samples = {n: without_masks(sample_of(self.current(n))) for n in ours}
        shapes = {n: tuple(self.current(n).shape) for n in ours}
        tried = 0
        for name in names:
            tensor, ranked = self.values.get(name), []
            for n in ours:
                if math.prod(shapes[n]) == tensor.numel() and self._may_stand_for(name, tensor, n):
                    ranked += self._layouts(name, n, samples[n], shapes[n])
            by_error = sorted(ranked, key=lambda it: it[0])
            # An error may be so large that likeness says little, or nothing. Then weights do, or the order.
            least = by_error[0][0] if by_error else 0.0
            chosen = [*by_error[:2], *ranked[: 4 * (least > 0.3)]]
            if least > 0.7:
                known = [
                    it for it in ranked if share_a_vector(self.values.graph, name, self.reference, it[1])
                ]
                chosen = [*known, *[it for it in ranked if it[1] not in self.links][:4], *chosen]
            yield from ((n, match) for _, n, match in chosen)
            if (tried := tried + bool(ranked)) >= _MOST_CANDIDATES:
                break
        # A wrong stride or padding gives another shape.
        for name in names[:_MOST_CANDIDATES]:
            shape = tuple((tensor := self.values.get(name)).shape)
            others = [n for n in ours if len(shapes[n]) == len(shape) > 2 and shapes[n][:2] == shape[:2]]
            for n in [n for n in others if shapes[n] != shape and n not in self.links][:3]:
                if self._may_stand_for(name, tensor, n):
                    yield n, Match(name, None, shape)

    def _layouts(
        self, name: str, number: int, sample: torch.Tensor, shape: tuple[int, ...]
    ) -> list[tuple[float, int, Match]]:
        maker = self.reference.producer(number)
        assert maker is not None
        is_move = not maker.computes and maker.op != "embedding"
        ours, theirs = without_masks(self.current(number)), without_masks(self.values.get(name))
        is_whole = is_move and math.prod(self.reference.values[maker.inputs[0]].shape) == ours.numel()
        if is_whole and self._is_linked(maker.inputs[0]):
            if abs(float(ours.norm() - theirs.norm())) > self.close * float(ours.norm()):
                return []  # a wrong transpose has the right numbers
        elif number in self.links and not theirs.any():
            return []  # zeros before a product would explain a weight that is zero
        layouts = list(self.values.layouts(name, sample, shape, any_layout=not is_move))
        if not layouts:
            return []
        match, rough = min(layouts, key=lambda it: it[1])
        if rough <= self.exact and relative_error(self.values.of(match), self.current(number)) <= self.exact:
            return []  # it is what the reference has already
        return [(rough, number, match)] if rough < 0.7 else [(layouts[0][1], number, layouts[0][0])]

    def _may_stand_for(self, name: str, tensor: torch.Tensor, number: int) -> bool:
        graph, sources = self.values.graph, self._sources.get(number, ())
        if tensor.is_floating_point() != self.reference.values[number].is_float:
            return False
        if comes_too_early(graph, name, self.reference, number):
            return False
        if number in self.links:  # as where the graph adds a bias, and the reference's is zero
            return graph.follows(name, self.links[number].match.name)
        return not sources or any(graph.follows(name, it) for it in sources)

    def _vouching(self) -> list[int]:
        """The links that show their segment to be right. An index or a distant value may hide an error."""
        return [
            n
            for n, it in self.links.items()
            if it.error <= self.exact and self.reference.values[n].is_float
            if sum(self.reference.values[m].is_state for call in self.calls_of(n) for m in call.inputs)
            <= _LOOKAHEAD_WEIGHTS
        ]

    def _suspected_values(self, end: int) -> list[int]:
        """The first values on the way to `end` that no right link covers, and the links before them."""
        tape, calls = self.reference, self.calls_of(end)
        covered = {call for n in self._vouching() for call in self.calls_of(n)}
        if any(tape.values[n].origin == "unseen" for call in calls for n in call.inputs):
            # After a write through a view, the tape does not say which calls a value comes from.
            linked = {call for n in self.links if n != end for call in self.calls_of(n)}
            calls = [it for it in tape.calls[: calls[-1].number + 1] if it not in linked or it in calls]
        found: dict[int, None] = {}
        for call in (it for it in calls if it not in covered):
            found |= dict.fromkeys(n for n in call.inputs if n in self.links and not self.links[n].is_pinned)
            if not call.is_cast and call.op != "dropout":
                found |= dict.fromkeys(
                    n for n in call.outputs if n not in self.links and tape.store.has_plain(n)
                )
        usable = [n for n in found if tape.values[n].dtype.is_floating_point or n in self.activations]
        return [n for n in usable if not tape.values[n].dtype.is_complex][: 2 * _MOST_CANDIDATES]

    def _suspected_names(self, end: int) -> list[str]:
        graph = self.values.graph
        right = [self.links[n].match.name for n in self._vouching()]
        linked = {it.match.name for it in self.links.values()}
        covered = set(graph.ancestors(right, (linked - set(right)).__contains__, shapes=False))
        names: dict[str, None] = {}
        for node in (it for it in self.nodes_of(end) if it not in covered):
            # An exporter has computed in advance what does not depend on the inputs.
            names |= dict.fromkeys(it for it in node.inputs if graph.stored(it) is not None)
            names |= dict.fromkeys(node.outputs)
        return [it for it in names if it in self.values and it not in linked and it not in self.codes]
