"""Find the nodes of a `Recording` that are wrong when they are compiled, and the stage that breaks them."""

import math
from collections.abc import Callable, Collection

import attrs

from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.graphs import NodeCall, Recording
from optap_plugins.analysis.comparison.compiled.groups import Group
from optap_plugins.analysis.comparison.compiled.narrowing import Narrowing
from optap_plugins.analysis.comparison.compiled.trials import Outcome, Trials
from optap_plugins.analysis.comparison.rows import Stage

_OTHER_COMPILES = 4  # the model, its nodes alone, its whole graphs, and the model with the repair


@attrs.frozen
class FirstStage:
    """The first stage of the compiler after which a fault shows."""

    stage: Stage | None
    """None if that could not be found out."""
    sentence: str


@attrs.frozen
class Locator:
    """The experiments that need only the recorded values, and not the model."""

    recording: Recording
    trials: Trials
    announce: Callable[[str], None]
    """It is told of each compilation, before that begins."""

    def nodes_alone(self) -> list[Outcome]:
        """Each node on its own inputs, with nothing to be fused with."""
        self.announce("each operator alone")
        outcomes = []
        for graph in self.recording.graphs:
            calls = [it for it in graph.calls if not (it.only_unpacks or it.has_body)]
            outcomes += self.trials.run([Group([it]) for it in calls])
        return outcomes

    def smallest_group(
        self, left_out: Collection[NodeCall], *, with_random: bool = False
    ) -> Narrowing | None:
        """None if each graph is right as a whole, or `with_random`, around each of its random nodes.

        The nodes that are `left_out` keep their eager results.
        """
        self.announce("each graph")
        # The body of a checkpoint comes before the graph in which it is one node.
        for graph in sorted(self.recording.graphs, key=lambda it: not it.path):
            calls = [it for it in graph.calls if it not in left_out]
            parts = _around_random(calls) if with_random else [[it for it in calls if not it.is_random]]
            groups = [Group(it) for it in parts if it]
            if groups and (failed := [it for it in self.trials.run(groups) if it.failure]):
                budget = int(2 * math.log2(len(self.recording.calls))) + 3 - _OTHER_COMPILES
                search = Narrowing(self._failures, max(budget, 2), failed[0])
                search.run()
                return search
        return None

    def _failures(self, groups: list[Group]) -> list[Outcome]:
        self.announce(f"{len(groups[-1].calls):,} operators together")
        return [it for it in self.trials.run(groups) if it.failure]

    def first_stage(self, group: Group) -> FirstStage:
        """Compile a group that is wrong again, and stop before the backend's own work."""
        backend = FirstStage(
            "backend", f"The first wrong stage is the backend ({group.graph.compiler.name})."
        )
        if not (calls := self.trials.aot_autograd.get(group.graph.number)):
            return backend
        options = calls[0]
        if options is None or not (found := self.trials.run([group], _torch.aot_autograd_alone(**options))):
            return FirstStage(None, "The first wrong stage is not known, but it comes after Dynamo.")
        if not any(it.failure for it in found):
            return backend
        if options["decompositions"]:
            found = self.trials.run([group], _torch.aot_autograd_alone(None, options["partition_fn"]))
            if found and not any(it.failure for it in found):
                return FirstStage("aot_autograd", "The first wrong stage is AOTAutograd, in a decomposition.")
        return FirstStage("aot_autograd", "The first wrong stage is AOTAutograd.")


def _around_random(calls: list[NodeCall]) -> list[list[NodeCall]]:
    """Each random node with all nodes up to the next ones. With two, the order of draws would matter."""
    ends = [-1, *(at for at, it in enumerate(calls) if it.is_random), len(calls)]
    return [calls[before + 1 : after] for before, after in zip(ends, ends[2:], strict=False)]
