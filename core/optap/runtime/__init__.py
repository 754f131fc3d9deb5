"""Descriptors, number formats, the protocols of backends and strategies, and the way in to offloading."""

from optap.runtime._convert import describe
from optap.runtime._descriptor import Descriptor, Quantization, ValueType
from optap.runtime._elements import ElementType
from optap.runtime._formats import ElementRange, Encoded, NumberFormat, fake_quantize
from optap.runtime._offload import offload
from optap.runtime._offloaded import Offloaded
from optap.runtime._protocols import (
    Backend,
    BackendError,
    BatchStrategy,
    Cancellation,
    Computation,
    Executable,
    Inspection,
    OffloadTimeoutError,
)

__all__ = [
    "Backend",
    "BackendError",
    "BatchStrategy",
    "Cancellation",
    "Computation",
    "Descriptor",
    "ElementRange",
    "ElementType",
    "Encoded",
    "Executable",
    "Inspection",
    "NumberFormat",
    "OffloadTimeoutError",
    "Offloaded",
    "Quantization",
    "ValueType",
    "describe",
    "fake_quantize",
    "offload",
]
