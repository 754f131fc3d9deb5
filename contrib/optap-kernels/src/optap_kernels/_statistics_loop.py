"""The compiled loop of the statistics. It reads each span from memory once, and then works in the cache."""

import math
from typing import Any

from numba import float32, float64, int64, uint8, uint32

from optap_kernels._compiling import helper, inlined
from optap_kernels._simd import (
    BYTE_LANES,
    BYTES,
    F32,
    F64,
    LANES,
    U32,
    WIDE_F32,
    WIDE_F64,
    WIDE_LANES,
    WIDE_U32,
    add_square,
    at_least,
    at_most,
    bit_count,
    bit_mask,
    convert,
    lane_max,
    lane_min,
    lane_sum,
    load,
    lowest_bit,
    magnitude,
    prefetch,
    splat,
    stack_buffer,
    store,
    view,
)
from optap_kernels._spans import INFINITY_BITS, address_of, read_span

SPAN = 4096
FIRST_BIN, BINS = -149, 277
# Flags for what `summarize` computes beside the extremes, the sum, the squares and the non-finite counts.
MAGNITUDES, ZEROS, HISTOGRAM, DEVIATIONS = 1, 2, 4, 8
SIGNATURE = "(int64, int64, int64, int64, int64, float64, int64[::1])"
_BIN_OF_EXPONENT = -127 - FIRST_BIN  # added to the field of a float32


@inlined
def _sums(values: int, count: int, upcoming: int, has_magnitudes: bool) -> Any:
    """The extremes apart from NaN, and the sums of the values, their squares and perhaps their magnitudes."""
    low, high = splat(WIDE_F32, math.inf), splat(WIDE_F32, -math.inf)
    total = magnitudes = squares = more_squares = splat(WIDE_F64, 0)
    whole = count & -2 * WIDE_LANES
    for index in range(0, whole, 2 * WIDE_LANES):
        # Memory would be idle during the further passes, so the next span is fetched now.
        prefetch(upcoming + 4 * index)
        prefetch(upcoming + 4 * index + 64)
        first, second = load(WIDE_F32, values, index), load(WIDE_F32, values, index + WIDE_LANES)
        low, high = at_most(at_most(low, first), second), at_least(at_least(high, first), second)
        a, b = convert(WIDE_F64, first), convert(WIDE_F64, second)
        total += a + b
        if has_magnitudes:
            magnitudes += magnitude(a) + magnitude(b)
        squares, more_squares = add_square(squares, a), add_square(more_squares, b)
    lowest, highest = float64(lane_min(low)), float64(lane_max(high))
    sums = lane_sum(total), lane_sum(squares + more_squares), lane_sum(magnitudes)
    for index in range(whole, count):
        value = float64(load(float32, values, index))
        lowest, highest = min(lowest, value), max(highest, value)
        sums = sums[0] + value, sums[1] + value * value, sums[2] + abs(value)
    return lowest, highest, sums[0], sums[1], sums[2]


@helper
def _deviations(values: int, count: int, mean: float) -> float:
    squares = splat(F64, 0)
    whole = count & -LANES
    for index in range(0, whole, LANES):
        squares = add_square(squares, convert(F64, load(F32, values, index)) - mean)
    total: float = lane_sum(squares)
    for index in range(whole, count):
        total += (load(float32, values, index) - mean) ** 2
    return total


@helper
def _nonfinite(values: int, count: int) -> tuple[int, int]:
    nans = infs = splat(U32, 0)
    for index in range(0, count, LANES):
        bits = load(U32, values, index) & 0x7FFFFFFF
        nans += convert(U32, bits > INFINITY_BITS)
        infs += convert(U32, bits == INFINITY_BITS)
    return int64(lane_sum(nans)), int64(lane_sum(infs))


@helper
def _scan_zeros(values: int, count: int) -> tuple[int, float]:
    """The number of zeros, and the smallest other magnitude."""
    nonzero, smallest = 0, splat(WIDE_U32, (INFINITY_BITS << 1) - 2)
    for index in range(0, count, WIDE_LANES):
        bits = load(WIDE_U32, values, index) << 1
        nonzero += bit_count(bit_mask(bits != 0))
        smallest = at_most(smallest, bits - 2)  # Zero wraps around, and becomes the largest.
    return count - nonzero, float64(lane_min(view(WIDE_F32, (smallest + 2) >> 1)))


