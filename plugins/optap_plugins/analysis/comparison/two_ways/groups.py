"""Put the calls of both runs that do the same work into groups, however often each side makes them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

import attrs

from optap_plugins.analysis.comparison.checks.pairing import prefix_lengths
from optap_plugins.analysis.comparison.checks.weights import match_weights
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.analysis.comparison.two_ways.outside import OUTSIDE

Sides: TypeAlias = tuple[list[TapeCall], list[TapeCall]]
Key: TypeAlias = Callable[[int, TapeCall], Hashable | None]
"""From the side (0 is the reference) and a call, what the calls of its group have in common."""


@attrs.frozen(eq=False)
class Group:
    """All visits of one operator, on both sides and in the order of each run. `group_calls` makes them."""

    ours: list[TapeCall]
    theirs: list[TapeCall]


def same_weights(reference: Tape, candidate: Tape) -> dict[int, int]:
    """For each parameter of the candidate, the reference's that has its name and shape, or its numbers."""
    named = {(it.name, it.shape): it.root for it in map(reference.root, reference.state()) if it.name}
    found = {
        it.root: named[it.name, it.shape]
        for it in map(candidate.root, candidate.state())
        if it.name and (it.name, it.shape) in named
    }
    if len(found) < len(candidate.state()):
        found = {b: a for a, b in match_weights(reference, candidate).items()} | found
    return {b: a for b, a in found.items() if candidate.values[b].origin == "parameter"}


def group_calls(reference: Tape, candidate: Tape) -> list[Group]:
    """In the order of the candidate's run. Casts, and calls that only one side makes, are in none."""
    tapes = reference, candidate
    prefixes = prefix_lengths(*([it.module for it in tape.calls if it.module != OUTSIDE] for tape in tapes))
    weights = same_weights(reference, candidate)

    def module(side: int, call: TapeCall) -> Hashable:
        parts = call.module.split(".") if call.module else []
        return OUTSIDE if call.module == OUTSIDE else tuple(parts[prefixes[side] :])

    def by_line(side: int, call: TapeCall) -> Hashable:
        # The number in an address shifts where one side takes a branch, as to fill a cache.
        return module(side, call), call.op, call.source

    def by_weight(side: int, call: TapeCall) -> Hashable | None:
        roots = [it.root for it in map(tapes[side].root, call.inputs) if it.origin == "parameter"]
        return (call.op, weights.get(roots[0], -1) if side else roots[0]) if roots else None

    def by_address(side: int, call: TapeCall) -> Hashable | None:
        return None if call.module == OUTSIDE else (module(side, call), call.address.partition("/")[2])

    groups: list[Group] = []
    left = [[call for call in tape.calls if not call.is_cast] for tape in tapes]
    for key in (by_line, by_weight, by_address):
        for sides in _gathered((left[0], left[1]), key):
            groups += [Group(*it) for part in _by_turn(sides) for it in _by_shape(part, tapes)]
        taken = {call for group in groups for call in (*group.ours, *group.theirs)}
        left = [[call for call in side if call not in taken] for side in left]
        if key is by_line:
            left = _join_branches(groups, left, tapes, by_weight, by_address)
    return sorted(groups, key=lambda group: group.theirs[0].number)


def _gathered(sides: Sides, key: Key) -> Iterator[Sides]:
    """The calls with each key that both sides have."""
    found: dict[Hashable, Sides] = defaultdict(lambda: ([], []))
    for side, calls in enumerate(sides):
        for call in calls:
            if (it := key(side, call)) is not None:
                found[it][side].append(call)
    return filter(all, found.values())


def _by_turn(sides: Sides) -> Iterator[Sides]:
    """If each visit of the module makes the call equally often, the n-th times belong together."""
    turns: dict[TapeCall, int] = {}
    counts: Counter[Hashable] = Counter()
    for side, calls in enumerate(sides):
        for call in calls:
            visit = side, call.module, call.forward, call.visit
            turns[call] = counts[visit]
            counts[visit] += 1
    # A run function is one visit, whose loops may go over other parts of the data on each side.
    is_regular = len(set(counts.values())) == 1 and sides[0][0].module != OUTSIDE
    return _gathered(sides, lambda _, call: turns[call] if is_regular else 0)


def _kind(tape: Tape, call: TapeCall) -> Hashable:
    return tuple((len(it.shape), it.is_float) for it in (tape.values[number] for number in call.outputs))


def _by_shape(sides: Sides, tapes: tuple[Tape, Tape]) -> Iterator[Sides]:
    """Calls of one line with other numbers of axes, or other widths, are other operators."""

    def width(side: int, call: TapeCall) -> Hashable:
        return tapes[side].values[call.outputs[0]].shape[-1:]

    for part in _gathered(sides, lambda side, call: _kind(tapes[side], call)):
        ours, theirs = ({width(side, call) for call in calls} for side, calls in enumerate(part))
        yield from _gathered(part, width) if ours == theirs else [part]


def _join_branches(
    groups: list[Group], left: list[list[TapeCall]], tapes: tuple[Tape, Tape], *keys: Key
) -> list[list[TapeCall]]:
    """Add the calls of another branch, such as that of a decode step, to the group that they stand in for.

    That is safe for an operator which is alone of its kind in each visit. Returns the calls that are left.
    """
    repeated = {(it.module, it.op) for tape in tapes for it in tape.calls if not it.address.endswith("/0")}
    known: dict[Hashable, Group] = {}
    for group in groups:
        for key in keys:
            known.setdefault((key(0, group.ours[0]), _kind(tapes[0], group.ours[0])), group)

    def joins(side: int, call: TapeCall) -> bool:
        found = (key(side, call) for key in keys if (call.module, call.op) not in repeated)
        for it in filter(None, found):
            if (group := known.get((it, _kind(tapes[side], call)))) is not None:
                (group.ours, group.theirs)[side].append(call)
                return True
        return False

    left = [[call for call in calls if not joins(side, call)] for side, calls in enumerate(left)]
    for group in groups:
        for calls in (group.ours, group.theirs):
            calls.sort(key=lambda call: call.number)
    return left
