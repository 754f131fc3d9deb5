"""Put a model in evaluation mode for `tune`, so that every run of it starts from the same state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from optap_plugins._torch import initialize_fsdp, is_fsdp_module
from optap_plugins.capture import ModelState, preserve_model
from optap_plugins.capture.generators import seed_global_generators
from optap_plugins.capture.model_state import ANALYSIS_COPY_MB


class StartingPoint:
    """The state from which each of `tune`'s runs starts. `evaluating` makes it, and `Runner` uses it."""

    def __init__(self, model: nn.Module, state: ModelState, seed: int) -> None:
        self.state = state
        self._model = model
        self._seed = seed
        self._devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}

    def rewind(self) -> None:
        """Put the model where every run starts, so that two runs differ by their formats alone."""
        _reshard(self._model)
        self.state.restore()
        for module in self._model.modules():
            # Not eval(): an override of train() may do more than set the flag, such as merge an adapter.
            if module.training:
                module.training = False
        for parameter in self._model.parameters():
            # Weight gradients would double the cost of backward. An inference tensor cannot be thawed.
            if parameter.requires_grad and not parameter.is_inference():
                parameter.requires_grad_(False)
        seed_global_generators(self._devices, self._seed)


@contextlib.contextmanager
def evaluating(model: nn.Module, seed: int) -> Iterator[StartingPoint]:
    """Inside, `model` is in evaluation mode and frozen, and autograd is off but can be turned on."""
    with torch.inference_mode(False), torch.no_grad():
        # FSDP takes the dtype of its gradients, once and for all, from the parameters that are not frozen.
        for module in _fsdp_modules(model):
            initialize_fsdp(module)
        _reshard(model)
        with preserve_model(model, copy_mb=ANALYSIS_COPY_MB) as state:
            start = StartingPoint(model, state, seed)
            start.rewind()
            try:
                yield start
            finally:
                _reshard(model)


def _fsdp_modules(model: nn.Module) -> list[Any]:
    """Those of FSDP2, the outermost first."""
    return [module for module in model.modules() if is_fsdp_module(module) and hasattr(module, "reshard")]


def _reshard(model: nn.Module) -> None:
    """After a forward pass without a backward pass, some modules still hold their gathered parameters."""
    for module in _fsdp_modules(model):
        module.reshard()
