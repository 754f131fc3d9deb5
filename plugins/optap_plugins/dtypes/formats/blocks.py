"""Walk a tensor of any strides, block by block, in pieces that stay in the processor's cache.

A block is a size for each of the last axes, or None for the whole tensor. A grid has the tensor's rank,
and one value for each block. Pieces are views, so nothing is padded, transposed or copied.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

Block: TypeAlias = tuple[int, ...] | None

# With its temporaries, a float32 piece of this size fits into a core's second-level cache.
_PIECE_PER_THREAD = 96 * 1024
# An accelerator wants few kernels. The limit only bounds the temporaries.
_PIECE_ON_DEVICE = 8 * 1024 * 1024


def pieces(
    block: Block, tensors: Sequence[torch.Tensor], grids: Sequence[torch.Tensor]
) -> Iterator[Sequence[torch.Tensor]]:
    """Matching views of `tensors` and then of `grids`, such that the grids broadcast against the tensors."""
    shape = tensors[0].shape
    parts = [(tensors, grids)]
    # From the last axis on, so that splitting one leaves the numbers of the others as they are.
    for axis, size in zip(range(len(shape) - 1, -1, -1), reversed(block or ()), strict=False):
        if 1 < size < shape[axis]:
            parts = [part for whole in parts for part in _split_axis(*whole, axis, size)]
    limit = _PIECE_PER_THREAD * torch.get_num_threads() if tensors[0].is_cpu else _PIECE_ON_DEVICE
    for part_tensors, part_grids in parts:
        yield from _cut([*part_tensors, *part_grids], limit)


def _split_axis(
    tensors: Sequence[torch.Tensor], grids: Sequence[torch.Tensor], axis: int, size: int
) -> Iterator[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]:
    count, rest = divmod(tensors[0].shape[axis], size)
    if rest:
        yield [t.narrow(axis, count * size, rest) for t in tensors], [g.narrow(axis, count, 1) for g in grids]
        tensors = [tensor.narrow(axis, 0, count * size) for tensor in tensors]
        grids = [grid.narrow(axis, 0, count) for grid in grids]
    yield [torch.unflatten(t, axis, (count, size)) for t in tensors], [g.unsqueeze(axis + 1) for g in grids]


def _cut(views: Sequence[torch.Tensor], limit: int) -> Iterator[Sequence[torch.Tensor]]:
    first = views[0]
    if first.numel() <= limit:
        yield views
        return
    axis = max((axis for axis, size in enumerate(first.shape) if size > 1), key=first.stride)
    length = max(1, limit * first.shape[axis] // first.numel())
    count = -(-first.shape[axis] // length)
    cuts = [view.split(length, axis) if view.shape[axis] > 1 else [view] * count for view in views]
    for cut in zip(*cuts, strict=True):
        yield from _cut(cut, limit)


def block_max(
    tensor: torch.Tensor, block: Block, measure: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The grid of the largest `measure` of the elements in float32, and at least 0. A positive NaN wins."""
    if block is None:
        grid = tensor.new_zeros((1,) * tensor.dim(), dtype=torch.int32)
    else:
        # Laid out as the tensor is, or broadcasting against a transposed one would not vectorize.
        corners = tensor[..., *(slice(None, None, size) for size in block)]
        grid = torch.zeros_like(corners, dtype=torch.int32)
    for piece, largest in pieces(block, [tensor], [grid]):
        # Positive floats order as their bits do, and torch finds the largest integer several times faster.
        found = measure(piece.float()).view(torch.int32)
        if axes := [axis for axis, size in enumerate(largest.shape) if size < piece.shape[axis]]:
            found = found.amax(axes, keepdim=True)
        torch.maximum(largest, found, out=largest)
    return grid.view(torch.float32)


def finite_magnitudes(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).abs_()


def divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """A true division. Given a Python number, CUDA would multiply by its rounded reciprocal."""
    return values / (divisor if values.is_cpu else values.new_full((), divisor))
