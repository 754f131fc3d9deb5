"""The check ``lost_updates``."""

import re
import statistics
from typing import Any

import attrs
import torch
from torch import nn

from optap.tracing import Call
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import read, readable, sample, some_of
from optap_plugins.features.nonfinite.optimizers import vanishing_eps
from optap_plugins.features.training.steps import OptimizerStep
from optap_plugins.wording import count

_STEPS = 18  # after which a weight should have moved
_STUCK = 0.5  # the share of a parameter's elements that makes a finding
_STUCK_IN_FLOAT32 = 0.9  # of the whole model: there, single parameters with gradients of mere noise are stuck
_NOISE = 1e-3  # a gradient this much smaller than is usual in the model may be rounding noise
_FLOOR = 8 * 2.0**-24  # eight times float16's smallest number: gradients of this size keep three bits
_GEMMS = re.compile(r"linear|addmm|matmul|b?mm|conv.*")
_KEEPS_REMAINDER = re.compile("kahan|compensation|master|error|remainder")  # among the keys of a state


@attrs.define
class _Movement:
    """A sample of one parameter's elements, followed over the inspected steps."""

    first: torch.Tensor
    has_moved: torch.Tensor
    had_gradient: torch.Tensor
    gradient: torch.Tensor  # the root mean square of the latest


