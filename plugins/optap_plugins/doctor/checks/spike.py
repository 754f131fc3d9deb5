"""The check ``spike``. `spike_cause` finds the cause."""

import copy
import itertools
import math
import statistics
from collections import deque
from typing import Any

import attrs
import torch

from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.samples import readable, sample
from optap_plugins.doctor.spike_cause import Jump, PastStep, explain
from optap_plugins.doctor.tape import Tape
from optap_plugins.doctor.verdict import SPIKE_PAUSE
from optap_plugins.features.training.steps import OptimizerStep
from optap_plugins.wording import figure

_WINDOW = 20  # steps that tell what is usual
_LEAST = 5  # of them, before anything is judged
_LAG = 3  # the latest steps are left out, so that a rise over a few steps does not become what is usual
_MOST_OPTIMIZERS = 16
_MOST = 3  # findings
_SERIES = ("losses", "norms", "rates", "sizes", "lines", "backward_lines", "all_backward_lines")


@attrs.define
class _History:
    """The latest steps of one optimizer."""

    losses: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    norms: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    rates: deque[float] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    sizes: deque[int] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    """The number of elements in each step's first input. The step that is being judged is the last."""
    first_loss: float | None = None
    highest_norm: float = 0.0
    highest_rise: float = 0.0
    """Of the loss from one step to the next, in the whole run. Rare hard samples escape a window."""
    rows: int = 0
    backwards: int = 0
    """How many its first step had."""
    weight: int | None = None
    """The id of the optimizer's first parameter."""
    lines: set[str | None] = attrs.Factory(set)
    """Those that have computed the loss on the inspected steps."""
    backward_lines: deque[str | None] = attrs.Factory(lambda: deque(maxlen=_WINDOW + _LAG))
    """The line of each step's last ``backward()``."""
    all_backward_lines: set[str | None] = attrs.Factory(set)
    other_losses: int = 0
    """Steps in a row that have jumped because other lines computed the loss."""
    calm: PastStep | None = None
    """The latest step whose loss and gradient norm were no higher than those before it."""

    def excess(self, step: OptimizerStep) -> float:
        """By what the loss and the gradient of `step` may be larger, as sums of more micro-batches."""
        self.backwards = self.backwards or len(step.backwards)
        return max(len(step.backwards) / (self.backwards or 1), 1.0)

    def is_rare(self, line: str | None) -> bool:
        """Whether this ``backward()`` is of a loss that comes now and then, such as a lazy penalty."""
        return self.backward_lines.count(line) < min(_LEAST, len(self.backward_lines) / 4)

    def loss_jump(self, loss: float, *, is_noisy: bool) -> float | None:
        """The usual loss, if `loss` is far above it. With `is_noisy`, it must be farther."""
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
        if is_noisy:
            return usual if jump > 10 * noise and jump > 5 * scale else None
        # A loss with noise as large as itself has heavy tails, and tops its record several times over.
        widest = max(noise, self.highest_rise)
        tail = 8 * widest * (widest / scale if widest < scale else 1)
        is_large = jump > max(6 * noise, 0.5 * scale, 2 * self.highest_rise, tail)
        # A loss that is a sum grows with the batch.
        growth = max(self.sizes[-1] / (statistics.median(self.sizes) or 1), 1)
        # A language model's loss falls to a fraction of its start, and is steady there.
        is_clear = jump > max(10 * noise, 0.1 * scale, 5 * self.highest_rise, (1.5 * growth - 1) * abs(usual))
        return usual if is_large or is_clear or (jump > 100 * noise and jump > 10 * abs(usual)) else None

    def norm_jump(self, norm: float) -> float | None:
        """The usual gradient norm, if `norm` is far above it, and above any so far."""
        if len(self.norms) < _LEAST + _LAG or norm <= 3 * self.highest_norm:
            return None
        earlier = list(self.norms)[:-_LAG]
        return statistics.median(earlier) if norm > 10 * max(earlier) > 0 else None


def _unclipped(step: OptimizerStep, tape: Tape, earlier: dict[int, float]) -> float:
    """What the gradient norm was before clipping, which may have had only some of the weights."""
    norm = step.grad_norm
    if earlier:
        pairs = zip(map(id, step.parameters), step.norms, strict=True)
        if math.isfinite(whole := math.hypot(*(max(earlier.get(one, now), now) for one, now in pairs))):
            return whole  # it is from before any ``clip_grad_norm_`` too
    for before, limit in tape.clipped:
        if limit < (value := before.item()) < math.inf:
            norm = math.hypot(norm, math.sqrt((value - limit) * (value + limit)))
    return norm


