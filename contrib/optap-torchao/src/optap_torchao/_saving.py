"""Measure and write a state dict that holds torchao's tensors."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

from optap_plugins.provisional import atomic_write


def _plain_tensors(tensor: Any) -> Iterator[torch.Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _plain_tensors(getattr(tensor, name))


def stored_bytes(values: Iterable[Any]) -> int:
    """The bytes of the codes, scales and plain tensors among `values`. What they share counts once."""
    tensors = (plain for it in values if isinstance(it, torch.Tensor) for plain in _plain_tensors(it))
    return sum({(it.device, it.data_ptr(), it.nbytes): it.nbytes for it in tensors}.values())


def save(model: nn.Module, path: Path) -> None:
    """Write the state dict as safetensors if the path ends so, and else by torch.save."""
    with atomic_write(path) as draft:
        if path.suffix != ".safetensors":
            with draft.open("wb") as file:
                torch.save(model.state_dict(), file)
            return
        # The format cannot share a tensor, so a second name for one goes into the metadata.
        state, first_names, tied = {}, dict[int, str](), {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if first_names.setdefault(id(tensor), name) == name:
                state[name] = tensor.detach()
            else:
                tied[name] = first_names[id(tensor)]
        tensors, metadata = flatten_tensor_state_dict(state)
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, draft, {**metadata, "tied": json.dumps(tied)})
