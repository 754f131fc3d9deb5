"""The check ``no_gradient``."""

import re
from typing import Any

import attrs
import torch
from torch import nn

from optap.tracing import Call, tensors_in
from optap_plugins.doctor.context import CheckContext, held_parameters
from optap_plugins.doctor.samples import some_of
from optap_plugins.features.training.steps import OptimizerStep

_STEPS = 100  # after which a cut is reported without waiting for the end: a script may thaw layers late
_MOST_CUTS = 64  # that are followed back in one step
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})  # their derivative is zero
_ROUTERS = frozenset({"topk", "argmax", "multinomial", "max", "nonzero", "one_hot"})
# They read only the shape of their input.
_LIKE = re.compile(r".*_like|new_.*|type_as|expand_as")
_COPIES = frozenset({"detach", "data", "item", "tolist", "numpy", "tensor"})


@attrs.frozen
class _Cut:
    """An operator that takes a tensor with a gradient, and gives one without."""

    op: str
    address: str | None
    source: str | None
    is_under_no_grad: bool
    is_plain: bool
    """It gives the same numbers, so that it is likelier the mistake than a comparison or an argmax is."""

    @property
    def likelihood(self) -> int:
        """Ranks the cuts behind one parameter. A Python number is most often taken only for a log."""
        return 0 if self.op in ("item", "tolist", "numpy") else 2 if self.is_plain else 1

    def in_words(self) -> tuple[str, str]:
        """The cause and the advice."""
        where = f"{self.op} at {self.address}" if self.address else f"{self.op} outside the model"
        if self.is_under_no_grad:
            advice = (
                "Take it out of torch.no_grad(). Reentrant checkpointing does the same where no input needs "
                "a gradient: pass use_reentrant=False."
            )
            return f"{where} runs with gradients off", advice
        if self.op in _FLAT:
            return f"{where} has a derivative of zero", "Pass the gradient through: x + (f(x) - x).detach()."
        advice = "Remove it." if self.is_plain else "Use a differentiable form of it, such as a softmax."
        return f"{where} cuts the graph", advice


