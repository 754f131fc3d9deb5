"""The check ``not_optimized``."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from optap.tracing import Call
from optap_plugins.autotap import heap
from optap_plugins.autotap.registry import unwrapped
from optap_plugins.doctor.context import CheckContext, held_parameters
from optap_plugins.doctor.samples import read, readable, sample, some_of
from optap_plugins.features.training.steps import OptimizerStep

_STEPS = 5  # that a parameter is followed for, unless the run ends earlier
_MOST_ITEMS = 256  # of a list or a dict that is searched for modules


def _unregistered(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The trainable tensors that ``parameters()`` misses: plain attributes, and those in lists and dicts."""
    for path, module in unwrapped(model).named_modules():
        for key, value in vars(module).items():
            if key in ("_parameters", "_buffers", "_modules"):
                continue
            items: Any = [(None, value)]
            if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
                items = value.items() if type(value) is dict else enumerate(value)
            for index, item in items:
                name = ".".join(str(part) for part in (path or None, key, index) if part is not None)
                if isinstance(item, nn.Module) and index is not None:
                    yield from item.named_parameters(name)
                elif isinstance(item, torch.Tensor) and item.is_leaf:
                    yield name, item


class NotOptimized:
    """Finds parameters that get gradients and are in no optimizer, as after a layer was replaced."""

    needs = "two steps of an optimizer"

    def __init__(self) -> None:
        # A sample of each parameter that no optimizer has stepped, and the age at which it was taken.
        self._samples: dict[Any, tuple[torch.Tensor, int]] = {}
        self._settled: set[Any] = set()  # stepped, changed by other means, or reported
        self._others: dict[Any, str] = {}  # the names of those that no model lists
        # By address: the unlisted parameter that it took last, and on how many steps that was a new one.
        self._taken: dict[str, tuple[Any, int]] = {}
        self._taking: dict[str, tuple[Any, str | None]] = {}  # in this step, each with the operator's line
        self._has_remade = False
        self._source: str | None = None
        self._steps = 0

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        # A new layer's first operators only initialize it, in place.
        is_wanted = context.is_inspected and not (call.op.endswith("_") or self._has_remade)
        for one in call.tensors if is_wanted else ():
            if isinstance(one, nn.Parameter) and one.requires_grad and not context.is_in_a_model(one):
                self._taking.setdefault(call.address, (one, call.source))

    def _judge_remade(self, context: CheckContext) -> None:
        """A layer that ``forward`` makes has new parameters on each step, so no sample can be followed."""
        taking, self._taking = self._taking, {}
        for address, (one, source) in taking.items():
            if one.grad is None or one in self._settled or context.ignores(address):
                continue
            earlier, times = self._taken.get(address, (one, 0))
            self._taken[address] = one, times + (one is not earlier)
            if self._taken[address][1] >= 2:
                self._has_remade, self._taken = True, {}
                return context.report(
                    f"{address} takes a new parameter on each step, which gets a gradient and is in no "
                    "optimizer, so it never learns.",
                    level="fault",
                    advice="Make the layer in __init__, and not in forward.",
                    address=address,
                    source=source,
                )

    def on_outside(self, context: CheckContext, op: str, inputs: list[Any], output: Any, source: str) -> None:
        for one in inputs if context.is_last_called else ():
            if isinstance(one, nn.Parameter) and one not in self._others and not context.is_in_a_model(one):
                self._others[one] = f"the parameter that {op} takes at {source}"

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        self._steps += 1
        self._source = self._source or step.source
        if self._steps == 1:
            found = ((name, one) for name, one in _unregistered(context.model) if one.requires_grad)
            self._others |= {
                one: name for name, one in found if not (context.is_in_a_model(one) or context.ignores(name))
            }
        if context.is_inspected:
            self._settled |= held_parameters([step.optimizer])
            self._take_samples(context)
        elif self._steps >= 2:
            context.skip_until_inspected()

    def end_step(self, context: CheckContext) -> None:
        context.skip_until_inspected()
        if context.is_inspected:
            self._take_samples(context)
            if self._steps:
                self._judge_remade(context)
                self._judge(context, context.age - _STEPS, is_final=False)

    def finish(self, context: CheckContext) -> None:
        self._judge(context, context.age, is_final=True)

    def _name(self, context: CheckContext, parameter: Any) -> str | None:
        return context.name_of(parameter) or self._others.get(parameter)

    def _take_samples(self, context: CheckContext) -> None:
        trained = [one for one in context.parameters.values() if context.has_had_gradient(one)]
        for one in (*trained, *(one for one in self._others if one.grad is not None)):
            is_new = one not in self._settled and one not in self._samples
            if is_new and (values := readable(one)) is not None:
                self._samples[one] = sample(values), context.age

    def _judge(self, context: CheckContext, taken_by: int, *, is_final: bool) -> None:
        if self._steps >= 2:
            context.note_checked()
        for one in [one for one in self._samples if one in self._settled or not self._name(context, one)]:
            del self._samples[one]
        # A master copy, or a rule of the script's own, changes a weight that is in no optimizer.
        changes = {
            one: _has_changed(values, old)
            for one, (old, age) in self._samples.items()
            if age <= taken_by and (values := readable(one)) is not None
        }
        moved = {one for one, has_changed in read(changes).items() if has_changed}
        self._settled |= moved
        if moved:  # the change of another one's master copy may be too small for 16 bits
            self._settled.update(one for one in changes if one.itemsize < 4)
        if not (still := [one for one in changes if one not in self._settled]):
            return
        optimizers = heap.instances(torch.optim.Optimizer)
        held = held_parameters(optimizers)
        if self._steps >= 2 and (loose := [one for one in still if one not in held]):
            self._report(context, loose, is_held=False)
        # An optimizer may be one that steps rarely, so only the end of the run tells.
        elif is_final and (idle := [one for one in still if one in held]) and context.backwards >= 3:
            has_stepped = any(one.state for one in optimizers if idle[0] in held_parameters([one]))
            if not has_stepped:
                self._report(context, idle, is_held=True)

    def _report(self, context: CheckContext, parameters: list[Any], *, is_held: bool) -> None:
        self._settled.update(parameters)
        names = [self._name(context, one) or "" for one in parameters]
        own = [one for one in context.parameters.values() if one.requires_grad]
        # A teacher or a perceptual loss that is not frozen only wastes time.
        is_whole = not is_held and bool(own) and set(parameters).issuperset(own)
        if is_held:
            where = "in an optimizer that has never stepped"
            advice = "Call that optimizer's step() after each backward pass."
        elif parameters[0] in self._others:
            where = "in no optimizer and not among a model's parameters()"
            advice = "Register them: nn.ModuleList in place of a list, nn.Parameter in place of a tensor."
        else:
            where = "in no optimizer"
            advice = (
                "Make the optimizer after the model has all its layers, or add these with add_param_group. "
                "If they are meant to stay as they are, call requires_grad_(False) on them."
            )
        gets, is_ = ("gets", "is") if len(names) == 1 else ("get", "are")
        context.report(
            f"{some_of(names)} {gets} gradients and {is_} {where}, so the weights never change.",
            level="warning" if is_whole else "fault",
            advice=advice,
            parameter=None if " " in names[0] else names[0],
            source=self._source or context.backward_source,
            details={"parameters": names},
        )


def _has_changed(values: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    new = sample(values).to(old)
    return (new != old).any() if new.shape == old.shape else old.new_ones((), dtype=torch.bool)
