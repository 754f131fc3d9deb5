"""NumPy arrays, and any other array that speaks DLPack."""

from typing import Any

import attrs
import numpy
import torch
from torch.utils.dlpack import from_dlpack

from optap import OptapError
from optap.runtime import Descriptor, ElementType

# NumPy and ml_dtypes name their types as ONNX's table does, so neither needs a list here.
_ELEMENTS = {element.name.lower(): element for element in ElementType if element and element.bits >= 8}


@attrs.frozen
class NumPy:
    """NumPy arrays with any strides, including those of ml_dtypes' bfloat16 and float8 types."""

    enters_as_tensor = True

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if not isinstance(value, numpy.ndarray):
            return None
        label = name or "The value"
        if isinstance(value, numpy.ma.MaskedArray):
            raise OptapError(f"{label} is a masked array. Pass its data and its mask apart.")
        element = _ELEMENTS.get(value.dtype.name)
        if element is None:
            raise OptapError(f"{label} is an array of {value.dtype}, which has no ONNX element type.")
        if not value.dtype.isnative or any(stride % value.itemsize for stride in value.strides):
            raise OptapError(f"{label} is byte-swapped or misaligned. Pass a copy in the native layout.")
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return Descriptor(name, element, value.shape, strides, value.ctypes.data, value, value_type=self)

    def restore_value(self, descriptor: Descriptor) -> Any:
        owner = descriptor.owner
        place = descriptor.shape, descriptor.pointer
        if isinstance(owner, numpy.ndarray) and (owner.shape, owner.ctypes.data) == place:
            return owner
        tensor = descriptor.to_tensor()
        same_size = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, tensor.dtype)
        return tensor.view(same_size).numpy().view(descriptor.dtype.name.lower())


@attrs.frozen
class DLPack:
    """Arrays of other libraries (JAX, CuPy and so on), through ``__dlpack__``. They come back as tensors."""

    enters_as_tensor = True

    def describe_value(self, value: Any, name: str) -> Descriptor | None:
        if isinstance(value, torch.Tensor | type) or not hasattr(value, "__dlpack__"):
            return None
        return Descriptor.of_tensor(from_dlpack(value), name)

    def restore_value(self, descriptor: Descriptor) -> torch.Tensor:
        return descriptor.to_tensor()
