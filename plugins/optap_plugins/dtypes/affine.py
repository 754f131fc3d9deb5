"""Affine-quantized tensors: optap's own type, and torch's."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Self

import attrs
import torch
from torch.overrides import TorchFunctionMode

from optap import OptapError
from optap.runtime import Descriptor, ElementType, Quantization

__all__ = ["AffineTensor"]

_is_exporting = ContextVar("optap_exporting", default=False)
_INTEGERS = (torch.uint8, torch.int8, torch.int32)
# torch has deprecated its quantized dtypes, so none of them may be taken for granted.
_TORCH_ELEMENTS: dict[torch.dtype, ElementType] = {
    getattr(torch, name): element
    for name, element in [
        ("quint8", ElementType.UINT8),
        ("qint8", ElementType.INT8),
        ("qint32", ElementType.INT32),
    ]
    if hasattr(torch, name)
}


def _as_tensor(value: "torch.Tensor | float") -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value)


@attrs.frozen(eq=False)
class AffineTensor:
    """A quantized input or result of an offloaded module, standing for ``(data - zero_points) * scales``.

    There is one scale and zero point for the tensor, or one for each index along `axis`.
    """

    data: torch.Tensor
    scales: torch.Tensor = attrs.field(converter=_as_tensor)
    zero_points: torch.Tensor = attrs.field(converter=_as_tensor, factory=lambda: torch.tensor(0))
    axis: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.data.dtype not in _INTEGERS:
            raise OptapError(f"An AffineTensor holds uint8, int8 or int32, not {self.data.dtype}.")
        if self.axis is not None and not -self.data.dim() <= self.axis < self.data.dim():
            raise OptapError(f"An AffineTensor of {self.data.dim()} axes has no axis {self.axis}.")
        count = 1 if self.axis is None else self.data.shape[self.axis]
        if self.scales.numel() != count or (self.zero_points.dim() and self.zero_points.numel() != count):
            raise OptapError(
                f"An AffineTensor with axis={self.axis} needs {count} scales and zero points, "
                f"not {self.scales.numel()} and {self.zero_points.numel()}."
            )

    @classmethod
    def quantize(
        cls,
        tensor: torch.Tensor,
        scales: torch.Tensor | float,
        zero_points: torch.Tensor | int = 0,
        *,
        axis: int | None = None,
        dtype: torch.dtype = torch.int8,
    ) -> "AffineTensor":
        """Round `tensor` to the nearest integers of `dtype`, saturating."""
        like = cls(torch.empty_like(tensor, dtype=dtype), scales, zero_points, axis)
        return like._rounded(tensor / like._spread(like.scales))

    def _rounded(self, levels: torch.Tensor) -> Self:
        # float32 cannot hold int32's limits.
        levels = levels.round().to(torch.float64 if self.data.dtype is torch.int32 else torch.float32)
        limits = torch.iinfo(self.data.dtype)
        data = (levels + self._spread(self.zero_points)).clamp(limits.min, limits.max)
        return attrs.evolve(self, data=data.to(self.data.dtype))

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self) -> torch.Tensor:
        """The real values, in float32."""
        levels = self.data.long() - self._spread(self.zero_points)
        return levels.float() * self._spread(self.scales).float()

    def _spread(self, values: torch.Tensor) -> torch.Tensor:
        shape = [1] * self.data.dim()
        if self.axis is not None:
            shape[self.axis] = -1
        return values.to(self.data.device).reshape(shape)


@attrs.frozen
class Affine:
    """`AffineTensor`: uint8, int8 or int32 with scales and zero points, per tensor or per axis."""

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, AffineTensor):
            return None
        axis = None if value.axis is None else value.axis % value.data.dim()
        quantization = Quantization(value.scales, value.zero_points, axis=axis)
        return Descriptor.of_tensor(value.data, name, quantization=quantization, value_type=self)

    def restore_value(self, descriptor: Descriptor) -> AffineTensor:
        scales, zero_points, axis = _parameters(descriptor)
        return AffineTensor(descriptor.to_tensor(), scales, zero_points, axis)


@attrs.frozen
class TorchQuantized:
    """torch's quint8, qint8 and qint32 tensors, per tensor or per channel."""

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, torch.Tensor) or not value.is_quantized:
            return None
        if value.dtype not in _TORCH_ELEMENTS:
            raise OptapError(f"{name or 'The value'} is of {value.dtype}. Use quint8, qint8 or qint32.")
        if value.qscheme() == torch.per_tensor_affine:
            scale = torch.tensor(value.q_scale(), dtype=torch.float64)
            quantization = Quantization(scale, torch.tensor(value.q_zero_point()))
        else:
            scales, zero_points = value.q_per_channel_scales(), value.q_per_channel_zero_points()
            quantization = Quantization(scales, zero_points, axis=value.q_per_channel_axis())
        integers = torch.empty(0, dtype=_TORCH_ELEMENTS[value.dtype].torch_dtype, device=value.device)
        integers.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return Descriptor.of_tensor(integers, name, quantization=quantization, value_type=self)

    @contextlib.contextmanager
    def exporting(self) -> Iterator[None]:
        """torch cannot export its quantized tensors, so an `AffineTensor` stands in for them."""
        token = _is_exporting.set(True)
        try:
            with _QuantizeToAffine():
                yield
        finally:
            _is_exporting.reset(token)

    def restore_value(self, descriptor: Descriptor) -> "torch.Tensor | AffineTensor":
        scales, zero_points, axis = _parameters(descriptor)
        if not descriptor.pointer and _is_exporting.get():
            return _ExportableQuantized(descriptor.to_tensor(), scales, zero_points, axis)
        scales = scales.detach()
        dtype = next(dtype for dtype, element in _TORCH_ELEMENTS.items() if element is descriptor.dtype)
        data = descriptor.to_tensor()
        # A tiny tensor gets the quantizer, and is then pointed at the real data.
        if axis is None:
            seed = torch.zeros(1, device=data.device)
            value = torch.quantize_per_tensor(seed, float(scales), int(zero_points), dtype)
        else:
            seed = torch.zeros([n if i == axis else 1 for i, n in enumerate(data.shape)], device=data.device)
            value = torch.quantize_per_channel(seed, scales, zero_points.expand(scales.shape), axis, dtype)
        return value.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())


