"""The compiled loop of the number formats: find the blocks' amax, make their scales, and round.

A tensor is taken as (outer, length, inner) in memory, with its blocks along `length`. Where `inner` is 1, a
block is a run of consecutive elements, and a vector shares one scale. Otherwise each lane has its own.
A tile is some whole blocks: it is read from memory for their amax, and from the cache to be rounded.

Each float32 operation on a scale is the one that optap's torch code does, so that the bits are the same.
"""

import math
from typing import Any, NamedTuple

from numba import boolean, float32, float64, int64, uint32

from optap_kernels._compiling import helper, inlined
from optap_kernels._simd import (
    F32,
    F64,
    LANES,
    U32,
    add_square,
    at_least,
    at_most,
    convert,
    lane_max,
    lane_maxima,
    lane_min,
    lane_sum,
    load,
    magnitude,
    prefetch,
    splat,
    stack_buffer,
    store,
    view,
    where,
)
from optap_kernels._spans import FLOAT32, INFINITY_BITS, address_of, read_span, write_span

SPAN = 1024
# How a scale follows from an amax: the two ways of MX, NVFP4's, and amax / largest for a block or the tensor.
FLOOR, RCEIL, NVFP4, BLOCK_AMAX, TENSOR_AMAX = range(5)
# What `round_tiles` does with a tile: only find the amax, write it rounded, or sum up the rounding's error.
SCAN, WRITE, MEASURE = range(3)
SIGNATURE = f"({'int64, ' * 11}float32, float32[::1])"

# A key is a float32's bits, shifted left by one. Keys order as magnitudes do, and a NaN's is the largest.
_INFINITY_KEY = INFINITY_BITS << 1


class Rounding(NamedTuple):
    """The constants of a format and a dtype. `FormatKernel` hands them to the loop as a float32 array."""

    lowest: float
    largest: float
    binade: float
    """The power of two at or below `largest`."""
    shifter: float
    """1.5 * 2^(23 - mantissa bits), and 0 for integers. Adding and subtracting a binade times this rounds."""
    least_shifter: float
    """The same for the smallest spacing: 1.5 * 2^23 times that."""
    zero: float
    """-0.0 if the elements have a negative zero, and else 0.0."""
    slack: float
    """An element counts as clipped beyond this many times `lowest` or `largest`."""
    limit: float
    """The largest result, or inf where the scales rule out one beyond the dtype."""


