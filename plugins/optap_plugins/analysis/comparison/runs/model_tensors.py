"""The tensors that a model owns, by name."""

import attrs
import torch
from torch import nn

import optap
from optap.features import version_of


@attrs.frozen
class ModelTensor:
    """A parameter, a buffer or a tensor attribute before a run. The recorder looks them up by identity."""

    name: str
    tensor: torch.Tensor
    """It has its first values again after the run. The model may run on a copy of it."""
    is_parameter: bool
    version: int
    dtype: torch.dtype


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
        found[id(parameter)] = ModelTensor(name, parameter, True, version_of(parameter), parameter.dtype)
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
            entry = ModelTensor(f"{path}.{name}".lstrip("."), value, False, version_of(tensor), value.dtype)
            found.setdefault(id(tensor), entry)
    return found


def _modules_in_pytorch(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """All but the offloaded parts, which would compile again for new buffers."""
    modules = list(model.named_modules())
    offloaded = {
        id(it) for _, part in modules if isinstance(part, optap.runtime.Offloaded) for it in part.modules()
    }
    return [(path, module) for path, module in modules if id(module) not in offloaded]
