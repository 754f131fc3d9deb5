"""Compile groups of nodes apart from the model, and judge each against eager and against float64."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import torch

from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.checks.judging import Limit
from optap_plugins.analysis.comparison.checks.replay import perturbed
from optap_plugins.analysis.comparison.compiled import _torch
from optap_plugins.analysis.comparison.compiled.compilers import Backend
from optap_plugins.analysis.comparison.compiled.graphs import Stored
from optap_plugins.analysis.comparison.compiled.groups import Group, graph_of
from optap_plugins.analysis.comparison.compiled.wide import widen
from optap_plugins.analysis.comparison.distance import Distance, is_same, widened, worst
from optap_plugins.analysis.comparison.runs.runner import describe
from optap_plugins.analysis.comparison.runs.tape import is_narrow, unit
from optap_plugins.capture.generators import default_generators, seeded

Phase: TypeAlias = Literal["forward", "backward"]
Values: TypeAlias = dict[Phase, list[torch.Tensor]]
"""A group's results, and the gradients of its inputs."""
Criterion: TypeAlias = Literal["rounding", "bits", "finite"]
"""What compiled code must keep to: eager's values but for rounding, eager's bits, or just being finite."""

_PERTURBATIONS = 4
_DRAWS = 16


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
            return [it for group, got in found or () for it in self._judge(group, got)]

    def _try(self, groups: list[Group], backend: Backend | None) -> list[tuple[Group, Values]] | None:
        try:
            return list(zip(groups, self._run_compiled(groups, backend), strict=True)) if groups else []
        except Exception as error:
            self.failures.append(describe(error))
            return None

    def _runs_alone(self, group: Group) -> bool:
        try:
            self._run_eagerly(group)
        except Exception as error:  # as where a node reads memory outside of its input
            self.failures.append(describe(error))
            return False
        return True

    def _run_eagerly(
        self, group: Group, wide: torch.dtype | None = None, perturbation: int = 0, seed: int = 0
    ) -> Values:
        generator = torch.Generator().manual_seed(perturbation)
        size = unit(group.dtype) if perturbation else 0.0

        def change(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if wide is None else perturbed(widen(tensor, wide), size, generator)

        args, leaves = group.load(change)
        with _seeded([group], seed):
            return self._differentiate([group], [group.run(args, wide)], [leaves])[0]

    def _run_compiled(self, groups: list[Group], backend: Backend | None) -> list[Values]:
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
            _seeded(groups, 0),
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

    def _judge(self, group: Group, got: Values) -> Iterator[Outcome]:
        control = self._run_eagerly(group)
        if any(call.is_random for call in group.calls) and not _are_same(got["forward"], control["forward"]):
            yield self._judge_draws(group, got["forward"], control["forward"])
            return
        exact: list[Values] = []  # the first has the recorded inputs, and the others perturbed ones

        def wide_run(number: int, phase: Phase) -> list[torch.Tensor] | None:
            if number == len(exact):
                try:
                    exact.append(self._run_eagerly(group, torch.float64, number))
                except Exception:  # an operator may have no kernel for float64, and then eager is the measure
                    exact.append({})
            found = exact[number].get(phase)
            return found if found and worst(found, control[phase]) is not None else None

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

    def _judge_draws(self, group: Group, got: list[torch.Tensor], control: list[torch.Tensor]) -> Outcome:
        """Other random numbers are no fault, but another distribution is."""
        if (apart := worst(got, control)) is None:
            return Outcome(group, "forward", failure="shape", got=got)
        if any(map(is_newly_nonfinite, got, control)):
            return Outcome(group, "forward", apart, failure="overflow", got=got)
        draws = torch.stack(
            [_moments(self._run_eagerly(group, seed=it + 1)["forward"]) for it in range(_DRAWS)]
        )
        # With few elements, all of the draws may agree by chance.
        least = draws.abs().mean(0) / math.sqrt(max(min(it.numel() for it in got), 1)) / 4
        spread = torch.maximum(draws.std(0), least) + 4 * unit(group.dtype) * draws.abs().mean(0)
        is_far = (
            min(it.numel() for it in got) >= 64 and ((_moments(got) - draws.mean(0)).abs() > 8 * spread).any()
        )
        if is_far and self.criterion != "finite":
            return Outcome(group, "forward", apart, failure="distribution", got=got)
        return Outcome(group, "forward", draws_otherwise=True)


def _moments(tensors: list[torch.Tensor]) -> torch.Tensor:
    values = [widened(it).cpu() for it in tensors]
    return torch.stack([it for x in values for it in (x.mean(), x.square().mean(), (x == 0).double().mean())])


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


def _seeded(groups: list[Group], seed: int) -> contextlib.AbstractContextManager[None]:
    devices = {it.device for group in groups for call in group.calls for it in call.results}
    return seeded(default_generators(devices), seed)
