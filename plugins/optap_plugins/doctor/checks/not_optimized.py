"""The check ``not_optimized``."""

import torch
from torch import nn

from optap_plugins.autotap import heap
from optap_plugins.doctor.context import CheckContext, held_parameters
from optap_plugins.doctor.samples import read, readable, sample, some_of
from optap_plugins.features.training.steps import OptimizerStep

_STEPS = 5  # that a parameter is followed for, unless the run ends earlier


class NotOptimized:
    """Finds parameters that get gradients and are in no optimizer, as after a layer was replaced."""

    needs = "two steps of an optimizer"

    def __init__(self) -> None:
        # A sample of each parameter that no optimizer has stepped, and the age at which it was taken.
        self._samples: dict[nn.Parameter, tuple[torch.Tensor, int]] = {}
        self._settled: set[nn.Parameter] = set()  # stepped, changed by other means, or reported
        self._source: str | None = None
        self._steps = 0

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        self._steps += 1
        self._source = self._source or step.source
        if context.is_inspected:
            self._settled |= held_parameters([step.optimizer])
            self._take_samples(context)

    def end_step(self, context: CheckContext) -> None:
        if context.is_inspected:
            self._take_samples(context)
            if self._steps:
                self._judge(context, context.age - _STEPS, is_final=False)

    def finish(self, context: CheckContext) -> None:
        self._judge(context, context.age, is_final=True)

    def _take_samples(self, context: CheckContext) -> None:
        for one in context.parameters.values():
            is_new = one not in self._settled and one not in self._samples
            if is_new and context.has_had_gradient(one) and (values := readable(one)) is not None:
                self._samples[one] = sample(values), context.age

    def _judge(self, context: CheckContext, taken_by: int, *, is_final: bool) -> None:
        if self._steps >= 2:
            context.note_checked()
        self._samples = {
            p: s for p, s in self._samples.items() if p not in self._settled and context.name_of(p)
        }
        # A master copy, or a rule of the script's own, changes a weight that is in no optimizer.
        changes = {
            one: (sample(values).to(old) != old).any()
            if sample(values).shape == old.shape
            else old.new_ones(())
            for one, (old, age) in self._samples.items()
            if age <= taken_by and (values := readable(one)) is not None
        }
        moved = {one for one, has_changed in read(changes).items() if has_changed}
        self._settled |= moved
        if not (still := [one for one in changes if one not in moved]):
            return
        optimizers = heap.instances(torch.optim.Optimizer)
        held = held_parameters(optimizers)
        if self._steps >= 2 and not moved and (loose := [one for one in still if one not in held]):
            self._report(context, loose, "in no optimizer")
        # An optimizer may be one that steps rarely, so only the end of the run tells.
        elif is_final and (idle := [one for one in still if one in held]) and context.backwards >= 3:
            has_stepped = any(one.state for one in optimizers if idle[0] in held_parameters([one]))
            if not has_stepped:
                self._report(context, idle, "in an optimizer that has never stepped")

    def _report(self, context: CheckContext, parameters: list[nn.Parameter], where: str) -> None:
        self._settled.update(parameters)
        names = [name for one in parameters if (name := context.name_of(one))]
        is_whole = len(names) == sum(one.requires_grad for one in context.parameters.values())
        if "never" in where:
            advice = "Call that optimizer's step() after each backward pass."
        else:
            advice = (
                "Make the optimizer after the model has all its layers, or add these with add_param_group. "
                "If they are meant to stay as they are, call requires_grad_(False) on them."
            )
        gets, is_ = ("gets", "is") if len(names) == 1 else ("get", "are")
        context.report(
            f"{some_of(names)} {gets} gradients and {is_} {where}, so the weights never change.",
            # A teacher or a perceptual loss that is not frozen only wastes time.
            level="warning" if is_whole and "never" not in where else "fault",
            advice=advice,
            parameter=names[0],
            source=self._source or context.backward_source,
            details={"parameters": names},
        )
