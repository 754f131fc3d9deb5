"""From a compiled run to its culprit: judge the real run, try each node alone, then groups, and repair."""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

from optap_plugins.analysis.comparison.case import Settings
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.addresses import assign_addresses, first_departure
from optap_plugins.analysis.comparison.compiled.compilers import Regions
from optap_plugins.analysis.comparison.compiled.graphs import NodeCall, Recording
from optap_plugins.analysis.comparison.compiled.groups import Group
from optap_plugins.analysis.comparison.compiled.held_out import HeldOut, can_be_held_out
from optap_plugins.analysis.comparison.compiled.locating import FirstStage, Locator
from optap_plugins.analysis.comparison.compiled.trials import Criterion, Outcome, Trials
from optap_plugins.analysis.comparison.compiled.whole_runs import RunJudge, WholeRun
from optap_plugins.analysis.comparison.runs.runner import ModelRunner, describe
from optap_plugins.analysis.comparison.runs.tape import Results, Tape
from optap_plugins.capture import TensorStore

_FALL = 10  # by how much a repair must divide an error that stays beyond the noise
_SMALLER = 100  # a fault whose own error is this much smaller than another's is not named first
_DYNAMO = FirstStage(
    "dynamo", "The first wrong stage is Dynamo: its graphs are wrong even if they run eagerly."
)
_NO_GRAPH = (
    "torch.compile made no graph, so no compiled code was checked. Dynamo has given up on the model, as at "
    "a graph break in a loop or at its recompile limit. See TORCH_LOGS=graph_breaks,recompiles."
)
_RANDOM = "The compiled model draws other random numbers. Call eval() on it, or set its dropout to 0."
_STALE = (
    "Compiled anew, the model is right. So the cached code is stale: it was compiled under other settings, "
    "or for a value that has changed and that Dynamo does not guard. "
    "Call torch.compiler.reset(), or set TORCHINDUCTOR_FORCE_DISABLE_CACHES=1."
)
_NO_PART = (
    "Dynamo's graphs are right when they run eagerly, so the fault comes after Dynamo. "
    "But no part of them shows it when it is compiled apart from the model"
)


