"""Compile groups of nodes apart from the model, and judge each against eager and against float64."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import attrs
import torch

from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.checks.judging import Limit
from optap_plugins.analysis.comparison.checks.replay import perturbed
from optap_plugins.analysis.comparison.compiled import _torch, draws
from optap_plugins.analysis.comparison.compiled.compilers import Backend
from optap_plugins.analysis.comparison.compiled.graphs import Stored
from optap_plugins.analysis.comparison.compiled.groups import Group, graph_of
from optap_plugins.analysis.comparison.compiled.wide import widen
from optap_plugins.analysis.comparison.distance import Distance, is_same, widened, worst
from optap_plugins.analysis.comparison.runs.runner import describe
from optap_plugins.analysis.comparison.runs.tape import is_narrow, unit
from optap_plugins.capture.generators import default_generators, save_torch_generators, seeded

Phase: TypeAlias = Literal["forward", "backward"]
Values: TypeAlias = dict[Phase, list[torch.Tensor]]
"""A group's results, and the gradients of its inputs."""
Criterion: TypeAlias = Literal["rounding", "bits", "finite"]
"""What compiled code must keep to: eager's values but for rounding, eager's bits, or just being finite."""
_Start: TypeAlias = Callable[[], None]
"""Gives the generators the states from which a group draws."""

_PERTURBATIONS = 4


@attrs.frozen(eq=False)
class Outcome:
    """How the compiled form of a group did in one phase."""

    group: Group
    phase: Phase
    own: Distance | None = None
    explained: float | None = None
    failure: Literal["shape", "overflow", "error", "bits", "distribution"] | None = None
    draws_otherwise: bool = False
    got: list[torch.Tensor] = attrs.field(factory=list, repr=False)
    """Kept only for a failure."""


