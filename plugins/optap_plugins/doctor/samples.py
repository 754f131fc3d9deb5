"""Take small samples of tensors, and read many numbers back from their devices at once."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from optap.features import local_part
from optap.tracing import tensors_in
from optap_plugins.wording import listed

K = TypeVar("K")


def readable(value: Any) -> torch.Tensor | None:
    """This rank's part of the first tensor in `value`, detached, if it is dense and holds real numbers."""
    tensor = value if isinstance(value, torch.Tensor) else next(iter(tensors_in(value)), None)
    if tensor is None or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    tensor = local_part(tensor)[0]
    is_plain = type(tensor) is torch.Tensor and not (tensor.is_complex() or tensor.is_quantized)
    is_8_bit_float = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor if is_plain and tensor.numel() and not is_8_bit_float else None


def sample(tensor: torch.Tensor, size: int = 1024) -> torch.Tensor:
    """A copy of about `size` elements, always from the same places of a tensor of this shape."""
    flat = tensor.reshape(-1)
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    return flat[:: (flat.numel() // size) | 1].clone()


def largest(tensor: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, as a number on the tensor's device."""
    low, high = torch.aminmax(tensor)
    return torch.maximum(-low, high)


def read(numbers: Mapping[K, torch.Tensor]) -> dict[K, Any]:
    """Tensors of one shape as Python numbers or lists, in one transfer."""
    if not numbers:
        return {}
    tensors = list(numbers.values())
    device = tensors[0].device
    if device.type == "cpu" and all(tensor.is_cpu for tensor in tensors):
        return {key: tensor.tolist() for key, tensor in numbers.items()}
    stacked = torch.stack([tensor.to(device, torch.float32) for tensor in tensors])
    return dict(zip(numbers, stacked.tolist(), strict=True))


def some_of(names: list[str]) -> str:
    """``a``, ``a and b``, or ``a, b, c and 9 more``."""
    return listed(names, 3)
