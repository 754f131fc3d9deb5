"""The names of a model's parameters as addresses spell them, whatever wraps or shards the model."""

import torch
from torch import nn

from optap.provisional import module_paths, own_tensors


class ParameterNames:
    """Tells a parameter's name from the tensor that an operator is given. FSDP swaps those as it runs."""

    def __init__(self, model: nn.Module) -> None:
        paths = module_paths(model)
        self._modules = [(paths[id(module)], module) for module in model.modules() if id(module) in paths]
        # Addresses have no path for a ParameterList, in which no operator runs.
        self._modules += [
            (path, module)
            for path, module in model.named_modules()
            if id(module) not in paths and own_tensors(module)[0]
        ]
        self._known: dict[int, tuple[str, torch.Tensor]] = {}  # holding the tensors keeps their ids unique

    def forget(self) -> None:
        """Let go of the parameters, which the model may replace."""
        self._known = {}

    def parameters(self) -> dict[str, torch.Tensor]:
        """The parameters as they are now. One that is shared has each of its names."""
        return {
            f"{path}.{name}" if path else name: parameter
            for path, module in self._modules
            for name, parameter in own_tensors(module)[0].items()
            if parameter is not None
        }

    def first_names(self) -> list[str]:
        """One name for each parameter: the one that `of` gives."""
        return list({id(one): name for name, one in reversed(self.parameters().items())}.values())

    def of(self, parameter: torch.Tensor) -> str | None:
        """Its first name, or None if it is not the model's."""
        if id(parameter) not in self._known:
            self._known = {id(one): (name, one) for name, one in reversed(self.parameters().items())}
        return self._known.get(id(parameter), (None,))[0]