@helper
def _write_exponents(values: int, count: int, exponents: int) -> int:
    """Write the exponent fields as bytes, in another order. Return how many of them are not zero."""
    normal = 0
    for index in range(0, count, BYTE_LANES):
        found = load(WIDE_U32, values, index) >> 23 & 0xFF
        found |= load(WIDE_U32, values, index + WIDE_LANES) >> 15 & 0xFF00
        found |= load(WIDE_U32, values, index + 2 * WIDE_LANES) >> 7 & 0xFF0000
        found |= load(WIDE_U32, values, index + 3 * WIDE_LANES) << 1 & 0xFF000000
        store(exponents, index, view(BYTES, found))
        normal += bit_count(bit_mask(view(BYTES, found) != 0))
    return normal


@helper
def _count_exponents(exponents: int, count: int, normal: int, top: int, bins: Any) -> None:
    """Add the `normal` exponent fields that are not zero to the histogram. None is above `top`.

    Most values lie within a dozen powers of two of the largest. Those bins are counted by comparing whole
    vectors, four bins to a pass, which is several times quicker than an increment for each element.
    """
    left = normal
    for _ in range(8):
        if left < 24 or not 4 < top < 255:
            break
        a = b = c = d = 0
        for index in range(0, count, BYTE_LANES):
            found = load(BYTES, exponents, index)
            a += bit_count(bit_mask(found == top))
            b += bit_count(bit_mask(found == top - 1))
            c += bit_count(bit_mask(found == top - 2))
            d += bit_count(bit_mask(found == top - 3))
        for number in (a, b, c, d):
            bins[top + _BIN_OF_EXPONENT] += number
            left -= number
            top -= 1
    for index in range(0, count if left else 0, BYTE_LANES):
        # The subtraction wraps the field of zeros and subnormals around. That of inf and NaN is 255.
        mask = bit_mask(load(BYTES, exponents, index) - 1 < min(top, 254))
        while mask:
            lane = lowest_bit(mask)
            bins[load(uint8, exponents, index + lane) + _BIN_OF_EXPONENT] += 1
            mask ^= 1 << lane  # `mask - 1` would overflow with only the sign bit left


@helper
def _count_subnormals(values: int, count: int, bins: Any) -> None:
    for index in range(count):
        bits = int64(load(uint32, values, index)) & 0x7FFFFFFF
        if 0 < bits < 1 << 23:
            position = 0
            while bits >> position > 1:
                position += 1
            bins[position] += 1


def summarize(base: int, dtype: int, start: int, stop: int, flags: int, mean: float, bins: Any) -> Any:
    """Sum up the elements from `start` to `stop`, and add them to `bins` if `flags` has HISTOGRAM.

    With DEVIATIONS, only `squares` is set: to the sum of the squared distances from `mean`.
    """
    buffer, exponents = stack_buffer(4096), stack_buffer(1024)
    low, high, smallest = math.inf, -math.inf, math.inf
    total = squares = magnitudes = 0.0
    nans = infs = zeros = 0
    for first in range(start, stop, SPAN):
        count = min(SPAN, stop - first)
        values = read_span(address_of(base, first, dtype), count, dtype, int64(BYTE_LANES), buffer)
        if flags & DEVIATIONS:
            squares += _deviations(values, count, mean)
            continue
        upcoming = address_of(base, first + SPAN, dtype)
        if flags & MAGNITUDES:
            found = _sums(values, count, upcoming, True)
        else:
            found = _sums(values, count, upcoming, False)
        low, high = min(low, found[0]), max(high, found[1])
        total, squares, magnitudes = total + found[2], squares + found[3], magnitudes + found[4]
        if found[3] < math.inf:
            largest = max(-found[0], found[1])
            top = int64(view(uint32, float32(largest))) >> 23 & 255
        else:
            top, counts = 255, _nonfinite(values, count)
            nans, infs = nans + counts[0], infs + counts[1]
        normal = count
        if flags & HISTOGRAM:
            normal = _write_exponents(values, count, exponents)
            _count_exponents(exponents, count, normal, top, bins)
        if flags & ZEROS or normal < count:
            zeros_here, least = _scan_zeros(values, count)
            zeros, smallest = zeros + zeros_here, min(smallest, least)
            if normal + zeros_here < count:
                _count_subnormals(values, count, bins)
    return low, high, smallest, total, squares, magnitudes, nans, infs, zeros
