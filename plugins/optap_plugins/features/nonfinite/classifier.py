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
from optap_plugins.features.nonfinite.functions import FunctionCall
from optap_plugins.features.nonfinite.values import TensorSnapshot, readable

Kind: TypeAlias = Literal["nan", "overflow", "inf", "uninitialized", "input", "weight", "gradient", "output"]
Reached: TypeAlias = Literal["output", "loss", "gradient"]

# Of several causes, the first in this order explains a result.
_ORDER = ("settled", "weight", "input", "uninitialized", "ignored", "constant", "pole", "mask")


@attrs.frozen
class Fault:
    """A non-finite value to report. `OriginClassifier` makes it, and `FaultReporter` records it."""

    kind: Kind
    call: Operation
    name: str | None = None  # of the input, weight or output
    origin: Cause | None = None  # the earlier non-finite value that led to it
    reached: Reached | None = None  # where a value that might have been intended did harm
    gradient: tuple[int, TensorSnapshot] | None = None  # in backward: an input's place and gradient


class OriginClassifier:
    """Decides for each non-finite tensor whether it is a fault, is intended, or was only passed on.

    The feature hands it calls in the order in which they ran. All models of a tap share one, since values
    pass from one model to the next.
    """

    def __init__(
        self,
        report: Callable[[Fault], None],
        *,
        keep: Callable[[list[TensorSnapshot]], bool],
        loss_scaling: bool | None,
        ignore: Selector | None,
    ) -> None:
        self._on_fault = report
        self._keep = keep
        self._ignore = ignore
        self._loss_scaling = loss_scaling
        self._causes: weakref.WeakKeyDictionary[torch.UntypedStorage, Cause] = weakref.WeakKeyDictionary()
        self.arguments: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        # Memory from torch.empty that looks finite, until something writes to it.
        self._unwritten: weakref.WeakKeyDictionary[torch.UntypedStorage, Cause] = weakref.WeakKeyDictionary()
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._last_search_step = -1  # when loss scalers were last looked for
        self._last_excused_step = -1  # when a loss scaler or `ignore` last excused a fault
        # In a step that has had a settled value, one of unknown origin may come from it and is not reported.
        self._last_settled_step = -1

    def _report(self, fault: Fault) -> None:
        if fault.reached is None and self._ignores(fault.call):
            self._last_excused_step = fault.call.tap.current_step
        else:
            self._last_excused_step = -1
            self._on_fault(fault)

    def _ignores(self, call: Operation) -> bool:
        return self._ignore is not None and self._ignore.matches(call.address, call.visit)

    def forward(self, call: Operation) -> None:
        bad = [snapshot for snapshot in call.outputs if not snapshot.is_finite]
        cause, fault = None, None
        if bad:
            cause, fault = self._explain(call, max(bad, key=lambda snapshot: snapshot.has_nan))
            if fault is not None and self._ignores(call):
                cause, fault = Cause("ignored", call), None
            if fault is None and cause is not SETTLED and operators.is_loss(call, bad[0]):
                cause, fault = SETTLED, _fault_at_origin(cause, "loss")
        elif call.like in operators.ALLOCATORS:
            cause = Cause("uninitialized", call)
        elif call.is_watched and self._causes:
            # An infinity that a finite result hides can still spoil the backward.
            known = ((snapshot, self._known(snapshot)) for snapshot in call.operands)
            cause = _first(
                [found for snapshot, found in known if found is not None and not snapshot.is_finite]
            )
        if cause is not None or call.in_place:
            self._remember(call, cause)
        if cause is SETTLED:
            self._last_settled_step = call.tap.current_step
        if call.is_watched:
            call.cause = cause
        try:
            if fault is not None and not call.recomputing:
                call.names = self._names(call)
                self._report(fault)
        finally:
            if call.is_watched or (cause is not None and cause.birth is call):
                call.release(keep=self._keep(call.inputs))

    def _remember(self, call: Operation, cause: Cause | None) -> None:
        # Should an excused fault get into the weights after all, they must be named.
        lasts = not (call.in_place and cause is SETTLED and self._last_excused_step == call.tap.current_step)
        for snapshot in call.outputs:
            if snapshot.storage is None:
                continue
            if call.in_place:
                self._unwritten.pop(snapshot.storage, None)
            if snapshot.is_finite:
                if cause is not None and call.like in operators.ALLOCATORS:
                    self._unwritten[snapshot.storage] = cause
                if (
                    call.in_place
                    and snapshot.tensor is not None
                    and snapshot.tensor.nbytes >= snapshot.storage.nbytes()
                ):
                    self._causes.pop(snapshot.storage, None)
            elif cause is not None and lasts and (call.in_place or not _is_view(call, snapshot)):
                self._causes[snapshot.storage] = cause

    def _known(self, snapshot: TensorSnapshot) -> Cause | None:
        return None if snapshot.storage is None else self._causes.get(snapshot.storage)

    def _explain(self, call: Operation, output: TensorSnapshot) -> tuple[Cause, Fault | None]:
        if any(self._known(snapshot) is SETTLED and not snapshot.is_finite for snapshot in call.operands):
            return SETTLED, None
        for snapshot in call.operands:
            if snapshot.is_lost and (
                self._known(snapshot) or self._last_settled_step == call.tap.current_step
            ):
                return self._known(snapshot) or SETTLED, None
        causes = {
            snapshot: self._cause_of(call, snapshot) for snapshot in call.operands if not snapshot.is_finite
        }
        inherited = _first(list(causes.values()))
        if inherited is SETTLED:
            return SETTLED, None
        for snapshot, cause in causes.items():
            if cause.reason in ("input", "weight") and _computes_with(call, snapshot, cause):
                return SETTLED, Fault(cause.reason, call, cause.name, cause.earlier)
        if call.like in operators.ALLOCATORS:
            return Cause("uninitialized", call), None
        for snapshot in call.operands if call.like in operators.CASTS else ():
            if (
                snapshot.storage is not None and snapshot.storage in self._unwritten
            ):  # a model is cast, and then loaded
                return self._unwritten[snapshot.storage], None
        if inherited is not None and inherited.reason == "uninitialized":
            return inherited, None
        if output.has_nan:
            carrier = _first([cause for snapshot, cause in causes.items() if snapshot.has_nan])
            if carrier is not None and not operators.has_new_nan(call, output):
                return carrier, None
            if operators.is_literal(call, output):
                return Cause("constant", call), None
            origin = _first([cause for snapshot, cause in causes.items() if not snapshot.has_nan])
            if origin is not None and operators.fails_without_its_mask(call):
                origin = None
            return SETTLED, Fault("nan", call, origin=origin)
        if operators.is_literal(call, output):
            if inherited is not None and (
                inherited.reason == "mask" or not operators.discards_the_rest(call)
            ):
                return inherited, None
            return Cause("mask" if output.only_minus_inf else "constant", call), None
        how = operators.new_infinity(call, output)
        if how == "overflow":
            return SETTLED, Fault("overflow", call)
        return _first([*causes.values(), *([Cause(how, call)] if how else [])]) or SETTLED, None

    def _cause_of(self, call: Operation, snapshot: TensorSnapshot) -> Cause:
        known = self._known(snapshot)
        if known is not None and known.reason in ("input", "weight") and known.name is not None:
            return known
        if (name := snapshot.name or self._weights(call).get(id(snapshot.storage))) is not None:
            reason: Literal["input", "weight"] = "weight"
        else:
            reason, name = "input", self._argument(call, snapshot)
            if known is not None and (name is None or known.reason not in ("constant", "input")):
                return known
            if name is None and self._last_settled_step == call.tap.current_step:
                return SETTLED
            # Among many ranks, a reduction brings the others' gradients, and with them their scaler's probes.
            if name is None and (name := self._gradient_name(snapshot)) and self._is_scaling(call):
                return SETTLED
        if snapshot.is_pure_mask:
            return known or Cause("mask", call, name)
        return Cause(reason, call, name, known)

    def _argument(self, call: Operation, snapshot: TensorSnapshot) -> str | None:
        return (
            None if snapshot.storage is None or call.tap.is_outside else self.arguments.get(snapshot.storage)
        )

    def _gradient_name(self, snapshot: TensorSnapshot) -> str | None:
        for model in self.models:
            for name, weight in model.named_parameters():
                dense = readable(weight.grad) if weight.is_leaf and weight.grad is not None else None
                if dense is not None and dense.untyped_storage() is snapshot.storage:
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
            snapshot.name or weights.get(id(snapshot.storage)) or self._argument(call, snapshot)
            for snapshot in call.inputs
        )
        return {place: name for place, name in enumerate(names) if name is not None}

    def returned(self, tap: FeatureTap, name: str, output: TensorSnapshot) -> None:
        """A model has returned `output`. Masked logits are a proper result."""
        cause = self._known(output)
        if cause is SETTLED or output.is_finite:
            return
        if cause is None:
            call = _placeholder(tap, "", "output", [output])
            is_given = self._argument(call, output) or id(output.storage) in self._weights(call)
            if not (is_given or output.only_minus_inf or self._last_settled_step == tap.current_step):
                self._remember(call, SETTLED)
                self._last_settled_step = tap.current_step
                self._report(Fault("output", call, name))
            return
        if cause.reason in ("mask", "input", "weight") and output.only_minus_inf:
            return
        assert output.storage is not None and cause.birth is not None
        self._causes[output.storage] = SETTLED
        self._last_settled_step = cause.birth.tap.current_step
        self._report(_fault_at_origin(cause, "output"))

    def differentiated(self, call: Operation, gradient: TensorSnapshot) -> None:
        """A scalar result has got its gradient. Unless that is zero, the loss depends on the result."""
        cause = call.cause
        if cause is None or cause is SETTLED or all(snapshot.is_finite for snapshot in call.outputs):
            return
        if gradient.range != (0, 0) and self._last_settled_step != call.tap.current_step:
            self._last_settled_step = call.tap.current_step
            self._report(_fault_at_origin(cause, "loss"))

    def backward(self, call: Operation, place: int, gradient: TensorSnapshot) -> None:
        """`gradient` is the call's share of the gradient of one of its inputs."""
        if gradient.is_finite:
            return
        was_settled, self._last_settled_step = (
            self._last_settled_step == call.tap.current_step,
            call.tap.current_step,
        )
        cause, at = call.cause, (place, gradient)
        if cause is SETTLED:
            return
        # A gradient may overflow beside a mask as it does anywhere else.
        may_overflow = not gradient.has_nan or _has_half(call)
        is_spared = may_overflow and operators.masks_spare_backward(call)
        cause = None if is_spared else cause
        if not all(snapshot.is_finite for snapshot in call.gradients.values()):
            if not (was_settled or self._is_scaling(call)):
                self._report(Fault("gradient", call, gradient=at))
        elif cause is not None and any(snapshot.has_nan for snapshot in (*call.operands, *call.outputs)):
            self._report(_fault_at_origin(cause, "gradient"))
        elif cause is not None or operators.is_singular(call, gradient):
            self._report(Fault("nan" if gradient.has_nan else "inf", call, origin=cause, gradient=at))
        elif not (is_spared or all(snapshot.is_finite for snapshot in call.operands)):
            bad = (snapshot for snapshot in call.operands if not snapshot.is_finite)
            names = (snapshot.name or self._weights(call).get(id(snapshot.memory)) for snapshot in bad)
            name = next(filter(None, names), None)
            if name or not was_settled:
                self._report(Fault("weight" if name else "input", call, name, gradient=at))
        elif not may_overflow or not self._is_scaling(call):
            self._report(Fault("nan" if gradient.has_nan else "overflow", call, gradient=at))

    def function(
        self,
        tap: FeatureTap,
        function: FunctionCall,
        given: list[TensorSnapshot],
        place: int,
        made: TensorSnapshot,
    ) -> None:
        """The backward of an ``autograd.Function`` has `made` the gradient of an input from those `given`."""
        if made.is_finite or self._last_settled_step == tap.current_step:
            return
        if all(snapshot.is_finite for snapshot in given):
            self._last_settled_step = tap.current_step
            call = _placeholder(tap, function.module, function.name, [])
            call.source, call.like, call.gradients = (
                function.source,
                operators.FUNCTION,
                dict(enumerate(given)),
            )
            if not self._is_scaling(call):
                self._report(Fault("nan" if made.has_nan else "inf", call, gradient=(place, made)))

    def accumulated(self, tap: FeatureTap, name: str, gradient: TensorSnapshot) -> None:
        """A backward has left `gradient` in a parameter. Untapped code may have made it non-finite."""
        if gradient.is_finite or self._last_settled_step == tap.current_step:
            return
        self._last_settled_step = tap.current_step
        call = _placeholder(tap, name.rpartition(".")[0], "grad", [])
        if not self._is_scaling(call):
            self._report(Fault("gradient", call, name, gradient=(0, gradient)))

    def _is_scaling(self, call: Operation) -> bool:
        """Whether a loss scaler is probing for the largest scale, and will skip this step."""
        step, answer = call.tap.current_step, self._loss_scaling
        if answer is None:
            if self._last_search_step != step and not any(scaler.is_enabled() for scaler in self._scalers):
                self._last_search_step = step
                # torch has no register of scalers. By type, as isinstance wakes up proxies and lazy modules.
                self._scalers.update(
                    found for found in gc.get_objects() if issubclass(type(found), GradScaler)
                )
            answer = any(scaler.is_enabled() and scaler.get_scale() > 1 for scaler in self._scalers)
        if answer:
            self._last_excused_step = step
        return answer


