"""What a check is told about its model, and how it reports."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch import nn

from optap import Finding, Tap
from optap.features import FeatureTap, Partial
from optap.tracing import Selector
from optap_plugins.doctor.replay import Replayed, replay
from optap_plugins.doctor.tape import ModelCall, Recorder, Tape
from optap_plugins.features.training.losses import Backward
from optap_plugins.features.training.steps import OptimizerStep, StepWatch

_SHORT_RUN_GAP, _LONGEST_GAP = 20, 100  # steps between two inspections
_MOST_OPTIMIZERS = 8  # whose first step asks for an inspection: a script may make a new one on every step
_takes_gradients = operator.attrgetter("requires_grad")


class GradientLedger:
    """Which trainable parameters have ever had a gradient. A hook stays on each only until it has had one."""

    def __init__(self) -> None:
        self.received: set[nn.Parameter] = set()
        self._hooks: dict[nn.Parameter, Any] = {}

    def watch(self, parameters: Iterable[nn.Parameter]) -> None:
        for one in parameters:
            is_trainable = not nn.parameter.is_lazy(one) and one.requires_grad and one.is_leaf
            if is_trainable and one not in self.received and one not in self._hooks:
                self._hooks[one] = one.register_post_accumulate_grad_hook(self._note)

    def _note(self, parameter: Any) -> None:
        if parameter.grad is not None:
            self.received.add(parameter)

    def update(self) -> None:
        """Count the gradients that were assigned and so met no hook, and remove the hooks that are done."""
        for parameter in list(self._hooks):
            self._note(parameter)
            if parameter in self.received:
                self._hooks.pop(parameter).remove()

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


@attrs.define(eq=False)
class ModelWatch:
    """What the `Doctor` of one model knows, for all its checks. Each sees it through a `CheckContext`."""

    tap: FeatureTap
    steps: StepWatch
    recorder: Recorder
    ignored: Selector | None
    on_finding: Callable[[Finding], None]
    reported: set[str]
    """The kinds of the findings so far, on any of the tap's models."""
    parameters: dict[str, nn.Parameter] = attrs.Factory(dict)
    names: dict[nn.Parameter, str] = attrs.Factory(dict)
    gradients: GradientLedger = attrs.Factory(GradientLedger)
    call: ModelCall | None = None
    age: int = 0
    next_regular: int = 0
    """The age of the next step that is inspected in any case, which is the same on all ranks."""
    asked_for: float = math.inf
    """That of a further one, which a check has asked for."""
    last_step: int | None = None
    """At the end of a run, in place of the tap's step, which has not begun."""
    is_inspected: bool = True
    is_call_inspected: bool = False
    is_last_called: bool = False
    has_diverged: bool = False
    backwards: int = 0
    magnitudes: dict[str, float] = attrs.Factory(dict)
    _frozen: list[nn.Parameter] = attrs.Factory(list)
    _fewest: dict[int, int] = attrs.Factory(dict)  # by optimizer, of its parameters that had a gradient

    def list_parameters(self) -> None:
        found = self.steps.parameters_of(self.tap)
        self.parameters = {
            name: one
            for name, one in found.items()
            if not nn.parameter.is_lazy(one) and not (self.ignored and self.ignored.matches_parameter(name))
        }
        self.names = {one: name for name, one in self.parameters.items()}
        # A GAN may freeze and thaw its layers on every step, so only those count that have never learned.
        received = self.gradients.received
        self._frozen = [one for one in self.names if not (one.requires_grad or one in received)]
        self.gradients.watch(self.parameters.values())

    def inspect_within(self, steps: int) -> None:
        self.asked_for = min(self.asked_for, self.age + max(steps, 1))

    def note_change(self, step: OptimizerStep) -> None:
        """Inspect the step after a new optimizer's, or after one with fewer gradients than ever."""
        alive = len(step.parameters) - step.norms.count(0)
        if step.number < _MOST_OPTIMIZERS and alive < self._fewest.get(step.number, math.inf):
            self._fewest[step.number] = alive
            self.inspect_within(1)

    def next_step(self) -> None:
        """Steps 0, 1, 2, 3, 5, 8, 12, 18 and so on are inspected, and the one after a layer has thawed."""
        if self.age == self.next_regular:
            longest = min(max(_SHORT_RUN_GAP, self.age // 8), _LONGEST_GAP)
            self.next_regular += min(max(1, (self.age + 1) // 2), longest)
        if any(map(_takes_gradients, self._frozen)):
            self.inspect_within(1)
        self.age += 1
        self.is_inspected = self.age == self.next_regular or self.age >= self.asked_for
        if self.age >= self.asked_for:
            self.asked_for = math.inf
        if self.is_inspected:
            self.list_parameters()


@attrs.define(eq=False)
class CheckContext:
    """One model, as one check sees it. ``doctor`` passes it to each of the check's methods."""

    _watch: ModelWatch
    _name: str
    _has_checked: bool = attrs.field(init=False, default=False)
    _is_idle: bool = attrs.field(init=False, default=False)

    @property
    def model(self) -> nn.Module:
        return self._watch.tap.model

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """By name, as of the last inspected step, and without those that the user ignores."""
        return self._watch.parameters

    @property
    def step(self) -> int:
        """The tap's step; in `Check.finish`, the last."""
        return self._watch.tap.current_step if self._watch.last_step is None else self._watch.last_step

    @property
    def age(self) -> int:
        """How many steps have ended since the model was tapped."""
        return self._watch.age

    @property
    def rank(self) -> int | None:
        return self._watch.tap.rank

    @property
    def is_inspected(self) -> bool:
        """Whether this is one of the few steps on which operators are tapped, and a check may cost more."""
        return self._watch.is_inspected

    @property
    def is_inspected_everywhere(self) -> bool:
        """Whether this step is inspected on all ranks, and not just because a check here has asked for it."""
        return self._watch.age == self._watch.next_regular

    @property
    def is_evaluating(self) -> bool:
        """Whether the module that the script has called last is in eval mode."""
        call = self._watch.call
        return not (self.model.training if call is None else call.is_training)

    @property
    def is_learning(self) -> bool:
        """Whether the script made that call with gradients on."""
        return self._watch.call is None or self._watch.call.has_gradients

    def name_of(self, parameter: nn.Parameter) -> str | None:
        """None for a parameter of another model, or one that the user ignores."""
        return self._watch.names.get(parameter)

    def owns(self, step: OptimizerStep) -> bool:
        """Whether this is the first model whose parameters the optimizer holds. Its loss counts for that."""
        return step.owner is self._watch.tap

    def has_had_gradient(self, parameter: nn.Parameter) -> bool:
        return parameter in self._watch.gradients.received

    def ignores(self, address: str) -> bool:
        """Whether the user ignores this operator. `report` drops a finding there."""
        return self._watch.ignored is not None and self._watch.ignored.matches(address)

    def has_reported(self, *kinds: str) -> bool:
        """Whether there is a finding of any of these kinds already, which may be the cause of another."""
        return not self._watch.reported.isdisjoint(kinds)

    def inspect_within(self, steps: int) -> None:
        """Ask for an inspected step no later than this many steps from now."""
        self._watch.inspect_within(steps)

    def note_checked(self) -> None:
        """Say that the check has had something to judge. Only then does an all-clear name it."""
        self._has_checked = True

    def report(self, message: str, *, kind: str | None = None, **fields: Any) -> None:
        """Record a finding with these fields of `optap.Finding`. Its kind is the check's name by default."""
        self._has_checked = True
        finding = Finding(kind or self._name, message, **{"step": self.step, **fields})
        if not (finding.address and self.ignores(finding.address)):
            self._watch.on_finding(finding)

    def merge_over_ranks(self, label: str, partial: Partial) -> None:
        """Merge `partial` with those of this `label` from the other ranks. Its result is recorded."""
        self._watch.tap.accumulate(None, partial, tensor=label)

    # What follows serves optap's own checks, and may change.

    def skip_until_inspected(self) -> None:
        """The running method has nothing to do before the next inspected step or call, so do not call it.

        In a step in which anything is inspected, this has no effect.
        """
        self._is_idle = True

    @property
    def call(self) -> ModelCall | None:
        """The script's latest call of the model. It has its arguments until `Check.after_call` returns."""
        return self._watch.call

    @property
    def is_call_inspected(self) -> bool:
        return self._watch.is_call_inspected

    @property
    def is_last_called(self) -> bool:
        """Whether the script has called no other model with weights since this one."""
        return self._watch.is_last_called

    def is_in_a_model(self, parameter: torch.Tensor) -> bool:
        """Whether any tapped model lists it."""
        return parameter in self._watch.names or self._watch.steps.is_listed(parameter)

    @property
    def model_name(self) -> str | None:
        return self._watch.tap.name

    @property
    def magnitudes(self) -> dict[str, float]:
        """By address, the largest value in the result on the last step that was inspected."""
        return self._watch.magnitudes

    @property
    def backwards(self) -> int:
        """How many backward passes there have been."""
        return self._watch.backwards

    @property
    def backward_source(self) -> str | None:
        return self._watch.steps.losses.latest_source

    @property
    def pending_backwards(self) -> list[Backward]:
        """Those that no optimizer's step has followed. A model without trainable weights has none."""
        return self._watch.steps.losses.pending if self._watch.steps.is_trained(self._watch.tap) else []

    @property
    def has_several_losses(self) -> bool:
        """Whether several optimizers each have a loss of their own, as in a GAN."""
        return self._watch.steps.takes_turns

    @property
    def tape(self) -> Tape:
        """What led to the optimizer's step that is running."""
        return self._watch.recorder.finished

    @property
    def open_tape(self) -> Tape:
        """What has run since an optimizer last stepped."""
        return self._watch.recorder.tape

    def replay(
        self,
        tape: Tape,
        features: list[dict[str, Any]],
        prepare: Callable[[Tap], object] | None = None,
        *,
        backward: bool = True,
    ) -> Replayed:
        """Run `tape` again with these features on all tapped models. It raises `ReplayError` if it cannot."""
        self._watch.recorder.pause()
        return replay(tape, self._watch.recorder.models, features, prepare, backward=backward)


def held_parameters(optimizers: Iterable[torch.optim.Optimizer]) -> set[nn.Parameter]:
    # In an optimizer that wraps another, param_groups is a property, which may fail during __init__.
    groups = itertools.chain.from_iterable(getattr(one, "param_groups", ()) for one in optimizers)
    return {parameter for group in groups for parameter in group["params"]}
