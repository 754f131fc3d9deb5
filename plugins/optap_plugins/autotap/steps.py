"""Decide when a step of the script ends, from its module calls, backward passes and optimizer steps."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Literal, TypeAlias

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from optap.provisional import is_capturing_graph
from optap_plugins.autotap import heap
from optap_plugins.autotap.registry import Model

StepOn: TypeAlias = Literal["auto", "optimizer", "backward", "forward"]

_MAX_SCANS = 6  # of the heap; a limit is needed, since a script may make a new optimizer on every step


def _weights(optimizer: Optimizer) -> set[int]:
    """The ids of the tensors that `optimizer` updates."""
    # In an optimizer that wraps another, param_groups is a property, which may fail during __init__.
    return {id(weight) for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]}


class StepDetector:
    """Calls `end_step` when a step of the script ends. `ScriptObserver` makes it, and calls its ``on_*``.

    Only an optimizer's step ends a step at once. Any other end is noticed when the next module call begins,
    which keeps a forward and its backward in one step.
    """

    def __init__(self, end_step: Callable[[], None], step_on: StepOn) -> None:
        self._end_step = end_step
        self._step_on = step_on
        self._scans = 0
        # Each optimizer, with the ids of its weights.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        # The optimizers that have once not stepped while another stepped twice.
        self._irregular: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have ever stepped
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._any_weights = False  # the script has made a parameter
        self._any_backward = False
        self.any_optimizer_step = False
        self._begin()

    def _begin(self) -> None:
        """Reset what is known of the current step."""
        self._end_pending = False  # an optimizer stepped inside backward, so the next call ends the step
        self._called: set[int] = set()  # the ids of the modules that the script has called
        self._models: set[Model] = set()
        self._whole: set[Model] = set()  # the models that were called as a whole
        self._method: FrameType | None = None  # the `method` of the last call
        self._differentiable = False  # a call has run with gradients on
        self._backward = False
        self._stepped: set[weakref.ref[Optimizer]] = set()
        self._has_new_work = False  # a call or a backward has run since an optimizer last stepped
        self._scale = 0.0  # the sum of the loss scales when the step began

    def _end(self) -> None:
        self._begin()
        self._end_step()

    @property
    def is_mid_step(self) -> bool:
        """Whether gradients wait for an optimizer that has stepped before, as between micro-batches."""
        is_waiting = self.any_optimizer_step and self._backward and not (self._stepped or self._end_pending)
        return is_waiting and self._read_scale() >= self._scale  # else a GradScaler has skipped the update

    @property
    def is_complete(self) -> bool:
        """Between two calls: whether the step is done, and only the next call is needed to end it."""
        return (
            self._end_pending or self.step_on == "forward" or (self.step_on == "backward" and self._backward)
        )

    def finish(self) -> None:
        """End the last step, if anything ran in it."""
        if self._called or self._stepped:
            self._end()

    @property
    def step_on(self) -> StepOn:
        """What ends a step. For ``"auto"``, it follows from what the script has been seen to do."""
        if self._step_on != "auto":
            return self._step_on
        if self.any_optimizer_step or self._optimizers:
            return "optimizer"
        return "backward" if self._any_backward else "forward"

    def trains(self, model: nn.Module) -> bool:
        """Whether an optimizer holds any of the model's weights."""
        return any(not held.isdisjoint(map(id, model.parameters())) for held in self._optimizers.values())

    def scan_heap(self) -> None:
        """Find the script's optimizers and loss scalers, also those that have not been used yet."""
        if self._scans < _MAX_SCANS:
            self._scans += 1
            for found in heap.instances(Optimizer, GradScaler, nn.Parameter):
                if isinstance(found, Optimizer):
                    self._optimizers[found] = _weights(found)
                elif isinstance(found, GradScaler):
                    self._scalers.add(found)
                else:
                    self._any_weights = True

    def on_call(self, module: nn.Module, model: Model, is_whole: bool, method: FrameType | None) -> None:
        """The script is about to call `module`, which is part of `model`, or all of it if `is_whole`.

        For a part, `method` is the frame of the model's own method that makes the call, if there is one.
        """
        # If the script has weights, a module without any (a loss, a data transform) ends no step.
        if model.has_weights or not self._any_weights:
            if self._end_pending or self._starts_new_step(module, model, method):
                self._end()
            if is_whole:
                self._whole.add(model)
            if not self._called:
                self._scale = self._read_scale()
            self._called.add(id(module))
            self._models.add(model)
            self._differentiable |= torch.is_grad_enabled()
            # A frame keeps its tensors alive, so it is kept only if steps depend on it.
            self._method = method if self.step_on == "forward" else None
        self._has_new_work = True

    def _starts_new_step(self, module: nn.Module, model: Model, method: FrameType | None) -> bool:
        """Whether this call belongs to the next step."""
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
        if not self._scalers:
            return 0.0
        if is_capturing_graph():  # reading a scale is a host sync
            return self._scale
        return sum(scaler.get_scale() for scaler in self._scalers if scaler.is_enabled())

    def on_backward(self) -> None:
        """A weight has received its gradient."""
        if not self._any_backward and not self._optimizers:
            self.scan_heap()  # the optimizer may have been made after the first forward
        self._backward = self._any_backward = self._has_new_work = True

    def on_optimizer_step(self, optimizer: Optimizer, *, can_end: bool) -> bool:
        """`optimizer` has stepped. Unless `can_end`, the step that it completes ends at the next call.

        It returns whether this is its first step, and False if optimizers end no steps.
        """
        if self._step_on not in ("auto", "optimizer"):
            return False
        self.any_optimizer_step = True
        if is_new := optimizer not in self._seen:
            self._add_optimizer(optimizer)
        had_work, self._has_new_work = self._has_new_work or not self._any_backward, False
        if not (had_work or self._stepped):
            return is_new  # it belongs to the step that has just ended
        is_again = had_work and weakref.ref(optimizer) in self._stepped
        self._stepped.add(weakref.ref(optimizer))
        if is_again:
            self._irregular.update(self._awaited())
        if not self._awaited():
            if can_end:
                self._end()
            else:
                self._end_pending = True
        return is_new

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self.scan_heap()
            self._optimizers[optimizer] = _weights(optimizer)
        # A script that resumes may have made its model and optimizer anew, and still hold the old ones.
        called = set().union(*(model.weights for model in self._models))
        idle = (one for one in self._seen if called.isdisjoint(self._optimizers[one]))
        self._irregular.update(idle if called else ())
        self._seen.add(optimizer)

    def _awaited(self) -> list[Optimizer]:
        """The optimizers that must still step in this step: those of other weights, as in a GAN."""
        if len(self._optimizers) == 1:
            return []
        stepped = [o for o in self._optimizers if weakref.ref(o) in self._stepped]
        others = [o for o in self._optimizers if o not in stepped and o not in self._irregular]
        updated = set().union(*(self._optimizers[o] for o in stepped)) if others else set()
        return [o for o in others if self._optimizers[o] and updated.isdisjoint(self._optimizers[o])]
