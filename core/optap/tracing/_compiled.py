"""What happens when a module with hooks calls a function that is under torch.compile.

The compiler would trace into the mode. It is given `stand_in` to trace instead, which breaks the graph at
each operator, so that the operator runs eagerly with its hooks. But ``fullgraph=True`` allows no break, and
torch itself compiles ``flex_attention`` and ``cond`` that way: those stay compiled.
"""

import os
from typing import Any

import torch

from optap import _torch
from optap.tracing._state import state

_TORCH = os.path.join(torch.__path__[0], "")  # noqa: PTH118


def stand_in(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """What torch.compile traces in place of the mode's ``__torch_function__``."""
    if not _must_stay_whole():
        _break_graph()
    return func(*args, **(kwargs or {}))


@_torch.skip_frame_recursively
def _break_graph() -> None:
    """The compiler cannot trace this, so it leaves the whole operator to the real mode."""


@_torch.constant_when_compiled
def _must_stay_whole() -> bool:
    """Whether the function being compiled allows no graph break. If it is the user's, warn of that."""
    if (code := _torch.unbreakable_code()) is None:
        return False
    if not code.co_filename.startswith(_TORCH):
        for scope in state.scope:
            if scope.table is not None:
                scope.forward.tracer.notify(
                    code,
                    f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) is compiled with "
                    "fullgraph=True, so optap sees only the operators that the compiler leaves of it. "
                    "To tap them all, drop fullgraph.",
                )
    return True