@inlined
def _raise_keys(values: int, count: int, run: int, finite_only: bool, keys: int) -> None:
    start = 0
    while start < count:
        largest = load(U32, keys, 0)
        for index in range(-(-run // LANES)):
            found = load(U32, values, start + index * LANES) << 1
            largest = at_least(largest, where(found >= _INFINITY_KEY, 1, found) if finite_only else found)
        store(keys, 0, largest)
        start, keys = start + run, keys + 4 * LANES


@helper
def _find_keys(values: int, count: int, run: int, finite_only: bool, keys: int) -> None:
    """For each `run` elements of a span, raise a vector of `keys` to theirs, lane by lane.

    With `finite_only`, inf and NaN get the key 1: as a magnitude it is 0, but the block is not all zeros.
    """
    whole = count // run * run
    # Each call with constants becomes a loop of its own, without branches.
    if run == 8 and not finite_only:
        _raise_keys(values, whole, int64(8), boolean(0), keys)
    elif run == 16 and not finite_only:
        _raise_keys(values, whole, int64(16), boolean(0), keys)
    elif run == 32 and not finite_only:
        _raise_keys(values, whole, int64(32), boolean(0), keys)
    else:
        _raise_keys(values, whole, run, finite_only, keys)
    rest = count - whole
    _raise_keys(values + 4 * whole, rest, rest, finite_only, keys + 4 * LANES * (count // run))


@inlined
def _scales(keys: Any, scaling: int, tensor_amax: float, rounding: Rounding) -> Any:
    """The scales of a vector of blocks. They are NaN for an MX or NVFP4 block with an inf or a NaN."""
    amax = view(F32, keys >> 1)
    if scaling >= BLOCK_AMAX:
        scales = (amax if scaling == BLOCK_AMAX else splat(F32, tensor_amax)) / rounding.largest
        return where(scales == 0, 1, scales)
    if scaling == NVFP4:
        tensor_scale = tensor_amax / float32(448 * 6)
        tensor_scale = tensor_scale if tensor_scale else float32(1)
        exact = at_most(at_least(amax / rounding.largest / tensor_scale, 2.0**-6), 448)
        # Veltkamp's splitting rounds to fp8's three mantissa bits.
        scales = (exact - exact * 2.0**20 + exact * 2.0**20) * tensor_scale
    else:
        # Any scale gives zeros for zeros. The smallest is subnormal, which some processors are slow with.
        binade = where(keys == 0, 1, view(F32, view(U32, amax) & INFINITY_BITS))
        scales = at_least(binade, rounding.binade * 2.0**-127) / rounding.binade
        if scaling == RCEIL:
            scales = at_most(where(amax > scales * rounding.largest, scales * 2, scales), 2.0**127)
    return where(keys >= _INFINITY_KEY, math.nan, scales)


@inlined
def _round(values: Any, rounding: Rounding) -> Any:
    """The nearest elements, with ties to even. The addition drops the bits that the format lacks."""
    values = at_most(at_least(values, rounding.lowest), rounding.largest)
    bits = view(U32, values)
    shifter = at_least(view(F32, bits & INFINITY_BITS) * rounding.shifter, rounding.least_shifter)
    return view(F32, view(U32, values + shifter - shifter) | bits & view(uint32, rounding.zero))


class _Span(NamedTuple):
    """What `_round_span` works on. All but `size` and `run` are addresses."""

    values: int
    target: int
    size: int
    run: int
    """The elements that share a scale, or 0 if each has its own."""
    scales: int
    inverses: int
    """To multiply by. If it is 0, the values are divided by the scales."""
    upcoming: int
    """What the next tile will read."""


@inlined
def _round_vectors(span: _Span, has_runs: bool, multiplies: bool, checks: bool, rounding: Rounding) -> int:
    clipped = splat(U32, 0)
    low, high = float32(rounding.lowest * rounding.slack), float32(rounding.largest * rounding.slack)
    factors = span.inverses if multiplies else span.scales
    reciprocal = (1 << 20) // span.run + 1 if has_runs else 0  # exact enough to divide an index in a span
    index = 0
    while index < span.size:
        if has_runs:
            block = index * reciprocal >> 20
            scale = splat(F32, load(float32, span.scales, block))
            factor = splat(F32, load(float32, factors, block))
        else:
            scale, factor = load(F32, span.scales, index), load(F32, factors, index)
        prefetch(span.upcoming + 4 * index)
        given = load(F32, span.values, index)
        scaled = given * factor if multiplies else given / factor
        result = _round(scaled, rounding) * scale
        if checks:  # An inf counts also where it has made its block's scale NaN.
            clipped += convert(U32, (scaled < low) | (scaled > high) | (magnitude(given) == math.inf))
            result = at_most(at_least(result, -rounding.limit), rounding.limit)
        store(span.target, index, result)
        index += LANES
    count: int = int64(lane_sum(clipped))
    return count


@helper
def _round_span(span: _Span, checks: bool, rounding: Rounding) -> int:
    """Write the rounded values. With `checks`, keep them within the limit, and count the clipped ones."""
    yes, no = boolean(1), boolean(0)
    if checks:
        return _round_vectors(span, span.run != 0, span.inverses != 0, yes, rounding)
    if span.run:
        if span.inverses:
            return _round_vectors(span, yes, yes, no, rounding)
        return _round_vectors(span, yes, no, no, rounding)
    if span.inverses:
        return _round_vectors(span, no, yes, no, rounding)
    return _round_vectors(span, no, no, no, rounding)


@helper
def _errors(values: int, rounded: int, count: int) -> tuple[int, float, float]:
    """How many values became zero, the sum of their squares, and that of the squared errors."""
    lost, signal, error = splat(U32, 0), splat(F64, 0), splat(F64, 0)
    for index in range(0, count, LANES):
        given, result = load(F32, values, index), load(F32, rounded, index)
        lost += convert(U32, (given != 0) & (result == 0))
        wide = convert(F64, given)
        signal, error = add_square(signal, wide), add_square(error, wide - convert(F64, result))
    return int64(lane_sum(lost)), lane_sum(signal), lane_sum(error)


def round_tiles(
    source: int,
    target: int,
    dtype: int,
    start: int,
    stop: int,
    length: int,
    inner: int,
    block: int,
    step: int,
    scaling: int,
    action: int,
    tensor_amax: float,
    constants: Any,
) -> Any:
    """Take the tiles from `start` to `stop`, each `step` elements along `length`, and SPAN along `inner`.

    Returns the largest amax of a block and the largest finite one, and then the totals of MEASURE.
    """
    c = constants
    rounding = Rounding(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
    buffer, results, halves = stack_buffer(1024), stack_buffer(1024), stack_buffer(512)
    keys, scales, inverses = stack_buffer(1024), stack_buffer(1024), stack_buffer(1024)
    inverses = inverses if scaling <= RCEIL else 0  # Only a power of two has an exact inverse.
    checks = action == MEASURE or rounding.limit < math.inf
    top = finite_top = splat(U32, 0)
    least_scale, largest_scale = splat(F32, math.inf), splat(F32, 0)
    underflows = overflows = 0
    signal = error = 0.0
    along, across, lanes = -(-length // step), -(-inner // SPAN), int64(LANES)
    for tile in range(start, stop):
        row, column = tile // across % along * step, tile % across * SPAN
        first = (tile // (across * along) * length + row) * inner + column
        rows = min(step, length - row)
        if inner == 1:
            end, stride, width, run = first + rows, SPAN, SPAN, min(block, SPAN)
            blocks = -(-rows // block)
        else:
            end, stride, width, run = first + rows * inner, inner, min(SPAN, inner - column), 0
            blocks = width
        for index in range(0, -(-blocks // LANES) * LANES * (LANES if run else 1), LANES):
            store(keys, index, splat(U32, 0))
        values = 0
        for at in range(first, end, stride):
            count = min(width, end - at)
            values = read_span(address_of(source, at, dtype), count, dtype, lanes, buffer)
            _find_keys(values, count, run or LANES, scaling >= BLOCK_AMAX, keys)
        for index in range(0, blocks, LANES):
            found = lane_maxima(keys + 4 * LANES * index) if run else load(U32, keys, index)
            if action == SCAN:
                top, finite_top = (
                    at_least(top, found),
                    at_least(finite_top, where(found >= _INFINITY_KEY, 0, found)),
                )
                continue
            scale = _scales(found, scaling, tensor_amax, rounding)
            if action == MEASURE:
                counted = where((found != 0) & (scale > 0), scale, splat(F32, math.nan))
                least_scale, largest_scale = at_most(least_scale, counted), at_least(largest_scale, counted)
            if inverses:
                store(inverses, index, at_most(splat(F32, 1) / scale, 2.0**127))
            else:  # A scale that underflows belongs to a block that rounds to zeros under 1 too.
                scale = where(scale == 0, 1, scale)
            store(scales, index, scale)
        for at in range(first, first if action == SCAN else end, stride):
            count, given = min(width, end - at), address_of(source, at, dtype)
            if end - first > stride:
                values = read_span(given, count, dtype, lanes, buffer)
            is_direct = action == WRITE and dtype == FLOAT32 and not count % LANES
            rounded = address_of(target, at, dtype) if is_direct else results
            upcoming = address_of(given, rows * inner, dtype)
            overflows += _round_span(
                _Span(values, rounded, count, run, scales, inverses, upcoming), checks, rounding
            )
            if action == MEASURE:
                if dtype != FLOAT32:  # The error includes the rounding to the tensor's dtype.
                    write_span(halves, count, dtype, results)
                    read_span(halves, count, dtype, lanes, results)
                totals = _errors(values, results, count)
                underflows, signal, error = underflows + totals[0], signal + totals[1], error + totals[2]
            elif not is_direct:
                write_span(address_of(target, at, dtype), count, dtype, results)
    amax = float64(view(float32, uint32(min(lane_max(top), _INFINITY_KEY) >> 1)))
    finite_amax = float64(view(float32, uint32(lane_max(finite_top) >> 1)))
    return (
        amax,
        finite_amax,
        underflows,
        overflows,
        signal,
        error,
        lane_min(least_scale),
        lane_max(largest_scale),
    )
