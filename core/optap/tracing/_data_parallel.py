"""Tap the replicas that ``nn.DataParallel`` makes of a module, one for each device and forward pass.

A replica opens the scopes of the module that it was made from, so its operators have the same addresses and
hooks. Each device's thread begins a forward pass of its own, which then counts as a micro-batch does.
"""

import weakref
from collections.abc import Callable
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import nn

from optap import _torch
from optap.tracing._roles import remember_weight
from optap.tracing._scopes import enter
from optap.tracing._state import TracerProtocol, state


def wrap_replica(
    replica: nn.Module, original: nn.Module, tracers: Callable[[], tuple[TracerProtocol, ...]]
) -> None:
    """Send the calls of `replica` through `enter`. `tracers` gives those that `original` has by then."""
    attributes, key = vars(replica), id(original)
    theirs = attributes.get("forward")
    # A cycle would keep a copy of the weights on every device until the garbage collector runs.
    reference = weakref.ref(replica)

    @_torch.skip_frame
    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        _remember_weights(module, original)
        return type(module).forward(module, *args, **kwargs) if theirs is None else theirs(*args, **kwargs)

    @_torch.skip_frame
    def forward(*args: Any, **kwargs: Any) -> Any:
        return enter(tracers(), key, True, MethodType(run, reference()), args, kwargs)

    @_torch.skip_frame
    def call(*args: Any, **kwargs: Any) -> Any:
        function = MethodType(getattr(type(original), _torch.CALL), reference())
        if _torch.has_hooks(vars(function.__self__)):  # whose operators get no address
            return enter(tracers(), key, False, function, args, kwargs)
        return function(*args, **kwargs)

    attributes["forward"] = forward
    attributes.setdefault(_torch.CALL, call)


def _remember_weights(replica: nn.Module, original: nn.Module) -> None:
    """A replica's weights are plain tensors. Note the parameter that each stands for, also in children."""
    for scope in state.scope:
        for place, (name, parameter) in enumerate(original.named_parameters(remove_duplicate=False)):
            copy = attrgetter(name)(replica)
            if not place and (known := scope.forward.weights.get(id(copy))) and known[0]() is copy:
                break  # a parent has done it
            remember_weight(scope.forward, copy, parameter, parameter)
