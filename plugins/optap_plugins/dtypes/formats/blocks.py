"""Walk a tensor of any strides, block by block, in pieces that stay in the processor's cache.

A block is a size for each of the last axes, or None for the whole tensor. A grid has the tensor's rank,
and one value for each block. Pieces are views, so nothing is padded, transposed or copied.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy
import torch

Block: TypeAlias = tuple[int, ...] | None

# With its temporaries, a float32 piece of this size fits into a core's second-level cache.
_PIECE_PER_THREAD = 96 * 1024
# An accelerator wants few kernels. The limit only bounds the temporaries.
_PIECE_ON_DEVICE = 8 * 1024 * 1024
_CONSTANTS: dict[tuple[float, type], torch.Tensor] = {}


def pieces(
    block: Block, tensors: Sequence[torch.Tensor], grids: Sequence[torch.Tensor]
) -> Iterable[Sequence[torch.Tensor]]:
    """Matching views of `tensors` and then of `grids`, such that the grids broadcast against the tensors."""
    if size := _run_length(tensors[0], block):
        return [[tensor.view(-1, size) for tensor in tensors] + [grid.view(-1, 1) for grid in grids]]
    shape = tensors[0].shape
    parts = [(tensors, grids)]
    # From the last axis on, so that splitting one leaves the numbers of the others as they are.
    for axis, size in zip(range(len(shape) - 1, -1, -1), reversed(block or ()), strict=False):
        if 1 < size < shape[axis]:
            parts = [part for whole in parts for part in _split_axis(*whole, axis, size)]
    return (piece for part in parts for piece in _cut([*part[0], *part[1]], _limit(tensors[0])))


def _limit(tensor: torch.Tensor) -> int:
    return _PIECE_PER_THREAD * torch.get_num_threads() if tensor.is_cpu else _PIECE_ON_DEVICE


def _run_length(tensor: torch.Tensor, block: Block) -> int:
    """The block size, if the tensor is one piece of whole runs. A walk would take as long as the work."""
    if block is None or len(block) > 1 or tensor.shape[-1] % block[0]:
        return 0
    return block[0] if tensor.is_contiguous() and tensor.numel() <= _limit(tensor) else 0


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
    """The grid of the largest `measure` of the elements, which is never below zero. A NaN wins."""
    # Positive floats order as their bits do, and torch finds the largest integer several times faster.
    if size := _run_length(tensor, block):
        runs = measure(tensor.float()).view(*tensor.shape[:-1], -1, size)
        return runs.view(torch.int32).amax(-1).view(torch.float32)
    if block is None:
        grid = tensor.new_zeros((1,) * tensor.dim(), dtype=torch.int32)
    else:
        # Laid out as the tensor is, or broadcasting against a transposed one would not vectorize.
        sizes = (1,) * (tensor.dim() - len(block)) + block
        corners = tensor[tuple(slice(None, None, size) for size in sizes)]
        grid = torch.zeros_like(corners, dtype=torch.int32)
    for piece, largest in pieces(block, [tensor], [grid]):
        if not piece.is_contiguous():
            # A reduction lays out its result by axis number, and vectorizes only if the input agrees.
            order = sorted(range(piece.dim()), key=piece.stride, reverse=True)
            piece, largest = piece.permute(order), largest.permute(order)
        found = measure(piece.float()).view(torch.int32)
        if axes := [axis for axis, size in enumerate(largest.shape) if size < piece.shape[axis]]:
            found = found.amax(axes, keepdim=True)
        torch.maximum(largest, found, out=largest)
    return grid.view(torch.float32)


def finite_magnitudes(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0).abs_()


def divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """A true division. Given a Python number, CUDA would multiply by its rounded reciprocal."""
    return values.div(_constant(divisor) if is_readable(values) else values.new_full((), divisor))


def constant(value: float, beside: torch.Tensor) -> torch.Tensor | float:
    """An operand for arithmetic on `beside`. On the CPU, converting a number costs more than a small op."""
    return _constant(value) if is_readable(beside) else value


def _constant(value: float) -> torch.Tensor:
    # Through NumPy, which torch's default device and dtype do not reach.
    dtype = numpy.int32 if isinstance(value, int) else numpy.float32
    if (found := _CONSTANTS.get((value, dtype))) is None:
        found = _CONSTANTS[value, dtype] = torch.from_numpy(numpy.array(value, dtype))
    return found


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it has values, and reading one waits for no device."""
    return type(tensor) is torch.Tensor and tensor.is_cpu
