"""Descriptors: what a backend needs to know of a value to use its memory in place."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import attrs
import numpy
import torch

from optap._errors import OptapError
from optap.runtime._elements import ElementType


class ValueType(Protocol):
    """The methods with which a ``dtype`` plugin converts values to descriptors and back.

    An offloaded module receives the restored value, or a plain tensor if the plugin sets
    ``enters_as_tensor = True``.
    """

    def describe_value(self, value: Any, name: str) -> "Descriptor | None":
        """A descriptor of `value` that shares its memory, or None if the value is of another type."""

    def restore_value(self, descriptor: "Descriptor") -> Any:
        """The value that `descriptor` stands for, on the same memory."""


@attrs.frozen(eq=False)
class Quantization:
    """The scales of a quantized `Descriptor`, which a dtype plugin fills in and a backend reads.

    Stored elements stand for ``(element - zero_point) * scale * tensor_scale``.

    As in ONNX, there is one scale for the tensor; or one for each index along `axis`; or one for each
    `block` elements along `axis`, and `scales` then has the rank of the tensor. A tuple as `block` gives
    tiles over the last axes. The last block may be shorter than the others.
    """

    scales: torch.Tensor
    zero_points: torch.Tensor | None = None
    axis: int | None = attrs.field(default=None, kw_only=True)
    block: int | tuple[int, ...] | None = attrs.field(default=None, kw_only=True)
    tensor_scale: torch.Tensor | None = attrs.field(default=None, kw_only=True)


QUANTIZATION_TENSORS = ("scales", "zero_points", "tensor_scale")


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a fake tensor, without memory, on which torch exports and infers shapes."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a contiguous tensor of `shape`."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


@attrs.frozen(eq=False)
class Descriptor:
    """A value's memory and layout. It copies nothing, and keeps the memory alive through `owner`.

    `strides` count elements. `pointer` is the address of the first element, on the `memory` (a torch
    device type) numbered `device_index`. An `offline` descriptor has a type and a shape but no data.
    `value_type` is the plugin that turns the descriptor back into a value; None stands for a tensor.
    """

    name: str
    dtype: ElementType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pointer: int = 0
    owner: Any = attrs.field(default=None, repr=False)
    memory: str = "cpu"
    device_index: int = 0
    quantization: Quantization | None = None
    offline: bool = False
    value_type: ValueType | None = attrs.field(default=None, repr=False)

    @staticmethod
    def of_tensor(
        tensor: torch.Tensor,
        name: str = "",
        *,
        dtype: ElementType | None = None,
        shape: Sequence[int] | None = None,
        quantization: Quantization | None = None,
        value_type: ValueType | None = None,
    ) -> "Descriptor":
        """Describe the memory of a dense tensor; one on the meta device is offline.

        With `dtype` and `shape`, a contiguous tensor's bytes are read as such elements, packed ones included.
        """
        element = ElementType.of(tensor.dtype) if dtype is None else dtype
        if element is None:
            raise OptapError(f"{name or 'The tensor'} is of {tensor.dtype}, which has no ONNX element type.")
        if shape is None and element.bits == 8 * tensor.itemsize:
            shape, strides = tensor.shape, tensor.stride()
        else:
            shape = tensor.shape if shape is None else shape
            strides = dense_strides(shape)
            needed = -(-math.prod(shape) * element.bits // 8)
            if not tensor.is_contiguous() or tensor.nbytes < needed:
                raise OptapError(
                    f"{name or 'The tensor'} must be contiguous and hold {needed} bytes, "
                    f"to be read as {element.name.lower()} of shape {tuple(shape)}."
                )
        device, offline = tensor.device, tensor.is_meta
        return Descriptor(
            name,
            element,
            tuple(shape),
            strides,
            0 if offline or is_symbolic(tensor) else tensor.data_ptr(),
            # An alias holds on to this storage even if the tensor is later given another.
            None if offline else tensor.detach(),
            "cpu" if offline else device.type,
            device.index or 0,
            quantization,
            offline,
            value_type,
        )

    @property
    def nbytes(self) -> int:
        """The size of the elements, were they contiguous."""
        return -(-math.prod(self.shape) * self.dtype.bits // 8)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, with no gaps."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.memory == "cpu" else torch.device(self.memory, self.device_index)

    def to_tensor(self) -> torch.Tensor:
        """The stored elements, as a tensor on the same memory. Packed ones come as a flat run of bytes.

        Quantization is not applied: `to_value` keeps it.
        """
        if self.offline or self.dtype is ElementType.OPAQUE:
            why = "is offline: it carries no data" if self.offline else "is opaque: use to_value()"
            raise OptapError(f"The descriptor {self.name!r} {why}.")
        dtype, shape, strides = self.dtype.torch_dtype, self.shape, self.strides
        if self.dtype.bits < 8:
            shape, strides = (self.nbytes,), (1,)
        owner = self.owner
        if isinstance(owner, torch.Tensor) and is_symbolic(owner):
            return owner if owner.dtype == dtype else owner.view(dtype)
        if (
            type(owner) is torch.Tensor
            and (owner.dtype, owner.shape, owner.stride()) == (dtype, shape, strides)
            and owner.data_ptr() == self.pointer
        ):
            return owner.detach()
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if not self.pointer or any(stride < 0 for stride in strides):
            why = "negative strides, which a tensor cannot have" if self.pointer else "a null pointer"
            raise OptapError(f"The descriptor {self.name!r} has {why}.")
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return self._bytes(span * dtype.itemsize).view(dtype).as_strided(shape, strides)

    def to_value(self) -> Any:
        """The value, of the type that was described, on the same memory."""
        return self.to_tensor() if self.value_type is None else self.value_type.restore_value(self)

    def parts(self) -> list["Descriptor"]:
        """The plain tensors that the value consists of: its elements, then those of its quantization.

        Packed elements come as bytes. An opaque value has no parts.
        """
        if self.dtype is ElementType.OPAQUE:
            return []
        if self.quantization is None and self.dtype.bits >= 8:
            return [self]
        parts = [attrs.evolve(self, quantization=None, value_type=None)]
        if self.dtype.bits < 8:
            parts[0] = attrs.evolve(parts[0], dtype=ElementType.UINT8, shape=(self.nbytes,), strides=(1,))
        for field in QUANTIZATION_TENSORS:
            if (tensor := getattr(self.quantization, field, None)) is not None:
                parts.append(Descriptor.of_tensor(tensor, f"{self.name}.{field}"))
        return parts

    def __copy__(self) -> "Descriptor":
        return attrs.evolve(self)

    def __getstate__(self) -> dict[str, Any]:
        fields = attrs.asdict(self, recurse=False)
        # Only the place of the owner's own first element can be found again in a copy of the owner.
        is_at_owner = all(fields[name] == value for name, value in _place_of_owner(fields).items())
        return fields if is_at_owner else fields | {"pointer": 0}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle or a deep copy has an owner of its own, so the stored address is that of other memory."""
        Descriptor.__init__(self, **(fields | _place_of_owner(fields)))

    def _bytes(self, count: int) -> torch.Tensor:
        # The tensor holds the buffer object, and that holds the owner.
        if self.memory == "cpu":
            buffer = _HostBytes(self.pointer, count, self.owner)
            return torch.from_numpy(numpy.asarray(buffer))
        if self.memory == "cuda":
            return torch.as_tensor(_CudaBytes(self.pointer, count, self.owner), device=self.device)
        raise OptapError(f"The descriptor {self.name!r} points into {self.memory} memory, which is unknown.")


