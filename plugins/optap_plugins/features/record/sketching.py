"""Reduce a tensor, on its device, to a few numbers that add up over micro-batches, ranks and shards.

The tensor is taken as a matrix X. With two fixed weightings u of its rows and one, v, of its columns,

    sums[h, b] = sum of u[h, i] * X[i, j] * v[j] over all rows i, and the columns j with j % 16 == b

so that the difference of two sketches is about as long as that of their tensors. A weight depends only on an
element's index in the whole tensor. For an activation it does not depend on the index along the first axis,
which is how a batch is split; and there u[0] is all ones, which also makes it blind to padding and reshaping.
Only for an activation of one or two axes, u[1] does depend on that index, to show the order of the rows.
"""

import contextlib
import functools
import math
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
import torch

from optap.features import Shard, local_part
from optap_plugins.features.record import _torch
from optap_plugins.features.record.matrix_sums import matrix_sums
from optap_plugins.features.record.sketch import BUCKETS, MIXERS, Sketch, common_shape
from optap_plugins.kernels import Kernels, SketchJob

_LEAST_FUSED = 1 << 14  # elements; a model with only smaller tensors gains less than a kernel takes to load
_MOST_CACHED = 1 << 20  # weights along one side of the matrix
_LEAST_WIDTH = 16  # for narrower tensors, two numbers for each row would take too much memory


@attrs.define(eq=False)
class DeviceSketch:
    """A `Sketch` whose numbers are still on their device."""

    numbers: torch.Tensor
    """The sums, and then the sum of squares."""
    hashes: torch.Tensor
    """The checksum and, for integer data, the two numbers of `Sketch.bag`."""
    shape: tuple[int | None, ...]
    dtype: str
    count: int
    is_term: bool

    def plus(self, other: Self | None) -> Self:
        if other is None:
            return self
        kept = min(len(self.hashes), len(other.hashes))
        return attrs.evolve(
            self,
            numbers=self.numbers + other.numbers.to(self.numbers),
            hashes=self.hashes[:kept] + other.hashes[:kept].to(self.hashes.device),
            shape=common_shape(self.shape, other.shape),
            count=self.count + other.count,
        )

    def on_host(self, rank: int) -> Sketch:
        *sums, squares = self.numbers.tolist()
        checksum, *bag = self.hashes.tolist()
        return Sketch(
            numbers=np.array([*sums, squares, *(rank**power * squares if rank else 0 for power in (1, 2))]),
            checksum=checksum % 2**32,
            bag=(bag[0] % 2**64, bag[1]) if bag else None,
            shape=self.shape,
            dtype=self.dtype,
            count=self.count,
            is_term=self.is_term,
        )


class Part(NamedTuple):
    """What this rank holds of a tensor, and where that lies in the whole."""

    values: torch.Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    is_term: bool = False
    """Its values are one rank's term of a sum."""


def part_of(tensor: torch.Tensor) -> Part | None:
    """None for a tensor without plain values, such as a sparse or a quantized one."""
    return placed(*local_part(tensor), tensor)


def placed(values: torch.Tensor, shard: Shard | None, like: torch.Tensor) -> Part | None:
    """`values` as the part `shard` of a tensor that is laid out as `like` is."""
    if type(values) is not torch.Tensor:
        return None
    with _torch.modes_off():
        is_dense = values.layout is torch.strided and not values.is_nested
        is_packed = values.is_quantized or str(values.dtype).startswith(("torch.bits", "torch.float4"))
        if not is_dense or is_packed or values.is_meta or not values.numel():
            return None
        shape, is_complex = tuple(values.shape), values.is_complex()
    if shard is None:
        part = Part(values, shape, (0,) * len(shape))
    else:
        offset = _torch.strided_offset(like) if shard.offset is None else shard.offset
        part = Part(values, shard.shape, offset, shard.partial)
    if is_complex:
        return Part(
            torch.view_as_real(values.resolve_conj()), (*part.shape, 2), (*part.offset, 0), part.is_term
        )
    return part


