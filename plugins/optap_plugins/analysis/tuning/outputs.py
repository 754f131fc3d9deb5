"""Which tensor of a model's output counts, and which of its positions."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

import optap
from optap_plugins.examples import Example, split_example

OutputChoice: TypeAlias = str | int | Callable[[Any], torch.Tensor] | None
MaskChoice: TypeAlias = Callable[[Any], torch.Tensor | None] | None

_NO_LABEL = -100  # the ignore_index of cross_entropy


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The floating-point tensors in `value`, with names such as ``logits`` or ``1.boxes``."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point():
            yield name, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        items = [("logits", getattr(value, "logits", None))] if hasattr(value, "logits") else []
    for key, item in items:
        yield from named_tensors(item, f"{name}.{key}" if name else str(key))


def choose_output(output: Any, choice: str | int | None) -> str | None:
    """The name of the tensor to judge by: the user's, else the logits, else the first that is no loss."""
    found = dict(named_tensors(output))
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
