"""Activation checkpointing runs part of a forward again, during backward, far from its scopes.

At the first operator or module inside a checkpoint, the function that it will run again is wrapped
in a `Replay`, which brings back the scopes, counters and hooks of that moment.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from optap import _torch
from optap._errors import OptapError
from optap.tracing import _mode
from optap.tracing._journal import Journal
from optap.tracing._state import Forward, Scope, link, state

if TYPE_CHECKING:
    from optap.tracing._tracer import Tracer


def _again(scopes: Iterable[Scope]) -> Iterator[Scope]:
    for scope in scopes:
        copy = scope.copy()
        copy.forward, copy.counts = scope.forward.again(), dict(scope.counts)
        yield copy


class Replay:
    def __init__(self, function: Callable[..., Any], head: Scope) -> None:
        self._function = function
        self._scopes = list(_again(head))
        self.forwards: dict[Tracer, list[Forward]] = {}  # the outermost calls inside the checkpoint

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forwards = [scope.forward for scope in self._scopes]
        forwards += [forward for inside in self.forwards.values() for forward in inside]
        outer = state.replay
        with contextlib.ExitStack() as stack:
            for forward in forwards:  # the step may have ended since, or the tap
                stack.callback(forward.tracer.release, forward.plan)
                forward.tracer.hold(forward.plan)
            try:
                state.replay = {tracer: iter(inside) for tracer, inside in self.forwards.items()}
                return _mode.run_in(link(_again(self._scopes)), self._function, args, kwargs)
            finally:
                state.replay = outer


def _is_scope(code: CodeType) -> bool:
    return code is _mode.run_in.__code__


def _is_replay(code: CodeType) -> bool:
    return code is Replay.__call__.__code__


def _replays(head: Scope, stop: Callable[[CodeType], bool]) -> list[Replay]:
    found = []
    for holder, attribute in _torch.open_checkpoints(stop):
        replay = getattr(holder, attribute)
        if not isinstance(replay, Replay):
            for scope in head:
                scope.forward.journal = scope.forward.journal or Journal()
            replay = Replay(replay, head)
            setattr(holder, attribute, replay)
        if replay not in found:
            found.append(replay)
    return found


def notice(head: Scope) -> bool:
    """Take note of checkpoints that began since the innermost scope did. Returns whether any may be open."""
    _check_torch()
    _replays(head, _is_scope)
    return True


def enrol(head: Scope, forward: Forward) -> None:
    """Tell the checkpoints around an outermost call that it is part of them."""
    _check_torch()
    for replay in _replays(head, _is_replay):
        forward.journal = forward.journal or Journal()
        replay.forwards.setdefault(forward.tracer, []).append(forward.again())


@functools.cache
def _check_torch() -> None:
    """Fail clearly on a torch whose checkpoints `_torch.open_checkpoints` no longer finds."""
    if not _torch.finds_checkpoints():
        raise OptapError(
            f"optap cannot follow the activation checkpointing of torch {torch.__version__}, and gradients "
            "would be wrong. Upgrade optap, or turn checkpointing off."
        )
