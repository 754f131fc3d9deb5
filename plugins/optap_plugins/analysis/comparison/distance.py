"""How far one tensor is from another. Large tensors are taken in pieces, so that no copy of them is made."""

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import torch

from optap.provisional import supports_dtype

_PIECE = 1 << 17
_DEVICE_PIECE = 1 << 23  # each piece costs a device a sync
_SMALL = 1 << 12
_MASK_FREE = 9900**2  # a tensor whose squares add up to less holds no mask, NaN or infinity


@attrs.frozen
class Distance:
    """The error of a tensor against the one expected."""

    max_abs: float
    rel_l2: float
    """The norm of the difference over the norm of the expected tensor."""
    cosine: float
    mismatches: int = 0
    """Integers and booleans that differ, and floats that are NaN or infinite on one side only."""


NONE = Distance(0.0, 0.0, 1.0)


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Views of corresponding parts of tensors of one shape. Rows stay whole, unless they are very long."""
    first = tensors[0]
    most = _PIECE if first.is_cpu else _DEVICE_PIECE
    if first.numel() <= most:
        yield tensors
    elif (rows := most * len(first) // first.numel()) or first.dim() == 1:
        yield from zip(*(it.split(rows) for it in tensors), strict=True)
    else:
        for parts in zip(*(it.unbind() for it in tensors), strict=True):
            yield from pieces(*parts)


def widened(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """In float64, on the device of `like`. A complex number is two real ones."""
    device = (tensor if like is None else like).device
    tensor = tensor.to(device if supports_dtype(device, torch.float64) else "cpu")
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def is_out_of_memory(error: BaseException) -> bool:
    """Only some of torch's allocators raise the error that is meant for it."""
    says_so = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or says_so


def is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_mask(tensor: torch.Tensor) -> torch.Tensor:
    """Where a value stands for minus infinity: -1e9 or less, or the lowest that float16 has."""
    return (tensor <= -5e8) | ((tensor + 65504).abs() < 650)


