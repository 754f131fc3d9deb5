"""Which tensor of a model's output counts, and which of its positions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

import optap
from optap.tracing import named_tensors
from optap_plugins.examples import Example, split_example

OutputChoice: TypeAlias = str | int | Callable[[Any], torch.Tensor] | None
MaskChoice: TypeAlias = Callable[[Any], torch.Tensor | None] | None

_NO_LABEL = -100  # the ignore_index of cross_entropy


def float_outputs(output: Any) -> dict[str, torch.Tensor]:
    """The floating-point tensors in a model's output, with names such as ``logits`` or ``1.boxes``."""
    # Of an object that is no container, such as a cache, only the logits count.
    in_containers = dict(named_tensors(output))
    everything = named_tensors(output, objects=True)
    found = {name: it for name, it in everything if name in in_containers or "logits" in name.split(".")}
    found |= named_tensors(getattr(output, "logits", None), "logits")  # it may be a property
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}


def choose_output(output: Any, choice: str | int | None) -> str | None:
    """The name of the tensor to judge by: the user's, else the logits, else the first that is no loss."""
    found = float_outputs(output)
    if choice is not None:
        if str(choice) not in found:
            hint = optap.suggest(str(choice), filter(None, found))
            raise optap.ConfigError(f"The model's output has no floating-point tensor {choice!r}.{hint}")
        return str(choice)
    if "logits" in found:
        return "logits"
    return next((name for name, tensor in found.items() if tensor.dim()), next(iter(found), None))


def _arguments(model: nn.Module, batch: Example) -> dict[str, Any]:
    args, kwargs = split_example(batch)
    try:
        return {**inspect.signature(model.forward).bind_partial(*args).arguments, **kwargs}
    except (TypeError, ValueError):
        return kwargs


def real_positions(model: nn.Module, batch: Example) -> torch.Tensor | None:
    """True where the output's position is no padding, if the batch has a mask of a well-known name."""
    given = {name: value for name, value in _arguments(model, batch).items() if value is not None}
    # With a decoder, the output's positions are the decoder's, whatever the encoder's mask says.
    decodes = "tgt" in given or any(name.startswith("decoder_") for name in given)
    config = getattr(model, "config", None)
    if decodes := decodes or getattr(config, "is_encoder_decoder", False):
        real, padded = ["decoder_attention_mask"], ["tgt_key_padding_mask"]
    else:
        real, padded = ["attention_mask"], ["src_key_padding_mask", "key_padding_mask"]
    for name in (*real, *padded):
        mask = given.get(name)
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            return mask != 0 if name in real else mask == 0
    return _decoder_positions(given, getattr(config, "pad_token_id", None)) if decodes else None


def _decoder_positions(given: Mapping[str, Any], pad: object) -> torch.Tensor | None:
    """A causal decoder needs no mask for padding at the end, so it often gets none."""
    labels, ids = given.get("labels"), given.get("decoder_input_ids")
    if isinstance(labels, torch.Tensor) and labels.dim() == 2:
        return (labels != _NO_LABEL) & (labels != pad if isinstance(pad, int) else True)
    if isinstance(ids, torch.Tensor) and ids.dim() == 2 and isinstance(pad, int):
        real = ids != pad
        real[:, :1] = True  # T5 starts with its padding token
        return real
    return None
