"""Tell listeners of each call of a module from outside any other, through torch's global hooks."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as module_hooks

from optap.tracing import Handle, eager_unless_inlined
from optap_plugins import _torch


class CallListener(Protocol):
    """What `watch_calls` takes. It may also have ``after_call(module, output)``."""

    def before_call(self, module: nn.Module, caller: FrameType) -> None:
        """The script is about to call `module`. `caller` is torch's frame, with ``args`` and ``kwargs``."""


class _Thread(threading.local):
    is_muted = False
    running = (0, 0)  # the ids of the module of the outermost call, and of torch's frame for it


_thread = _Thread()
_listeners: "list[weakref.ref[CallListener]]" = []
_hooks: dict[str, Any] = {}
_call_code: list[CodeType] = []  # of the torch function that runs a module's hooks


def silence_compile_warning() -> None:
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")


def watch_calls(listener: CallListener, *, first: bool = False) -> Handle:
    """Tell `listener` of outermost calls for as long as it lives. It hears none inside a compiled function.

    One that is added by another's `before_call` hears of that same call.
    """
    silence_compile_warning()
    reference = weakref.ref(listener)
    _listeners.insert(0 if first else len(_listeners), reference)
    _set_hooks()

    def remove() -> None:
        _listeners[:] = [one for one in _listeners if one is not reference and one() is not None]
        _set_hooks()

    return Handle(remove)


def _set_hooks() -> None:
    wants_results = any(hasattr(one(), "after_call") for one in _listeners)
    for name, is_wanted, register, hook in (
        ("before", bool(_listeners), module_hooks.register_module_forward_pre_hook, _before),
        ("after", wants_results, module_hooks.register_module_forward_hook, _after),
    ):
        if is_wanted and name not in _hooks:
            _hooks[name] = register(hook)
        elif name in _hooks and not is_wanted:
            _hooks.pop(name).remove()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Inside, the calls of this thread are optap's own, and no listener hears of them."""
    outer, _thread.is_muted = _thread.is_muted, True
    try:
        yield
    finally:
        _thread.is_muted = outer


def is_inside_module() -> bool:
    """Whether this thread is running a module's call."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in _call_code:
        frame = frame.f_back
    return frame is not None


def _is_torchs_own(module: nn.Module, frame: FrameType | None) -> bool:
    """Whether this is a copy in one of DataParallel's threads, or a graph that the compiler made."""
    if _torch.is_replica(module):
        return True
    is_graph = isinstance(module, torch.fx.GraphModule)
    if not is_graph and threading.get_ident() == threading.main_thread().ident:
        return False
    callers = _torch.COMPILER_PACKAGES if is_graph else (nn.parallel.parallel_apply.__module__,)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(callers):
        frame = frame.f_back
    return frame is not None


@eager_unless_inlined
def _before(module: nn.Module, args: Any) -> None:
    if is_dynamo_compiling():  # cheaper than is_compiling, and this runs for every module
        return
    # Every module's call passes through the torch function that calls this hook, so a second
    # frame of it means a nested call. Unlike a count of depth, the stack is right after Ctrl-C.
    frame: FrameType | None = (caller := sys._getframe(1)).f_back
    code = caller.f_code
    while frame is not None:
        if frame.f_code is code:
            return
        frame = frame.f_back
    # Checkpointing runs modules again during backward.
    if _thread.is_muted or _torch.backward_id() != -1 or is_compiling() or _is_torchs_own(module, caller):
        return
    _call_code[:] = [code]
    _thread.is_muted = True
    try:
        told, waiting = [], _listeners.copy()
        while waiting:
            for reference in waiting:
                if (listener := reference()) is not None and reference in _listeners:
                    listener.before_call(module, caller)
            told += waiting
            waiting = [] if told == _listeners else [one for one in _listeners if one not in told]
    finally:
        _thread.is_muted = False
    _thread.running = id(module), id(caller)


@eager_unless_inlined
def _after(module: nn.Module, args: Any, output: Any) -> None:
    if is_dynamo_compiling() or _thread.running[0] != id(module):
        return
    if _thread.running[1] != id(sys._getframe(1)):
        return
    _thread.running = (0, 0)
    for reference in tuple(_listeners):
        if (after_call := getattr(reference(), "after_call", None)) is not None:
            after_call(module, output)