def sketch_activation(part: Part, kernels: Kernels | None = None, *, is_data: bool = False) -> DeviceSketch:
    """The sketch of a tensor whose first axis may be divided among micro-batches and ranks in any way."""
    sketch = _sketch(part, kernels, is_activation=True)[0]
    if is_data and not part.values.is_floating_point():
        values = part.values.long()
        bag = torch.stack([_mixed(values).sum(), values.sum()])
        sketch.hashes = torch.cat([sketch.hashes, bag])
    return sketch


def sketch_parameter(part: Part, kernels: Kernels | None = None) -> DeviceSketch:
    """The sketch of a tensor in which every element has its own place, such as a weight or its gradient."""
    return _sketch(part, kernels, is_activation=False)[0]


class Rows(NamedTuple):
    """Two numbers for each row of a result. They wait for its gradient, which shows what is padding."""

    numbers: torch.Tensor
    """The rows' products with v, and their sums of squares."""
    layout: tuple[Any, ...]


def sketch_result(part: Part, kernels: Kernels | None = None) -> tuple[DeviceSketch, Rows | None]:
    """`sketch_activation`, for a result that may get a gradient."""
    has_rows = len(part.shape) > 1 and part.shape[-1] >= _LEAST_WIDTH and not part.is_term
    sketch, found = _sketch(part, kernels, is_activation=True, projects=has_rows)
    if not has_rows:
        return sketch, None
    with _torch.modes_off():
        numbers = torch.stack([found["products"], found["squares"]])
        return sketch, Rows(numbers, (part.values.shape, part.offset))


def sketch_gradient(
    part: Part, rows: Rows | None, kernels: Kernels | None = None
) -> tuple[DeviceSketch, torch.Tensor | None]:
    """`sketch_activation` of a gradient, and the numbers of `stored.Live` for the result that has `rows`."""
    sketch, found = _sketch(part, kernels, is_activation=True)
    with _torch.modes_off():
        if rows is None or rows.layout != (part.values.shape, part.offset):
            return sketch, None
        is_live = found["norms"].bool()
        count = is_live.sum(0, keepdim=True) * part.values.shape[-1]
        return sketch, torch.cat([count.to(rows.numbers), rows.numbers.where(is_live, 0).sum(1)])


def _mixed(values: torch.Tensor) -> torch.Tensor:
    """`sketch.mixed` for each element. Products wrap around."""
    values = (values + 1) * MIXERS[0]
    return (values ^ (values >> 29)) * MIXERS[1]


def _sketch(
    part: Part, kernels: Kernels | None, *, is_activation: bool, projects: bool = False
) -> tuple[DeviceSketch, dict[str, torch.Tensor]]:
    """With the sketch come the `matrix_sums` that it is made of, and the ``squares`` of the rows' norms."""
    with _torch.modes_off():
        values, device = part.values, part.values.device
        is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        split = _row_axes(values.dim(), is_activation)
        matrix = values.reshape(-1, math.prod(values.shape[split:]))
        dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
        weigh = _cached_weights if max(matrix.shape) <= _MOST_CACHED else _weights
        weights = weigh(values.shape, part.shape, part.offset, is_activation, device, dtype)
        with torch.autocast(device.type, enabled=False) if is_autocast else contextlib.nullcontext():
            numbers, checksum, found = _reduce(matrix, weights, kernels, projects)
        shape = (None, *part.shape[1:]) if is_activation and part.shape else part.shape
        name = str(values.dtype).removeprefix("torch.")
        return DeviceSketch(numbers, checksum, shape, name, values.numel(), part.is_term), found


def _row_axes(dimensions: int, is_activation: bool) -> int:
    """How many of the leading axes make the rows of the matrix. The others make its columns."""
    return max(1, dimensions - 1) if is_activation else int(dimensions > 1)


class _Weights(NamedTuple):
    rows: torch.Tensor
    columns: torch.Tensor
    padding: tuple[int, int]
    """How many zeros on either side of the columns put each of them into its bucket."""
    row_keys: torch.Tensor
    """Odd integers for the checksum, as `column_keys` are."""
    column_keys: torch.Tensor


