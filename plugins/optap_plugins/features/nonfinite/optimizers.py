"""Tell which optimizer, and which of its options, makes a weight non-finite from a finite gradient."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.optim import Optimizer

from optap.features import FeatureTap
from optap.tracing import Handle, watch_optimizers
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.features.nonfinite.calls import Operation
from optap_plugins.features.nonfinite.values import readable


@attrs.frozen
class OptionAtFault:
    """An option of an optimizer, what is wrong with it, and what to do."""

    option: str
    reason: str
    advice: str


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    is_scalar = [type(one) in (int, float) or (torch.is_tensor(one) and one.numel() == 1) for one in values]
    return [float(one) for one, keep in zip(values, is_scalar, strict=True) if keep]


def vanishing_eps(group: dict[str, Any], dtype: torch.dtype) -> OptionAtFault | None:
    """The group's ``eps``, if it is above zero and `dtype` rounds it to zero."""
    eps = group.get("eps")
    if (
        type(eps) is not float
        or eps <= 0
        or not dtype.is_floating_point
        or torch.tensor(eps, dtype=dtype) > 0
    ):
        return None
    name = dtype_name(dtype)
    return OptionAtFault(
        "eps",
        f"eps={eps:g} is zero in {name}, so a gradient whose square is zero there is divided by zero",
        f"Keep the weights in float32 and use autocast, or raise eps to 1e-4, which {name} can hold.",
    )


def option_at_fault(group: dict[str, Any], dtype: torch.dtype, size: float) -> OptionAtFault | None:
    """The likely cause, given that a step has made a weight non-finite from a finite gradient of `size`."""
    for option, value in group.items():
        if option != "params" and not all(map(math.isfinite, _numbers(value))):
            advice = "Look at what sets it, such as a schedule that divides by zero."
            return OptionAtFault(option, f"its option {option} is {_numbers(value)[0]}", advice)
    if any(not 0 <= beta < 1 for beta in _numbers(group.get("betas"))):
        return OptionAtFault("betas", f"betas={tuple(group['betas'])} leave [0, 1)", "Keep both below 1.")
    if group.get("eps") == 0:
        reason = "eps=0, so an element whose gradient has always been zero gives 0 / 0"
        return OptionAtFault("eps", reason, "Give eps a value above zero, such as 1e-8.")
    if not group.get("fused") and (found := vanishing_eps(group, dtype)):
        return found
    largest, name = torch.finfo(dtype).max, dtype_name(dtype)
    if "eps" in group and size * size > largest:
        reason = f"the square of its gradient, which reaches {size:.3g}, overflows the state's {name}"
        return OptionAtFault("state", reason, "Clip the gradients, or keep the weights in a wider type.")
    for lr in _numbers(group.get("lr")):
        if any(lr * decay > 2 for decay in _numbers(group.get("weight_decay"))):
            reason = (
                f"lr * weight_decay = {lr * group['weight_decay']:.3g} makes the weights grow on each step"
            )
            return OptionAtFault("weight_decay", reason, "Lower the weight decay.")
        if lr * max(size, 1) > largest / 1e3:
            reason = f"lr={lr:g} with a gradient of about {size:.3g} takes it beyond {name}"
            return OptionAtFault("lr", reason, "Lower the learning rate, or clip the gradients.")
    return None


def blame_optimizer(
    optimizer: Optimizer, groups: list[dict[str, Any]], parameter: torch.Tensor, name: str, size: float
) -> tuple[str, str, dict[str, Any]]:
    """The message, the advice and the details of a finding. `groups` are the options that the step had."""
    who = type(optimizer).__name__
    group = next((group for group in groups if any(one is parameter for one in group["params"])), {})
    if (fault := option_at_fault(group, parameter.dtype, size)) is None:
        advice = (
            "Check the optimizer's options, the state that it has loaded, and other code that writes there."
        )
        return (
            f"{name} had a finite gradient, and is not finite after {who}'s step.",
            advice,
            {"optimizer": who},
        )
    message = f"{who}'s step makes {name} non-finite: {fault.reason}."
    return message, fault.advice, {"optimizer": who, "option": fault.option}


