"""Descriptors, and the runtime that runs a module on another backend."""

from optap.runtime._convert import describe
from optap.runtime._descriptor import Descriptor, Quantization, ValueType
from optap.runtime._elements import ElementType
from optap.runtime._formats import ElementRange, Encoded, NumberFormat, fake_quantize

__all__ = [
    "Descriptor",
    "ElementRange",
    "ElementType",
    "Encoded",
    "NumberFormat",
    "Quantization",
    "ValueType",
    "describe",
    "fake_quantize",
]