def _reduce(
    matrix: torch.Tensor, weights: _Weights, kernels: Kernels | None, projects: bool
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    given = weights.rows, weights.columns, weights.column_keys
    is_large = matrix.numel() >= _LEAST_FUSED and matrix.shape[1] >= _LEAST_WIDTH
    kernel = kernels.find(matrix, SketchJob, SketchJob) if kernels and is_large else None
    found = kernel and kernel(matrix.contiguous(), *given)
    found = found or matrix_sums(matrix, *given, projects=projects)
    columns, squares = found["columns"] * weights.columns, found["norms"] * found["norms"]
    if any(weights.padding):
        columns = torch.nn.functional.pad(columns, weights.padding)
    numbers = torch.cat([columns.view(2, -1, BUCKETS).sum(1).view(-1), squares.sum(0, keepdim=True)])
    checksum = (found["hashes"] * weights.row_keys).sum(0, keepdim=True)
    return numbers, checksum, {**found, "squares": squares}


# An axis: its number (-1 for that of the batch), where this part begins and how long it is, and its length.
_Axes = tuple[tuple[int, int, int, int], ...]


def _weights(
    lengths: tuple[int, ...],
    shape: tuple[int, ...],
    offset: tuple[int, ...],
    is_activation: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> _Weights:
    """For a part of the given `lengths`, which lies at `offset` in a tensor of `shape`."""

    def tensor(array: Any, kind: torch.dtype = dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # it is cached, and may be used in training
            return torch.tensor(array, dtype=kind, device=device)

    axes = tuple(zip(range(len(lengths)), offset, lengths, shape, strict=True))
    if is_activation and axes:
        axes = ((-1, 0, lengths[0], lengths[0]), *axes[1:])
    split = _row_axes(len(axes), is_activation)
    rows, columns = axes[:split], axes[split:]
    second, row_keys = _along(rows, salt=1)
    if not is_activation:
        weightings = [_along(rows, salt=0)[0], second]
    else:
        # With no other axis among the rows, the second weighting shows the order of the batch.
        ordered = second if len(rows) > 1 else _along(((0, 0, len(second), 0),), salt=1)[0]
        weightings = [np.ones_like(second), ordered]
    # The last axis of an activation keeps its weights when the axes before it are flattened.
    across, column_keys = _along(
        tuple((0, *axis[1:]) for axis in columns) if is_activation else columns, salt=2
    )
    # Where columns are several axes, a shard keeps to the buckets only if it divides the first of them.
    start = sum(axis[1] * math.prod(one[3] for one in columns[at + 1 :]) for at, axis in enumerate(columns))
    padding = start % BUCKETS, -(start + len(across)) % BUCKETS
    keys = (tensor(one.view(np.int32), torch.int32) for one in (row_keys, column_keys))
    return _Weights(tensor(np.stack(weightings)), tensor(across), padding, *keys)


_cached_weights = functools.lru_cache(maxsize=256)(_weights)


def _along(axes: _Axes, *, salt: int) -> tuple[Any, Any]:
    """For the elements along `axes`, flattened: weights whose mean square is 1, and odd 32-bit keys."""
    weights, keys = np.ones(1), np.ones(1, np.uint32)
    for number, start, length, _ in axes:
        if number < 0:
            own, own_keys = np.ones(length), np.ones(length, np.uint32)
        else:
            bits = _splitmix(
                np.arange(start, start + length, dtype=np.uint64) + np.uint64((8 * number + salt) << 40)
            )
            # From 0.5 to 1.5 in size, so that no element goes unseen and no two are weighted alike.
            size = (0.5 + (bits >> np.uint64(40)) / 2**24) / math.sqrt(13 / 12)
            own, own_keys = np.where(bits & np.uint64(1), size, -size), bits.astype(np.uint32) | np.uint32(1)
        weights, keys = np.outer(weights, own).ravel(), np.outer(keys, own_keys).ravel()
    return weights, keys


def _splitmix(numbers: Any) -> Any:
    """SplitMix64. Stored sketches depend on these bits, so no library's generator may give them."""
    bits = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
