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
import operator
import threading
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
import torch

from optap.features import Shard, local_part
from optap_plugins.features.record import _torch
from optap_plugins.features.record.sketch import BUCKETS, MIXERS, Sketch, common_shape

_CHUNK = 1 << 18  # elements; on a CPU, the several passes over a chunk find it in the cache
_DEVICE_CHUNK = 1 << 26  # elsewhere, chunks only bound the size of temporary tensors
_MOST_CACHED = 1 << 20  # weights along one side of the matrix
_LEAST_WIDTH = 16  # for narrower tensors, two numbers for each row would take too much memory
_CPU_PRECISION = operator.attrgetter("mkldnn.matmul.fp32_precision")
_scratch = threading.local()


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
    is_dense = type(values) is torch.Tensor and values.layout is torch.strided and not values.is_nested
    is_packed = values.is_quantized or str(values.dtype).startswith(("torch.bits", "torch.float4"))
    if not is_dense or is_packed or values.is_meta or not values.numel():
        return None
    if shard is None:
        part = Part(values, tuple(values.shape), (0,) * values.dim())
    else:
        offset = _torch.strided_offset(like) if shard.offset is None else shard.offset
        part = Part(values, shard.shape, offset, shard.partial)
    if values.is_complex():
        return Part(
            torch.view_as_real(values.resolve_conj()), (*part.shape, 2), (*part.offset, 0), part.is_term
        )
    return part


def sketch_activation(part: Part, *, is_data: bool = False) -> DeviceSketch:
    """The sketch of a tensor whose first axis may be divided among micro-batches and ranks in any way."""
    sketch = _sketch(part, is_activation=True)[0]
    if is_data and not part.values.is_floating_point():
        values = part.values.long()
        bag = torch.stack([_mixed(values).sum(), values.sum()])
        sketch.hashes = torch.cat([sketch.hashes, bag])
    return sketch


def sketch_parameter(part: Part) -> DeviceSketch:
    """The sketch of a tensor in which every element has its own place, such as a weight or its gradient."""
    return _sketch(part, is_activation=False)[0]


class Rows(NamedTuple):
    """Two numbers for each row of a result. They wait for its gradient, which shows what is padding."""

    numbers: torch.Tensor
    """The rows' products with v, and their sums of squares."""
    layout: tuple[Any, ...]


def sketch_result(part: Part) -> tuple[DeviceSketch, Rows | None]:
    """`sketch_activation`, for a result that may get a gradient."""
    has_rows = len(part.shape) > 1 and part.shape[-1] >= _LEAST_WIDTH and not part.is_term
    sketch, norms, products = _sketch(part, is_activation=True, projects=has_rows)
    if products is None:
        return sketch, None
    with _torch.modes_off():
        return sketch, Rows(torch.stack([products, norms.square()]), (part.values.shape, part.offset))


def sketch_gradient(part: Part, rows: Rows | None) -> tuple[DeviceSketch, torch.Tensor | None]:
    """`sketch_activation` of a gradient, and the numbers of `stored.Live` for the result that has `rows`."""
    sketch, norms, _ = _sketch(part, is_activation=True)
    if rows is None or rows.layout != (part.values.shape, part.offset):
        return sketch, None
    with _torch.modes_off():
        is_live = norms != 0
        count = is_live.sum(0, keepdim=True) * part.values.shape[-1]
        return sketch, torch.cat([count.to(rows.numbers), rows.numbers.where(is_live, 0).sum(1)])


def _mixed(values: torch.Tensor) -> torch.Tensor:
    """`sketch.mixed` for each element. Products wrap around."""
    values = (values + 1) * MIXERS[0]
    return (values ^ (values >> 29)) * MIXERS[1]


def _sketch(
    part: Part, *, is_activation: bool, projects: bool = False
) -> tuple[DeviceSketch, torch.Tensor, torch.Tensor | None]:
    """With the sketch come the rows' norms and, if it `projects`, their products with v."""
    shape = (None, *part.shape[1:]) if is_activation and part.shape else part.shape
    split = max(1, len(shape) - 1) if is_activation else int(len(shape) > 1)
    kind = part.values.device.type
    with _torch.modes_off():
        is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if is_autocast else contextlib.nullcontext():
            numbers, checksum, norms, products = _reduce(part, split, is_activation, projects)
        name = str(part.values.dtype).removeprefix("torch.")
        return (
            DeviceSketch(numbers, checksum, shape, name, part.values.numel(), part.is_term),
            norms,
            products,
        )