def _leaves(tensors: list[torch.Tensor]) -> set[Any]:
    """The tensors that a backward pass from `tensors` would give gradients to."""
    found = {one for one in tensors if one.is_leaf}
    waiting = [one.grad_fn for one in tensors if one.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        node: Any = waiting.pop()
        if hasattr(node, "variable"):
            found.add(node.variable)
        below = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= below
        waiting += below
    return found


class NoGradient:
    """Finds trainable parameters that never get a gradient, and the operator that cuts them off."""

    needs = "two steps of an optimizer"

    def __init__(self) -> None:
        self._held: set[nn.Parameter] = set()
        self._waiting: set[nn.Parameter] = set()  # held by an optimizer, and so far with no gradient or zeros
        self._cuts: dict[nn.Parameter, _Cut] = {}
        self._used: dict[nn.Parameter, tuple[str, str | None]] = {}  # the first operator that took each
        self._followed = self._steps = 0
        self._has_router = False
        self._source: str | None = None

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if context.is_inspected:
            new = {one for one in held_parameters([step.optimizer]) - self._held if context.name_of(one)}
            self._held |= new
            self._waiting |= new
            self._source = self._source or step.source
        self._steps += 1
        if self._waiting:
            # A rank's part of a gradient may be all zeros, or empty.
            pairs = zip(step.parameters, step.norms, strict=True)
            self._waiting -= {one for one, norm in pairs if norm or hasattr(one, "placements")}

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        self._has_router |= call.op in _ROUTERS
        if self._waiting and (context.is_learning or not context.is_evaluating):
            inputs = call.tensors
            for one in self._waiting.intersection(inputs):
                self._used.setdefault(one, (call.address, call.source))
            if cut := self._cut_of(call.op, inputs, output):
                self._follow(_Cut(call.op, call.address, call.source, *cut), inputs)

    def on_outside(self, context: CheckContext, op: str, inputs: list[Any], output: Any, source: str) -> None:
        if self._waiting and (cut := self._cut_of(op, inputs, output)):
            self._follow(_Cut(op, None, source, *cut), inputs)

    def _cut_of(self, op: str, inputs: list[torch.Tensor], output: Any) -> tuple[bool, bool] | None:
        """For an operator that passes no gradient back: whether gradients are off, and `_Cut.is_plain`."""
        if (
            self._followed >= _MOST_CUTS
            or not any(one.requires_grad for one in inputs)
            or _LIKE.fullmatch(op)
        ):
            return None
        if op in _FLAT:
            return False, True
        results = tensors_in(output)
        if any(one.requires_grad for one in results) or not (results or op in _COPIES):
            return None
        if not torch.is_grad_enabled():
            # Only where it takes a waiting parameter: a checkpoint runs whole blocks like this.
            return (True, True) if not self._waiting.isdisjoint(inputs) else None
        return False, op in _COPIES

    def _follow(self, cut: _Cut, inputs: list[torch.Tensor]) -> None:
        self._followed += not cut.is_under_no_grad
        starts = [one for one in inputs if one.requires_grad and (one.is_leaf or not cut.is_under_no_grad)]
        for one in self._waiting.intersection(_leaves(starts)):
            if one not in self._cuts or cut.likelihood > self._cuts[one].likelihood:
                self._cuts[one] = cut

    def end_step(self, context: CheckContext) -> None:
        self._followed = 0
        if context.is_inspected and context.age >= _STEPS:
            self._report_cuts(context)

    def finish(self, context: CheckContext) -> None:
        if self._steps >= 2 and self._held:
            context.note_checked()
            self._report_cuts(context)
            self._report_unused(context)

    def _candidates(self, context: CheckContext) -> list[nn.Parameter]:
        return [one for one in context.parameters.values() if one in self._waiting and one.requires_grad]

    def _report_cuts(self, context: CheckContext) -> None:
        groups: dict[object, list[nn.Parameter]] = {}
        for one in self._candidates(context):
            cut = self._cuts.get(one)
            if cut is not None and (cut.op in _FLAT or not context.has_had_gradient(one)):
                # One line may run in many layers, and one block without gradients has many lines.
                groups.setdefault(cut.is_under_no_grad or (cut.op, cut.source), []).append(one)
        for parameters in groups.values():
            self._waiting.difference_update(parameters)
            cut, names = self._cuts[parameters[0]], [context.name_of(one) or "" for one in parameters]
            cause, advice = cut.in_words()
            context.report(
                f"{_subject(names)} in an optimizer and never got a gradient: {cause}.",
                level="fault",
                advice=f"{advice} If they are meant to be frozen, call requires_grad_(False) on them.",
                address=cut.address,
                parameter=names[0],
                source=cut.source,
                details={"parameters": names},
            )

    def _report_unused(self, context: CheckContext) -> None:
        names = [
            context.name_of(one) or ""
            for one in self._candidates(context)
            if not context.has_had_gradient(one)
        ]
        trained = {_role(name) for name, one in context.parameters.items() if context.has_had_gradient(one)}
        # An expert that no token has chosen is idle, and not cut off.
        names = [
            n for n in names if not (_role(n) in trained and (self._has_router or "expert" in n.lower()))
        ]
        if not names:
            return
        address, source = self._used.get(context.parameters[names[0]], (None, self._source))
        cause = (
            f"the result of {address} does not reach the loss"
            if address
            else "optap saw no operator take them"
        )
        context.report(
            f"{_subject(names)} in an optimizer and never got a gradient: {cause}.",
            advice="Use them on the way to the loss, or remove or freeze them.",
            address=address,
            parameter=names[0],
            source=source,
            details={"parameters": names},
        )


def _subject(names: list[str]) -> str:
    return f"{some_of(names)} {'is' if len(names) == 1 else 'are'}"


def _role(name: str) -> str:
    """A name without its numbers, which is the same for the same weight of each expert."""
    return re.sub(r"\d+", "", name)