def agreed(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where both hold the same NaN or infinity, or both a mask, whose value depends on the dtype."""
    lower, higher = torch.minimum(got, expected), torch.maximum(got, expected)
    masked = is_mask(lower) & (is_mask(higher) | ((higher + 1e4).abs() < 100))
    # Some models subtract a large positive constant. Infinity is left out, as that is what an overflow gives.
    masked |= (higher >= 5e8) & higher.isfinite() & ((lower - 65504).abs() < 33)
    return masked | (got.isnan() & expected.isnan()) | (got.isinf() & (got == expected))


def is_same(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether they are equal element by element, where NaN equals NaN."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    expected = expected.to(got.device)
    return torch.equal(got, expected) or all(
        bool(((a == b) | ((a != a) & (b != b))).all()) for a, b in pieces(got, expected)
    )


@attrs.define
class Sums:
    """Sums over two tensors, without the elements that are `agreed`. `sums_of` makes them."""

    largest: float = 0.0
    errors: float = 0.0
    """The sum of the squares of the differences."""
    got: float = 0.0
    expected: float = 0.0
    product: float = 0.0
    lost: int = 0
    """How many elements are NaN or infinite on one side only."""


def sums_of(got: torch.Tensor, expected: torch.Tensor) -> Sums:
    """On the device of `got`, or on the host if that has no room for a piece in float64."""
    try:
        return _sums_in_pieces(got, expected)
    except RuntimeError as error:
        if got.is_cpu or not is_out_of_memory(error):
            raise
    return _sums_in_pieces(got.cpu(), expected)


def _sums_in_pieces(got: torch.Tensor, expected: torch.Tensor) -> Sums:
    total = Sums()
    is_small = got.numel() <= _SMALL or torch.float64 in (got.dtype, expected.dtype)
    is_quick = not is_small and got.is_floating_point() and expected.is_floating_point()
    for a, b in pieces(got, expected) if got.numel() else ():
        found = _sums(a.float(), b.to(a.device, torch.float32)) if is_quick else None
        # float32 would lose the squares of very small values.
        if found is None or not 1e-12 < found[3] < _MASK_FREE or not found[2] < _MASK_FREE:
            a, b = widened(a), widened(b, a)
            found = _sums(a, b)
            if not found[2] + found[3] < _MASK_FREE and not max(a.abs().max(), b.abs().max()) < 9900:
                aside = agreed(a, b)
                lost = ~(aside | (a.isfinite() & b.isfinite()))
                total.lost += int(lost.sum())
                found = _sums(a.masked_fill(aside | lost, 0), b.masked_fill(aside | lost, 0))
        total.largest = max(total.largest, found[0])
        total.errors += found[1]
        total.got += found[2]
        total.expected += found[3]
        total.product += found[4]
    return total


def _sums(a: torch.Tensor, b: torch.Tensor) -> list[float]:
    a, b = a.reshape(-1), b.reshape(-1)
    error = a - b
    squares = error.dot(error)
    largest, errors, got, expected = torch.stack([error.abs_().max(), squares, a.dot(a), b.dot(b)]).tolist()
    return [largest, errors, got, expected, (got + expected - errors) / 2]


def distance(got: torch.Tensor, expected: torch.Tensor) -> Distance | None:
    """None if the shapes differ."""
    if got.shape != expected.shape or got.is_complex() != expected.is_complex():
        return None
    if got.dtype == expected.dtype and torch.equal(got, expected.to(got.device)):
        return NONE
    mismatches = 0 if is_real(got) else int((got != expected.to(got.device)).sum())
    sums = sums_of(got, expected)
    if sums.lost:
        return Distance(math.inf, math.inf, math.nan, sums.lost)
    if not sums.errors:
        return attrs.evolve(NONE, mismatches=mismatches)
    norms = math.sqrt(sums.got) * math.sqrt(sums.expected)
    cosine = max(-1.0, min(1.0, sums.product / norms)) if norms else 0.0
    relative = math.sqrt(sums.errors / sums.expected) if sums.expected else math.inf
    return Distance(sums.largest, relative, cosine, mismatches)


def worst(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> Distance | None:
    """The largest among several results. Beside floats, indices add only to the mismatches."""
    found = [distance(a, b) for a, b in zip(got, expected, strict=False)]
    known = [it for it in found if it is not None]
    if not got or len(got) != len(expected) or len(known) < len(found):
        return None
    if len(known) == 1:
        return known[0]
    floats = [it for it, tensor in zip(known, got, strict=True) if is_real(tensor)]
    largest = max(floats or known, key=lambda it: it.rel_l2)
    return attrs.evolve(largest, mismatches=sum(it.mismatches for it in known))


def is_lost(error: Distance | None) -> bool:
    """Whether one side has a NaN or an infinity that the other has not."""
    return error is not None and math.isinf(error.max_abs)


def sorted_elements(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """All their elements in rising order, which is the same however they are arranged."""
    dtype = torch.float64 if any(it.dtype == torch.float64 for it in tensors) else torch.float32
    parts = [torch.view_as_real(it.resolve_conj()) if it.is_complex() else it for it in tensors]
    elements = torch.empty(sum(it.numel() for it in parts), dtype=dtype, device="cpu")
    for part, place in zip(parts, elements.split([it.numel() for it in parts]), strict=True):
        place.view(part.shape).copy_(part.detach())
    np.asarray(elements.numpy()).sort()  # in place; torch would make a copy and a tensor of indices
    return elements


def sample_of(tensor: torch.Tensor, count: int = 32) -> torch.Tensor:
    """A few elements, from places that depend only on the number of elements."""
    size = tensor.numel()
    if size <= count:
        return tensor.detach().reshape(-1)
    # Steps of the golden ratio spread evenly, and favour no column.
    places = (torch.arange(1, count + 1, dtype=torch.float64, device="cpu") * 0.6180339887 % 1 * size).long()
    if tensor.is_floating_point() and tensor.dtype.itemsize == 1:  # float8 has few kernels
        return tensor.detach().view(torch.uint8).take(places.to(tensor.device)).view(tensor.dtype)
    return tensor.detach().take(places.to(tensor.device))
