"""Tap the code outside the models, such as a loss, as if it were one more model."""

import contextlib
import os
from collections.abc import Iterator

from torch import nn

from optap._torch import push_mode
from optap.tracing._mode import MODE, _is_on_stack, _remove_mode
from optap.tracing._state import OUTSIDE, ForwardPass, Paused, Scope, state
from optap.tracing._tracer import Tracer


class Outside(nn.Module):
    """A module that stands for the code outside the models. A tap makes one, with a tracer of its own.

    A whole step counts as one call of it, so its operators are numbered from the start of the step.
    """

    def __init__(self) -> None:
        super().__init__()
        self._scopes: list[Scope] = []  # one for each block that is open, in any thread
        self._counts: dict[str, int] = {}
        self._step = -1

    def forward(self) -> None:
        """Never called: only a module with a forward can have operators."""

    def _renew(self, tracer: Tracer) -> None:
        """Bring the open blocks up to the tracer's current step and hooks.

        A model's forward pass keeps the plan with which it began, but a block may span many steps.
        """
        if self._step != tracer.step:
            self._step, self._counts = tracer.step, {}
        for scope in tuple(self._scopes):
            scope.forward = ForwardPass(tracer, tracer._current_plan(), tracer.step, 0)
            scope.table, scope.counts = scope.forward.plan.tables.get(id(self)), self._counts
            scope.needs_mode = scope.table is not None or scope.next is not None

    @contextlib.contextmanager
    def _tap_block(self, tracer: Tracer) -> Iterator[None]:
        """A ``with`` block in which the operators outside all tapped models count as this module's."""
        outer = state.scope
        if isinstance(outer, Paused) or any(scope.forward.tracer is tracer for scope in outer):
            yield
            return
        tracer.has_run, tracer.is_outside, tracer.on_change = True, True, self._renew
        scope = Scope(ForwardPass(tracer, tracer._current_plan(), tracer.step, 0), id(self))
        scope.next = None if outer is OUTSIDE else outer
        push = not _is_on_stack()
        try:
            self._scopes.append(scope)
            self._renew(tracer)
            state.scope = scope
            if push:
                push_mode(MODE)
            yield
        finally:
            state.scope = outer
            if push:
                _remove_mode()
            self._scopes.remove(scope)
            tracer.forwards += bool(self._counts)  # so that detaching ends this step


def _leave() -> None:
    if any(scope.forward.tracer.is_outside for scope in state.scope):
        state.scope = OUTSIDE


if hasattr(os, "register_at_fork"):
    # A data loader's workers inherit the block, and have no tap to report to.
    os.register_at_fork(after_in_child=_leave)
