"""When a step of the script ends."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Literal, TypeAlias

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from optap_plugins.cli.autotap import heap
from optap_plugins.cli.autotap.roster import Model

StepOn: TypeAlias = Literal["auto", "optimizer", "backward", "forward"]

_LOOKS = 6  # a script may make a new optimizer on every step


def _weights(optimizer: Optimizer) -> set[int]:
    # A wrapper's groups are a property, which may fail before it is set up.
    return {id(weight) for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]}


class Clock:
    """Calls `end_step` at the right moments, given the outermost calls, backwards and optimizer steps.

    Only an optimizer's step ends a step at once. The other ends are known when the next call begins,
    which also keeps a forward and its backward together.
    """

    def __init__(self, end_step: Callable[[], None], step_on: StepOn) -> None:
        self._end_step = end_step
        self._step_on = step_on
        self._looks = 0
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._stragglers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._any_weights = False
        self._any_backward = False
        self.any_optimizer_step = False
        self._begin()

    def _begin(self) -> None:
        self._due = False
        self._called: set[int] = set()
        self._models: set[Model] = set()
        self._whole: set[Model] = set()  # the models that were called as a whole
        self._method: FrameType | None = None
        self._differentiable = False
        self._backward = False
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._busy = False  # a call or a backward has run since an optimizer last stepped
        self._scale = 0.0

    def _end(self) -> None:
        self._begin()
        self._end_step()

    def finish(self) -> None:
        """End the last step, if anything ran in it."""
        if self._called or self._stepped:
            self._end()

    @property
    def step_on(self) -> StepOn:
        if self._step_on != "auto":
            return self._step_on
        if self.any_optimizer_step or self._optimizers:
            return "optimizer"
        return "backward" if self._any_backward else "forward"

    def trains(self, model: nn.Module) -> bool:
        """Whether an optimizer holds any of the model's weights."""
        return any(not held.isdisjoint(map(id, model.parameters())) for held in self._optimizers.values())

    def look_around(self) -> None:
        if self._looks < _LOOKS:
            self._looks += 1
            for found in heap.instances(Optimizer, GradScaler, nn.Parameter):
                if isinstance(found, Optimizer):
                    self._optimizers[found] = _weights(found)
                elif isinstance(found, GradScaler):
                    self._scalers.add(found)
                else:
                    self._any_weights = True

    def on_call(self, module: nn.Module, model: Model, is_whole: bool, method: FrameType | None) -> None:
        """An outermost call of `module` begins. For a submodule, `method` is its owner's that calls it."""
        # Beside a real model, a loss or a data transform says nothing about steps.
        if model.has_weights or not self._any_weights:
            if self._due or self._is_over(module, model, method):
                self._end()
            if is_whole:
                self._whole.add(model)
            if not self._called:
                self._scale = self._read_scale()
            self._called.add(id(module))
            self._models.add(model)
            self._differentiable |= torch.is_grad_enabled()
            # Holding the frame keeps its tensors, so only where it is needed.
            self._method = method if self.step_on == "forward" else None
        self._busy = True

    def _is_over(self, module: nn.Module, model: Model, method: FrameType | None) -> bool:
        is_again = id(module) in self._called
        if self.step_on == "optimizer":
            # A GradScaler that skips a step lowers its scale, and calls no optimizer.
            return is_again and self._backward and self._read_scale() < self._scale
        if self.step_on == "backward":
            return self._backward
        if method is not None and method is self._method:
            return False
        # With gradients on, several calls may feed one backward.
        apart = not (self._differentiable or torch.is_grad_enabled())
        is_next = model in self._whole or (bool(self._models) and model not in self._models)
        return is_again or (apart and is_next)

    def _read_scale(self) -> float:
        return sum(scaler.get_scale() for scaler in self._scalers if scaler.is_enabled())

    def on_backward(self) -> None:
        if not self._any_backward and not self._optimizers:
            self.look_around()  # the optimizer may be younger than the first forward
        self._backward = self._any_backward = self._busy = True

    def on_optimizer_step(self, optimizer: Optimizer, *, can_end: bool) -> None:
        if self._step_on not in ("auto", "optimizer"):
            return
        self.any_optimizer_step = True
        if optimizer not in self._optimizers:
            self.look_around()
            self._optimizers[optimizer] = _weights(optimizer)
        was_busy, self._busy = self._busy or not self._any_backward, False
        if not (was_busy or self._stepped):
            return  # it belongs to the step that has just ended
        is_again = was_busy and optimizer in self._stepped
        self._stepped.add(optimizer)
        if is_again:
            self._stragglers.update(self._awaited())
        if not self._awaited():
            if can_end:
                self._end()
            else:
                self._due = True

    def _awaited(self) -> list[Optimizer]:
        """Those with other weights to update, as in a GAN. One that has missed a turn is not waited for."""
        others = [o for o in self._optimizers if o not in self._stepped and o not in self._stragglers]
        updated = set().union(*(self._optimizers[o] for o in self._stepped)) if others else set()
        return [o for o in others if self._optimizers[o] and updated.isdisjoint(self._optimizers[o])]
