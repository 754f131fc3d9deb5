"""Give the function that a checkpoint runs again the scopes that it had the first time.

Activation checkpointing runs part of a forward again during backward, when the scopes of that forward are
gone. So at the first operator or module inside a checkpoint, the function that the checkpoint has stored is
wrapped in a `Recomputation`, which restores the scopes, counters and hooks of that moment.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeAlias

import torch

from optap import _torch
from optap._errors import OptapError
from optap.tracing._state import ForwardPass, Scope, TracerProtocol, link, state
from optap.tracing.checkpointing._hook_effects import HookEffects

# The type of `_mode.run_in`. Callers pass that function in, because `_mode` imports this module.
_RunIn: TypeAlias = Callable[[Scope, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def _snapshots(scopes: Iterable[Scope]) -> Iterator[Scope]:
    """Copies of `scopes` that count operators and visits on their own, from where the originals are."""
    for scope in scopes:
        copy = scope.copy()
        copy.forward, copy.counts = scope.forward.snapshot(), dict(scope.counts)
        yield copy


class Recomputation:
    """A checkpointed function, with the scopes in which it first ran.

    `wrap_open_checkpoints` stores it in the checkpoint in place of the function. torch calls it in backward.
    """

    def __init__(self, function: Callable[..., Any], head: Scope, run_in: _RunIn) -> None:
        self._function = function
        self._scopes = list(_snapshots(head))
        self._run_in = run_in
        # The forward passes that began inside the checkpoint, as in checkpoint(model, x).
        self.forwards: dict[TracerProtocol, list[ForwardPass]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forwards = [scope.forward for scope in self._scopes]
        forwards += [forward for inside in self.forwards.values() for forward in inside]
        outer = state.pending_forwards
        with contextlib.ExitStack() as stack:
            # The step may have ended or the tap been detached since, and the modules unwrapped.
            for forward in forwards:
                stack.callback(forward.tracer.release, forward.plan)
                forward.tracer.hold(forward.plan)
            try:
                state.pending_forwards = {tracer: iter(inside) for tracer, inside in self.forwards.items()}
                return self._run_in(link(_snapshots(self._scopes)), self._function, args, kwargs)
            finally:
                state.pending_forwards = outer


def wrap_open_checkpoints(head: Scope, run_in: _RunIn) -> bool:
    """Wrap the function of each checkpoint that began since the innermost scope did.

    It always returns True, so that the mode can chain it to `_torch.may_be_checkpointed` with ``and``.
    """
    _recomputations(head, run_in, stop=run_in.__code__)
    return True


def register_forward(head: Scope, forward: ForwardPass, run_in: _RunIn) -> None:
    """Tell the checkpoints around a new forward pass that they will run it again."""
    for recomputation in _recomputations(head, run_in, stop=Recomputation.__call__.__code__):
        forward.effects = forward.effects or HookEffects()
        recomputation.forwards.setdefault(forward.tracer, []).append(forward.snapshot())


def _recomputations(head: Scope, run_in: _RunIn, stop: CodeType) -> list[Recomputation]:
    """Wrap the function of each checkpoint on the Python stack, out to the first frame that runs `stop`."""
    _check_torch()
    found = []
    for holder, attribute in _torch.open_checkpoints(stop):
        function = getattr(holder, attribute)
        if not isinstance(function, Recomputation):
            for scope in head:
                scope.forward.effects = scope.forward.effects or HookEffects()
            function = Recomputation(function, head, run_in)
            setattr(holder, attribute, function)
        if function not in found:
            found.append(function)
    return found


@functools.cache
def _check_torch() -> None:
    """Fail clearly on a torch whose checkpoints `_torch.open_checkpoints` cannot find."""
    if not _torch.finds_checkpoints():
        raise OptapError(
            f"optap cannot follow the activation checkpointing of torch {torch.__version__}, and gradients "
            "would be wrong. Upgrade optap, or turn checkpointing off."
        )
