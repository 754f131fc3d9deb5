"""Tell the operator at which a non-finite value is born from those that pass it on, and harm from intent.

A value that may be intended gets a `Cause`, which travels with the memory that holds it. It becomes
a finding only if it makes a NaN, or reaches the model's output, the loss or a gradient.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Literal, TypeAlias

import attrs
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from optap.features import FeatureTap
from optap.tracing import Selector
from optap_plugins.capture import CapturedCall
from optap_plugins.features.nonfinite import operators
from optap_plugins.features.nonfinite.calls import SETTLED, Cause, Operation
from optap_plugins.features.nonfinite.values import Held, readable

Kind: TypeAlias = Literal["nan", "overflow", "inf", "uninitialized", "input", "weight", "gradient", "output"]
Reached: TypeAlias = Literal["output", "loss", "gradient"]

# Of several causes, the first in this order explains a result.
_ORDER = ("settled", "weight", "input", "uninitialized", "ignored", "constant", "pole", "mask")


@attrs.frozen
class Verdict:
    kind: Kind
    call: Operation
    name: str | None = None
    origin: Cause | None = None
    reached: Reached | None = None
    gradient: tuple[int, Held] | None = None  # of an input, by its place: the finding is in backward


class Judge:
    """One for all models of a tap, since values pass from one to the next. Calls come in their order."""

    def __init__(
        self,
        report: Callable[[Verdict], None],
        *,
        keep: bool,
        loss_scaling: bool | None,
        ignore: Selector | None,
    ) -> None:
        self._on_verdict = report
        self._keep = keep
        self._ignore = ignore
        self._loss_scaling = loss_scaling
        self._causes: weakref.WeakKeyDictionary[torch.UntypedStorage, Cause] = weakref.WeakKeyDictionary()
        self.arguments: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        # Memory from torch.empty that looks finite, until something writes to it.
        self._blank: weakref.WeakKeyDictionary[torch.UntypedStorage, Cause] = weakref.WeakKeyDictionary()
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._searched = -1  # the last step in which scalers were looked for
        self._excused = -1  # the last step in which a scaler's or an ignored fault passed
        self._spoiled = -1  # the last step that had a settled value: any of unknown origin may be its

    def _report(self, verdict: Verdict) -> None:
        if verdict.reached is None and self._ignores(verdict.call):
            self._excused = verdict.call.tap.current_step
        else:
            self._excused = -1
            self._on_verdict(verdict)

    def _ignores(self, call: Operation) -> bool:
        return self._ignore is not None and self._ignore.matches(call.address, call.visit)

    def forward(self, call: Operation) -> None:
        bad = [held for held in call.outputs if not held.is_finite]
        cause, verdict = None, None
        if bad:
            cause, verdict = self._explain(call, max(bad, key=lambda held: held.has_nan))
            if verdict is not None and self._ignores(call):
                cause, verdict = Cause("ignored", call), None
            if verdict is None and cause is not SETTLED and operators.is_loss(call, bad[0]):
                cause, verdict = SETTLED, _harm(cause, "loss")
        elif call.op in operators.ALLOCATORS:
            cause = Cause("uninitialized", call)
        elif call.is_watched and self._causes:
            # An infinity that a finite result hides can still spoil the backward.
            known = ((held, self._known(held)) for held in call.operands)
            cause = _first([found for held, found in known if found is not None and not held.is_finite])
        if cause is not None or call.in_place:
            self._remember(call, cause)
        if cause is SETTLED:
            self._spoiled = call.tap.current_step
        if call.is_watched:
            call.cause = cause
        try:
            if verdict is not None and not call.recomputing:
                call.names = self._names(call)
                self._report(verdict)
        finally:
            if call.is_watched or (cause is not None and cause.birth is call):
                call.release(keep=self._keep)

    def _remember(self, call: Operation, cause: Cause | None) -> None:
        # Should an excused fault get into the weights after all, they must be named.
        lasts = not (call.in_place and cause is SETTLED and self._excused == call.tap.current_step)
        for held in call.outputs:
            if held.storage is None:
                continue
            if call.in_place:
                self._blank.pop(held.storage, None)
            if held.is_finite:
                if cause is not None and call.op in operators.ALLOCATORS:
                    self._blank[held.storage] = cause
                if call.in_place and held.tensor is not None and held.tensor.nbytes >= held.storage.nbytes():
                    self._causes.pop(held.storage, None)
            elif cause is not None and lasts and (call.in_place or not _is_view(call, held)):
                self._causes[held.storage] = cause

    def _known(self, held: Held) -> Cause | None:
        return None if held.storage is None else self._causes.get(held.storage)

    def _explain(self, call: Operation, output: Held) -> tuple[Cause, Verdict | None]:
        if any(self._known(held) is SETTLED and not held.is_finite for held in call.operands):
            return SETTLED, None
        for held in call.operands:
            if held.is_lost and (self._known(held) or self._spoiled == call.tap.current_step):
                return self._known(held) or SETTLED, None
        causes = {held: self._cause_of(call, held) for held in call.operands if not held.is_finite}
        inherited = _first(list(causes.values()))
        if inherited is SETTLED:
            return SETTLED, None
        for held, cause in causes.items():
            if cause.reason in ("input", "weight") and _misuses(call, held, cause):
                return SETTLED, Verdict(cause.reason, call, cause.name, cause.earlier)
        if call.op in operators.ALLOCATORS:
            return Cause("uninitialized", call), None
        for held in call.operands if call.op in operators.CASTS else ():
            if held.storage is not None and held.storage in self._blank:  # a model is cast, and then loaded
                return self._blank[held.storage], None
        if inherited is not None and inherited.reason == "uninitialized":
            return inherited, None
        if output.has_nan:
            carrier = _first([cause for held, cause in causes.items() if held.has_nan])
            if carrier is not None and not operators.has_new_nan(call, output):
                return carrier, None
            if operators.is_literal(call, output):
                return Cause("constant", call), None
            origin = _first([cause for held, cause in causes.items() if not held.has_nan])
            if origin is not None and operators.fails_without_its_mask(call):
                origin = None
            return SETTLED, Verdict("nan", call, origin=origin)
        if operators.is_literal(call, output):
            if inherited is not None and (
                inherited.reason == "mask" or not operators.discards_the_rest(call)
            ):
                return inherited, None
            return Cause("mask" if output.only_minus_inf else "constant", call), None
        how = operators.new_infinity(call, output)
        if how == "overflow":
            return SETTLED, Verdict("overflow", call)
        return _first([*causes.values(), *([Cause(how, call)] if how else [])]) or SETTLED, None

    def _cause_of(self, call: Operation, held: Held) -> Cause:
        known = self._known(held)
        if known is not None and known.reason in ("input", "weight") and known.name is not None:
            return known
        if (name := held.name or self._weights(call).get(id(held.storage))) is not None:
            reason: Literal["input", "weight"] = "weight"
        else:
            reason, name = "input", self._argument(call, held)
            if known is not None and (name is None or known.reason not in ("constant", "input")):
                return known
            if name is None and self._spoiled == call.tap.current_step:
                return SETTLED
            # Among many ranks, a reduction brings the others' gradients, and with them their scaler's probes.
            if name is None and (name := self._gradient_name(held)) and self._is_scaling(call):
                return SETTLED
        if held.is_pure_mask:
            return known or Cause("mask", call, name)
        return Cause(reason, call, name, known)

    def _argument(self, call: Operation, held: Held) -> str | None:
        return None if held.storage is None or call.tap.is_outside else self.arguments.get(held.storage)

    def _gradient_name(self, held: Held) -> str | None:
        for model in self.models:
            for name, weight in model.named_parameters():
                dense = readable(weight.grad) if weight.is_leaf and weight.grad is not None else None
                if dense is not None and dense.untyped_storage() is held.storage:
                    return f"{name}.grad"
        return None

    def _weights(self, call: Operation) -> dict[int, str]:
        """The names of the model's parameters and buffers, by their memory."""
        model = call.tap.model
        tensors = ((name, readable(t)) for name, t in (*model.named_buffers(), *model.named_parameters()))
        return {id(tensor.untyped_storage()): name for name, tensor in tensors if tensor is not None}

    def _names(self, call: Operation) -> dict[int, str]:
        weights = self._weights(call)
        names = (
            held.name or weights.get(id(held.storage)) or self._argument(call, held) for held in call.inputs
        )
        return {place: name for place, name in enumerate(names) if name is not None}

    def returned(self, tap: FeatureTap, name: str, output: Held) -> None:
        """A model has returned `output`. Masked logits are a proper result."""
        cause = self._known(output)
        if cause is SETTLED or output.is_finite:
            return
        if cause is None:
            call = _stand_in(tap, "", "output", [output])
            is_given = self._argument(call, output) or id(output.storage) in self._weights(call)
            if not (is_given or output.only_minus_inf or self._spoiled == tap.current_step):
                self._remember(call, SETTLED)
                self._spoiled = tap.current_step
                self._report(Verdict("output", call, name))
            return
        if cause.reason in ("mask", "input", "weight") and output.only_minus_inf:
            return
        assert output.storage is not None and cause.birth is not None
        self._causes[output.storage] = SETTLED
        self._spoiled = cause.birth.tap.current_step
        self._report(_harm(cause, "output"))

    def differentiated(self, call: Operation, gradient: Held) -> None:
        """The gradient of a result of one number has come: unless it is zero, the loss depends on that."""
        cause = call.cause
        if cause is None or cause is SETTLED or all(held.is_finite for held in call.outputs):
            return
        if gradient.range != (0, 0) and self._spoiled != call.tap.current_step:
            self._spoiled = call.tap.current_step
            self._report(_harm(cause, "loss"))

    def backward(self, call: Operation, place: int, gradient: Held) -> None:
        """`gradient` is the call's share of the gradient of one of its inputs."""
        if gradient.is_finite:
            return
        was_spoiled, self._spoiled = self._spoiled == call.tap.current_step, call.tap.current_step
        cause, at = call.cause, (place, gradient)
        if cause is SETTLED:
            return
        # A gradient may overflow beside a mask as it does anywhere else.
        may_overflow = not gradient.has_nan or _has_half(call)
        is_spared = may_overflow and operators.masks_spare_backward(call)
        cause = None if is_spared else cause
        if not all(held.is_finite for held in call.gradients.values()):
            if not (was_spoiled or self._is_scaling(call)):
                self._report(Verdict("gradient", call, gradient=at))
        elif cause is not None and any(held.has_nan for held in (*call.operands, *call.outputs)):
            self._report(_harm(cause, "gradient"))
        elif cause is not None or operators.is_singular(call, gradient):
            self._report(Verdict("nan" if gradient.has_nan else "inf", call, origin=cause, gradient=at))
        elif not (is_spared or all(held.is_finite for held in call.operands)):
            bad = (held for held in call.operands if not held.is_finite)
            names = (held.name or self._weights(call).get(id(held.memory)) for held in bad)
            name = next(filter(None, names), None)
            if name or not was_spoiled:
                self._report(Verdict("weight" if name else "input", call, name, gradient=at))
        elif not may_overflow or not self._is_scaling(call):
            self._report(Verdict("nan" if gradient.has_nan else "overflow", call, gradient=at))

    def accumulated(self, tap: FeatureTap, name: str, gradient: Held) -> None:
        """A backward has left `gradient` in a parameter. Untapped code may have had the last word."""
        if gradient.is_finite or self._spoiled == tap.current_step:
            return
        self._spoiled = tap.current_step
        call = _stand_in(tap, name.rpartition(".")[0], "grad", [])
        if not self._is_scaling(call):
            self._report(Verdict("gradient", call, name, gradient=(0, gradient)))

    def _is_scaling(self, call: Operation) -> bool:
        """Whether a loss scaler is probing for the largest scale, and will skip this step."""
        step, answer = call.tap.current_step, self._loss_scaling
        if answer is None:
            if self._searched != step and not any(scaler.is_enabled() for scaler in self._scalers):
                self._searched = step
                # torch has no register of scalers. By type, as isinstance wakes up proxies and lazy modules.
                self._scalers.update(
                    found for found in gc.get_objects() if issubclass(type(found), GradScaler)
                )
            answer = any(scaler.is_enabled() and scaler.get_scale() > 1 for scaler in self._scalers)
        if answer:
            self._excused = step
        return answer


