"""Find the loss that a backward pass differentiates, without tapping any operator."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import attrs
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

import optap
from optap.features import local_part
from optap.provisional import is_capturing_graph
from optap.tracing import eager_unless_inlined, named_tensors
from optap_plugins import _torch
from optap_plugins.autotap import heap
from optap_plugins.autotap.frames import script_line

_WATCHED_WEIGHTS = 128  # at most about this many weights of a model get a hook
_MAX_SCANS = 3  # of the heap, for a loss scaler
_MOST_PENDING = 4096  # backward passes that are kept while no step ends


@attrs.define(eq=False)
class Backward:
    """One call of ``backward()``. `LossWatch` makes it."""

    loss: torch.Tensor | None
    """Detached, and without a GradScaler's scale. None if it started from more than one number."""
    source: str | None
    """``file:line`` of the call."""
    scale: torch.Tensor | None = None
    """The GradScaler's scale, if there is one."""


def _outermost_backward(frame: FrameType | None) -> FrameType | None:
    """Reentrant checkpointing runs further backward passes inside the script's."""
    found = None
    while frame is not None:
        if frame.f_code is _torch.BACKWARD_CODE:
            found = frame
        frame = frame.f_back
    return found


class LossWatch:
    """Collects a `Backward` for each backward pass that reaches a watched weight. `StepWatch` has one.

    torch has no hook for the start of a backward pass. So a hook on a weight looks up the call that
    is running, on the stack of the thread that waits for it.
    """

    def __init__(self) -> None:
        self.pending: list[Backward] = []
        self.latest_source: str | None = None
        self.callbacks: list[Callable[[Backward], None]] = []
        """Each is called inside the backward pass."""
        self._thread = threading.get_ident()  # the one that called backward last
        self._task = -1
        self._root: weakref.ref[torch.Tensor] | None = None
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._scans = 0

    def hook(self, parameters: Iterable[nn.Parameter]) -> list[Any]:
        """Watch a sample of `parameters`, and return the handles."""
        weights = [w for w in parameters if not nn.parameter.is_lazy(w) and w.requires_grad and w.is_leaf]
        chosen = dict.fromkeys(weights[:: len(weights) // _WATCHED_WEIGHTS + 1] + weights[-1:])
        return [weight.register_post_accumulate_grad_hook(self.notice) for weight in chosen]

    def hook_results(self, model: nn.Module) -> list[Any]:
        """Under FSDP a backward pass without gradient sync reaches no weight, so watch the results too."""
        kinds = {type(module): module for module in model.modules()}
        sharded = {kind for kind, module in kinds.items() if _torch.is_fsdp_module(module)}
        handles, waiting = [], [model] if sharded else []
        while waiting:
            if type(module := waiting.pop()) in sharded:
                handles.append(module.register_forward_hook(self._on_results))
            else:
                waiting += module.children()
        return handles

    @eager_unless_inlined
    def _on_results(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            with optap.untraced():
                for _, result in named_tensors(output):
                    if result.grad_fn is not None:
                        result.grad_fn.register_prehook(self.notice)

    def take(self) -> list[Backward]:
        taken, self.pending = self.pending, []
        return taken

    @eager_unless_inlined
    def notice(self, _: object = None) -> None:
        """Call it inside a backward pass, as the hooks on weights do. Only the first call in each counts."""
        if (task := _torch.backward_id()) == self._task or torch.compiler.is_compiling():
            return
        self._task = task
        if is_capturing_graph() or len(self.pending) >= _MOST_PENDING or not (frame := self._caller()):
            return
        roots = frame.f_locals["tensors"]
        root = roots[0]
        if not isinstance(root, torch.Tensor) or (self._root is not None and self._root() is root):
            return
        self._root = weakref.ref(root)
        with optap.untraced():
            loss = scale = None
            if len(roots) == 1 and root.numel() == 1:
                loss, scale = local_part(root)[0], self._scale_of(root)
                loss = loss.reshape(()) if loss.dim() else loss
                # A copy, since a script may go on to add to its loss in place.
                loss = loss.clone() if scale is None else loss / scale.to(loss.device)
            self.pending.append(Backward(loss, script_line(frame), scale))
            self.latest_source = self.pending[-1].source
            for callback in tuple(self.callbacks):
                callback(self.pending[-1])

    def _caller(self) -> FrameType | None:
        """The frame of the running ``backward()``. On a device, hooks run in a thread of autograd's."""
        own = _outermost_backward(sys._getframe(1))
        if own is not None and threading.get_ident() == self._thread:
            return own
        frames = _torch.thread_frames()
        for thread in (self._thread, *frames):
            if thread != threading.get_ident() and (found := _outermost_backward(frames.get(thread))):
                self._thread = thread
                return found
        self._thread = threading.get_ident()
        return own

    def _scale_of(self, root: torch.Tensor) -> torch.Tensor | None:
        if root.grad_fn is None or root.grad_fn.name() != "MulBackward0":  # as `GradScaler.scale` gives
            return None
        if not self._scalers and self._scans < _MAX_SCANS:
            self._scans += 1
            self._scalers.update(heap.instances(GradScaler))
        return self.current_scale()

    def current_scale(self) -> torch.Tensor | None:
        """A copy of the scale of the GradScaler that a backward pass has led to, if there is one."""
        scales = (_torch.loss_scale(scaler) for scaler in self._scalers)
        return next((scale.reshape(()).clone() for scale in scales if scale is not None), None)
