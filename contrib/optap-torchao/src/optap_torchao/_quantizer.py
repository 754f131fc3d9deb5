"""Quantize copies of a model with torchao."""

import copy
import functools
from collections.abc import Mapping, Sequence

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torchao.core.config import config_to_dict
from torchao.quantization import FqnToConfig, quantize_

from optap_plugins.targets import Offer, QuantizedModel, Weight
from optap_torchao._formats import Recipe, recipes, trial_bytes
from optap_torchao._saving import save, stored_bytes

_OPS = {nn.Linear: "linear", nn.Embedding: "embedding", nn.Conv2d: "conv2d"}


def _module_path(name: str) -> str:
    return name.rpartition(".")[0]


class TorchaoQuantizer:
    """The `Quantizer` of the ``torchao`` target."""

    def __init__(self, model: nn.Module, weights: Sequence[Weight], group_size: int) -> None:
        self._model, self._recipes = model, recipes(group_size)
        self._weights = {weight.name: weight for weight in weights}
        self._trials: dict[object, dict[str, tuple[Recipe, int]]] = {}

    def _is_a_layers_weight(self, weight: Weight) -> bool:
        """torchao's tensors have the operators of these layers, and no others, such as GPT-2's ``addmm``."""
        ops = set()
        for name in weight.names:
            module = self._model.get_submodule(_module_path(name))
            op = next((op for kind, op in _OPS.items() if isinstance(module, kind)), None)
            # Attention reads the weight of this subclass by itself, and max_norm writes to the table.
            is_special = isinstance(module, NonDynamicallyQuantizableLinear) or getattr(
                module, "max_norm", None
            )
            if op is None or is_special or name.rpartition(".")[2] != "weight":
                return False
            ops.add(op)
        return weight.ops <= ops

    def _working(self, weight: Weight) -> dict[str, tuple[Recipe, int]]:
        """For each format that works, its recipe and the weight's size."""
        if not self._is_a_layers_weight(weight):
            return {}
        tensor = weight.tensor
        key = weight.ops, tensor.shape, tensor.dtype, tensor.device
        if key not in self._trials:
            found: dict[str, tuple[Recipe, int]] = {}
            for recipe in self._recipes:
                if recipe.format not in found and (nbytes := trial_bytes(recipe.config, tensor, weight.ops)):
                    found[recipe.format] = recipe, nbytes
            self._trials[key] = found
        return self._trials[key]

    def offers(self, weight: Weight) -> list[Offer]:
        return [
            Offer(recipe.format, nbytes, recipe.weight, recipe.activation, recipe.default)
            for recipe, nbytes in self._working(weight).values()
        ]

    def build(self, formats: Mapping[str, str]) -> QuantizedModel:
        weights = [self._weights[name] for name in formats]
        config = FqnToConfig(
            {
                _module_path(name): self._working(weight)[formats[weight.name]][0].config
                for weight in weights
                for name in weight.names
            }
        )
        # These weights are replaced and not written to, so they need no copy.
        model = copy.deepcopy(self._model, {id(weight.tensor): weight.tensor for weight in weights})
        quantize_(model, config, filter_fn=None)
        # quantize_ gives each layer a tensor of its own, which would store a tied weight twice.
        for weight in weights:
            for name in weight.names[1:]:
                model.get_submodule(_module_path(name)).weight = model.get_parameter(weight.name)
        nbytes = stored_bytes(model.state_dict().values())
        return QuantizedModel(model, nbytes, functools.partial(save, model), config_to_dict(config))
