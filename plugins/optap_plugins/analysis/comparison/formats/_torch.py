"""The private names of torch that reading a quantized weight takes."""

import warnings
from typing import Any

import torch


def parts_of(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors inside a subclass and its other attributes, by name. Both are empty for a plain tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}, {}
    names, context = tensor.__tensor_flatten__()
    parts = {name: it for name in names if isinstance(it := getattr(tensor, name), torch.Tensor)}
    return parts, {**vars(tensor), **(context if isinstance(context, dict) else {})}


def unpack(op: str, packed: Any) -> torch.Tensor:
    """The weight inside the packed parameters that an operator of ``torch.ops.quantized`` is given."""
    ops = torch.ops.quantized
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quantized tensor creation functions.*deprecated")
        if op.startswith("embedding"):
            weight: torch.Tensor = ops.embedding_bag_unpack(packed)
        else:
            weight, _ = (ops.linear_unpack_fp16 if op.endswith("fp16") else ops.linear_unpack)(packed)
    return weight


def decode(op: str, packed: Any) -> torch.Tensor:
    """The numbers that the operator computes with."""
    weight = unpack(op, packed)
    if op.endswith("4bit"):
        # Its scales and offsets are in float16, which unpacking does not give back exactly.
        table: torch.Tensor = torch.ops.quantized.embedding_4bit(
            packed, torch.arange(len(weight), device="cpu")
        )
        return table
    return weight.dequantize()
