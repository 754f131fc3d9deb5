"""Borrow a model: run it repeatably for evaluation, and give it back as it was."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn


class Borrowed:
    """The state that a forward can read or change beside its input: buffers and random generators."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._buffers = [
            (module, name, buffer, buffer.detach().clone() if _is_plain(buffer) else None)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    def rewind(self) -> None:
        """Put the model where every run starts, so that two runs differ by their formats alone."""
        self.restore_buffers()
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)
        # torch.manual_seed would also reseed the devices that the model is not on.
        torch.default_generator.manual_seed(self._seed)
        for device in self._devices:
            state = torch.Generator(device).manual_seed(self._seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)

    def restore_buffers(self) -> None:
        for module, name, buffer, saved in self._buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if saved is not None and not torch.equal(buffer, saved):
                with torch.inference_mode() if buffer.is_inference() else torch.no_grad():
                    (buffer if buffer.shape == saved.shape else buffer.resize_(saved.shape)).copy_(saved)

    def save_generators(self, undo: contextlib.ExitStack) -> None:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in self._devices:
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta


@contextlib.contextmanager
def borrow(model: nn.Module, seed: int) -> Iterator[Borrowed]:
    """Inside, `model` is in evaluation mode and frozen, and autograd is off but can be turned on."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        borrowed = Borrowed(model, seed)
        borrowed.save_generators(undo)
        undo.callback(borrowed.restore_buffers)
        for module in model.modules():
            # Not eval(): an override of train() may do more than set the flag, such as merge an adapter.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for parameter in model.parameters():
            # Weight gradients would double the cost of backward. An inference tensor cannot be thawed.
            if parameter.requires_grad and not parameter.is_inference():
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        borrowed.rewind()
        yield borrowed
