"""How far one tensor is from another."""

import math
from collections.abc import Iterable, Sequence

import attrs
import torch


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


def widened(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """In float64, on the device of `like`. A complex number is two real ones."""
    device = (tensor if like is None else like).device
    tensor = tensor.to("cpu" if device.type == "mps" else device)  # which has no float64
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_mask(tensor: torch.Tensor) -> torch.Tensor:
    """Where a value stands for minus infinity: -1e9 or less, or the lowest that float16 has."""
    return (tensor <= -5e8) | ((tensor + 65504).abs() < 650)


def agreed(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where both hold the same NaN or infinity, or both a mask, whose value depends on the dtype."""
    higher = torch.maximum(got, expected)
    masked = is_mask(torch.minimum(got, expected)) & (is_mask(higher) | ((higher + 1e4).abs() < 100))
    return masked | (got.isnan() & expected.isnan()) | (got.isinf() & (got == expected))


def is_same(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    expected = expected.to(got.device)
    return torch.equal(got, expected) or bool(
        ((got == expected) | ((got != got) & (expected != expected))).all()
    )


def distance(got: torch.Tensor, expected: torch.Tensor) -> Distance | None:
    """None if the shapes differ."""
    if got.shape != expected.shape or got.is_complex() != expected.is_complex():
        return None
    if got.dtype == expected.dtype and torch.equal(got, expected.to(got.device)):
        return NONE
    a, b = widened(got).flatten(), widened(expected, got).flatten()
    if not a.numel():
        return NONE
    mismatches = 0 if is_real(got) else int((got != expected.to(got.device)).sum())
    largest, errors, ours, theirs, both = _sums(a, b)
    if not ours + theirs < 9900**2:  # it may hold a mask, or something not finite
        aside = agreed(a, b)
        a, b = a.masked_fill(aside, 0), b.masked_fill(aside, 0)
        if lost := int((~(a.isfinite() & b.isfinite())).sum()):
            return Distance(math.inf, math.inf, math.nan, lost)
        largest, errors, ours, theirs, both = _sums(a, b)
    if not errors:
        return attrs.evolve(NONE, mismatches=mismatches)
    cosine = max(-1.0, min(1.0, both / math.sqrt(ours) / math.sqrt(theirs))) if ours and theirs else 0.0
    return Distance(largest, math.sqrt(errors / theirs) if theirs else math.inf, cosine, mismatches)


def _sums(a: torch.Tensor, b: torch.Tensor) -> list[float]:
    error = a - b
    squares = error.dot(error)
    return torch.stack([error.abs_().max(), squares, a.dot(a), b.dot(b), a.dot(b)]).tolist()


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


def largest_error(distances: Iterable[Distance | None]) -> float:
    return max((it.rel_l2 for it in distances if it is not None), default=0.0)
