"""Narrow a fault that no node shows alone to the smallest group of nodes that still shows it."""

from collections.abc import Callable, Sequence

import attrs

from optap_plugins.analysis.comparison.compiled.graphs import NodeCall
from optap_plugins.analysis.comparison.compiled.groups import Group
from optap_plugins.analysis.comparison.compiled.trials import Outcome

_SIZES = (2, 3, 4, 6, 8, 12, 16)  # tried in one compilation, since most fusions are small


@attrs.define
class Narrowing:
    """One search. Each call of `failures` is one compilation, of any number of groups."""

    failures: Callable[[list[Group]], list[Outcome]]
    budget: int
    """How many compilations are left."""
    best: Outcome
    """The smallest group so far that shows the fault."""
    is_minimal: bool = False
    """No node of `best` can be left out."""

    def run(self) -> None:
        calls = self.best.group.calls
        self._bisect(calls, 0, len(calls))  # its last node is now one that the fault needs
        near = _nearest_first(self.best.group.calls)
        if not self._try([near[:size] for size in _SIZES if size < len(near)]):
            self._bisect(near, _SIZES[-1], len(near), reserve=2)
        self._leave_out()

    def _try(self, candidates: Sequence[Sequence[NodeCall]]) -> list[Outcome]:
        """Those that show the fault. The first becomes the `best`."""
        if self.budget <= 0 or not candidates:
            return []
        self.budget -= 1
        order = {call: at for at, call in enumerate(self.best.group.graph.calls)}
        found = self.failures([Group(sorted(it, key=order.__getitem__)) for it in candidates])
        self.best = found[0] if found else self.best
        return found

    def _bisect(self, calls: list[NodeCall], passes: int, fails: int, reserve: int = 0) -> None:
        """Find the shortest start of `calls` that shows the fault."""
        while fails - passes > 1 and self.budget > reserve:
            if fails <= _SIZES[-1]:
                self._try([calls[:size] for size in range(passes + 1, fails)])
                return
            middle = (passes + fails) // 2
            passes, fails = (passes, middle) if self._try([calls[:middle]]) else (middle, fails)

    def _leave_out(self) -> None:
        while self.budget > 0 and 2 < len(calls := self.best.group.calls) <= 2 * _SIZES[-1]:
            if not (found := self._try([[it for it in calls if it is not out] for out in calls])):
                self.is_minimal = True
                return
            needed = [call for call in calls if all(call in it.group.calls for it in found)]
            if len(found) > 1 and needed and self._try([needed]):
                self.is_minimal = True  # each of them was needed even with all the others
                return
        self.is_minimal = len(self.best.group.calls) <= 2  # each node has passed alone


def _nearest_first(calls: list[NodeCall]) -> list[NodeCall]:
    """From the last one, along the edges of the graph in either direction. Unconnected ones come last."""
    by_node = {it.node: it for it in calls}
    found = [calls[-1].node]
    seen = set(found)
    for node in found:
        siblings = [user for it in node.all_input_nodes if it not in by_node for user in it.users]
        for other in (*node.all_input_nodes, *node.users, *siblings):
            if other in by_node and other not in seen:
                seen.add(other)
                found.append(other)
    return [by_node[it] for it in found] + [it for it in reversed(calls) if it.node not in seen]
