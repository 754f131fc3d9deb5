"""See a script's module calls, backward passes and optimizer steps through torch's global hooks."""

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer

import optap
from optap.tracing import eager_unless_inlined, watch_optimizers
from optap_plugins import _torch
from optap_plugins.autotap import calls, heap
from optap_plugins.autotap.registry import Model, ModelRegistry, unwrapped
from optap_plugins.autotap.steps import StepDetector, StepOn

_LIBRARIES = ("torch.", "optap.")
_WATCHED_WEIGHTS = 8  # about this many weights of a model get a hook, to show that a backward has run


def _call_site(frame: FrameType | None) -> object:
    """The file and line of the innermost frame outside torch and optap."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def _stop_observing(reference: "weakref.ref[ScriptObserver]") -> None:
    if (observer := reference()) is not None:
        observer.__exit__()


class ScriptObserver:
    """Inside a ``with`` block, adds each model that is called to `tap`, and ends the tap's steps.

    ``optap run`` and ``optap nan`` make one around the user's script. It patches nothing.

    Args:
        tap: The tap that the models are added to.
        step_on: What ends a step.
        skip_eval: Leave the evaluation passes of a model in training untapped.
    """

    def __init__(self, tap: optap.Tap, *, step_on: StepOn = "auto", skip_eval: bool = False) -> None:
        self.registry = ModelRegistry(tap)
        self.steps = StepDetector(self._end_step, step_on)
        self.eval_calls = 0
        """The evaluation passes of trained models that were counted toward a training step."""
        self.on_call: Callable[[], None] = lambda: None
        """Called as the script is about to call a model. It may call `use`, or end the observing."""
        self.on_new_model: Callable[[], None] = lambda: None
        self._tap = tap
        self._is_observing = False
        self._skip_eval = skip_eval
        self._evaluating = False
        self._backward = -1  # the id of the backward pass that was noted last
        self._may_release = False  # a module has been called since idle models were last released
        self._lock = threading.RLock()
        self._is_busy = False  # the thread that has the lock is in a handler
        self._hooks = contextlib.ExitStack()
        self._handles: weakref.WeakKeyDictionary[Model, list[Any]] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        self._is_observing = True
        for handle in (
            calls.watch_calls(self, first=True),
            module_hooks.register_module_parameter_registration_hook(self._on_new_parameter),
            module_hooks.register_module_module_registration_hook(self._on_new_child),
            watch_optimizers(self, last=True),
        ):
            self._hooks.enter_context(handle)
        if hasattr(os, "register_at_fork"):
            # A forked child must not write to the parent's run.
            os.register_at_fork(after_in_child=functools.partial(_stop_observing, weakref.ref(self)))
        return self

    def __exit__(self, *_: object) -> None:
        self._is_observing = False
        self._hooks.close()
        for handles in self._handles.values():
            for handle in handles:
                handle.remove()
        self._handles.clear()

    def use(self, tap: optap.Tap) -> None:
        """Go on with another tap. Each model is added to it at its next call."""
        self._tap = tap
        self.registry.use(tap)

    def before_call(self, module: nn.Module, caller: FrameType) -> None:
        self._guarded(self._on_outermost, module, caller)

    @eager_unless_inlined
    def _guarded(self, handler: Callable[..., None], *args: Any) -> None:
        """Run `handler` under the lock. Modules that a feature or a sink calls meanwhile are ignored."""
        with self._lock:
            if self._is_busy:
                return
            self._is_busy = True
            try:
                handler(*args)
            finally:
                self._is_busy = False

    def _on_outermost(self, module: nn.Module, caller: FrameType) -> None:
        """The script calls `module` from outside any other module: end the step if due, and tap it."""
        self.on_call()
        if not self._is_observing:
            return
        if (model := self.registry.model_of(module)) is None:
            model = self._find_model(module, caller)
            module = self.registry.resolve_slice(module)
        root = model.reference()
        assert root is not None
        is_whole = module is root or module is unwrapped(root)
        self.steps.on_call(module, model, is_whole, None if is_whole else self._method_of(model, caller))
        self._may_release = True
        has_gradients = torch.is_grad_enabled()
        if model.has_weights:
            self._evaluating = not (has_gradients or module.training) and self._is_trained(root)
        if self._evaluating and not has_gradients:
            if self._skip_eval:
                return self.registry.release(model)
            self.eval_calls += model.has_weights
        if not model.is_tapped:
            is_new = model.name not in self.registry.names
            self.registry.tap(model)
            if is_new:
                self.on_new_model()
        if has_gradients:
            model.awaits_backward = True
            if model not in self._handles:
                self._watch_for_backward(model, root)

    def _find_model(self, module: nn.Module, caller: FrameType) -> Model:
        """The model of a module that is not registered: a slice of a known model, or a new one."""
        module = self.registry.resolve_slice(module)
        if (model := self.registry.model_of(module)) is None:
            with heap.one_scan():
                model = self.registry.register(module, _call_site(caller))
                if model.has_weights or not self.registry.names:
                    self.steps.scan_heap()
        return model

    def _is_trained(self, root: nn.Module) -> bool:
        return self.steps.step_on == "optimizer" and self.steps.trains(root)

    def _method_of(self, model: Model, frame: FrameType | None) -> FrameType | None:
        """The innermost running method of the model, such as ``encode`` or a direct ``forward``."""
        while frame is not None:
            code = frame.f_code
            is_method = code.co_argcount and code.co_varnames[0] == "self"
            if is_method and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module) and self.registry.model_of(owner) is model:
                    return frame
            frame = frame.f_back
        return None

    def _watch_for_backward(self, model: Model, root: nn.Module) -> None:
        """torch has no global hook for backward, so put hooks on a sample of the model's weights."""
        weights = [w for w in root.parameters() if not nn.parameter.is_lazy(w) and w.requires_grad]
        chosen = [
            weight
            for weight in dict.fromkeys(weights[:: len(weights) // _WATCHED_WEIGHTS + 1] + weights[-1:])
            if weight.is_leaf
        ]
        if chosen:
            self._handles[model] = [w.register_post_accumulate_grad_hook(self._on_gradient) for w in chosen]

    @eager_unless_inlined
    def _on_gradient(self, weight: torch.Tensor) -> None:
        if (backward := _torch.backward_id()) != self._backward or backward == -1:
            self._backward = backward
            self._guarded(self._on_backward)

    def _on_backward(self) -> None:
        self.steps.on_backward()
        self.registry.clear_pending_backwards()

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """Nothing is due yet."""

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._backward = -1  # an optimizer may step inside a backward pass, and further gradients follow
        self._guarded(self._after_optimizer, optimizer)

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        is_first = not self.steps.any_optimizer_step
        # An optimizer that runs inside backward is followed by more gradients.
        is_new = self.steps.on_optimizer_step(optimizer, can_end=_torch.backward_id() == -1)
        if is_new and ((is_first and not self.registry.has_weights) or _torch.compiled_backends()):
            self._tap_model_of(optimizer)

    def _tap_model_of(self, optimizer: Optimizer) -> None:
        """Inside a compiled function no hook runs, so a model there shows only through its optimizer."""
        weight = next(w for group in optimizer.param_groups for w in group["params"])
        for module in () if self.registry.lists(weight) else heap.instances(nn.Module):
            if heap.holds(module, weight) and self.registry.model_of(module) is None:
                model = self.registry.register(module)
                self.registry.tap(model)
                self._watch_for_backward(model, model.reference() or module)
                message = (
                    f"{model.name} is tapped from step {self._tap.current_step} on: optap saw no call of it "
                    "before its optimizer's first step. That happens inside a function under torch.compile."
                )
                warnings.warn(message, optap.OptapWarning, stacklevel=1)
                return

    def _end_step(self) -> None:
        self._tap.step()
        self.registry.clear_pending_backwards()

    def _on_new_parameter(self, module: nn.Module, name: str, parameter: Any) -> None:
        # The script is building a model, and may need the memory of one that it has dropped.
        if is_compiling() or not self._may_release or self.registry.model_of(module) is not None:
            return
        if not (calls.is_inside_module() or _torch.backward_id() != -1):
            self._may_release = False
            self._guarded(self.registry.release_idle)

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_compiling() and _torch.is_compile_wrapper(parent):
            calls.silence_compile_warning()  # again, in case the script has set filters of its own since