def _stand_in(tap: FeatureTap, module: str, op: str, outputs: list[Held]) -> Operation:
    """The place of a finding at which no operator runs."""
    address = f"{module}/{op}/0"
    nothing = CapturedCall(lambda: None, (), {}, address)
    return Operation(tap, address, op, 0, None, nothing, [], [], [], outputs, False, False)


def _has_half(call: Operation) -> bool:
    """Whether a scaled gradient can overflow inside the call, and come out as NaN."""
    return any(held.dtype is torch.float16 for held in (*call.inputs, *call.outputs))


def _first(causes: list[Cause]) -> Cause | None:
    return min(causes, key=lambda cause: _ORDER.index(cause.reason), default=None)


def _is_view(call: Operation, output: Held) -> bool:
    return any(held.storage is output.storage for held in call.inputs)


def _misuses(call: Operation, held: Held, cause: Cause) -> bool:
    """Whether the call computes with a non-finite input or weight, and does not just move or mask with it."""
    if call.op in operators.MOVES or (call.tap.is_outside and cause.name is None):
        return False
    is_parameter = cause.reason == "weight" and cause.name in dict(call.tap.model.named_parameters())
    return (is_parameter and call.op not in operators.SOFTMAXES) or not (
        held.only_minus_inf and call.op in operators.MASK_USES
    )


def _harm(cause: Cause, reached: Reached) -> Verdict:
    """The finding for a value that has waited, at the place of its birth."""
    assert cause.birth is not None
    if cause.reason in ("input", "weight", "uninitialized"):
        return Verdict(cause.reason, cause.birth, cause.name, cause.earlier, reached)
    kind: Kind = "nan" if any(held.has_nan for held in cause.birth.outputs) else "inf"
    if cause.reason == "ignored" and kind == "inf":
        kind = "overflow"
    return Verdict(kind, cause.birth, cause.name, cause, reached)
