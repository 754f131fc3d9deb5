"""Scan all live objects for what torch has no hook for: a module's parents, optimizers and loss scalers.

A scan takes tens of milliseconds, so callers limit how many they make.
"""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

T = TypeVar("T")

_USUAL = (nn.Module, nn.Parameter, Optimizer, GradScaler)
_PART = 512  # objects
_shared: list[list[Any] | None] = []  # inside `one_scan`: what it has found, or None until there is a need


@contextlib.contextmanager
def one_scan() -> Iterator[None]:
    """Inside, `instances` scans the heap once for all that a new model makes optap look for."""
    _shared.append(None)
    try:
        yield
    finally:
        _shared.pop()


def instances(*kinds: type[T]) -> list[T]:
    """The live objects of these classes."""
    if not _shared or not set(kinds) <= set(_USUAL):
        return _scan(kinds)
    if (found := _shared[-1]) is None:
        found = _shared[-1] = _scan(_USUAL)
    return [one for one in found if issubclass(type(one), kinds)]


def _scan(kinds: tuple[type, ...]) -> list[Any]:
    classes, waiting = set(kinds), list(kinds)
    while waiting:
        below: set[type] = set(type.__subclasses__(waiting.pop())) - classes
        classes |= below
        waiting += below
    objects = gc.get_objects()
    found: list[Any] = []
    # In parts, so that each object is tested and let go while it is in the processor's cache.
    while part := objects[-_PART:]:
        del objects[-_PART:]
        # By type alone: isinstance reads `__class__`, which wakes up proxies and lazy modules.
        if not classes.isdisjoint(map(type, part)):
            found[:0] = [one for one in part if type(one) in classes]
    return found


def children(module: nn.Module) -> Iterator[nn.Module]:
    """The module's children. A module that a scan finds may be only half built."""
    try:
        yield from nn.Module.children(module)
    except AttributeError:  # its __init__ has not begun
        return


def holds(module: nn.Module, weight: nn.Parameter) -> bool:
    """Whether `weight` is a parameter of `module` itself, and not of a child."""
    try:
        return any(own is weight for own in nn.Module.parameters(module, recurse=False))
    except AttributeError:
        return False


def roots_above(module: nn.Module) -> list[nn.Module]:
    """The ancestors of `module` that have no parent; `module` itself if it has none."""
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    for parent in instances(nn.Module):
        for child in children(parent):
            parents[id(child)].append(parent)
    seen: dict[int, Any] = {id(module): module}
    waiting = [module]
    while waiting:
        for parent in parents[id(waiting.pop())]:
            if id(parent) not in seen:
                seen[id(parent)] = parent
                waiting.append(parent)
    return [found for key, found in seen.items() if not parents[key]] or [module]
