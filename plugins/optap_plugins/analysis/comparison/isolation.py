"""Prepare a run: a private copy of the example, and the model's own tensors by name."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.features import version_of
from optap.tracing import map_tensors, tensors_in
from optap_plugins.examples import Example, move_example


@attrs.frozen
class ModelTensor:
    """A parameter, a buffer or a tensor attribute before a run. The recorder looks them up by identity."""

    name: str
    tensor: torch.Tensor
    """It has its first values again after the run. The model may run on a copy of it."""
    is_parameter: bool
    version: int


def model_tensors(model: nn.Module) -> dict[int, ModelTensor]:
    """The model's tensors by id. Call it under `preserve_model`, as it may replace some by copies."""
    found = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise optap.OptapError(f"The lazy parameter {name} has no values yet. Run the model once first.")
        if parameter.is_meta:
            raise optap.OptapError(
                f"The parameter {name} is on the meta device: it has no values to compare."
            )
        found[id(parameter)] = ModelTensor(name, parameter, True, version_of(parameter))
    copies: dict[int, torch.Tensor] = {}
    for path, module in _modules_in_pytorch(model):
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in (*buffers, *vars(module).items()):
            # Most of a module's attributes are dicts, which is also the quicker test.
            if isinstance(value, dict) or not isinstance(value, torch.Tensor) or value.requires_grad:
                continue
            tensor = value
            if value.is_inference():  # it could be neither written to nor saved for backward
                tensor = copies.setdefault(id(value), value.clone())
                setattr(module, name, tensor)
            entry = ModelTensor(f"{path}.{name}".lstrip("."), value, False, version_of(tensor))
            found.setdefault(id(tensor), entry)
    return found


def _modules_in_pytorch(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """All but the offloaded parts, which would compile again for new buffers."""
    modules = list(model.named_modules())
    offloaded = {
        id(it) for _, part in modules if isinstance(part, optap.runtime.Offloaded) for it in part.modules()
    }
    return [(path, module) for path, module in modules if id(module) not in offloaded]


def _first_float(model: nn.Module) -> torch.Tensor | None:
    return next((it for it in chain(model.parameters(), model.buffers()) if it.is_floating_point()), None)


def example_for(model: nn.Module, example: Example, made_for: nn.Module | None = None) -> Example:
    """A copy of `example`, in the dtype and on the device of `model` where `made_for` has others."""
    own, other = _first_float(model), None if made_for is None else _first_float(made_for)
    result = _copied(example)
    if own is not None and other is not None:
        if own.device != other.device:
            result = move_example(result, device=own.device)
        if own.dtype != other.dtype:
            result = map_tensors(result, lambda it: it.to(own.dtype) if it.dtype == other.dtype else it)
    return result  # type: ignore[no-any-return]


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_copied(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, nn.Module):
        return value
    try:
        return copy.deepcopy(value)  # a cache that the first run fills must be empty for the second
    except Exception:
        return value


def devices_of(model: nn.Module, example: Example) -> set[torch.device]:
    return {it.device for it in (*model.parameters(), *model.buffers(), *tensors_in(example))}
