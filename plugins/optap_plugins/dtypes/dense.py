"""Dense torch tensors."""

from typing import Any

import attrs
import torch

from optap import OptapError
from optap.runtime import Descriptor, ElementType


@attrs.frozen
class Dense:
    """Dense torch tensors of every dtype that ONNX has, with any strides, on any device."""

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, torch.Tensor) or value.is_quantized:
            return None
        # A subclass with its own dispatch (DTensor, packed weights) keeps its data elsewhere.
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        if value.is_nested or value.layout is not torch.strided:
            layout = "nested" if value.is_nested else str(value.layout)
            raise OptapError(f"{name or 'The value'} is a {layout} tensor. Pass a dense one.")
        if value.dtype is torch.float4_e2m1fn_x2 and value.dim():
            shape = (*value.shape[:-1], 2 * value.shape[-1])
            packed = value.view(torch.uint8)
            return Descriptor.of_tensor(
                packed, name, dtype=ElementType.FLOAT4_E2M1, shape=shape, value_type=self
            )
        # A lazy conjugate or negation is a flag on the tensor, which its memory does not show.
        return Descriptor.of_tensor(value.resolve_conj().resolve_neg(), name)

    def restore_value(self, descriptor: Descriptor) -> torch.Tensor:
        tensor = descriptor.to_tensor()
        if descriptor.dtype is ElementType.FLOAT4_E2M1:
            *leading, last = descriptor.shape
            return tensor.view(*leading, last // 2).view(torch.float4_e2m1fn_x2)
        return tensor