class LostUpdates:
    """Finds updates that the weight's dtype rounds away, gradients that underflow, and an optimizer's eps or
    state that its dtype cannot hold.
    """

    needs = "three steps of an optimizer at a learning rate that has stopped rising"

    def __init__(self) -> None:
        self._movements: dict[str, _Movement] = {}
        # The figures of the parameters that move well, and are followed no further.
        self._moving: dict[tuple[str, torch.dtype], list[float]] = {}
        self._rates: dict[int, float] = {}  # the latest, by optimizer
        self._highest_rate = 0.0
        self._steady_steps = 0  # with a learning rate above zero that did not rise
        self._source: str | None = None
        self._gradients: dict[tuple[str, str | None], torch.Tensor] = {}  # of float16 results, backward order
        self._underflows = 0
        self._is_done = False

    def _report(self, context: CheckContext, message: str, advice: str, **place: Any) -> None:
        self._is_done, self._movements = True, {}
        context.report(message, level="fault", advice=advice, **{"source": self._source, **place})

    def on_operator(self, context: CheckContext, call: Call, output: Any) -> None:
        is_half = isinstance(output, torch.Tensor) and output.dtype is torch.float16 and output.requires_grad
        if is_half and not self._is_done and _GEMMS.fullmatch(call.op) and not context.ignores(call.address):
            place = call.address, call.source

            def note(gradient: torch.Tensor) -> None:
                if (values := readable(gradient)) is not None:
                    size = torch.linalg.vector_norm(values, dtype=torch.float32)
                    self._gradients[place] = size / values.count_nonzero().clamp(min=1).sqrt()

            output.register_hook(note)

    def _judge_gradients(self, context: CheckContext, step: OptimizerStep) -> None:
        sizes, self._gradients = read(self._gradients), {}
        # All zeros can be right, as behind a weight that starts at zero, but not straight from the loss.
        low = [place for place, size in sizes.items() if 0 < size < _FLOOR]
        if sizes and not any(sizes.values()) and step.loss:
            low = list(sizes)
        self._underflows = self._underflows + 1 if low else 0
        if self._underflows >= 2:
            has_scaler = any(one.scale is not None for one in step.backwards)
            self._report(
                context,
                f"The gradients underflow float16 at {count(len(low), 'operator')}, first at {low[0][0]}: "
                f"they are about {sizes[low[0]]:.1e} there, and float16 ends at 6e-08.",
                "Raise the loss scale, or use bfloat16."
                if has_scaler
                else "Scale the loss with torch.amp.GradScaler, or use bfloat16.",
                address=low[0][0],
                source=low[0][1],
            )

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if self._is_done:
            return context.skip_until_inspected()
        if self._gradients and context.owns(step):
            self._judge_gradients(context, step)
        # A rate that is a tensor on a device is read only on inspected steps.
        if step.lr is not None and (context.is_inspected or isinstance(step.lr, float)):
            lr, earlier = float(step.lr), self._rates.get(step.number)
            self._steady_steps += earlier is not None and 0 < lr <= earlier
            self._rates[step.number], self._highest_rate = lr, max(lr, self._highest_rate)
        if self._steady_steps >= _STEPS // 2 and not self._movements:
            context.skip_until_inspected()  # the rates matter only to the weights that are followed
        if not context.is_inspected or self._is_done:
            return
        for _, parameter, name in _stepped(context, step):
            if (name, parameter.dtype) in self._moving:
                continue
            values, gradient = readable(parameter), readable(parameter.grad)
            if values is not None and gradient is not None and gradient.shape == values.shape:
                self._source, gradient = step.source, sample(gradient).float()
                if name not in self._movements or self._movements[name].first.dtype != values.dtype:
                    nothing = torch.zeros_like(gradient, dtype=torch.bool)
                    self._movements[name] = _Movement(sample(values), nothing, nothing.clone(), gradient)
                self._movements[name].had_gradient |= gradient != 0
                self._movements[name].gradient = gradient.square().mean().sqrt()

    def after_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if not context.is_inspected or self._is_done:
            return context.skip_until_inspected()
        self._judge_state(context, step)
        for _, parameter, name in _stepped(context, step) if self._movements else ():
            if any(map(_KEEPS_REMAINDER.search, map(str, step.optimizer.state.get(parameter, ())))):
                self._movements.pop(name, None)  # small updates add up elsewhere, and arrive in the end
        self._note_movement(context)
        for name, figures in self._figures().items():
            if figures[0] < _STUCK / 2 * figures[1]:
                self._moving[name, self._movements.pop(name).first.dtype] = figures
        # Another library's optimizer may round at random, and then needs the whole run to move a weight.
        if context.age >= _STEPS and type(step.optimizer).__module__.startswith("torch."):
            self._judge_weights(context, _STEPS // 2)

    def finish(self, context: CheckContext) -> None:
        if not self._is_done:
            self._note_movement(context)
            self._judge_weights(context, 2)

    def _note_movement(self, context: CheckContext) -> None:
        for name, movement in list(self._movements.items()):
            values = readable(context.parameters.get(name))
            now = None if values is None else sample(values).to(movement.first.device)
            if now is not None and now.shape == movement.first.shape:
                movement.has_moved |= now != movement.first
            else:
                del self._movements[name]

    def _figures(self) -> dict[str, list[float]]:
        """For each sample: the elements that are stuck, those that have had a gradient, and its size."""
        return read(
            {
                name: torch.stack([(m.had_gradient & ~m.has_moved).sum(), m.had_gradient.sum(), m.gradient])
                for name, m in self._movements.items()
            }
        )

    def _judge_weights(self, context: CheckContext, steady_steps: int) -> None:
        if self._steady_steps < steady_steps or not (self._movements or self._moving):
            return
        context.note_checked()
        if not self._movements:
            return
        figures = {name: kept for (name, _), kept in self._moving.items()} | self._figures()
        usual = statistics.median(size for _, _, size in figures.values())
        counts = {name: (stuck, of) for name, (stuck, of, size) in figures.items() if size > _NOISE * usual}
        shares = {
            name: stuck / of for name, (stuck, of) in counts.items() if of >= 4 and name in self._movements
        }
        narrow = [name for name in shares if self._movements[name].first.itemsize < 4]
        is_all_stuck = sum(n for n, _ in counts.values()) > _STUCK_IN_FLOAT32 * sum(
            n for _, n in counts.values()
        )
        names = [name for name in (shares if is_all_stuck else narrow) if shares[name] >= _STUCK]
        if not names:
            return
        names.sort(key=lambda name: -shares[name])
        worst, first = names[0], self._movements[names[0]].first
        dtype, size = dtype_name(first.dtype), first.abs().float().median().item()
        spacing = size * torch.finfo(first.dtype).eps
        message = (
            f"{shares[worst]:.0%} of the elements of {worst} get gradients and have never moved: {dtype} "
            f"rounds their updates away. Its numbers near {size:.2g} are about {spacing:.1g} "
            f"apart, and the learning rate is at most {self._highest_rate:.2g}."
        )
        if len(names) > 1:
            message += f" The same holds for most of {some_of(names[1:])}."
        advice = "Keep the weights in float32 and use autocast, or use an optimizer with master weights."
        advice = advice if first.itemsize < 4 else "Raise the learning rate, or the scale of the loss."
        details = {"parameters": names, "share": shares[worst]}
        self._report(context, message, advice, parameter=worst, details=details)

    def _judge_state(self, context: CheckContext, step: OptimizerStep) -> None:
        optimizer, shares = type(step.optimizer).__name__, {}
        for group, parameter, name in _stepped(context, step):
            state = step.optimizer.state.get(parameter, {})
            key = next(filter(state.__contains__, ("exp_avg_sq", "square_avg", "sum")), None)
            if getattr(state.get(key), "dtype", None) is not torch.float16:
                continue
            if (squares := readable(state[key])) is None or (gradient := readable(parameter.grad)) is None:
                continue
            # A fused step adds eps in float32.
            if not group.get("fused") and (fault := vanishing_eps(group, squares.dtype)):
                message = f"{optimizer} keeps its state in float16, and its {fault.reason}. That makes NaNs."
                details: dict[str, Any] = {"optimizer": optimizer, "option": "eps"}
                return self._report(context, message, fault.advice, parameter=name, details=details)
            if squares.shape == gradient.shape:
                squares, has_gradient = sample(squares), sample(gradient) != 0
                lost = ((squares == 0) | squares.isinf()) & has_gradient
                shares[name, key] = lost.sum() / has_gradient.sum().clamp(min=4)
        found = {place: share for place, share in read(shares).items() if share >= _STUCK}
        if found and context.age >= 2:
            name, key = worst = max(found, key=found.__getitem__)
            message = (
                f"{optimizer}'s {key} cannot hold the squares of the gradients in float16: "
                f"for {found[worst]:.0%} "
                f"of the elements of {name} it is zero or infinite, so their steps have the wrong size."
            )
            advice = "Keep the weights, and so the optimizer's state, in float32, and use autocast."
            details = {"optimizer": optimizer, "parameters": [name for name, _ in found]}
            self._report(context, message, advice, parameter=name, details=details)


def _stepped(context: CheckContext, step: OptimizerStep) -> list[tuple[dict[str, Any], nn.Parameter, str]]:
    """The model's parameters that the step should change, each with its group and its name."""
    groups = [group for group in step.optimizer.param_groups if group.get("lr") is None or group["lr"] > 0]
    found = ((group, one, context.name_of(one)) for group in groups for one in group["params"])
    return [(group, one, name) for group, one, name in found if name is not None and one.grad is not None]