class OptimizerWatch:
    """Knows which optimizer is stepping, and the options of each one's last step. A tap has one."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """`flush` runs the checks that wait for a device."""
        self._flush = flush
        self._taps: list[FeatureTap] = []
        self._handle: Handle | None = None
        self._running: weakref.ref[Optimizer] | None = None
        self._groups: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = weakref.WeakKeyDictionary()

    def add(self, tap: FeatureTap) -> None:
        self._taps.append(tap)
        self._handle = self._handle or watch_optimizers(self)

    def remove(self, tap: FeatureTap) -> None:
        self._taps.remove(tap)
        if not self._taps and self._handle is not None:
            self._handle.remove()
            self._handle = None

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._running = None
        self._flush()  # what waits is not the optimizer's
        self._running = weakref.ref(optimizer)
        self._groups[optimizer] = [dict(group) for group in optimizer.param_groups]

    def after_optimizer(self, optimizer: Optimizer) -> None:
        try:
            self._flush()
        finally:
            self._running = None

    def explain(self, kind: str, call: Operation, name: str | None) -> dict[str, Any]:
        """The values that a finding in forward gains, if an optimizer has made the value."""
        if kind == "weight":
            return self._explain_weight(call, name)
        optimizer = None if self._running is None else self._running()
        if optimizer is None or not call.tap.is_outside or kind not in ("nan", "overflow", "inf"):
            return {}
        if (parameter := _parameter_of(call, optimizer)) is None:
            return {"optimizer": type(optimizer).__name__}
        if not math.isfinite(size := _gradient_size(parameter)):
            return {}
        names = (n for tap in self._taps for n, one in tap.named_parameters().items() if one is parameter)
        return self._values(optimizer, parameter, next(names, None), size)

    def _explain_weight(self, call: Operation, name: str | None) -> dict[str, Any]:
        """Where the step was not tapped, only an option that is surely wrong can be blamed."""
        parameter = dict(call.tap.model.named_parameters()).get(name or "")
        for optimizer, groups in self._groups.items() if parameter is not None else ():
            if any(one is parameter for group in groups for one in group["params"]):
                assert parameter is not None
                values = self._values(optimizer, parameter, name, 0.0)
                if "option" in values:
                    return values
        return {}

    def _values(self, optimizer: Optimizer, parameter: Any, name: str | None, size: float) -> dict[str, Any]:
        groups = self._groups[optimizer]
        message, advice, facts = blame_optimizer(optimizer, groups, parameter, name or "a parameter", size)
        return {"message": message, "advice": advice, **facts, **({"parameter": name} if name else {})}


def _gradient_size(parameter: torch.Tensor) -> float:
    gradient = None if parameter.grad is None else readable(parameter.grad)
    return 0.0 if gradient is None else float(gradient.abs().max())


def _parameter_of(call: Operation, optimizer: Optimizer) -> torch.Tensor | None:
    """The parameter that an optimizer's call has spoiled, going by its memory, its state's or its shape."""
    bad = [snapshot for snapshot in call.outputs if not snapshot.is_finite]
    held: list[torch.Tensor] = [
        parameter for group in optimizer.param_groups for parameter in group["params"]
    ]
    owners = {
        id(dense.untyped_storage()): parameter
        for parameter in held
        for tensor in (parameter, parameter.grad, *optimizer.state.get(parameter, {}).values())
        if isinstance(tensor, torch.Tensor) and (dense := readable(tensor)) is not None
    }
    # A call on lists has inputs of all parameters.
    for snapshot in (*bad, *(call.inputs if len(call.outputs) == 1 else ())):
        if id(snapshot.storage) in owners:
            return owners[id(snapshot.storage)]
    alike = [parameter for parameter in held if bad and tuple(parameter.shape) == bad[0].shape]
    return alike[0] if len(alike) == 1 else None
