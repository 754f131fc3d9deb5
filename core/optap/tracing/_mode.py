"""The TorchFunctionMode that sees each operator call, gives it its address and runs its hooks.

An address is ``module/op/n``: the path of the innermost module, the operator's name, and how often that
operator has already run in this call of the module. The current `Scope` knows the module and keeps the
counts. With several tracers there is a chain of scopes, and `head` is its first.

This is the code that runs for every operator, so the usual case is written out in one function.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from sys import gettrace
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from optap import _torch
from optap._torch import base_of, may_be_checkpointed, mode_at, mode_count, pop_mode, push_mode
from optap.tracing import _compiled, _names, _roles
from optap.tracing._call import Call
from optap.tracing._hook_table import ModuleHooks
from optap.tracing._hooks import hook_failure, run_hooks
from optap.tracing._module_gemm import as_gemm
from optap.tracing._rules import OpInfo
from optap.tracing._state import PAUSED, Paused, Scope, link, state
from optap.tracing.checkpointing import _checkpoints
from optap.tracing.checkpointing._hook_effects import effects_of

# The scopes whose tracers open the composite operator that is being called, each with what it knows of it.
_Opened: TypeAlias = tuple[tuple[Scope, OpInfo], ...]
_DEBUGGERS = ("bdb", "pdb", "_pydevd", "pydevd", "debugpy")
_monitoring: Any = getattr(sys, "monitoring", None)


class _Mode(TorchFunctionMode):
    """Intercepts calls of torch functions. `run_in` puts it on torch's stack inside modules with hooks.

    It holds no state, so the one instance `MODE` serves all tracers and threads.
    """

    @_torch.skip_frame_recursively
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        head = state.scope
        if kwargs is None:
            kwargs = {}
        if not head.needs_mode:  # paused, or the mode could not be popped from under another
            result = func(*args, **kwargs)
            for callback in head.callbacks if type(head) is Paused else ():
                callback(args, kwargs, result)
            return result
        forward, table = head.forward, head.table
        op = forward.tracer.rules[func]
        # The usual call has one tracer, and an operator that needs only to be counted.
        usual = head.next is None and table is not None
        if usual and op.special:
            usual = op.special_for_weights and _is_activation(args, head)
        if usual and not (op.addressed or forward.tracer.on_unaddressed_call):
            return func(*args, **kwargs)
        if (gettrace() or (_monitoring and _monitoring.get_tool(0))) and _in_debugger():
            return func(*args, **kwargs)
        checkpointed = may_be_checkpointed() and _checkpoints.wrap_open_checkpoints(head, run_in)
        if not (usual and op.addressed) or checkpointed or forward.recomputing:
            return _dispatch(head, head, func, (), checkpointed, args, kwargs)

        # What follows repeats `_dispatch` and `run_hooks` for the usual call. It is inlined because each
        # further Python frame adds measurably to the time of a small operator.
        name, counts = head.prefix + op.name, head.counts
        index = counts[name] = counts.get(name, -1) + 1
        hooks = table[name, index, head.visit if table.by_visit else 0]  # type: ignore[index, union-attr]
        if hooks is None:
            return func(*args, **kwargs)
        call = Call(hooks, head, op, func, args, kwargs)
        if hooks.around or op.in_place or (kwargs and ("out" in kwargs or kwargs.get("inplace"))):
            return run_hooks(call, head, func, None)
        try:
            if hooks.before:
                state.scope = PAUSED
                for hook in hooks.before:
                    if hook.active:
                        hook.function(call)
                state.scope = head
                args, kwargs = call.args, call.kwargs
            result = func(*args, **kwargs)
            state.scope = PAUSED
            for hook in hooks.after:
                if hook.active and (replacement := hook.function(call, result)) is not None:
                    result = replacement
            return result
        except TypeError as error:
            if state.scope is head:  # the operator raised it, and not a hook
                raise
            raise hook_failure(call, error) from error
        finally:
            state.scope = head


MODE = _Mode()
_torch.when_compiled(_Mode.__torch_function__, _compiled.stand_in)


def _is_activation(args: tuple[Any, ...], scope: Scope) -> bool:
    """Whether the first argument is certainly neither a parameter nor a cast or a view of one."""
    assert scope.table is not None
    if not args or type(args[0]) is not torch.Tensor:
        return False
    if not (scope.forward.weights or scope.table.parameters):
        return (base := base_of(args[0])) is None or type(base) is torch.Tensor
    return _roles.known_parameter(args[0], scope.forward, scope.table.node.module) is None


def _dispatch(
    head: Scope,
    scope: Scope | None,
    func: Callable[..., Any],
    opened: _Opened,
    checkpointed: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The general path: let the tracer of `scope` count the call and run its hooks, then the next tracer.

    After the last tracer, `scope` is None and the operator runs. `opened` collects the tracers that want to
    see the operators inside it. `checkpointed` says that the call may be inside an activation checkpoint.
    """
    if scope is None:
        return _run_open(head, opened, args, kwargs) if opened else func(*args, **kwargs)
    forward, table = scope.forward, scope.table
    op = forward.tracer.rules[func]
    addressed = op.addressed and table is not None
    parameter = None  # set if the result will be a cast or a view of this parameter
    if op.special and table is not None:
        if op.name in _names.BOOKKEEPING and _called_by_torch():
            addressed = False
        elif op.body is not None:
            if not op.addressed or table.wants_open(scope.prefix + op.name):
                opened = (*opened, (scope, op))
        elif op.keeps_weight and args and isinstance(args[0], torch.Tensor):
            if op.name == "type" and len(args) + len(kwargs) == 1:  # x.type() reads metadata
                addressed = False
            parameter = _roles.known_parameter(args[0], forward, table.node.module)
        elif op.name in _names.RANDOM:
            _compiled.notice_draw(op.name, forward.tracer, args, kwargs)
    proceed = func
    if opened or scope.next is not None:
        proceed = partial(_proceed, head, scope.next, func, opened, checkpointed)
    if addressed:
        assert table is not None
        name = scope.prefix + op.name
        counts = scope.counts
        index = counts[name] = counts.get(name, -1) + 1
        hooks = table[name, index, scope.visit if table.by_visit else 0]
        if hooks is None:
            result = proceed(*args, **kwargs)
        else:
            call = Call(hooks, scope, op, func, args, kwargs)
            effects = effects_of(call) if checkpointed or forward.recomputing else None
            result = run_hooks(call, head, proceed, effects)
    else:
        result = proceed(*args, **kwargs)
        if forward.tracer.on_unaddressed_call is not None and (op.body is None or table is None):
            forward.tracer.on_unaddressed_call(args, kwargs, result)
    if parameter is not None:
        _roles.remember_weight(forward, result, parameter, args[0])
    return result


