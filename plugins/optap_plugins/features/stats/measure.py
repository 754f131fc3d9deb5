"""From a tensor to its `Summary`, in float64.

In float32 a square overflows from 2e19 on, and the mean of a normalised tensor is all rounding
error. Widening costs little when it is done piece by piece: on the host, each piece is read from
memory once, and all further passes run in the cache.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from optap.provisional import supports_dtype
from optap_plugins.features.stats import device
from optap_plugins.features.stats.masks import mask_threshold
from optap_plugins.features.stats.summary import Number, Stat, Summary, largest
from optap_plugins.kernels import Kernel, Kernels, SummaryJob

_HOST_PIECE = 1 << 16  # for each thread
_LARGEST_PIECE = 1 << 23  # few kernel launches on a device, and a bounded copy
_COPIED_PIECE = 1 << 21

_NEEDS: dict[Stat, tuple[str, ...]] = {
    "min": ("extremes",),
    "max": ("extremes",),
    "amax": ("extremes",),
    "mean": ("total",),
    "std": ("total", "deviations"),
    "l1_norm": ("magnitudes",),
    "l2_norm": ("squares",),
    "dynamic_range": ("extremes", "smallest"),
    "max_blockwise_dynamic_range": (),
    "nan_count": ("extremes", "nonfinite"),
    "inf_count": ("extremes", "nonfinite"),
    "zero_fraction": ("zeros",),
    "histogram": ("bins", "extremes", "nonfinite"),  # the record's context has what no bin counts
}
# The fields of a `Summary` that each need fills, where that is not the one of its own name.
_FIELDS = {"extremes": ("low", "high"), "nonfinite": ("nans", "infs"), "bins": ("bins", "first_bin")}
_FEW_LAUNCHES = frozenset({"extremes", "total", "deviations"})
_HAVE_AMINMAX = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)


@functools.cache
def _needs(stats: tuple[Stat, ...]) -> frozenset[str]:
    return frozenset(part for stat in stats for part in _NEEDS[stat])


@functools.cache
def _fields(needs: frozenset[str]) -> frozenset[str]:
    return frozenset(field for need in needs for field in _FIELDS.get(need, (need,)))


def summarize(
    tensor: torch.Tensor,
    stats: tuple[Stat, ...],
    *,
    block_size: int = 32,
    dims: int = 1,
    both_orientations: bool = False,
    on_host: bool | None = None,
    may_hold_mask: bool = False,
    kernels: Kernels | None = None,
) -> Summary:
    """The partial result for `stats`. Unless `on_host`, no value is read back from the device."""
    if not supports_dtype(tensor.device, torch.float64):
        tensor = tensor.cpu()
    if on_host is None:
        on_host = tensor.is_cpu
    size = min(_HOST_PIECE * torch.get_num_threads(), _LARGEST_PIECE) if on_host else _LARGEST_PIECE
    if not tensor.numel():
        return Summary(stats, 0)
    needs = _needs(stats)
    kernel = kernels.find(tensor, needs, lambda: SummaryJob(_fields(needs))) if kernels and needs else None
    summary = None if kernel is None else _with_kernel(kernel, tensor, stats, needs)
    if summary is None and not on_host and needs <= _FEW_LAUNCHES and tensor.dtype in _HAVE_AMINMAX:
        summary = _with_few_launches(tensor, stats, needs)
    if summary is None:
        pieces = list(_pieces(tensor, size))
        # One buffer serves all pieces: a new one for each would be cold, and may cost page faults.
        buffer = torch.empty(pieces[0].numel(), dtype=torch.float64, device=tensor.device)
        summary = Summary.of([_measure(piece, buffer, stats, needs, on_host) for piece in pieces])
    summary.dtypes = frozenset([tensor.dtype])
    if may_hold_mask and summary.low is not None and tensor.is_floating_point() and tensor.itemsize > 1:
        threshold = mask_threshold(tensor.dtype is torch.float16)
        if not on_host or summary.low <= threshold:  # only the host can tell that there is no need
            # On a device, a piece may take as much memory as the float64 copy did.
            part = size if on_host else device.piece_size(tensor.numel(), tensor.itemsize)
            lows = [torch.threshold(piece, threshold, math.inf).amin() for piece in _pieces(tensor, part)]
            lowest = lows[0] if len(lows) == 1 else torch.stack(lows).amin()
            summary.unmasked_low = lowest.item() if on_host else lowest
    if "max_blockwise_dynamic_range" in stats:
        matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
        widest = _block_range(matrix, block_size, dims, size)
        if both_orientations and dims == 1:  # The transpose has the same tiles.
            widest = torch.maximum(widest, _block_range(matrix.T, block_size, dims, size))
        summary.block_range = widest.item() if on_host else widest
    return summary


def _with_kernel(
    kernel: Kernel, tensor: torch.Tensor, stats: tuple[Stat, ...], needs: frozenset[str]
) -> Summary | None:
    tensor, fields, summaries = _in_memory_order(tensor.detach()), _fields(needs), []
    # A tensor with gaps is copied, in pieces of a bounded size.
    for piece in [tensor] if tensor.is_contiguous() else _pieces(tensor, _COPIED_PIECE):
        if (found := kernel(piece.contiguous())) is None:
            return None
        summaries.append(Summary(stats, piece.numel(), **{field: found[field] for field in fields}))
    return summaries[0] if len(summaries) == 1 else Summary.of(summaries)


def _with_few_launches(tensor: torch.Tensor, stats: tuple[Stat, ...], needs: frozenset[str]) -> Summary:
    tensor = tensor.detach()
    summary = Summary(stats, tensor.numel())
    if "total" in needs:
        summaries = []
        all_pieces = _pieces(tensor, device.piece_size(tensor.numel()))
        for count, group in itertools.groupby(all_pieces, torch.Tensor.numel):
            pieces = list(group)
            total, deviations = device.moments(pieces)
            summaries.append(Summary(stats, count * len(pieces), total=total, deviations=deviations))
        summary = Summary.of(summaries)
        if "deviations" not in needs:
            summary.deviations = None
    if "extremes" in needs:
        summary.low, summary.high = torch.aminmax(tensor)
    return summary


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The order of elements does not matter, so take the one that they have in memory."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _pieces(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Views that hold each element once between them, of about `size` elements. None outgrows the first."""
    tensor = _in_memory_order(tensor)
    count = tensor.numel() // size
    if count < 2:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).chunk(count)
    elif count <= len(tensor):
        yield from tensor.chunk(count)
    else:
        for row in tensor:
            yield from _pieces(row, size)