class Spike:
    """Finds a jump of the loss or of the gradient norm, and its cause."""

    needs = f"{_LEAST + _LAG + 1} steps of an optimizer"

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        self._weights: dict[str, torch.Tensor] = {}  # samples, from the latest calm inspected step
        self._quiet_until = self._found = self._earlier_step = 0
        # By parameter id, the norms before clipping. A later optimizer of the same step needs them too.
        self._earlier: dict[int, float] = {}
        # A jump on a step whose loss had new lines is held back: if they come again, it is another loss.
        self._new_lines: set[str | None] = set()
        self._held_back: dict[str, Any] | None = None

    def _new_history(self, step: OptimizerStep) -> _History:
        """An optimizer that takes another's place goes on with its history, unless it has another loss."""
        weight = id(step.parameters[0]) if step.parameters else None
        history = next((one for one in reversed(self._histories.values()) if one.weight == weight), None)
        if history is None or step.loss is None or history.loss_jump(step.loss, is_noisy=False) is not None:
            history = _History(weight=weight)
        else:
            lists: dict[str, Any] = {name: copy.copy(getattr(history, name)) for name in _SERIES}
            history = attrs.evolve(history, **lists)
        if len(self._histories) >= _MOST_OPTIMIZERS:  # a script may make a new one again and again
            self._histories.clear()
        self._histories[step.number] = history
        return history

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        tape = context.tape
        if tape.earlier_norms and (latest := tape.earlier_norms[-1]).is_before_clipping:
            self._earlier = dict(zip(map(id, latest.parameters), latest.norms, strict=True))
        elif tape.entries or context.step != self._earlier_step:
            self._earlier = {}
        self._earlier_step = context.step
        if not context.owns(step):
            return
        history = self._histories.get(step.number) or self._new_history(step)
        loss, age, excess = step.loss, context.age, history.excess(step)
        loss, norm = loss and loss / excess, _unclipped(step, tape, self._earlier) / excess
        if self._held_back is not None and context.step >= self._held_back["step"] + SPIKE_PAUSE:
            self._release(context)
        # The last batch of an epoch may have a few rows, and is then far noisier than the others.
        if is_short := tape.rows is not None and 2 * tape.rows < history.rows:
            history.rows -= history.rows // 8 + 1  # unless the batches stay small
        else:
            history.rows = tape.rows or history.rows
        if len(history.norms) == _LEAST + _LAG:
            context.note_checked()
        jump, line = None, step.backwards[-1].source if step.backwards else None
        is_rare = history.is_rare(line)
        history.sizes.append(tape.inputs[0].numel() if tape.inputs else 0)
        is_known_rare = is_rare and line in history.all_backward_lines
        if age >= self._quiet_until and self._found < _MOST and not is_known_rare:
            jump = self._jump(context, loss, norm, history, is_short=is_short)
            jump = jump and Jump(jump.what, jump.usual * excess, jump.value * excess)
        if (jump is not None and not self._judge(context, step, history, jump)) or is_short:
            return
        history.other_losses = 0
        history.backward_lines.append(line)
        history.all_backward_lines.add(line)
        if is_rare:  # its size would hide the spikes of the usual loss
            return
        is_calm = not history.norms or norm <= 2 * max(history.norms)
        if loss is not None:
            is_calm = is_calm and (not history.losses or loss <= max(history.losses))
            history.losses.append(loss)
            history.first_loss = loss if history.first_loss is None else history.first_loss
        if len(history.losses) > _LAG + 1 and age >= self._quiet_until:
            rise = history.losses[-_LAG - 1] - history.losses[-_LAG - 2]
            history.highest_rise = max(history.highest_rise, rise)
        if len(history.norms) >= _LAG:
            history.highest_norm = max(history.highest_norm, history.norms[-_LAG])
        history.norms.append(norm)
        if isinstance(step.lr, float):
            history.rates.append(step.lr)
        if is_calm:
            history.calm = PastStep.of(tape, step)
        if is_calm and context.is_inspected:
            history.lines |= tape.loss_lines()
            found = ((name, readable(one)) for name, one in context.parameters.items() if one.requires_grad)
            self._weights = {name: sample(values, 256) for name, values in found if values is not None}

    def _jump(
        self, context: CheckContext, loss: float | None, norm: float, history: _History, *, is_short: bool
    ) -> Jump | None:
        if loss is not None and (usual := history.loss_jump(loss, is_noisy=False)) is not None:
            # In a GAN the loss moves with the other model, and in Q-learning with the one that makes targets.
            is_noisy = is_short or context.has_several_losses or context.tape.has_target_network()
            if not is_noisy or history.loss_jump(loss, is_noisy=True) is not None:
                return Jump("loss", usual, loss)
        if not is_short and (usual := history.norm_jump(norm)) is not None:
            return Jump("gradient norm", usual, norm)
        return None

    def _judge(self, context: CheckContext, step: OptimizerStep, history: _History, jump: Jump) -> bool:
        """Report `jump`, now or later. False if the step has another loss than those in `history`."""
        known = history.lines | (history.calm.tape.loss_lines() if history.calm else set())
        new_lines = context.tape.loss_lines() - known if known else set()
        history.other_losses += bool(new_lines)
        if new_lines & self._new_lines:
            self._held_back = None
            if history.other_losses >= 2:  # a term has been switched on for good
                self._histories[step.number] = _History(weight=history.weight)
            return False
        self._release(context)
        self._new_lines |= new_lines
        if not new_lines:
            self._quiet_until = context.age + SPIKE_PAUSE
        if context.has_reported("stale_gradients", "growth", "recompute_differs"):
            return not new_lines  # it follows from that
        context.inspect_within(1)
        cause = explain(context, jump, step, history.calm, list(history.rates), self._weights)
        is_clipped = jump.what != "loss" and (context.tape.is_clipped or self._earlier)
        what = f"{jump.what} before clipping" if is_clipped else jump.what
        self._held_back = {
            "message": f"The {what} jumps from about {figure(jump.usual)} to {figure(jump.value)} at "
            f"step {context.step}. {cause.sentence}",
            "advice": cause.advice,
            "title": f"Spike at step {context.step}",
            "step": context.step,
            "details": {"signal": jump.what, "usual": jump.usual, "value": jump.value, **cause.details},
            **cause.place,
        }
        if not new_lines:
            self._release(context)
        return not new_lines

    def _release(self, context: CheckContext) -> None:
        if (fields := self._held_back) is not None:
            self._held_back = None
            self._found += 1
            context.report(**fields)

    def finish(self, context: CheckContext) -> None:
        self._release(context)
        self._histories.clear()