class Investigation:
    """Checks the compiled regions of one model against its eager `tape`. `run` fills in the attributes."""

    def __init__(
        self,
        runner: ModelRunner,
        tape: Tape,
        regions: Regions,
        settings: Settings,
        criterion: Criterion,
        store: TensorStore,
    ) -> None:
        self.compilers, self.tape = regions.of(runner), tape
        self._regions, self._settings = regions, settings
        self._judge = RunJudge(runner, tape, settings, criterion)
        self._recording = Recording(store, settings.bars.advance)
        trials = Trials(criterion, gradients=tape.has_gradients)
        self._locator = Locator(self._recording, trials, self._announce)
        self._other_draws: list[NodeCall] = []

        self.real: WholeRun
        self.compiles = 0
        """How often the user's backend was given the model, or parts of it."""
        self.faults: list[Outcome] = []
        """The culprit first."""
        self.accepted: list[Outcome] = []
        """Faults that the user's selectors or tolerance pass over."""
        self.repaired: WholeRun | None = None
        self.held_out = 0
        """How many calls were kept from the compiler in that run."""
        self.stage: FirstStage | None = None
        self.hidden = False
        self.unknown: str | None = None
        self.notes: list[str] = []

    def run(self) -> None:
        if self._run_for_real() and self.real.wrong:
            try:
                with _torch.caches_restored():
                    self._explain()
            except Exception as error:  # the verdict stands, with or without an operator
                self.hidden = not self.faults
                self.notes.append(f"The search in the compiled graphs failed: {describe(error)}")

    @property
    def confirmed(self) -> bool | None:
        if self.repaired is None:
            return None
        before, left = self.real.wrong, self.repaired.wrong
        return all(math.isfinite(it) and it * _FALL <= before.get(item, 0.0) for item, it in left.items())

    @property
    def _is_cleared(self) -> bool:
        """Whether the last repair has left nothing wrong."""
        return self.repaired is not None and not self.repaired.wrong

    @property
    def _known(self) -> list[NodeCall]:
        return [call for it in (*self.faults, *self.accepted) for call in it.group.calls]

    def _announce(self, what: str) -> None:
        self.compiles += 1
        self._settings.bars.stage(f"Compilation {self.compiles}: {what}", None)

    def _run_for_real(self) -> bool:
        """As the user would, from the user's cache if that has the code. Returns whether any was compiled."""
        self._announce("the model")
        is_random = any(call.is_random for call in self.tape.calls)
        with _torch.counting_compiled_calls() as compiled_calls:
            if is_random:  # the cache may have code with Inductor's own generator
                results = self._run_through(lambda _, compiler, *graph: compiler.backend(*graph))
            else:
                with _torch.caches_restored(), self._regions.as_compiled():
                    results = self._judge.run()
            has_compiled = compiled_calls() > 0
        self.real = self._judge.judge(results)
        if not has_compiled:
            self.compiles, self.unknown = 0, _NO_GRAPH
        elif is_random and any(it.name == "inductor" for it in self.compilers):
            self.notes.append("The model draws random numbers, so Inductor was set to draw as eager does.")
        return has_compiled

    def _run_through(self, backend: Callable[..., Any]) -> Results:
        with (
            _torch.caches_restored(),
            _torch.settings(same_draws=True, fullgraph=all(it.fullgraph for it in self.compilers)),
            self._regions.through(backend),
        ):
            return self._judge.run()

    def _explain(self) -> None:
        self._settings.bars.stage("Running Dynamo's graphs eagerly", None)
        with _torch.floats_as_constants():
            traced = self._run_through(self._recording.backend)
        assign_addresses(self._recording, self.tape)
        if self._judge.judge(traced).wrong:
            return self._blame_dynamo()
        # Rounding can flip a choice, and all that follows it. So at first the groups end at choices.
        choices = [it for it in self._recording.calls if it.is_choice]
        is_settled = (
            self._try_nodes_alone()
            or self._try_groups(choices)
            or (bool(choices) and (self._try_eager_choices(choices) or self._try_groups([])))
            or self._try_around_random()
        )
        if self.faults:
            self._settings.bars.stage("Finding the first wrong stage", None)
            self.stage = self._locator.first_stage(self.faults[0].group)
        elif not is_settled:
            self._explain_without_faults()

    def _blame_dynamo(self) -> None:
        self.stage = _DYNAMO
        if (departure := first_departure(self._recording)) is not None:
            self.faults = [Outcome(Group([departure]), "forward")]
        else:
            self.hidden = True
            self.notes.append(
                f"{_DYNAMO.sentence} No value in them departs from eager's, so look at the backward, "
                "or at code that Dynamo has left out."
            )

    def _take(self, faults: list[Outcome]) -> None:
        """Into `faults`, the likeliest first, or into `accepted`."""
        settings = self._settings
        for fault in faults:
            is_tolerated = fault.own is not None and 0 < fault.own.rel_l2 <= settings.tolerance
            is_selected = any(settings.selector.matches(it.address, it.visit) for it in fault.group.calls)
            (self.faults if is_selected and not is_tolerated else self.accepted).append(fault)
        phase = "forward" if any(item.kind == "result" for item in self.real.wrong) else "backward"
        order = {call: at for at, call in enumerate(self._recording.calls)}

        def size(fault: Outcome) -> float:
            return 0.0 if settings.strict else 1.0 if fault.own is None else min(fault.own.rel_l2, 1.0)

        largest = max((size(it) for it in self.faults if it.phase == phase), default=0.0)
        self.faults.sort(
            key=lambda it: (
                it.phase != phase,
                size(it) * _SMALLER < largest,
                order[it.group.calls[-1]] * (1 if it.phase == "forward" else -1),
            )
        )

    def _repair(self, calls: Collection[NodeCall], repeated: Collection[NodeCall] = ()) -> HeldOut:
        """Run the whole model compiled, but for these nodes."""
        self._announce("the model without the suspects")
        held_out = HeldOut(self._recording, [*calls, *self._other_draws], repeated)
        self.repaired, self.held_out = None, sum(map(can_be_held_out, set(calls)))
        try:
            with _torch.floats_as_constants() if calls or repeated or self._other_draws else nullcontext():
                results = self._run_through(held_out)
        except Exception as error:
            self.notes.append(f"The model failed with the suspects kept from the compiler: {describe(error)}")
        else:
            self.repaired = self._judge.judge(results)
        return held_out

    def _try_nodes_alone(self) -> bool:
        """This and the next three return whether they have settled the case."""
        outcomes = self._locator.nodes_alone()
        self._other_draws = [it.group.calls[0] for it in outcomes if it.draws_otherwise]
        # Nodes that draw as eager does when they are alone may still take turns in another order.
        if len(random := [it for it in self._recording.calls if it.is_random and not it.has_body]) > 1:
            self._other_draws = list(dict.fromkeys([*self._other_draws, *random]))
        self._take([it for it in outcomes if it.failure])
        if not (self._known or self._other_draws):
            return False
        self._repair(self._known)
        if self.faults:
            return self.confirmed is not False
        if self._other_draws and self.repaired is None:
            self.unknown = _RANDOM
        elif self._other_draws and self._is_cleared:
            # Holding the random nodes out has also undone any wrong fusion with them.
            if self._try_around_random():
                return True
            self.notes.append(
                f"Compiled, {self._other_draws[0].address} draws other random numbers, from the same "
                "distribution. With eager's numbers, rounding explains the rest."
            )
        return self.repaired is None or self._is_cleared

    def _try_around_random(self) -> bool:
        calls = self._recording.calls
        choices = [it for it in calls if it.is_choice and not it.is_random]
        return any(it.is_random for it in calls) and self._try_groups(choices, with_random=True)

    def _try_groups(self, left_out: list[NodeCall], *, with_random: bool = False) -> bool:
        """Look for a fault that takes several nodes."""
        search = self._locator.smallest_group({*self._known, *left_out}, with_random=with_random)
        if search is None:
            return False
        if not search.is_minimal:
            self.notes.append("The search was cut short, so a smaller group may show the fault too.")
        others, self.faults = self.faults, []
        self._take([search.best])
        self.faults += others
        # The same pass has probably made the same mistake in the other layers.
        alike = {(it.op, it.source) for it in search.best.group.calls}
        self._repair([*self._known, *(it for it in self._recording.calls if (it.op, it.source) in alike)])
        self.hidden = not self.faults and not self._is_cleared
        return True

    def _try_eager_choices(self, choices: list[NodeCall]) -> bool:
        if self.faults or not (flips := self._repair(self._known, choices).flips) or not self._is_cleared:
            return False
        self.notes.append(
            f"Rounding flips {flips:,} of the indices and booleans that operators such as "
            f"{choices[0].address} choose. With eager's choices, rounding explains the rest."
        )
        return True

    def _explain_without_faults(self) -> None:
        if self._judge.noise.failure:
            self.unknown = f"The rounding noise could not be measured ({self._judge.noise.failure})."
            return
        self.hidden = True
        self._repair([])
        if self._is_cleared:
            self.notes.append(_STALE)
        elif failures := self._locator.trials.failures:
            self.notes.append(f"{_NO_PART}, and {len(failures):,} could not be tried ({failures[0]}).")
        else:
            self.notes.append(f"{_NO_PART}.")