class _ExportableQuantized(AffineTensor):
    """An `AffineTensor` with the methods of torch's quantized tensors, which it replaces in an export."""

    def int_repr(self) -> torch.Tensor:
        return self.data

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].dequantize() if func is torch.dequantize else NotImplemented


def _quantize(
    input: torch.Tensor, scales: Any, zero_points: Any, axis: int | None, dtype: torch.dtype
) -> _ExportableQuantized:
    scales = torch.as_tensor(scales, dtype=torch.float64)
    zero_points = torch.as_tensor(zero_points, dtype=torch.int64)
    like = _ExportableQuantized(input.to(_TORCH_ELEMENTS[dtype].torch_dtype), scales, zero_points, axis)
    # torch multiplies by the reciprocal, which now and then rounds otherwise than a division.
    return like._rounded(input * (1 / like._spread(scales).float()))


def _per_tensor(input: torch.Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> _ExportableQuantized:
    return _quantize(input, scale, zero_point, None, dtype)


class _QuantizeToAffine(TorchFunctionMode):
    """During an export, makes torch's ``quantize_per_*`` functions return an `_ExportableQuantized`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[str, Any] = {"quantize_per_tensor": _per_tensor, "quantize_per_channel": _quantize}
        return replacements.get(getattr(func, "__name__", ""), func)(*args, **(kwargs or {}))


def _parameters(descriptor: Descriptor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    quantization = descriptor.quantization
    if quantization is None or quantization.block is not None or quantization.tensor_scale is not None:
        raise OptapError(f"The descriptor {descriptor.name!r} is not quantized per tensor or per axis.")
    zero_points = torch.tensor(0) if quantization.zero_points is None else quantization.zero_points
    return quantization.scales, zero_points, quantization.axis