def _reduce(
    part: Part, split: int, is_activation: bool, projects: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The axes before `split` make the rows of the matrix, and the others its columns."""
    values, device = part.values, part.values.device
    dtype = torch.float64 if values.dtype is torch.float64 else torch.float32
    axes = tuple(zip(range(values.dim()), part.offset, values.shape, part.shape, strict=True))
    if is_activation and axes:
        axes = ((-1, 0, len(values), len(values)), *axes[1:])
    matrix = values.reshape(-1, math.prod(values.shape[split:]))
    weigh = _cached_weights if max(matrix.shape) <= _MOST_CACHED else _weights
    weights = weigh(axes[:split], axes[split:], is_activation, device, dtype)
    height = max(1, (_CHUNK if values.is_cpu else _DEVICE_CHUNK) // matrix.shape[1])
    columns = torch.zeros(2, weights.width, dtype=dtype, device=device)
    span = slice(weights.start, weights.start + matrix.shape[1])
    used, across = columns[:, span], weights.columns[span]
    # Unlike a product of matrices, one with a vector never uses TF32 or bfloat16. But it takes two passes.
    is_precise = values.is_cpu and _CPU_PRECISION(torch.backends) in ("none", "ieee")
    is_whole = len(matrix) <= height
    chunks = (
        [(matrix, weights.rows)]
        if is_whole
        else zip(matrix.split(height), weights.rows.split(height, 1), strict=True)
    )
    is_ready = matrix.dtype is dtype and matrix.is_contiguous()
    norms, hashes, products = [], [], []
    room = None
    for piece, rows in chunks:
        chunk = piece if is_ready else piece.to(dtype).contiguous()
        # The simplest pass comes first, since it waits for the memory.
        norms.append(torch.linalg.vector_norm(chunk, dim=1))
        if is_precise:
            used.addmm_(rows, chunk)
        else:
            for half in range(2):
                used[half].addmv_(chunk.T, rows[half])
        if projects:
            products.append(torch.mv(chunk, across))
        bits = chunk.view(torch.int32)
        if dtype is torch.float64:
            bits = bits[:, ::2] + bits[:, 1::2]
        if room is None or room.shape != bits.shape:
            room = _room_for(bits)
        hashes.append(torch.mul(bits, weights.column_keys, out=room).sum(1, dtype=torch.int32))
    sums = (columns * weights.columns).view(2, -1, BUCKETS).sum(1)
    lengths = _joined(norms)
    numbers = torch.cat([sums.view(-1), lengths.square().sum(0, keepdim=True)])
    checksum = (_joined(hashes) * weights.row_keys).sum(0, keepdim=True)
    return numbers, checksum, lengths, _joined(products) if projects else None


def _room_for(bits: torch.Tensor) -> torch.Tensor | None:
    """On a CPU, the page faults of a new temporary for each chunk can cost more than all the arithmetic."""
    if not bits.is_cpu or bits.numel() > _CHUNK:
        return None
    if not hasattr(_scratch, "room"):
        with torch.inference_mode(False):
            _scratch.room = torch.empty(_CHUNK, dtype=torch.int32, device="cpu")
    room: torch.Tensor = _scratch.room
    return room.as_strided(bits.shape, (bits.shape[1], 1))


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class _Weights(NamedTuple):
    rows: torch.Tensor
    columns: torch.Tensor
    """With zeros on both sides, so that each column falls into its bucket."""
    start: int
    width: int
    row_keys: torch.Tensor
    """Odd integers for the checksum, as `column_keys` are."""
    column_keys: torch.Tensor


# An axis: its number (-1 for that of the batch), where this part begins and how long it is, and its length.
_Axes = tuple[tuple[int, int, int, int], ...]


def _weights(
    rows: _Axes, columns: _Axes, is_activation: bool, device: torch.device, dtype: torch.dtype
) -> _Weights:
    def tensor(array: Any, kind: torch.dtype = dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # it is cached, and may be used in training
            return torch.tensor(array, dtype=kind, device=device)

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
    start %= BUCKETS
    padded = np.pad(across, (start, -(start + len(across)) % BUCKETS))
    keys = (tensor(one.view(np.int32), torch.int32) for one in (row_keys, column_keys))
    return _Weights(tensor(np.stack(weightings)), tensor(padded), start, len(padded), *keys)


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
