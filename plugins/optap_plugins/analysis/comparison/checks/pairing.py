"""Pair the calls of two runs by their dataflow and their weights. Names and source lines only break ties.

A pair is a guess. The checks do not rely on it being right: a wrong one shows as a difference that a later
one undoes.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

import attrs

from optap_plugins.analysis.comparison.checks.weights import match_weights
from optap_plugins.analysis.comparison.runs.options import FLOAT_NAMED, differing_options
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall

_COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "bitwise_and", "bitwise_or"})
_MOST_ALTERNATIVES = 8  # so that a value with many readers, as in a long loop, costs no quadratic time
_MOST_PREFIX = 3


@attrs.frozen(eq=False)
class Pair:
    """A call of the reference, and the candidate's call that seems to do the same."""

    reference: TapeCall
    candidate: TapeCall
    operands: list[int | None] | None
    """For each input of the reference's call, the place of the candidate's; None for a weight that it lacks.

    None as a whole if the inputs do not correspond, so that only the results can be compared.
    """
    is_sure: bool = True
    """Both come from one source line, or use one weight."""


def pair_calls(
    reference: Tape,
    candidate: Tape,
    outputs: Iterable[tuple[int, int]],
    weights: dict[int, int] | None = None,
) -> list[Pair]:
    """In the reference's order. `outputs` are the results of both models that correspond.

    `weights` has the candidate's value for each weight of the reference. Default: found by their elements.
    """
    if _run_alike(reference, candidate):
        return [
            Pair(ours, theirs, list(range(len(ours.inputs))))
            for ours, theirs in zip(reference.calls, candidate.calls, strict=True)
        ]
    pairer = _Pairer(
        reference, candidate, match_weights(reference, candidate) if weights is None else weights
    )
    pairer.sweep(by_name_alone=False)
    pairer.go_up(outputs)
    pairer.sweep(by_name_alone=True)
    return [pairer.pairs[call] for call in reference.calls if call in pairer.pairs]


def _run_alike(reference: Tape, candidate: Tape) -> bool:
    """Whether both have the same calls with the same wiring, as a model and its copy have."""

    def wiring(tape: Tape, call: TapeCall) -> list[int | None]:
        return [tape.root(number).made_by for number in call.inputs]

    return len(reference.calls) == len(candidate.calls) and all(
        ours.key == theirs.key and wiring(reference, ours) == wiring(candidate, theirs)
        for ours, theirs in zip(reference.calls, candidate.calls, strict=True)
    )


def is_same_line(a: TapeCall, b: TapeCall) -> bool:
    """Only the file's name counts: a saved run may come from another machine."""
    ends = [(call.source or "").replace("\\", "/").rpartition("/")[2] for call in (a, b)]
    return bool(ends[0]) and ends[0] == ends[1]


def prefix_lengths(ours: Iterable[str], theirs: Iterable[str]) -> tuple[int, int]:
    """How many leading parts to drop from each side's module paths, so that most of them agree."""
    sides = [[path.split(".") if path else [] for path in set(paths)] for paths in (ours, theirs)]
    rests = [
        [{tuple(path[drop:]) for path in side if len(path) >= drop} for drop in range(_MOST_PREFIX + 1)]
        for side in sides
    ]
    options = sorted(((a, b) for a in range(_MOST_PREFIX + 1) for b in range(_MOST_PREFIX + 1)), key=sum)
    return max(options, key=lambda it: len(rests[0][it[0]] & rests[1][it[1]]))


class _Side:
    """What the `_Pairer` looks up about the calls of one tape."""

    def __init__(self, tape: Tape, prefix: int) -> None:
        self.tape, self._prefix = tape, prefix
        self.kinds_in: dict[Hashable, Counter[Hashable]] = defaultdict(Counter)
        for call in tape.calls:
            if not call.is_cast:
                self.kinds_in[self.visit(call)][self.kind(call)] += 1

    def kind(self, call: TapeCall) -> Hashable:
        op = "cast" if call.is_cast else call.op.removesuffix("_")
        return "view" if op == "reshape" else op, self.tape.values[call.outputs[0]].is_float

    def visit(self, call: TapeCall) -> Hashable:
        parts = call.module.split(".") if call.module else []
        path = parts[self._prefix :] if len(parts) >= self._prefix else ["..", *parts]
        return tuple(path), call.forward, call.visit

    def name(self, call: TapeCall) -> Hashable:
        return self.visit(call), call.address.partition("/")[2]

    def activations(self, call: TapeCall) -> list[int]:
        """The roots of the inputs that come from the example or from an operator."""
        roots = (self.tape.root(number) for number in call.inputs)
        return [root.root for root in roots if root.origin in ("op", "example")]

    def weights(self, call: TapeCall) -> list[int]:
        return [root.root for number in call.inputs if (root := self.tape.root(number)).is_state]

    def shapes(self, call: TapeCall) -> list[tuple[int, ...]]:
        return self.tape.shapes(call.outputs)


