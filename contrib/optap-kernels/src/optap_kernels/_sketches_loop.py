"""The compiled loop of the sketches. It works in tiles, whose column sums stay in the first-level cache."""

from typing import Any

from numba import float32, float64, uint32

from optap_kernels._compiling import inlined
from optap_kernels._simd import (
    WIDE_F32,
    WIDE_LANES,
    WIDE_U32,
    add_square,
    lane_sum,
    load,
    prefetch,
    splat,
    stack_buffer,
    store,
    view,
)
from optap_kernels._spans import address_of, read_span

# Sums are in float32 within a tile, and in float64 over the tiles.
TILE_ROWS, TILE_COLUMNS = 64, 1024
_RESULTS = "float64[:, ::1], float64[:, ::1], uint32[::1]"
SIGNATURE = f"(int64, int64, int64, int64, float32[:, ::1], int64, int64, {_RESULTS})"


@inlined
def _add_row(values: int, count: int, upcoming: int, weights: Any, across: int, keys: int, sums: Any) -> Any:
    """Add the weighted values to both `sums`. Return the sums of their squares, products and hashes."""
    squares = products = splat(WIDE_F32, 0)
    hashes = splat(WIDE_U32, 0)
    whole = count & -WIDE_LANES
    for index in range(0, whole, WIDE_LANES):
        prefetch(upcoming + 4 * index)
        some = load(WIDE_F32, values, index)
        squares = add_square(squares, some)
        products += some * load(WIDE_F32, across, index)
        hashes += view(WIDE_U32, some) * load(WIDE_U32, keys, index)
        store(sums[0], index, load(WIDE_F32, sums[0], index) + some * weights[0])
        store(sums[1], index, load(WIDE_F32, sums[1], index) + some * weights[1])
    square, product, hashed = lane_sum(squares), lane_sum(products), uint32(lane_sum(hashes))
    for index in range(whole, count):
        value = load(float32, values, index)
        square += value * value
        product += value * load(float32, across, index)
        hashed = uint32(hashed + load(uint32, values, index) * load(uint32, keys, index))
        store(sums[0], index, load(float32, sums[0], index) + value * weights[0])
        store(sums[1], index, load(float32, sums[1], index) + value * weights[1])
    return square, product, hashed


def sketch(
    matrix: int,
    dtype: int,
    start: int,
    stop: int,
    rows: Any,
    across: int,
    keys: int,
    columns: Any,
    by_row: Any,
    hashes: Any,
) -> None:
    """Add the rows from `start` to `stop` to `columns`, `by_row` (squares, then products) and `hashes`."""
    width = columns.shape[1]
    buffer = stack_buffer(TILE_COLUMNS)
    sums = stack_buffer(TILE_COLUMNS), stack_buffer(TILE_COLUMNS)
    for top in range(start, stop, TILE_ROWS):
        for left in range(0, width, TILE_COLUMNS):
            count = min(TILE_COLUMNS, width - left)
            for index in range(count):
                store(sums[0], index, float32(0))
                store(sums[1], index, float32(0))
            for row in range(top, min(top + TILE_ROWS, stop)):
                source = address_of(matrix, row * width + left, dtype)
                square, product, hashed = _add_row(
                    read_span(source, count, dtype, 1, buffer),
                    count,
                    address_of(source, width, dtype),
                    (rows[0, row], rows[1, row]),
                    across + 4 * left,
                    keys + 4 * left,
                    sums,
                )
                by_row[0, row] += float64(square)
                by_row[1, row] += float64(product)
                hashes[row] += hashed
            for index in range(count):
                columns[0, left + index] += load(float32, sums[0], index)
                columns[1, left + index] += load(float32, sums[1], index)
