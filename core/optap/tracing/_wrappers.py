"""Wrap a module, so that its calls go through `_scopes.enter`. Only instance attributes are set.

``forward`` is wrapped so that a direct ``module.forward(x)`` is seen. torch's call method is wrapped so that
the operators of the module's torch hooks can be told from those of its parent. The other attributes keep the
wrappers out of pickles, copies and TorchScript, and give DataParallel's replicas wrappers of their own.
"""

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from optap import _torch
from optap._errors import OptapError
from optap._torch import has_hooks
from optap.tracing import _scopes
from optap.tracing._compiled import noticing_draws
from optap.tracing._data_parallel import wrap_replica
from optap.tracing._state import TracerProtocol, state

_KEY = "_optap_wrapper"
_ABSENT: Any = object()
lock = threading.RLock()  # held while wrappers, or the hooks of any tracer, change


def wrap(module: nn.Module, tracer: TracerProtocol) -> None:
    """Have the module's calls open a scope for `tracer`."""
    wrapper = _wrapper_of(module) or _Wrapper(module)
    wrapper.set_tracers((*wrapper.tracers, tracer))


def unwrap(module: nn.Module, tracer: TracerProtocol) -> None:
    """Undo `wrap`. When the last tracer has gone, the module's attributes are as they were."""
    if (wrapper := _wrapper_of(module)) is not None:
        wrapper.set_tracers(() if wrapper.sole_tracer is tracer else _without(wrapper.tracers, tracer))
        if not wrapper.tracers:
            wrapper.restore(vars(module))
            wrapper.forward = _ABSENT


def refresh(module: nn.Module) -> None:
    """Keep the wrapper out of deep copies of a module whose class may have changed.

    A parametrization gives a module a new class, whose ``__deepcopy__`` would copy the wrapper too.
    """
    if (wrapper := _wrapper_of(module)) is not None and hasattr(type(module), "__deepcopy__"):
        vars(module)["__deepcopy__"] = wrapper._ours.setdefault("__deepcopy__", wrapper._deepcopy)


def _without(tracers: tuple[TracerProtocol, ...], tracer: TracerProtocol) -> tuple[TracerProtocol, ...]:
    return tuple(other for other in tracers if other is not tracer)


@_torch.skip_frame
def _wrapper_of(module: nn.Module) -> "_Wrapper | None":
    wrapper: _Wrapper | None = vars(module).get(_KEY)
    return wrapper if wrapper is not None and wrapper.module is module else None


def _under(forward: Any) -> Any:
    """The ``forward`` beneath optap's wrappers. Another library may have put an old one of those back."""
    # Not by its attribute alone, which functools.wraps copies to other libraries' wrappers.
    while type(forward) is MethodType and getattr(forward.__func__, "__globals__", None) is globals():
        forward = forward.__func__._optap_under  # type: ignore[attr-defined]
    return forward


class _Wrapper:
    """The attributes that optap has set on one module, for all its tracers. `wrap` stores it there."""

    __slots__ = (
        "_ours",
        "_theirs",
        "call_with_hooks",
        "forward",
        "inner",
        "module",
        "plain_call",
        "sole_tracer",
        "tracers",
    )

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tracers: tuple[TracerProtocol, ...] = ()
        self.sole_tracer: Any = _ABSENT  # the tracer, if there is just one
        attributes = vars(module)
        self._ours: dict[str, Any] = {
            _KEY: self,
            _torch.CALL: _make_call(self),
            _torch.REPLICATE: self._replicate,
            "__reduce_ex__": self._reduce,
            "__prepare_scriptable__": self._prepare_scriptable,
        }
        if hasattr(type(module), "__deepcopy__"):
            self._ours["__deepcopy__"] = self._deepcopy
        self._theirs = {}  # the instance attributes that ours replace
        for name in self._ours:
            if name in attributes:
                self._theirs[name] = attributes[name]
        self.plain_call = _torch.CALL not in attributes and _torch.has_plain_call(module)
        self.call_with_hooks = getattr(module, _torch.CALL)
        self.wrap_forward()
        attributes.update(self._ours)

    def set_tracers(self, tracers: tuple[TracerProtocol, ...]) -> None:
        self.tracers = tracers
        self.sole_tracer = tracers[0] if len(tracers) == 1 else _ABSENT

    def wrap_forward(self) -> None:
        """Wrap the ``forward`` that the module has now. Other libraries may replace it at any time."""
        module, attributes = self.module, vars(self.module)
        under = _under(attributes.get("forward", _ABSENT))
        if under is _ABSENT and not isinstance(_torch.class_forward(type(module)), FunctionType):
            attributes.pop("forward", None)
            self.inner: Any = module.forward  # a descriptor, as TorchScript has; it may cache itself
            under = attributes.get("forward", _ABSENT)
        else:
            self.inner = None if under is _ABSENT else under
        if under is not _ABSENT and (original := _torch.uncompiled(module)) is not None:
            self.inner = functools.partial(_skip_compiler, id(module), original, self.inner)
        self.forward: Any = MethodType(_make_forward(module, under, self.inner), module)
        attributes["forward"] = self.forward

    def restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take optap's entries out of the module's ``__dict__``, or out of a copy of it."""
        for name in self._ours:
            attributes.pop(name, None)
        attributes.update(self._theirs)
        # If another library has wrapped ours since, ours stays inside theirs and lets calls through.
        if (under := _under(attributes.get("forward", _ABSENT))) is _ABSENT:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = under
        return attributes

    def _reduce(self, protocol: int) -> Any:
        def clean(part: Any) -> Any:
            if isinstance(part, dict) and _KEY in part:
                return self.restore(dict(part))
            return tuple(map(clean, part)) if type(part) is tuple else part

        return clean(type(self.module).__reduce_ex__(self.module, protocol))

    def _deepcopy(self, memo: dict[int, Any]) -> Any:
        attributes = vars(self.module)
        with lock:
            wrapped = {name: attributes[name] for name in (*self._ours, "forward")}
            try:
                self.restore(attributes)
                return copy.deepcopy(self.module, memo)
            finally:
                attributes.update(wrapped)

    def _prepare_scriptable(self) -> Any:
        """``torch.jit.script`` reads the source of ``forward``. The module's next call wraps it again."""
        attributes = vars(self.module)
        if (under := _under(attributes.pop("forward", _ABSENT))) is not _ABSENT:
            attributes["forward"] = under
        prepare = getattr(type(self.module), "__prepare_scriptable__", None)
        return self.module if prepare is None else prepare(self.module)

    def _replicate(self) -> nn.Module:
        """Make DataParallel's copy of the module, which must run its own weights under the same hooks."""
        replica: nn.Module = getattr(type(self.module), _torch.REPLICATE)(self.module)
        forward = vars(self.module).get("forward")
        self.restore(vars(replica))
        # Another library's wrapper around ours calls the original module, which is tapped already.
        if forward is None or forward is self.forward:
            wrap_replica(replica, self.module, lambda: self.tracers)
        return replica