def _place_of_owner(fields: dict[str, Any]) -> dict[str, Any]:
    """A descriptor's fields that say where its owner's data is; a null pointer if that is unknown."""
    owner = fields["owner"]
    if fields["pointer"] and isinstance(owner, torch.Tensor):
        return {
            "pointer": owner.data_ptr(),
            "memory": owner.device.type,
            "device_index": owner.device.index or 0,
        }
    if fields["pointer"] and isinstance(owner, numpy.ndarray) and owner.shape == fields["shape"]:
        # A copy of an array is laid out anew, whereas that of a tensor keeps its strides.
        return {
            "pointer": owner.ctypes.data,
            "strides": tuple(size // owner.itemsize for size in owner.strides),
        }
    return {"pointer": 0}


@attrs.frozen
class _Bytes:
    """A span of raw memory and its owner, from which `Descriptor.to_tensor` makes a tensor without a copy."""

    pointer: int
    count: int
    owner: Any

    def interface(self) -> dict[str, Any]:
        return {"data": (self.pointer, False), "shape": (self.count,), "typestr": "|u1", "version": 3}


class _HostBytes(_Bytes):
    """`_Bytes` in the CPU's memory, which NumPy can read."""

    __array_interface__ = property(_Bytes.interface)


class _CudaBytes(_Bytes):
    """`_Bytes` in a GPU's memory, which ``torch.as_tensor`` can read."""

    __cuda_array_interface__ = property(_Bytes.interface)