def _proceed(
    head: Scope,
    scope: Scope | None,
    func: Callable[..., Any],
    opened: _Opened,
    checkpointed: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`_dispatch` with the operator's own signature, for hooks to run in the operator's place."""
    return _dispatch(head, scope, func, opened, checkpointed, args, kwargs)


def _run_open(head: Scope, opened: _Opened, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator's Python body with the mode on, so that its inner operators are seen.

    Only the tracers in `opened` give those operators addresses. The others get a scope without a table.
    """
    ops = dict(opened)
    scopes = []
    for scope in head:
        scopes.append(scope.copy() if scope in ops else Scope(scope.forward))
        if scope in ops and ops[scope].addressed:
            scopes[-1].prefix += f"{ops[scope].name}."
    body = opened[0][1].body
    assert body is not None
    return run_in(link(scopes), body, args, kwargs)


def run_as_operator(
    scope: Scope, table: ModuleHooks, head: Scope, func: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run the forward of an opaque module, such as a TorchScript one, as one operator with its hooks."""
    assert table.opaque is not None
    hooks = table[table.opaque.name, 0, scope.visit if table.by_visit else 0]
    if hooks is None:
        return func(*args, **kwargs)
    op = table.opaque
    if op.gemm is not None:
        found = as_gemm(func, table.node.module, table.node.rule.weight, args, kwargs)
        if isinstance(found, str):
            message = f"A rule declares {hooks.address} a GEMM, but {found}. It counts as a plain operator."
            scope.forward.tracer.notify((type(table.node.module), found), message)
            op = OpInfo(op.name, is_module=True)
        else:
            func, args, kwargs = found
    call = Call(hooks, scope, op, func, args, kwargs)
    return run_hooks(call, head, func, effects_of(call))


def run_in(scope: Scope, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `function` with `scope` as the current scope.

    The mode is pushed if the scope needs it, and popped if it does not, so that modules without hooks pay
    nothing for each operator. Both are undone afterwards.
    """
    outer = state.scope
    count = mode_count()
    on_top = count > 0 and mode_at(count - 1) is MODE
    if scope.needs_mode:
        push = not (on_top or (count > 1 and _is_on_stack()))
        pop = False
    else:
        # If another mode is above it, it cannot be popped. It then stays and lets every call through.
        push, pop = False, on_top
    try:
        state.scope = scope
        if push:
            push_mode(MODE)
        elif pop:
            pop_mode()
        return function(*args, **kwargs)
    finally:
        state.scope = outer
        if push:
            _remove_mode()
        elif pop and (mode_count() < count or not _is_on_stack()):
            push_mode(MODE)


def _is_on_stack() -> bool:
    return any(mode_at(place) is MODE for place in range(mode_count()))


def _remove_mode() -> None:
    """Take the mode off torch's stack, and leave any that the model has pushed above it."""
    above = []
    while mode_count() and (mode := pop_mode()) is not MODE:
        above.append(mode)
    while above:
        push_mode(above.pop())


_PASSED_THROUGH = ("optap.tracing", *_torch.DISPATCH_MODULES)


def _callers() -> Iterator[str]:
    """The names of the Python modules on the stack, from the operator's caller out to `run_in`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not run_in.__code__:
        name = frame.f_globals.get("__name__", "")
        if not name.startswith(_PASSED_THROUGH):
            yield name
        frame = frame.f_back


def _called_by_torch() -> bool:
    """Whether torch makes this call for its own bookkeeping, so that it is not the model's."""
    return next(_callers(), "").startswith(_torch.BOOKKEEPING_MODULES)


def _in_debugger() -> bool:
    """Whether a debugger makes this call, to show a tensor. Counting it would shift later addresses."""
    return any(name.startswith(_DEBUGGERS) for name in _callers())