def _measure(
    piece: torch.Tensor, buffer: torch.Tensor, stats: tuple[Stat, ...], needs: frozenset[str], on_host: bool
) -> Summary:
    read: Callable[[torch.Tensor], Number] = torch.Tensor.item if on_host else torch.Tensor.detach
    count = piece.numel()
    summary = Summary(stats, count)
    if "extremes" in needs and on_host and piece.dtype is torch.float32:
        # Exact without widening, and two passes in the cache are quicker than aminmax's one.
        summary.low, summary.high = piece.amin().item(), piece.amax().item()
        if len(needs) == 1:
            return summary
    if not needs:
        return summary
    wide = buffer if count == buffer.numel() else buffer[:count]
    (wide if piece.dim() == 1 else wide.view(piece.shape)).copy_(piece)
    if "extremes" in needs and summary.low is None:
        summary.low, summary.high = map(read, torch.aminmax(wide))
    if "total" in needs:
        summary.total = read(wide.sum())
    if "squares" in needs or (on_host and "deviations" in needs):
        summary.squares = read(wide.dot(wide))
    if "deviations" in needs:
        mean = summary.total / count
        # The difference of the two sums is accurate unless it cancels them; only the host can branch on that.
        if on_host and (rest := summary.squares - summary.total * mean) > summary.squares / 100:
            summary.deviations = rest
        else:
            centred = wide - mean
            summary.deviations = read(centred.dot(centred))
    if "nonfinite" in needs:
        if on_host and math.isfinite(summary.low) and math.isfinite(summary.high):
            summary.nans = summary.infs = 0
        else:
            summary.nans, summary.infs = read(wide.isnan().sum()), read(wide.isinf().sum())
    if "zeros" in needs:
        summary.zeros = count - read(wide.count_nonzero())
    if not needs.isdisjoint(("magnitudes", "smallest", "bins")):
        wide.abs_()
    if "magnitudes" in needs:
        summary.magnitudes = read(wide.sum())
    if "smallest" in needs:
        summary.smallest = read(_without_zeros(wide).amin())
    if "bins" in needs:
        summary.first_bin, summary.bins = _bins(wide, piece.dtype, on_host)
    return summary


def _without_zeros(magnitudes: torch.Tensor) -> torch.Tensor:
    return torch.threshold(magnitudes, 0, math.inf)


def _bins(magnitudes: torch.Tensor, dtype: torch.dtype, on_host: bool) -> tuple[int, torch.Tensor]:
    """The first exponent and the counts from there on. This overwrites `magnitudes`."""
    if dtype is torch.float64:
        first, last = -1074, 1023
        counted = (magnitudes > 0) & (magnitudes < math.inf)
        exponents = torch.where(counted, torch.frexp(magnitudes).exponent.long() - 1, last + 1)
    else:
        # Every narrower value is a normal float64, whose exponent is a field of its bits.
        first, last = -149, 127
        exponents = magnitudes.view(torch.int64).bitwise_right_shift_(52).sub_(1023)
    # Zeros land in a bin before the first, NaN and inf in one after the last.
    index = exponents.clamp_(first - 1, last + 1).sub_(first - 1)
    size = last - first + 3
    if not on_host:  # bincount would wait for the device, to size its result
        return first, index.new_zeros(size).scatter_add_(0, index, index.new_ones(1).expand_as(index))[1:-1]
    bins = index.bincount(minlength=size)[1:-1]
    used = bins.nonzero().view(-1).tolist() or [0]
    return first + used[0], bins[used[0] : used[-1] + 1].clone()


def _block_range(matrix: torch.Tensor, block_size: int, dims: int, size: int) -> torch.Tensor:
    """The largest dynamic range of any block of a matrix."""
    height = min(block_size, matrix.shape[0]) if dims == 2 else 1
    width = min(block_size, matrix.shape[1])
    rows = max(1, size // (height * matrix.shape[1])) * height
    columns = max(1, size // (height * width)) * width
    exact = torch.float32 if matrix.is_floating_point() and matrix.itemsize <= 4 else torch.float64
    ranges = []
    for piece in (piece for band in matrix.split(rows) for piece in band.split(columns, dim=1)):
        magnitudes = piece.to(exact).abs()
        # Zeros fill up the short blocks, and change the range of none.
        if any(padding := (0, -piece.shape[1] % width, 0, -piece.shape[0] % height)):
            magnitudes = torch.nn.functional.pad(magnitudes, padding)
        blocks = magnitudes.reshape(-1, height, magnitudes.shape[1] // width, width)
        top, bottom = blocks.amax((1, 3)).double(), _without_zeros(blocks).amin((1, 3)).double()
        # A block of zeros gives -inf here.
        ranges.append((top.log2() - bottom.log2()).amax().clamp(min=0))
    widest: torch.Tensor = largest(ranges)
    return widest
