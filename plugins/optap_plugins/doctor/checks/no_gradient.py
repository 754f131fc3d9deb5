"""The check ``no_gradient``."""

import re
from collections import Counter
from typing import Any

import attrs
import torch
from torch import nn

from optap.tracing import Call, tensors_in
from optap_plugins.autograd_functions import running_functions
from optap_plugins.doctor.context import CheckContext, held_parameters
from optap_plugins.doctor.samples import some_of
from optap_plugins.features.training.steps import OptimizerStep

_STEPS = 100  # after which a cut gets a note. Only the end gives a finding: a script may thaw layers late.
_ZERO_STEPS = 10  # for which a gradient must have been zero: many start at zero
_MOST_CUTS = 64  # that are followed back in one step
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})  # their derivative is zero
_ROUTERS = frozenset({"topk", "argmax", "multinomial", "max", "nonzero", "one_hot"})
# They read only the shape of their input.
_LIKE = re.compile(r".*_like|new_.*|type_as|expand_as")
_TESTS = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"})
_NUMBERS = frozenset({"item", "tolist", "numpy"})
_COPIES = _NUMBERS | {"detach", "data", "tensor"}
_CASTS = frozenset({"to", "type", "long", "int", "short", "char", "byte"})  # as cuts, they give integers


@attrs.frozen
class _Cut:
    """An operator that takes a tensor with a gradient, and gives one without."""

    op: str
    address: str | None
    source: str | None
    is_under_no_grad: bool
    is_plain: bool
    """It gives the same numbers, so that it is likelier the mistake than a comparison or an argmax is."""
    function: str | None = None
    """The ``autograd.Function`` whose forward runs it. That is a cut only if its backward gives None."""

    @property
    def likelihood(self) -> int:
        """Ranks the cuts behind one parameter. A Python number or a comparison is most often for a log."""
        if self.function is not None:
            return 1
        if self.op in _NUMBERS or self.op in _TESTS:
            return 0
        if self.op in _CASTS and not self.is_under_no_grad:
            return 4  # a quantizer also detaches, for its scale
        return 3 if self.is_plain else 2

    def in_words(self) -> tuple[str, str]:
        """The cause and the advice."""
        where = f"{self.op} at {self.address}" if self.address else f"{self.op} outside the model"
        if self.function is not None:
            advice = f"Return a gradient for that input from {self.function}.backward."
            return f"the backward of {self.function}, which runs {where}, gives none", advice
        if self.op in _NUMBERS:
            return f"{self.op}() takes the numbers out of the graph", "Compute with the tensor itself."
        if self.is_under_no_grad and not self.is_plain:
            advice = "Take it out of torch.no_grad(). Of a distribution, call rsample() in place of sample()."
            return f"{where} runs with gradients off", advice
        if self.is_under_no_grad:
            advice = (
                "Take it out of torch.no_grad(). Reentrant checkpointing does the same where no input needs "
                "a gradient: pass use_reentrant=False."
            )
            return f"{where} runs with gradients off", advice
        if self.op in _FLAT | _CASTS:
            what = "has a derivative of zero" if self.op in _FLAT else "casts to integers, which have none"
            return f"{where} {what}", "Pass the gradient through: x + (f(x) - x).detach()."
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
        self._held: dict[nn.Parameter, int] = {}  # each with the number of its optimizer
        self._waiting: set[nn.Parameter] = set()  # held by an optimizer, and so far with no gradient or zeros
        self._delivered: set[nn.Parameter] = set()  # of those, the ones whose optimizer has got zeros
        self._empty_steps: Counter[nn.Parameter] = Counter()  # of its optimizer, since a backward reached it
        self._noted = False
        self._cuts: dict[tuple[nn.Parameter, bool], _Cut] = {}  # also by whether it passes zeros back
        self._used: dict[nn.Parameter, tuple[str, str | None]] = {}  # the first operator that took each
        self._followed = self._steps = 0
        self._has_router = False
        self._source: str | None = None

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if context.is_inspected:
            held = set(filter(context.name_of, held_parameters([step.optimizer])))
            self._waiting |= held - self._held.keys()
            self._held |= dict.fromkeys(held, step.number)
            self._source = self._source or step.source
        self._steps += 1
        if self._waiting:
            # A rank's part of a gradient may be all zeros, or empty.
            pairs = zip(step.parameters, step.norms, strict=True)
            self._waiting -= {one for one, norm in pairs if norm or hasattr(one, "placements")}
            self._delivered.update(self._waiting.intersection(step.parameters))
            own = (one for one in self._waiting if self._held[one] == step.number)
            self._empty_steps.update(filter(context.has_had_gradient, own))
        elif self._steps >= 2:
            context.skip_until_inspected()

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
        if not (results or op in _COPIES):
            return None
        if not torch.is_grad_enabled():
            # A reentrant checkpoint runs whole blocks like this, so a cut of a result ranks lower.
            if not self._waiting.isdisjoint(inputs):
                return True, True
            return (True, False) if any(one.grad_fn is not None for one in inputs) else None
        return None if any(one.requires_grad for one in results) else (False, op in _COPIES)

    def _follow(self, cut: _Cut, inputs: list[torch.Tensor]) -> None:
        is_of_weights = cut.is_under_no_grad and cut.is_plain
        self._followed += not is_of_weights
        starts = [one for one in inputs if one.requires_grad and (one.is_leaf or not is_of_weights)]
        if cut.is_under_no_grad:
            name = next((cls.__name__ for _, cls in running_functions()), None)
            cut = attrs.evolve(cut, function=None if name is None or "Checkpoint" in name else name)
        for one in self._waiting.intersection(_leaves(starts)):
            key = one, cut.op in _FLAT
            if key not in self._cuts or cut.likelihood > self._cuts[key].likelihood:
                self._cuts[key] = cut

    def _cut_behind(self, context: CheckContext, parameter: nn.Parameter) -> _Cut | None:
        flat = self._cuts.get((parameter, True))
        return flat if context.has_had_gradient(parameter) else self._cuts.get((parameter, False), flat)

    def end_step(self, context: CheckContext) -> None:
        self._followed = 0
        context.skip_until_inspected()
        if context.is_inspected and context.age >= _STEPS and not self._noted:
            self._noted = True
            self._report_cuts(context, is_final=False)

    def finish(self, context: CheckContext) -> None:
        if self._steps >= 2 and self._held:
            context.note_checked()
            self._report_cuts(context, is_final=True)
            self._report_unused(context)
            self._report_undelivered(context)

    def _candidates(self, context: CheckContext) -> list[nn.Parameter]:
        return [one for one in context.parameters.values() if one in self._waiting and one.requires_grad]

    def _report_cuts(self, context: CheckContext, *, is_final: bool) -> None:
        groups: dict[object, tuple[_Cut, list[nn.Parameter]]] = {}
        for one in self._candidates(context):
            if (cut := self._cut_behind(context, one)) is not None:
                # One line may run in many layers, and one block without gradients has many lines.
                cause = cut.function or cut.is_under_no_grad or (cut.op, cut.source)
                groups.setdefault(cause, (cut, []))[1].append(one)
        for cut, parameters in groups.values():
            self._waiting.difference_update(parameters if is_final else ())
            names = [context.name_of(one) or "" for one in parameters]
            cause, advice = cut.in_words()
            context.report(
                f"{_subject(names)} in an optimizer and {'never got a' if is_final else 'so far got no'} "
                f"gradient: {cause}.",
                level="fault" if is_final else "note",
                advice=f"{advice} If they are meant to be frozen, call requires_grad_(False) on them.",
                address=cut.address,
                parameter=names[0],
                source=cut.source,
                details={"parameters": names},
            )

    def _names(self, context: CheckContext, parameters: list[nn.Parameter]) -> list[str]:
        """Without the experts that no token has chosen: they are idle, and not cut off."""
        learning = self._held.keys() - self._waiting
        trained = {_role(name) for name, one in context.parameters.items() if one in learning}
        names = (context.name_of(one) or "" for one in parameters)
        return [n for n in names if not (_role(n) in trained and (self._has_router or "expert" in n.lower()))]

    def _report_undelivered(self, context: CheckContext) -> None:
        """Backward passes have reached these, and yet their optimizer has got nothing but zeros."""
        reached = [one for one in self._candidates(context) if self._empty_steps[one] >= _ZERO_STEPS]
        # A bias cancels in many a sound model: in the difference of two embeddings, or before a softmax.
        reached = [one for one in reached if one.dim() > 1 or one not in self._delivered]
        names = self._names(context, reached)
        if not names or context.has_reported("lost_updates", "dead", "nan", "inf", "overflow"):
            return
        if context.parameters[names[0]] in self._delivered:
            address, source = self._used.get(context.parameters[names[0]], (None, self._source))
            what = "that got a gradient of zero on every step"
            advice = (
                "Look for a factor of zero on the way to the loss, for weights that all start at zero, "
                "and for a zero_grad() between backward() and step()."
            )
        else:
            address, source = None, self._source
            what = "whose gradients are cleared before each step"
            advice = "Call zero_grad() before backward() or after step(), and not between them."
        context.report(
            f"{_subject(names)} in an optimizer {what}, so nothing is learned there.",
            level="warning" if address else "fault",
            advice=advice,
            address=address,
            parameter=names[0],
            source=source,
            details={"parameters": names},
        )

    def _report_unused(self, context: CheckContext) -> None:
        unreached = [one for one in self._candidates(context) if not context.has_had_gradient(one)]
        if not (names := self._names(context, unreached)):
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
