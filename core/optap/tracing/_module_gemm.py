"""Present the call of a module that a `ModuleRule` declares a GEMM as ``op(input, weight, ...)``."""

from collections.abc import Callable
from typing import Any, cast

import attrs
import torch
from torch import nn

from optap import _torch


@attrs.frozen(eq=False)
class ModuleGemm:
    """The ``func`` of such a call: the module's forward, with its weight as a second argument.

    `run_as_operator` makes one for each call that has hooks. `keyword` names the input, if the model did.
    """

    forward: Callable[..., Any]
    module: nn.Module
    weight_name: str
    keyword: str | None

    def __call__(self, input: torch.Tensor, weight: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self.keyword is None:
            args = (input, *args)
        else:
            kwargs[self.keyword] = input
        parameters = cast(dict[str, Any], _torch.own_parameters(self.module))
        own = parameters[self.weight_name]
        if weight is own:
            return self.forward(*args, **kwargs)
        # A hook or a replay has given another weight. It stands in as under torch.func.functional_call.
        parameters[self.weight_name] = weight
        try:
            return self.forward(*args, **kwargs)
        finally:
            parameters[self.weight_name] = own


def as_gemm(
    forward: Callable[..., Any], module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ModuleGemm, tuple[Any, ...], dict[str, Any]] | str:
    """The function and the arguments of the call as a GEMM, or else the reason why it is none."""
    if _torch.is_replica(getattr(forward, "__self__", None)):
        return "DataParallel runs a copy of it"
    if (weight := _torch.own_parameters(module).get(name)) is None:
        return f"it has no parameter {name!r} of its own"
    if args:
        keyword, input, args = None, args[0], args[1:]
    else:
        kwargs = dict(kwargs)
        keyword = next((key for key, value in kwargs.items() if isinstance(value, torch.Tensor)), "")
        input = kwargs.pop(keyword, None)
    if not isinstance(input, torch.Tensor):
        return "its first argument is no tensor"
    return ModuleGemm(forward, module, name, keyword), (input, weight, *args), kwargs
