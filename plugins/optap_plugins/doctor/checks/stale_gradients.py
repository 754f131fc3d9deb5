"""The check ``stale_gradients``."""

import math
from typing import Any

import attrs
import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook

from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import some_of
from optap_plugins.doctor.tape import results_in
from optap_plugins.features.training.steps import OptimizerStep, gradient_norms

_MOST_LOOKS = 16


@attrs.define
class _Carry:
    """The gradients that one optimizer has applied, followed until it steps again."""

    norms: dict[nn.Parameter, float]
    """Those that have been there at the start of every backward pass since."""
    foreign: tuple[str | None, ...] = ()
    """If it is another optimizer that has stepped since they were made, the lines of its backward passes."""
    looks: list[tuple[list[nn.Parameter], torch.Tensor]] = attrs.Factory(list)


class StaleGradients:
    """Finds gradients that an optimizer has applied, and that are still there at its next step."""

    needs = "two steps of an optimizer with a call of the model between them"

    def __init__(self) -> None:
        self._carries: dict[tuple[int, bool], _Carry] = {}  # by optimizer, and whether they are `foreign`
        self._applied: dict[int, list[nn.Parameter]] = {}  # by optimizer, from an inspected step to its next
        self._is_shared = False  # one backward pass serves several optimizers
        self._hook: Any = None
        self._is_done = False

    def after_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if self._is_done or not (context.is_inspected or self._applied):
            return context.skip_until_inspected()
        self._is_shared |= not step.backwards
        # A generator's loss leaves gradients in the discriminator, which must not reach its next step.
        for number, parameters in self._applied.items() if not self._is_shared else ():
            if (number, True) not in self._carries and (norms := _left_in(parameters)):
                self._carries[number, True] = _Carry(norms, _lines(step))
        # Not `step.norms`: L-BFGS makes further gradients, and other optimizers write to theirs.
        if context.is_inspected and (norms := _left_in(list(filter(context.name_of, step.parameters)))):
            self._carries[step.number, False], self._applied[step.number] = _Carry(norms), list(norms)
            if context.call is None and self._hook is None:
                # The script calls no module, only methods, so it is the weights that tell of a backward pass.
                weights = [one for one in norms if one.requires_grad]
                self._hook = register_multi_grad_hook(weights, lambda _: self._look(context), mode="any")

    def finish(self, context: CheckContext) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def after_call(self, context: CheckContext, output: Any) -> None:
        if not self._carries:
            return context.skip_until_inspected()
        is_waiting = any(carry.norms for carry in self._carries.values())
        # A script may clear the gradients as late as between the forward and the backward pass.
        if is_waiting and (results := [one for one in results_in(output) if one.grad_fn is not None]):
            register_multi_grad_hook(results, lambda _: self._look(context), mode="any")

    def _look(self, context: CheckContext) -> None:
        """A backward pass has reached the model. In a GAN, the other model's may come before the clearing."""
        for carry in self._carries.values():
            context.note_checked()
            carry.norms = {one: norm for one, norm in carry.norms.items() if one.grad is not None}
            if carry.norms:
                del carry.looks[1 : 1 - _MOST_LOOKS]
                carry.looks.append((list(carry.norms), gradient_norms(list(carry.norms))))

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if not self._carries:
            return context.skip_until_inspected()
        self.finish(context)
        self._applied.pop(step.number, None)
        for is_foreign in (False, True):
            carry = self._carries.pop((step.number, is_foreign), None)
            if carry is not None and carry.looks and carry.norms and not self._is_done:
                self._judge(context, step, carry)
        # An optimizer that the script has replaced steps no more.
        stepped = set(step.parameters)
        for number in [number for number, some in self._applied.items() if stepped.issuperset(some)]:
            del self._applied[number]
            self._carries = {key: carry for key, carry in self._carries.items() if key[0] != number}

    def _judge(self, context: CheckContext, step: OptimizerStep, carry: _Carry) -> None:
        first, *later = (dict(zip(some, norms.tolist(), strict=True)) for some, norms in carry.looks)
        stale = [
            name
            for one, norm in carry.norms.items()
            if one.grad is not None and (name := context.name_of(one))
            if math.isclose(first[one], norm, rel_tol=1e-2) and all(look[one] > 0 for look in later)
        ]
        # If its own backward pass is among the other optimizer's, it has only been accumulating.
        if not stale or (carry.foreign and (self._is_shared or set(carry.foreign) & set(_lines(step)))):
            return
        self._is_done, optimizer = True, type(step.optimizer).__name__
        if carry.foreign:
            cause = f"still hold those of another optimizer's loss, from {carry.foreign[-1]}"
            advice = "Call zero_grad() on this optimizer just before its own backward()."
        else:
            cause = f"were not cleared after {optimizer}'s last step, so each step applies the sum of all"
            cause += " gradients so far"
            advice = "Call zero_grad() on this optimizer after each step(), or before the next backward()."
        context.report(
            f"The gradients of {some_of(stale)} {cause}.",
            level="warning" if carry.foreign else "fault",
            advice=advice,
            parameter=stale[0],
            source=step.source,
            details={"optimizer": optimizer, "parameters": stale},
        )


def _left_in(parameters: list[nn.Parameter]) -> dict[nn.Parameter, float]:
    """The norms of the gradients that are there now, and are not zero."""
    left = [one for one in parameters if one.grad is not None]
    pairs = zip(left, gradient_norms(left).tolist(), strict=True)
    return {one: norm for one, norm in pairs if norm > 0}


def _lines(step: OptimizerStep) -> tuple[str | None, ...]:
    return tuple(backward.source for backward in step.backwards)