def _flow(kind: Hashable, call: TapeCall, inputs: list[int]) -> Hashable:
    return kind, tuple(sorted(inputs) if call.op.removesuffix("_") in _COMMUTATIVE else inputs)


def _options(call: TapeCall) -> Hashable:
    return tuple(it for path, it in call.options.items() if it not in FLOAT_NAMED and path != "device")


class _Pairer:
    """Pairs calls whose inputs correspond, and starts anew at a weight or a name where that chain breaks."""

    def __init__(self, reference: Tape, candidate: Tape, weights: dict[int, int]) -> None:
        prefixes = prefix_lengths(*([call.module for call in it.calls] for it in (reference, candidate)))
        self.ours, self.theirs = _Side(reference, prefixes[0]), _Side(candidate, prefixes[1])
        self.pairs: dict[TapeCall, Pair] = {}
        self._taken: set[TapeCall] = set()
        self._weights = weights
        self._matched = set(self._weights.values())
        self._links = dict(zip(reference.example, candidate.example, strict=False))  # of roots
        self._named = {self.theirs.name(call): call for call in candidate.calls}
        self._queues: dict[Hashable, deque[TapeCall]] = defaultdict(deque)
        for call in candidate.calls:
            kind = self.theirs.kind(call)
            flow = _flow(kind, call, self.theirs.activations(call))
            for key in (flow, (flow, _options(call)), *((kind, it) for it in self.theirs.weights(call))):
                self._queues[key].append(call)

    def sweep(self, *, by_name_alone: bool) -> None:
        after: dict[int, int] = {}  # for each value, the candidate's latest call that it is known to follow
        for ours in self.ours.tape.calls:
            earliest = max((after.get(number, -1) for number in ours.inputs), default=-1)
            if ours not in self.pairs and (
                theirs := self._by_dataflow(ours)
                or self._by_weight(ours)
                or self._by_name(ours, earliest, by_name_alone)
            ):
                self.go_up(self._add(ours, theirs))
            if ours in self.pairs and self.ours.activations(ours):
                earliest = self.pairs[ours].candidate.number
            after.update(dict.fromkeys(ours.outputs, earliest))

    def go_up(self, values: Iterable[tuple[int, int]]) -> None:
        """Pair the calls that made values which should correspond, and so on towards the example."""
        waiting = list(values)
        while waiting:
            a, b = waiting.pop()
            a, b = self.ours.tape.values[a].root, self.theirs.tape.values[b].root
            ours, theirs = self.ours.tape.producer(a), self.theirs.tape.producer(b)
            self._links.setdefault(a, b)
            if (
                ours is not None
                and theirs is not None
                and self.ours.tape.values[a].made_by is not None
                and self.theirs.tape.values[b].made_by is not None
                and self._is_free(ours, theirs)
                and ours.outputs.index(a) == theirs.outputs.index(b)
                and self.ours.shapes(ours) == self.theirs.shapes(theirs)
                and not self._weights_conflict(ours, theirs)
            ):
                waiting += self._add(ours, theirs)

    def _is_free(self, ours: TapeCall, theirs: TapeCall) -> bool:
        is_free = ours not in self.pairs and theirs not in self._taken
        return is_free and self.ours.kind(ours) == self.theirs.kind(theirs)

    def _waiting(self, key: Hashable) -> Iterator[TapeCall]:
        queue = self._queues.get(key, deque())
        while queue and queue[0] in self._taken:
            queue.popleft()
        return (it for it in islice(queue, 4 * _MOST_ALTERNATIVES) if it not in self._taken)

    def _users_of_its_weights(self, ours: TapeCall) -> Iterator[TapeCall]:
        for weight in self.ours.weights(ours):
            if weight in self._weights:
                yield from islice(self._waiting((self.ours.kind(ours), self._weights[weight])), 2)

    def _by_dataflow(self, ours: TapeCall) -> TapeCall | None:
        inputs = [self._links.get(root, -1) for root in self.ours.activations(ours)]
        if -1 in inputs:
            return None
        flow = _flow(self.ours.kind(ours), ours, inputs)
        named = self._named.get(self.ours.name(ours))
        best, best_score = None, (False,) * 5
        for theirs in (
            *([named] if named else ()),
            *self._users_of_its_weights(ours),
            *islice(self._waiting((flow, _options(ours))), _MOST_ALTERNATIVES),
            *islice(self._waiting(flow), _MOST_ALTERNATIVES),
        ):
            if not self._is_free(ours, theirs):
                continue
            if _flow(self.theirs.kind(theirs), theirs, self.theirs.activations(theirs)) != flow:
                continue
            has_name, has_line = theirs is named, is_same_line(ours, theirs)
            has_weight, has_options = self._share_a_weight(ours, theirs), not differing_options(ours, theirs)
            has_shape = self.ours.shapes(ours) == self.theirs.shapes(theirs)
            # A layer is known by its name. The number of any other call may have shifted.
            is_known = has_name and (has_line or (has_shape and bool(self.ours.weights(ours))))
            if not inputs and ours.inputs:
                fits = is_known or has_weight
            else:
                fits = is_known or (has_shape and (has_options or has_line or has_weight))
                fits &= is_known or not self._weights_conflict(ours, theirs)
            score = is_known and (has_options or has_line), has_weight, has_options, has_line, has_name
            if fits and (best is None or score > best_score):
                best, best_score = theirs, score
        return best

    def _by_weight(self, ours: TapeCall) -> TapeCall | None:
        sizes = list(map(math.prod, self.ours.shapes(ours)))
        for theirs in self._users_of_its_weights(ours):
            if sizes == list(map(math.prod, self.theirs.shapes(theirs))):
                return theirs
        return None

    def _by_name(self, ours: TapeCall, earliest: int, by_name_alone: bool) -> TapeCall | None:
        theirs = self._named.get(self.ours.name(ours))
        if theirs is None or ours.is_cast or theirs.number <= earliest or not self._is_free(ours, theirs):
            return None
        visit = self.ours.visit(ours)
        has_calls = self.ours.kinds_in[visit] == self.theirs.kinds_in[visit]
        has_line = is_same_line(ours, theirs)
        if self.ours.shapes(ours) != self.theirs.shapes(theirs) or self._weights_conflict(ours, theirs):
            return theirs if has_calls and has_line and by_name_alone else None
        return theirs if (has_calls or has_line if by_name_alone else has_calls and has_line) else None

    def _share_a_weight(self, ours: TapeCall, theirs: TapeCall) -> bool:
        weights = self.theirs.weights(theirs)
        return any(self._weights.get(it) in weights for it in self.ours.weights(ours))

    def _weights_conflict(self, ours: TapeCall, theirs: TapeCall) -> bool:
        """Whether they share no weight, and one of them has a weight that another call shares."""
        left, right = self.ours.weights(ours), self.theirs.weights(theirs)
        is_elsewhere = any(it in self._weights for it in left) or not self._matched.isdisjoint(right)
        return bool(left and right) and is_elsewhere and not self._share_a_weight(ours, theirs)

    def _add(self, ours: TapeCall, theirs: TapeCall) -> list[tuple[int, int]]:
        """Make a pair, and return the inputs that it says correspond."""
        operands = self._operands(ours, theirs)
        is_sure = is_same_line(ours, theirs) or self._share_a_weight(ours, theirs)
        self.pairs[ours] = Pair(ours, theirs, operands, is_sure)
        self._taken.add(theirs)
        for a, b in zip(ours.outputs, theirs.outputs, strict=False):
            a, b = self.ours.tape.values[a].root, self.theirs.tape.values[b].root
            if a in ours.outputs or b in theirs.outputs:  # it is no mere cast on both sides
                self._links[a] = b
        places = enumerate(operands or ())
        return [(ours.inputs[at], theirs.inputs[place]) for at, place in places if place is not None]

    def _operands(self, ours: TapeCall, theirs: TapeCall) -> list[int | None] | None:
        reference, candidate = self.ours.tape, self.theirs.tape
        if len(ours.inputs) == len(theirs.inputs):
            if len(ours.inputs) == 2 and ours.op.removesuffix("_") in _COMMUTATIVE and len(ours.options) < 1:
                straight = sum(map(self._likeness, ours.inputs, theirs.inputs))
                if sum(map(self._likeness, ours.inputs, reversed(theirs.inputs))) > straight:
                    return [1, 0]
            return list(range(len(ours.inputs)))
        # One side may have a bias that the other lacks.
        places = [
            deque(at for at, it in enumerate(theirs.inputs) if candidate.root(it).is_state == is_state)
            for is_state in (False, True)
        ]
        states = [reference.root(number).is_state for number in ours.inputs]
        if states.count(False) != len(places[0]):
            return None
        return [places[is_state].popleft() if places[is_state] else None for is_state in states]

    def _likeness(self, a: int, b: int) -> int:
        """How much speaks for two inputs being the same operand."""
        ours, theirs = self.ours.tape.root(a), self.theirs.tape.root(b)
        makers = self.ours.tape.producer(ours.root), self.theirs.tape.producer(theirs.root)
        ops = [it and it.op for it in makers]
        is_linked = self._links.get(ours.root) == theirs.root or (ours.is_state and theirs.is_state)
        return 4 * is_linked + 2 * (ours.shape == theirs.shape) + (ops[0] == ops[1])