def _placeholder(tap: FeatureTap, module: str, op: str, outputs: list[TensorSnapshot]) -> Operation:
    """A call that stands for a place where no operator runs, such as the model's output."""
    address = f"{module}/{op}/0"
    nothing = CapturedCall(lambda: None, (), {}, address)
    return Operation(tap, address, op, op, 0, None, nothing, [], [], [], outputs, False, False)


def _has_half(call: Operation) -> bool:
    """Whether a scaled gradient can overflow inside the call, and come out as NaN."""
    return any(snapshot.dtype is torch.float16 for snapshot in (*call.inputs, *call.outputs))


def _first(causes: list[Cause]) -> Cause | None:
    return min(causes, key=lambda cause: _ORDER.index(cause.reason), default=None)


def _is_view(call: Operation, output: TensorSnapshot) -> bool:
    return any(snapshot.storage is output.storage for snapshot in call.inputs)


def _computes_with(call: Operation, snapshot: TensorSnapshot, cause: Cause) -> bool:
    """Whether the call computes with a non-finite input or weight, and does not just move or mask with it."""
    if call.like in operators.MOVES or (call.tap.is_outside and cause.name is None):
        return False
    is_parameter = cause.reason == "weight" and cause.name in dict(call.tap.model.named_parameters())
    return (is_parameter and call.like not in operators.SOFTMAXES) or not (
        snapshot.only_minus_inf and call.like in operators.MASK_USES
    )


def _fault_at_origin(cause: Cause, reached: Reached) -> Fault:
    """The fault for a value that might have been intended but did harm, at the call that made it."""
    assert cause.birth is not None
    if cause.reason in ("input", "weight", "uninitialized"):
        return Fault(cause.reason, cause.birth, cause.name, cause.earlier, reached)
    kind: Kind = "nan" if any(snapshot.has_nan for snapshot in cause.birth.outputs) else "inf"
    if cause.reason == "ignored" and kind == "inf":
        kind = "overflow"
    return Fault(kind, cause.birth, cause.name, cause, reached)
