"""The check ``spike``. `spike_cause` says what moved first."""

import itertools
import statistics
from collections import deque

import attrs
import torch

from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import readable, sample
from optap_plugins.doctor.spike_cause import Jump, PastStep, explain
from optap_plugins.features.training.steps import OptimizerStep
from optap_plugins.wording import figure

_WINDOW = 20  # steps that tell what is usual
_LEAST = 5  # of them, before anything is judged
_LAG = 3  # the latest steps are left out, so that a rise over a few steps does not become what is usual
_PAUSE = 100  # steps after a finding in which a further jump counts as the same
_MOST_OPTIMIZERS = 16
_MOST = 3  # findings


@attrs.define
class _History:
    """The latest steps of one optimizer."""

    losses: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    norms: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    rates: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    first_loss: float | None = None
    highest_norm: float = 0.0
    rows: int = 0
    calm: PastStep | None = None
    """The latest step whose loss and gradient norm were no higher than those before it."""

    def loss_jump(self, loss: float, *, is_adversarial: bool) -> float | None:
        """The usual loss, if `loss` is far above it."""
        earlier = list(self.losses)[:-_LAG]
        if len(earlier) < _LEAST or loss <= max(earlier[-_LEAST:]):
            return None
        usual = statistics.median(earlier)
        jump, scale = loss - usual, max(abs(self.first_loss or 0), abs(usual))
        if jump <= 0.02 * scale:
            return None
        # The noise: how far the loss gets above its median or, where it falls smoothly, moves in a step.
        noise = max(earlier) - usual
        if earlier[-1] < earlier[0]:
            noise = min(noise, max(abs(b - a) for a, b in itertools.pairwise(earlier)))
        noise *= _WINDOW / len(earlier)  # a few steps show less of it
        # Near zero, one hard sample makes a loss many times the usual one. So the start sets the scale.
        if is_adversarial:
            return usual if jump > 10 * noise and jump > 5 * scale else None
        is_large = jump > 6 * noise and jump > 0.5 * scale
        return usual if is_large or (jump > 100 * noise and jump > 10 * abs(usual)) else None

    def norm_jump(self, norm: float) -> float | None:
        """The usual gradient norm, if `norm` is far above it, and above any so far."""
        if len(self.norms) < _LEAST + _LAG or norm <= 3 * self.highest_norm:
            return None
        earlier = list(self.norms)[:-_LAG]
        return statistics.median(earlier) if norm > 10 * max(earlier) > 0 else None


class Spike:
    """Finds a jump of the loss or of the gradient norm, and what moved first."""

    needs = f"{_LEAST + _LAG + 1} steps of an optimizer"

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        self._weights: dict[str, torch.Tensor] = {}  # samples, from the latest calm inspected step
        self._quiet_until = self._found = 0

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if not context.owns(step):
            return
        history = self._histories.get(step.number) or self._histories.setdefault(step.number, _History())
        if len(self._histories) > _MOST_OPTIMIZERS:  # a script may make a new one again and again
            self._histories = {step.number: history}
        loss, norm, tape = step.loss, step.grad_norm, context.tape
        # The last batch of an epoch may have a few rows, and is then far noisier than the others.
        rows = tape.rows or 0
        if 2 * rows < history.rows:
            history.rows -= history.rows // 8 + 1  # unless the batches stay small
            return
        history.rows = rows
        if len(history.norms) >= _LEAST + _LAG:
            context.note_checked()
        if context.age >= self._quiet_until and self._found < _MOST:
            self._judge(context, step, history)
        is_calm = not history.norms or norm <= 2 * max(history.norms)
        if loss is not None:
            is_calm = is_calm and (not history.losses or loss <= max(history.losses))
            history.losses.append(loss)
            history.first_loss = loss if history.first_loss is None else history.first_loss
        if len(history.norms) >= _LAG:
            history.highest_norm = max(history.highest_norm, history.norms[-_LAG])
        history.norms.append(norm)
        if isinstance(step.lr, float):
            history.rates.append(step.lr)
        if is_calm:
            history.calm = PastStep.of(tape, step)
            if context.is_inspected:
                found = (
                    (name, readable(one)) for name, one in context.parameters.items() if one.requires_grad
                )
                self._weights = {name: sample(values, 256) for name, values in found if values is not None}

    def _judge(self, context: CheckContext, step: OptimizerStep, history: _History) -> None:
        loss, is_adversarial = step.loss, context.has_several_losses
        if loss is not None and (usual := history.loss_jump(loss, is_adversarial=is_adversarial)) is not None:
            jump = Jump("loss", usual, loss)
        elif (usual := history.norm_jump(step.grad_norm)) is not None:
            jump = Jump("gradient norm", usual, step.grad_norm)
        else:
            return
        self._quiet_until = context.age + _PAUSE
        if context.has_reported("stale_gradients", "growth", "recompute_differs"):
            return  # it follows from that
        self._found += 1
        context.inspect_within(1)
        cause = explain(context, jump, step, history.calm, list(history.rates), self._weights)
        context.report(
            f"The {jump.what} jumps from about {figure(jump.usual)} to {figure(jump.value)} at step "
            f"{context.step}. {cause.sentence}",
            advice=cause.advice,
            title=f"Spike at step {context.step}",
            details={"signal": jump.what, "usual": jump.usual, "value": jump.value, **cause.details},
            **cause.place,
        )

    def finish(self, context: CheckContext) -> None:
        self._histories.clear()
