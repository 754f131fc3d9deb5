"""Follow the differences through the candidate's run, to find those that no earlier one explains."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import attrs

from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.analysis.comparison.two_ways.groups import Group
from optap_plugins.analysis.comparison.two_ways.matching import CallMatch
from optap_plugins.analysis.comparison.two_ways.row_case import RowCase


@attrs.define(eq=False)
class Origin:
    """The first call of a group whose rows differ, though nothing that it depends on does."""

    call: TapeCall
    is_undone: bool = False
    """A later call that depends on it agrees all the same."""
    reaches: bool = False
    """A path without a call that agrees leads from it to the results."""


def makers_of(tape: Tape, call: TapeCall) -> list[TapeCall]:
    return [maker for number in call.inputs if (maker := tape.producer(number)) is not None]


def readers_in(tape: Tape) -> dict[TapeCall, list[TapeCall]]:
    found = defaultdict(list)
    for call in tape.calls:
        for maker in makers_of(tape, call):
            found[maker].append(call)
    return found


def forward_origins(case: RowCase, results: Iterable[str]) -> list[Origin]:
    tape = case.candidate
    ends = set(filter(None, (tape.producer(tape.tapped.outputs[name]) for name in results)))
    return find_origins(tape.calls, partial(makers_of, tape), case.calls, case.group_of, ends)


def find_origins(
    calls: Iterable[TapeCall],
    before: Callable[[TapeCall], list[TapeCall]],
    matches: Mapping[TapeCall, CallMatch],
    group_of: Mapping[TapeCall, Group],
    ends: Collection[TapeCall],
) -> list[Origin]:
    """The likeliest first. `calls` are in the order of the flow, forward or backward, towards `ends`."""
    origins: list[Origin] = []
    bits: dict[Group, int] = {}
    carried: dict[TapeCall, int] = {}  # a bit for each origin whose difference is in the call's results
    undone = reached = 0
    for call in calls:
        found = 0
        for other in before(call):
            found |= carried.get(other, 0)
        state = matches[call].state if call in matches else "open"
        if state == "agrees":
            undone, found = undone | found, 0
        elif state == "differs" and not found:
            if (group := group_of[call]) not in bits:
                bits[group] = 1 << len(origins)
                origins.append(Origin(call))
            found = bits[group]
        carried[call] = found
        reached |= found if call in ends else 0
    for at, origin in enumerate(origins):
        origin.is_undone, origin.reaches = bool(undone >> at & 1), bool(reached >> at & 1)
    return sorted(origins, key=lambda it: (it.is_undone, not it.reaches))
