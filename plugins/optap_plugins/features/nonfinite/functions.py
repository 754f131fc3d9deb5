"""Find the nodes of ``autograd.Function``s in the graph, whose backward runs no operator that optap sees."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
import torch

from optap_plugins import _torch


@attrs.frozen
class FunctionCall:
    """One call of an ``autograd.Function``. `FunctionWatch` makes it."""

    name: str
    module: str
    source: str | None
    """``file:line`` of its ``backward``."""


class FunctionWatch:
    """Puts a hook on each such node, as the first operator takes its result. A tap has one."""

    def __init__(self) -> None:
        # A Function's forward runs with gradients off, so the latest such operator tells its module.
        self.latest: tuple[Callable[..., None], str] | None = None

    def look_at(self, tensors: Iterable[torch.Tensor], on_backward: Callable[..., None], module: str) -> None:
        """Have ``on_backward(call, gradients made, gradients taken)`` called for Functions behind `tensors`.

        That and `module` are of the operator that takes them. They count if the Function ran no operator.
        """
        waiting: list[Any] = [node for one in tensors if _torch.function_of(node := one.grad_fn) is not None]
        if waiting and self.latest is not None:
            on_backward, module = self.latest
        self.latest = None
        while waiting:
            node = waiting.pop()
            if (function := _torch.function_of(node)) is None or FunctionWatch in node.metadata:
                continue
            node.metadata[FunctionWatch] = True
            code = getattr(inspect.unwrap(function.backward), "__code__", None)
            source = code and f"{code.co_filename}:{code.co_firstlineno}"
            node.register_hook(partial(on_backward, FunctionCall(function.__name__, module, source)))
            waiting += [below for below, _ in node.next_functions]  # one Function may feed another
