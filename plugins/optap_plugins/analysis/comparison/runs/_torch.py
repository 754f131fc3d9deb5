"""The private names of torch that the comparison uses."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


@functools.cache
def parameter_of(op: str, path: str) -> tuple[str | None, str | None, Any]:
    """The name, the position and the default of the argument that `path` gives by either of the two."""
    packet = getattr(torch.ops.aten, op, None)
    for overload in packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ():
        for position, argument in enumerate(getattr(packet, overload)._schema.arguments):
            if path in (argument.name, str(position)) and str(argument.type) != "Tensor":
                default = argument.default_value
                is_scalar = isinstance(default, bool | int | float | str)
                return argument.name, str(position), default if is_scalar else None
    return None, None, None


def function_of(node: Any) -> type[torch.autograd.Function] | None:
    """The user's ``autograd.Function`` that a node of the autograd graph belongs to."""
    cls = node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]
    return cls if cls is not None and is_users(cls) else None


def is_users(cls: type) -> bool:
    """Whether a class is neither torch's nor optap's."""
    return not cls.__module__.startswith(("torch.", "optap."))


def latest_node_number() -> int:
    """Autograd numbers its nodes in order, and makes that of a Function just before it runs the forward."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Any) -> int:
    return int(node._sequence_nr())
