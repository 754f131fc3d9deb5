"""The element types of descriptors, under ONNX's codes."""

import enum

import torch


class ElementType(enum.IntEnum):
    """The ``dtype`` of a `Descriptor`. The value is its ONNX code; `OPAQUE` has no known layout."""

    OPAQUE = 0
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1 = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26

    @property
    def bits(self) -> int:
        """The size of one element. Below 8, elements are packed into bytes, the first in the low bits."""
        return _PACKED_BITS.get(self) or 8 * self.torch_dtype.itemsize

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype of a tensor that stores such elements: uint8 for packed and opaque ones."""
        return _TO_TORCH.get(self, torch.uint8)

    @staticmethod
    def of(dtype: torch.dtype) -> "ElementType | None":
        """The element type of a torch dtype, if ONNX has one."""
        return _FROM_TORCH.get(dtype)


_PACKED_BITS = {
    ElementType.UINT4: 4,
    ElementType.INT4: 4,
    ElementType.FLOAT4_E2M1: 4,
    ElementType.UINT2: 2,
    ElementType.INT2: 2,
}
_TO_TORCH: dict[ElementType, torch.dtype] = {
    element: getattr(torch, element.name.lower())
    for element in ElementType
    if element and element not in _PACKED_BITS
}
_FROM_TORCH = {dtype: element for element, dtype in _TO_TORCH.items()}
