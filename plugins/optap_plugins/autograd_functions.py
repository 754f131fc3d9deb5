"""Find the ``autograd.Function`` classes whose forward is running.

From torch 2.14 on, ``Function.apply`` has no Python frame, so there the frames of ``forward`` are looked for.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function

from optap_plugins import _torch

_APPLY = getattr(Function.apply, "__code__", None)
_MOST_CODES = 10_000
# By the id of a code object: the object, which keeps the id unique, and a class whose forward it is.
_owners: dict[int, tuple[CodeType, Any]] = {}


def running_functions() -> Iterator[tuple[FrameType, Any]]:
    """Frames in which a Function makes its results, each with the class. The innermost comes first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _APPLY is not None:
            if frame.f_code is _APPLY:
                yield frame, frame.f_locals["cls"]
        elif (cls := _owner_of(frame.f_code)) is not None:
            if _takes_context(cls):  # classes can share code, so the context tells which one this is
                cls = next(filter(None, map(_torch.function_of, _positional(frame)[:2])), None)
            if cls is not None and any(code is frame.f_code for code in _codes_of(cls)):
                yield frame, cls
        frame = frame.f_back


def arguments_of(frame: FrameType, cls: Any) -> tuple[tuple[Any, ...], bool]:
    """What ``cls.apply`` was given, and whether that is certain: a forward may have assigned to them."""
    if frame.f_code is _APPLY:
        return tuple(frame.f_locals["args"]), True
    given = _positional(frame)[inspect.ismethod(cls.forward) :]
    if _takes_context(cls):  # else `apply` itself fills in the defaults
        given = given[1 : 1 + len(given[0].needs_input_grad)]
    return tuple(given), not _has_assigned_to_a_parameter(frame)


def _has_assigned_to_a_parameter(frame: FrameType) -> bool:
    code = frame.f_code
    parameters = set(code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)])
    return any(
        parameters.intersection(it.argval if isinstance(it.argval, tuple) else [it.argval])
        for it in dis.get_instructions(code)
        if it.offset < frame.f_lasti and it.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST"))
    )


def _positional(frame: FrameType) -> list[Any]:
    names, rest, _, values = inspect.getargvalues(frame)
    return [*map(values.get, names[: frame.f_code.co_argcount]), *(values.get(rest, ()) if rest else ())]


def _takes_context(cls: Any) -> bool:
    return cls.setup_context is Function.setup_context


def _codes_of(cls: Any) -> list[CodeType | None]:
    """Without a context, a decorator's frame could not be told from that around any other function."""
    inner = inspect.unwrap(cls.forward)
    return [
        getattr(it, "__code__", None) for it in ([cls.forward, inner] if _takes_context(cls) else [inner])
    ]


def _owner_of(code: CodeType) -> Any:
    if (known := _owners.get(id(code))) is None:
        if len(_owners) > _MOST_CODES:
            _owners.clear()
        owners = (cls for cls in _subclasses(Function) if any(it is code for it in _codes_of(cls)))
        known = _owners[id(code)] = code, next(owners, None)
    return known[1]


def _subclasses(base: type[Function]) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
