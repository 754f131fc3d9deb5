"""The check ``stale_gradients``."""

import math
from typing import Any

import attrs
import torch
from torch import nn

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
    looks: list[tuple[list[nn.Parameter], torch.Tensor]] = attrs.Factory(list)


class StaleGradients:
    """Finds gradients that an optimizer has applied, and that are still there at its next step."""

    needs = "two steps of an optimizer with a call of the model between them"

    def __init__(self) -> None:
        self._carries: dict[int, _Carry] = {}  # by optimizer
        self._is_done = False

    def after_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if context.is_inspected and not self._is_done:
            pairs = zip(step.parameters, step.norms, strict=True)
            if norms := {one: norm for one, norm in pairs if norm > 0 and context.name_of(one)}:
                self._carries[step.number] = _Carry(norms)

    def after_call(self, context: CheckContext, output: Any) -> None:
        is_waiting = any(carry.norms for carry in self._carries.values())
        # A script may clear the gradients as late as between the forward and the backward pass.
        if is_waiting and (results := [one for one in results_in(output) if one.grad_fn is not None]):
            torch.autograd.graph.register_multi_grad_hook(results, lambda _: self._look(context), mode="any")

    def _look(self, context: CheckContext) -> None:
        """A backward pass has reached the model. In a GAN, the other model's may come before the clearing."""
        for carry in self._carries.values():
            context.note_checked()
            carry.norms = {one: norm for one, norm in carry.norms.items() if one.grad is not None}
            if carry.norms:
                del carry.looks[1 : 1 - _MOST_LOOKS]
                carry.looks.append((list(carry.norms), gradient_norms(list(carry.norms))))

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        carry = self._carries.pop(step.number, None)
        if carry is None or not (carry.looks and carry.norms) or self._is_done:
            return
        first, *later = (dict(zip(some, norms.tolist(), strict=True)) for some, norms in carry.looks)
        stale = [
            name
            for one, norm in carry.norms.items()
            if one.grad is not None and (name := context.name_of(one))
            if math.isclose(first[one], norm, rel_tol=1e-2) and all(look[one] > 0 for look in later)
        ]
        if stale:
            self._is_done, optimizer = True, type(step.optimizer).__name__
            context.report(
                f"The gradients of {some_of(stale)} were not cleared after {optimizer}'s last step, "
                "so each step "
                "applies the sum of all gradients so far.",
                level="fault",
                advice="Call zero_grad() on this optimizer after each step(), or before the next backward().",
                parameter=stale[0],
                source=step.source,
                details={"optimizer": optimizer, "parameters": stale},
            )