class Trials:
    """Compiles groups with the backend of their graph, and keeps what it has compiled."""

    def __init__(self, criterion: Criterion, *, gradients: bool) -> None:
        self.criterion, self._gradients = criterion, gradients
        self.failures: list[str] = []
        """Why groups could not be tried."""
        self.aot_autograd: dict[int, list[dict[str, Any] | None]] = {}
        """For each graph's number, how its backend calls AOTAutograd, if it does."""
        self._compiled: dict[object, Callable[..., Any]] = {}

    def run(self, groups: Sequence[Group], backend: Backend | None = None) -> list[Outcome]:
        """One compilation for groups of one graph. A group that cannot be tried has no outcome."""
        with warnings.catch_warnings(action="ignore"):
            groups = list(filter(self._runs_alone, groups))
            if (found := self._try(groups, backend)) is None:
                # One node that cannot be traced again must not cost the others their trial.
                usual = [it for it in groups if not it.has_subgraphs]
                found = self._try(usual, backend) if len(usual) < len(groups) else None
            if not found:
                return []
            starts = _first_draws(list(found), 0)
            others = self._drawing_otherwise(found, starts, backend)
            return [
                outcome
                for group, got in found.items()
                for outcome in (
                    [self._judge_draws(group, got)]
                    if group in others
                    else self._judge(group, got, starts.get(group))
                )
            ]

    def _try(self, groups: list[Group], backend: Backend | None) -> dict[Group, Values] | None:
        try:
            return dict(zip(groups, self._run_compiled(groups, backend), strict=True)) if groups else {}
        except Exception as error:
            self.failures.append(describe(error))
            return None

    def _drawing_otherwise(
        self, found: dict[Group, Values], starts: dict[Group, _Start], backend: Backend | None
    ) -> list[Group]:
        """The random groups whose compiled form does not draw eager's numbers."""
        groups, others = list(found), []
        runs: dict[Group, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for group, start in starts.items():
            got, control = found[group]["forward"], self._run_eagerly(group, start=start)["forward"]
            if worst(got, control) is None:
                others.append(group)
            elif not _are_same(got, control):
                runs[group] = []
        for seed in draws.SEEDS if runs else ():
            compiled = dict(zip(groups, self._run_compiled(groups, backend, seed), strict=True))
            later = _first_draws(groups, seed)
            for group, pairs in runs.items():
                eager = self._run_eagerly(group, start=later[group])
                pairs.append(
                    (draws.elements_of(compiled[group]["forward"]), draws.elements_of(eager["forward"]))
                )
        return [
            *others,
            *(it for it, pairs in runs.items() if not draws.draw_alike(*zip(*pairs, strict=True))),
        ]

    def _runs_alone(self, group: Group) -> bool:
        try:
            self._run_eagerly(group)
        except Exception as error:  # as where a node reads memory outside of its input
            self.failures.append(describe(error))
            return False
        return True

    def _run_eagerly(
        self,
        group: Group,
        wide: torch.dtype | None = None,
        perturbation: int = 0,
        seed: int = 0,
        start: _Start | None = None,
    ) -> Values:
        generator = torch.Generator().manual_seed(perturbation)
        size = unit(group.dtype) if perturbation else 0.0

        def change(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if wide is None else perturbed(widen(tensor, wide), size, generator)

        args, leaves = group.load(change)
        with _seeded([group], seed):
            if start is not None:
                start()
            return self._differentiate([group], [group.run(args, wide)], [leaves])[0]

    def _run_compiled(self, groups: list[Group], backend: Backend | None, seed: int = 0) -> list[Values]:
        graph = groups[0].graph
        is_dynamic = any(it.is_dynamic for it in groups)
        key = backend, tuple(tuple(call.key for call in it.calls) for it in groups)
        if key not in self._compiled:
            chosen = backend or self._watched(graph.number, graph.compiler.backend)
            self._compiled[key] = torch.compile(graph_of(groups), backend=chosen, dynamic=is_dynamic)
        loaded = [it.load() for it in groups]
        args = [it for group_args, _ in loaded for it in group_args]
        for operand, tensor in zip((it for group in groups for it in group.operands), args, strict=True):
            if is_dynamic and isinstance(operand.value, Stored):
                _torch.mark_static(
                    tensor, [it for it in range(tensor.dim()) if it not in operand.symbolic_axes]
                )
        with (
            torch.compiler.set_stance("default"),
            _torch.settings(same_draws=True, fullgraph=graph.compiler.fullgraph),
            _seeded(groups, seed),
        ):
            with graph.mode.entered():
                results = self._compiled[key](*args)
            return self._differentiate(groups, results, [leaves for _, leaves in loaded])

    def _watched(self, number: int, backend: Backend) -> Backend:
        def watched(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            if number in self.aot_autograd:
                return backend(graph, inputs)
            with _torch.watching_aot_autograd(self.aot_autograd.setdefault(number, [])):
                return backend(graph, inputs)

        return watched

    def _differentiate(
        self, groups: list[Group], results: list[list[Any]], leaves: list[list[torch.Tensor]]
    ) -> list[Values]:
        found: list[Values] = [{"forward": [it.detach() for it in tensors_in(own)]} for own in results]
        if not self._gradients:
            return found
        pairs = [it for group, own in zip(groups, results, strict=True) for it in group.cotangents(own)]
        inputs = [it for own in leaves for it in own]
        gradients: Sequence[torch.Tensor | None] = [None] * len(inputs)
        if pairs and inputs:
            roots, cotangents = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(roots, inputs, cotangents, allow_unused=True)
        dense = (
            torch.zeros_like(x) if it is None else it.to_dense()
            for x, it in zip(inputs, gradients, strict=True)
        )
        for group, values, own in zip(groups, found, leaves, strict=True):
            taken = [next(dense).detach() for _ in own]
            if taken and any(call.gradients for _, call in group.returned):
                values["backward"] = taken
        return found

    def _judge(self, group: Group, got: Values, start: _Start | None) -> Iterator[Outcome]:
        control = self._run_eagerly(group, start=start)
        exact: list[Values] = []  # the first has the recorded inputs, and the others perturbed ones

        def wide_run(number: int, phase: Phase) -> list[torch.Tensor] | None:
            if number == len(exact):
                try:
                    exact.append(self._run_eagerly(group, torch.float64, number, start=start))
                except Exception:  # an operator may have no kernel for float64, and then eager is the measure
                    exact.append({})
            found = exact[number].get(phase)
            if not found or (apart := worst(found, control[phase])) is None:
                return None
            # Some operators draw other numbers in float64.
            return None if group.is_random and apart.rel_l2 > 2 * math.sqrt(unit(group.dtype)) else found

        for phase in got:
            outcome = self._judge_phase(group, phase, got[phase], control[phase], wide_run)
            yield attrs.evolve(outcome, got=got[phase]) if outcome.failure else outcome
            if outcome.failure:  # the backward of a wrong forward proves nothing
                return

    def _judge_phase(
        self,
        group: Group,
        phase: Phase,
        got: list[torch.Tensor],
        control: list[torch.Tensor],
        wide_run: Callable[[int, Phase], list[torch.Tensor] | None],
    ) -> Outcome:
        if (apart := worst(got, control)) is None or [it.dtype for it in got] != [it.dtype for it in control]:
            return Outcome(group, phase, failure="shape")
        if _are_same(got, control):
            return Outcome(group, phase, apart)
        if any(map(is_newly_nonfinite, got, control)):
            return Outcome(group, phase, apart, failure="overflow")
        if self.criterion != "rounding":
            return Outcome(group, phase, apart, failure="bits" if self.criterion == "bits" else None)
        centre = wide_run(0, phase) or control
        margin = (3 if len(group.calls) == 1 else 4) if is_narrow(group.dtype) else 8
        limits = [Limit(ours, right, group.dtype, margin) for ours, right in zip(got, centre, strict=True)]
        for number in range(_PERTURBATIONS + 1):
            for limit, sample in zip(
                limits, (wide_run(number, phase) or ()) if number else control, strict=False
            ):
                limit.widen(sample)
            if (passed := all(it.is_met() for it in limits)) or any(it.is_hopeless() for it in limits):
                break
        explained = max(it.relative for it in limits)
        return Outcome(group, phase, worst(got, centre), explained, None if passed else "error")

    def _judge_draws(self, group: Group, got: Values) -> Outcome:
        """Other random numbers are no fault, but another distribution is."""
        control = self._run_eagerly(group)

        def draw(phase: Phase, seed: int) -> list[torch.Tensor]:
            return self._run_eagerly(group, seed=seed)[phase]

        for phase, ours in got.items():
            if (apart := worst(ours, control[phase])) is None:
                return Outcome(group, phase, failure="shape", got=ours)
            if any(map(is_newly_nonfinite, ours, control[phase])):
                return Outcome(group, phase, apart, failure="overflow", got=ours)
            if self.criterion != "finite" and not draws.could_be_drawn(
                ours, partial(draw, phase), unit(group.dtype)
            ):
                return Outcome(group, phase, apart, failure="distribution", got=ours)
        return Outcome(group, "forward", draws_otherwise=True)


def _are_same(got: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    return len(got) == len(expected) and all(map(is_same, got, expected))


def is_newly_nonfinite(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether it has a NaN where the other has none, or an infinity where that has an ordinary number."""
    if got.shape != expected.shape or not (got.is_floating_point() or got.is_complex()):
        return False
    got, expected = widened(got), widened(expected, got)
    is_ordinary = expected.isfinite() & ~(
        got.isneginf() & (expected < -6e4)
    )  # a mask may become minus infinity
    return bool(((got.isnan() & ~expected.isnan()) | (got.isinf() & is_ordinary)).any())


def _devices(groups: list[Group]) -> set[torch.device]:
    return {it.device for group in groups for call in group.calls for it in call.results}


def _seeded(groups: list[Group], seed: int) -> contextlib.AbstractContextManager[None]:
    return seeded(default_generators(_devices(groups)), seed)


def _first_draws(groups: list[Group], seed: int) -> dict[Group, _Start]:
    """Side by side in one graph, each random group draws where the one before it has stopped."""
    starts = {}
    with _seeded(groups, seed):
        for group in (it for it in groups if it.is_random):
            starts[group] = save_torch_generators(_devices([group]))
            group.run(group.load()[0])
    return starts
