"""Find the ``autograd.Function`` classes whose forward is running.

From torch 2.14 on, ``Function.apply`` has no Python frame, so the frames of ``forward`` are looked for.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function

from optap_plugins import _torch

_MOST_CODES = 10_000
# By the id of a code object: the object, which keeps the id unique, and a class whose forward it is.
_owners: dict[int, tuple[CodeType, Any]] = {}


def running_functions() -> Iterator[tuple[FrameType, Any]]:
    """Each frame of a Function's forward, or of a decorator around it, and the class. Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if (cls := _owner_of(frame.f_code)) is not None:
            if _takes_context(cls):  # classes can share code, so the context tells which one this is
                cls = _torch.function_of(next(iter(_positional(frame)), None))
            if cls is not None and any(code is frame.f_code for code in _codes_of(cls)):
                yield frame, cls
        frame = frame.f_back


def arguments_of(frame: FrameType, cls: Any) -> tuple[Any, ...]:
    """What ``cls.apply`` was given, read from the frame of its forward."""
    given = _positional(frame)
    if not _takes_context(cls):
        return tuple(given)  # for such a class, `apply` itself fills in the defaults
    return tuple(given[1 : 1 + len(given[0].needs_input_grad)])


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
