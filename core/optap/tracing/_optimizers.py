"""Tell listeners of every optimizer's step, through one of torch's global hooks."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optap._torch import eager_unless_inlined
from optap.tracing._state import untraced
from optap.tracing._tracer import Handle

# The code of the function that torch puts around every ``step``, and that runs the hooks.
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__


class OptimizerListener(Protocol):
    """What `watch_optimizers` takes. Its methods run untraced, and never under torch.compile."""

    def before_optimizer(self, optimizer: Optimizer) -> None:
        """The gradients are final and the weights are still the old ones.

        If the step has a closure, as under Lightning, that has just run for the first time.
        """

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """The step has returned. A listener that was added meanwhile has had no `before_optimizer`."""


# In the order in which they are called, each with whether it asked to come last.
_listeners: "list[tuple[weakref.ref[OptimizerListener], bool]]" = []
_post_hooks: "weakref.WeakKeyDictionary[Optimizer, Any]" = weakref.WeakKeyDictionary()
_pre_hooks: list[Any] = []


def watch_optimizers(listener: OptimizerListener, *, last: bool = False) -> Handle:
    """Call `listener` around the step of every ``torch.optim.Optimizer``, for as long as it lives.

    With `last`, it is called after the other listeners, so that it can end a tap's step.
    """
    _listeners.append(entry := (weakref.ref(listener), last))
    _listeners.sort(key=lambda one: one[1])
    if not _pre_hooks:
        _pre_hooks.append(register_optimizer_step_pre_hook(_on_step))
    return Handle(lambda: _remove(entry))


def _remove(entry: object) -> None:
    _listeners[:] = [one for one in _listeners if one is not entry and one[0]() is not None]
    # While a step runs, torch is iterating over its hooks, and removing one would crash it.
    if not _listeners and not _running_steps():
        for hook in (*_pre_hooks, *_post_hooks.values()):
            hook.remove()
        _pre_hooks.clear()
        _post_hooks.clear()


def _running_steps() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _STEP_CODE:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _is_inherited_step(optimizer: Optimizer) -> bool:
    """Whether this is a ``super().step()``, for which torch runs the hooks a second time."""
    outer = _running_steps()[1:]
    return bool(outer) and any(frame.f_locals.get("self") is optimizer for frame in outer)


def _tell(event: str, optimizer: Optimizer) -> None:
    with untraced():
        for entry in tuple(_listeners):
            if (listener := entry[0]()) is not None and entry in _listeners:  # an earlier one may remove it
                getattr(listener, event)(optimizer)


@eager_unless_inlined
def _on_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_compiling():
        # A compiled step would leave the hooks out. torch's optimizers break the graph anyway.
        return torch.compiler.disable(_on_step)(optimizer, args, kwargs)
    if not _listeners or _is_inherited_step(optimizer):
        return None
    if optimizer not in _post_hooks:
        # A hook of the optimizer's own, so that a listener may add or remove global ones.
        _post_hooks[optimizer] = optimizer.register_step_post_hook(_on_stepped)
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _telling(closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _telling(args[1], optimizer), *args[2:]), kwargs
    _tell("before_optimizer", optimizer)
    return None


def _telling(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    """`closure`, after whose first call the listeners are told."""
    waiting = [optimizer]

    def call(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if waiting:
            torch.compiler.disable(_tell)("before_optimizer", waiting.pop())
        return loss

    return call


@eager_unless_inlined
def _on_stepped(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_compiling():
        torch.compiler.disable(_on_stepped)(optimizer, args, kwargs)
    elif not _is_inherited_step(optimizer):
        _tell("after_optimizer", optimizer)
