"""Every private torch name that the offload engine uses."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch


def module_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The dicts in which a module keeps its parameters, buffers, children and forward hooks."""
    tables = [module._parameters, module._buffers, module._modules, *forward_hook_tables(module)]
    return [table for table in tables if isinstance(table, dict)]  # TorchScript keeps its own in C++


def forward_hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


# How often a tensor has been written in place. A C callable, as it runs for every weight on every call.
write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")

# A number that changes whenever a dict does. Later Pythons keep none, and torch's stand-in for it
# misses writes to an object's attributes.
dict_version: Callable[[dict[Any, Any]], int] | None = (
    torch._C._dynamo.guards.dict_version if sys.version_info < (3, 12) else None
)


def fake_tensor_mode() -> Any:
    """A context in which operators compute shapes and no data; ``from_tensor`` makes an input for it."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def size_formula(size: int | torch.SymInt) -> Any:
    """A size of an exported program, as an int or a sympy expression."""
    return size if isinstance(size, int) else size.node.expr


def size_conditions(size: torch.SymInt) -> list[Any]:
    """What an export assumed of the sizes that `size` was traced with, as sympy expressions."""
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]


def hooks_ever_registered() -> int:
    """A count that rises whenever a hook is added to any module or tensor."""
    return torch.utils.hooks.RemovableHandle.next_id
