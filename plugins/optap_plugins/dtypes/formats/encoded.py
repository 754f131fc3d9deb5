"""Descriptors of encoded tensors."""

from typing import Any

import attrs
import torch

from optap import OptapError
from optap.runtime import Descriptor, ElementType, Encoded, Quantization

_SIGNED = (ElementType.INT4, ElementType.INT2)


@attrs.define
class EncodedValue:
    """`Encoded`: a format's codes with their scales. Codes of 4 and 2 bits are packed, as ONNX packs them."""

    # `restore_value` takes from this what a descriptor has no field for, such as the codebook.
    _described: Encoded | None = attrs.field(default=None, init=False, repr=False)

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, Encoded):
            return None
        if value.hadamard_signs is not None:
            raise OptapError(
                f"{name or 'The value'} holds a Hadamard transform, of which a descriptor cannot tell "
                "a backend. Pass its decode(), or encode it without the option hadamard."
            )
        restorer = EncodedValue()
        restorer._described = value
        packed = value.packed_as
        return Descriptor.of_tensor(
            value.codes if packed is None else _pack(value.codes, packed.bits),
            name,
            dtype=packed,
            shape=None if packed is None else value.codes.shape,
            quantization=_quantization(value),
            value_type=restorer,
        )

    def restore_value(self, descriptor: Descriptor) -> Encoded:
        codes = descriptor.to_tensor()
        if descriptor.dtype.bits < 8:
            codes = _unpack(codes, descriptor.dtype, torch.Size(descriptor.shape))
        restored = attrs.evolve(self._described, codes=codes) if self._described else Encoded(codes)
        if (found := descriptor.quantization) is None:
            return restored
        return attrs.evolve(
            restored,
            scales=found.scales,
            block=(found.block,) if isinstance(found.block, int) else found.block,
            zero_points=found.zero_points,
            tensor_scale=found.tensor_scale,
        )


def _quantization(value: Encoded) -> Quantization | None:
    if value.scales is None:
        scale = value.tensor_scale
        return None if scale is None else Quantization(torch.ones_like(scale), tensor_scale=scale)
    whole = Quantization(value.scales, value.zero_points, block=value.block, tensor_scale=value.tensor_scale)
    if value.block is None or len(value.block) > 1:
        return whole
    return attrs.evolve(whole, axis=value.codes.dim() - 1, block=value.block[0])


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    flat = codes.reshape(-1).view(torch.uint8) & (2**bits - 1)
    groups = torch.nn.functional.pad(flat, (0, -flat.numel() % (8 // bits))).view(-1, 8 // bits)
    return (groups << _shifts(bits, codes.device)).sum(-1, dtype=torch.uint8)


def _unpack(data: torch.Tensor, element: ElementType, shape: torch.Size) -> torch.Tensor:
    # Each code goes to the top of a byte, so that the shift back down extends a sign.
    spare = 8 - element.bits
    codes = data.unsqueeze(-1) << (spare - _shifts(element.bits, data.device))
    codes = (codes.view(torch.int8) if element in _SIGNED else codes) >> spare
    return codes.reshape(-1)[: shape.numel()].view(shape)


def _shifts(bits: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
