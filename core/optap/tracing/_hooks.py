"""Run one operator call with its hooks: the ``before`` hooks, the ``around`` hooks, the ``after`` hooks.

The mode has its own inlined copy for the usual call. It comes here for ``around`` hooks, in-place operators,
activation checkpoints and models with several tracers.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from optap import _torch
from optap._errors import OptapError
from optap.tracing import _in_place
from optap.tracing._call import Call
from optap.tracing._state import PAUSED, Scope, state
from optap.tracing.checkpointing._hook_effects import CallEffects


class Run(Protocol):
    """What an ``around`` hook calls to run the operator on ``call.args`` and ``call.kwargs``."""

    def __call__(self, *, in_place: bool = False) -> Any:
        """An in-place operator runs on a copy, unless the hook promises not to replace its result."""


def run_hooks(call: Call, head: Scope, proceed: Callable[..., Any], effects: CallEffects | None) -> Any:
    """Run the call and its hooks, and return the result that the model gets.

    Args:
        call: The call.
        head: The scope in which the operator runs. Hooks run paused, so their operators are not traced.
        proceed: Runs the operator, through any further tracers.
        effects: Inside a checkpoint, records what each hook does, or repeats that in the recomputation.
    """
    hooks = call._hooks
    selective: list[object] = []  # the modes of selective checkpointing, which must not see hooks' operators
    try:
        state.scope = PAUSED
        if effects is not None:
            selective = _torch.lift_selective_checkpoints()
        target = _in_place.destination(call)
        for hook in hooks.before:
            if effects is not None:
                effects.run(hook, call)
            elif hook.active:
                hook.function(call)
        run: Callable[..., Any] = partial(_run, call, head, proceed, target, selective)
        for hook in reversed(effects.around(hooks.around) if effects else hooks.around):
            if effects or hook.active:
                run = partial(_run_around, hook.function, call, run)
        result = original = run(in_place=not hooks.after)
        for hook in hooks.after:
            if effects is not None:
                replacement = effects.run(hook, call, result)
            else:
                replacement = hook.function(call, result) if hook.active else None
            if replacement is not None:
                result = replacement
        return result if target is None else _in_place.write_back(call, target, result, type(original))
    except TypeError as error:
        if any(frame.f_code is _run.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise  # the operator raised it, and not a hook
        raise hook_failure(call, error) from error
    finally:
        state.scope = head
        if selective:
            _torch.restore_selective_checkpoints(selective)


def hook_failure(call: Call, error: TypeError) -> OptapError:
    """The error to raise in place of a hook's TypeError.

    Under ``a == b`` or ``a += b``, torch turns a TypeError into NotImplemented and Python tries another
    method, so the hook's failure would pass in silence.
    """
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    return OptapError(f"A hook on {call.address} raised TypeError: {error}{notes}")


def _run_around(function: Callable[..., Any], call: Call, inner: Run, *, in_place: bool = False) -> Any:
    """Call one ``around`` hook. The operator runs in place only if all such hooks ask for that."""
    # It runs in place only if every hook around it agrees.
    return function(call, inner if in_place else partial(_run_on_copy, inner))


def _run_on_copy(inner: Run, *, in_place: bool = False) -> Any:
    """`inner` for a hook that may not ask to run in place, because a hook around it has not."""
    return inner()


def _run(
    call: Call,
    head: Scope,
    proceed: Callable[..., Any],
    target: Any,
    selective: list[object],
    *,
    in_place: bool = False,
) -> Any:
    """The innermost `Run`: call the operator, on a copy of the tensor that it writes to if necessary."""
    args, kwargs, written = call.args, call.kwargs, None
    if target is not None and call.in_place:
        written = _in_place.first_argument(call)
        # If a hook has replaced the first argument, that tensor is the hook's and must not be overwritten.
        if written is not target or not in_place:
            args, kwargs, written = _in_place.on_copy(call)
    try:
        state.scope = head
        if selective:
            _torch.restore_selective_checkpoints(selective)
        result = proceed(*args, **kwargs)
    finally:
        state.scope = PAUSED
        if selective:
            _torch.lift_selective_checkpoints()
    return written if result is None else result
