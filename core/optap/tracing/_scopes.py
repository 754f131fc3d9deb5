"""Enter a module: make a `Scope` for each of its tracers, and run the module in them.

The wrappers of `_wrappers` call `enter`. If a tracer has no forward pass running in this thread, the call is
an outermost one and begins a `ForwardPass`. That holds for a submodule that is called on its own, too.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from optap import _torch
from optap._torch import may_be_checkpointed, mode_at, mode_count
from optap.tracing import _mode
from optap.tracing._compiled import noticing_draws
from optap.tracing._mode import MODE, run_in
from optap.tracing._state import PAUSED, ForwardPass, Paused, Scope, TracerProtocol, link, state
from optap.tracing.checkpointing._checkpoints import register_forward, wrap_open_checkpoints


@_torch.skip_frame_recursively
def enter(
    tracers: tuple[TracerProtocol, ...],
    key: int,
    addressed: bool,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function` as one call of a module.

    Args:
        tracers: The tracers that have wrapped the module.
        key: The module's ``id``.
        addressed: True if `function` is the module's forward. False if it is torch's call method, which
            runs the module's torch hooks: their operators are not the model's, and get no address.
        function: What to call.
        args: Its arguments.
        kwargs: Its keyword arguments.
    """
    head = state.scope
    if type(head) is Paused:
        return function(*args, **kwargs)
    forward = head.forward
    if forward is not None and may_be_checkpointed():
        wrap_open_checkpoints(head, run_in)
    # The usual call: one tracer, whose forward pass is running.
    if forward is not None and head.next is None and len(tracers) == 1 and tracers[0] is forward.tracer:
        table = forward.plan.tables.get(key)
        if table is not None and table.opaque is not None:
            return _run_scopes([_open(forward, key, addressed)], function, args, kwargs)
        if table is None or table.warning or not addressed or mode_count() != 1 or mode_at(0) is not MODE:
            return run_in(link((_open(forward, key, addressed),)), function, args, kwargs)
        # `_open` and `run_in` for the usual call, inlined: a further frame would slow small modules down.
        visits = forward.visits
        visit = visits[key] = visits.get(key, -1) + 1
        table.node.last_step = forward.step
        try:
            state.scope = Scope(forward, key, table, visit)
            return function(*args, **kwargs)
        finally:
            state.scope = head
    if tracers and _torch.draws_unlike_eager():  # a compiled function calls the model
        enter_all = partial(_enter_all, head)
        return noticing_draws(tracers[0].model, enter_all, tracers, key, addressed, function, args, kwargs)
    return _enter_all(head, tracers, key, addressed, function, args, kwargs)


def _enter_all(
    head: Scope,
    tracers: tuple[TracerProtocol, ...],
    key: int,
    addressed: bool,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The general case of `enter`: the call begins a forward pass, or there are several tracers."""
    with contextlib.ExitStack() as stack:
        running = {scope.forward.tracer: scope for scope in head if not scope.forward.tracer.is_outside}
        scopes = [_open(s.forward, key, addressed) if t in tracers else s.copy() for t, s in running.items()]
        first_runs = []  # the tracers that begin a forward pass here, unless it is recomputed or captured
        for tracer in tracers:
            if tracer not in running and (begun := _begin(tracer, head, stack)) is not None:
                scopes.append(_open(begun, key, addressed))
                is_real = not (tracer.notices_graph_capture() or begun.recomputing)
                if is_real and key in begun.plan.modules:
                    first_runs.append((tracer, begun.plan.modules[key]))
        scopes.sort(key=lambda scope: scope.forward.tracer.order)
        for tracer, module in first_runs:
            _call_untraced(tracer.before_forward, module, args, kwargs)
        result = _run_scopes(scopes, function, args, kwargs)
        for tracer, module in first_runs:
            _call_untraced(tracer.after_forward, module, result)
        return result


def _call_untraced(hooks: list[Callable[..., object]], *args: Any) -> None:
    for hook in tuple(hooks):
        run_in(PAUSED, hook, args, {})


def _open(forward: ForwardPass, key: int, addressed: bool) -> Scope:
    """The scope of one call of the module `key`. It counts the visit, and gives any warning that is due."""
    if not addressed:
        return Scope(forward)
    table = forward.plan.tables.get(key)
    if table is None:
        return Scope(forward, key)
    visit = forward.visits[key] = forward.visits.get(key, -1) + 1
    table.node.last_step = forward.step
    if table.warning is not None and (message := table.warning(table.node)):
        forward.tracer.notify(table.warning, message)
        table.warning = None
    return Scope(forward, key, table, visit)


def _run_scopes(
    scopes: list[Scope], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run `function` in `scopes`. To a tracer for which the module is opaque, it is one operator."""
    opaque = [(s, s.table) for s in scopes if s.table is not None and s.table.opaque is not None]
    head = link(Scope(s.forward, s.key) if any(s is o for o, _ in opaque) else s for s in scopes)
    for scope, table in reversed(opaque):
        function = partial(_mode.run_as_operator, scope, table, head, function)
    return run_in(head, function, args, kwargs)


def _begin(tracer: TracerProtocol, head: Scope, stack: contextlib.ExitStack) -> ForwardPass | None:
    """The forward pass for an outermost call, or None if the call is to run untapped.

    During a checkpoint's recomputation, this is a snapshot of the pass that is being repeated.
    """
    if _torch.is_capturing() or -tracer.order[1] < state.hidden_tracers:
        return None
    if state.pending_forwards is not None:
        first = next(state.pending_forwards.get(tracer, iter(())), None)
        if first is None:
            return None
        forward = first.snapshot()
    else:
        in_backward = _torch.backward_id() != -1
        if in_backward and _torch.in_known_recomputation():
            return None  # its first run was not tapped, or `pending_forwards` would be set
        forward = tracer.begin()
        stack.callback(lambda: tracer.release(forward.plan))  # a new step may give it another plan
        if in_backward:
            tracer.notify(
                "backward",
                f"A module of {tracer.index.name} runs during backward. If this is a kind of activation "
                "checkpointing that optap does not know, its operators count twice, and hooks on operators "
                "outside that module are lost to the gradients. Use torch.utils.checkpoint.",
            )
    if may_be_checkpointed():
        register_forward(head, forward, run_in)
    return forward
