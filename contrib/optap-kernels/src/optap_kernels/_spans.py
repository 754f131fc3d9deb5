"""Read and write a span: consecutive elements, few enough to stay in the first-level cache.

The loops compute on float32 spans only, so one compilation serves all dtypes. The 16-bit conversions are
written with integers, because LLVM's own call a library that is missing where the processor lacks them.
"""

from typing import Any

from numba import float32

from optap_kernels._compiling import helper, inlined
from optap_kernels._simd import F32, LANES, U16, U32, convert, copy_bytes, load, store, view, where

FLOAT32, BFLOAT16, FLOAT16 = range(3)
INFINITY_BITS = 0x7F800000
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL_HALF = (127 - 14) << 23


@inlined
def address_of(base: int, index: int, dtype: int) -> int:
    return base + index * (4 if dtype == FLOAT32 else 2)


@inlined
def _from_half(bits: Any) -> Any:
    size = (bits & 0x7FFF) << 13
    normal = size + _REBIAS
    subnormal = view(U32, view(F32, size + _SMALLEST_NORMAL_HALF) - 2.0**-14)
    size = where(size < 1 << 23, subnormal, where(size >= 31 << 23, normal + _REBIAS, normal))
    return size | (bits & 0x8000) << 16


@inlined
def _to_half(bits: Any) -> Any:
    size = bits & 0x7FFFFFFF
    # Adding a half leaves the multiples of 2^-24 in the lowest bits, rounded.
    subnormal = view(U32, view(F32, size) + 0.5) - (126 << 23)
    normal = (size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13
    half = where(size >= (127 + 16) << 23, 0x7C00, where(size < _SMALLEST_NORMAL_HALF, subnormal, normal))
    return where(size > INFINITY_BITS, 0x7E00, half) | bits >> 16 & 0x8000


@helper
def read_span(source: int, count: int, dtype: int, multiple: int, buffer: int) -> int:
    """The address of `count` elements as float32, and zeros up to a `multiple`: `source` or `buffer`."""
    if dtype == FLOAT32:
        if not count & (multiple - 1):
            return source
        copy_bytes(buffer, source, 4 * count)
    else:
        for index in range(0, count, LANES):
            if count - index >= LANES:
                bits = convert(U32, load(U16, source, index))
            else:  # A whole vector would reach beyond the tensor.
                copy_bytes(buffer + 4 * index, source + 2 * index, 2 * (count - index))
                bits = convert(U32, load(U16, buffer, 2 * index))
            store(buffer, index, bits << 16 if dtype == BFLOAT16 else _from_half(bits))
    for index in range(count, count + (-count & (multiple - 1))):
        store(buffer, index, float32(0))
    return buffer


@helper
def write_span(target: int, count: int, dtype: int, buffer: int) -> None:
    """Write `count` float32 values from `buffer`, rounded to nearest even. This may overwrite `buffer`."""
    if dtype == FLOAT32:
        copy_bytes(target, buffer, 4 * count)
        return
    for index in range(0, count, LANES):
        bits = load(U32, buffer, index)
        if dtype == BFLOAT16:
            values = view(F32, bits)
            bits = where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        else:
            bits = _to_half(bits)
        if count - index >= LANES:
            store(target, index, convert(U16, bits))
        else:
            store(buffer, 0, convert(U16, bits))
            copy_bytes(target + 2 * index, buffer, 2 * (count - index))
