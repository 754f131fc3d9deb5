"""Descriptors, and the runtime that runs a module on another backend."""

from optap.runtime._convert import describe
from optap.runtime._descriptor import Descriptor, Quantization, ValueType
from optap.runtime._elements import ElementType

__all__ = [
    "Descriptor",
    "ElementType",
    "Quantization",
    "ValueType",
    "describe",
]
