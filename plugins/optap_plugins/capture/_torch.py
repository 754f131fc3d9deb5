"""The private names of torch that this package uses."""

from collections.abc import Callable
from typing import Any

import torch


def scripted_attributes(module: torch.jit.ScriptModule) -> list[str]:
    """The names of what a scripted module keeps outside its ``__dict__``, parameters and buffers too."""
    concrete_type = vars(module).get("_concrete_type")
    return [] if concrete_type is None else list(concrete_type.get_attributes())


def written_arguments(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of ``torch.ops`` declares that it writes to."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [getattr(func, name)._schema for name in func.overloads()]
    elif isinstance(func, torch._ops.OpOverload):
        schemas = [func._schema]
    else:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for schema in schemas
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