def _skip_compiler(key: int, original: nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of a ``torch.compile`` wrapper: run the original module if any hook is inside it."""
    tapped = any(key in scope.forward.plan.needed for scope in state.scope)
    return (original if tapped else compiled)(*args, **kwargs)


def _enter_for(module: nn.Module) -> Callable[..., Any]:
    is_watched = _torch.draws_unlike_eager(module)
    return functools.partial(noticing_draws, module, _scopes.enter) if is_watched else _scopes.enter


def _make_call(wrapper: _Wrapper) -> Callable[..., Any]:
    """The replacement for torch's call method, which runs a module's torch hooks and its forward."""
    module, key = wrapper.module, id(wrapper.module)
    attributes, enter = vars(module), _enter_for(module)

    @_torch.skip_frame
    def call(*args: Any, **kwargs: Any) -> Any:
        if attributes.get("forward") is not wrapper.forward:
            if not wrapper.tracers:  # someone kept this function, as Module.compile does
                return getattr(module, _torch.CALL)(*args, **kwargs)
            wrapper.wrap_forward()
        scope = state.scope
        # A test of `idle_tracer` below means: neither this module nor its caller has hooks, so skip `enter`.
        if has_hooks(attributes) or not wrapper.plain_call:
            if scope.idle_tracer is wrapper.sole_tracer and key not in scope.forward.plan.entered:
                return wrapper.call_with_hooks(*args, **kwargs)
            return enter(wrapper.tracers, key, False, wrapper.call_with_hooks, args, kwargs)
        inner = wrapper.inner
        if scope.idle_tracer is wrapper.sole_tracer and key not in scope.forward.plan.entered:
            return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
        return enter(
            wrapper.tracers, key, True, inner or MethodType(type(module).forward, module), args, kwargs
        )

    return call


def _make_forward(module: nn.Module, under: Any, inner: Any) -> Callable[..., Any]:
    """The replacement for ``forward``. It calls `inner`, or the class's ``forward`` if that is None."""
    enter = _enter_for(module)

    # It is installed as a bound method. If another library keeps a reference to that, it is deep-copied with
    # its module and pickled by name, so a copy of the module needs neither the original nor optap.
    @_torch.skip_frame
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if inner is None:
            function = MethodType(type(self).forward, self)
        else:
            function = inner if self is module else _rebind(inner, module, self)
        wrapper = _wrapper_of(self)
        if wrapper is None:
            return function(*args, **kwargs)
        key, scope = id(self), state.scope
        if wrapper.forward.__func__ is not forward and any(s.key == key for s in scope):
            return function(*args, **kwargs)  # an old wrapper, inside the present one
        if scope.idle_tracer is wrapper.sole_tracer and key not in scope.forward.plan.entered:
            return function(*args, **kwargs)
        return enter(wrapper.tracers, key, True, function, args, kwargs)

    forward._optap_under = under  # type: ignore[attr-defined]
    # Libraries read forward's signature to decide what to pass.
    if inner is None:
        forward.__wrapped__ = original = type(module).forward  # type: ignore[attr-defined]
        forward.__doc__ = original.__doc__
    else:
        if under is not _ABSENT:  # accelerate follows this chain to take its own wrappers off
            forward.__wrapped__ = under.__func__ if type(under) is MethodType else under  # type: ignore[attr-defined]
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(inner if under is _ABSENT else under)
            first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
            forward.__signature__ = signature.replace(  # type: ignore[attr-defined]
                parameters=[first, *signature.parameters.values()]
            )
    return forward


def _rebind(function: Any, original: nn.Module, duplicate: nn.Module) -> Any:
    """Another library's wrapper of ``forward``, bound to a copy of the module instead of the original."""
    if isinstance(function, MethodType) and function.__self__ is original:
        return MethodType(function.__func__, duplicate)
    if isinstance(function, functools.partial):
        args = (duplicate if argument is original else argument for argument in function.args)
        return functools.partial(function.func, *args, **function.keywords)
    raise OptapError(
        f"This copy of a {type(duplicate).__name__} was made while two other libraries and optap wrapped its "
        "forward, and would run the original's weights. Copy it before you attach."
    )
