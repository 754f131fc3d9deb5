"""How far apart two sketches are, and how much of that rounding can explain."""

import functools
import math
from collections.abc import Iterable

import attrs
import numpy as np
import torch

from optap_plugins.analysis.comparison.runs.tape import unit
from optap_plugins.features.record.sketch import Sketch
from optap_plugins.features.record.stored import Copies, Live

FLOOR = 1e-6
"""The noise of a sketch's own float32 sums, and of a float32 kernel's."""
MOST_LIMIT = 0.6
"""Beyond this limit, a wrong tensor would pass as well as a right one."""


def limit_of(noise: float) -> float:
    """The largest distance that one more operator may make of inputs with this much noise.

    It is 95 times the noise of float32, where there is room to spare, and 12 times that of bfloat16.
    """
    return float(3 * max(noise, FLOOR) ** 0.75)


def gradient_limit(noise: float) -> float:
    """`limit_of` for a parameter's gradient. That is a sum over the batch, which evens out large noise."""
    return min(limit_of(noise), 0.05 + 3 * noise)


@functools.cache
def unit_of(dtype: str | None) -> float:
    found = getattr(torch, dtype or "", None)
    return unit(found) if isinstance(found, torch.dtype) else 0.0


@attrs.frozen
class Gap:
    """The difference between the reference's tensor and the candidate's."""

    distance: float
    """The length of the difference, over that of the larger tensor. Infinite if only one is finite."""
    ratio: float
    """The candidate's norm over the reference's; 1 where that is not known."""
    error: float = 0.0
    """The length of the difference itself."""
    norm: float = 0.0
    """That of the larger tensor."""
    is_exact: bool = False
    by_norm: bool = False
    """The layouts differ, so that only the norms could be compared."""

    @property
    def change(self) -> float:
        """Of the norm, relative to the larger one."""
        return 1 - min(self.ratio, 1 / self.ratio) if self.ratio else 1.0

    @property
    def size(self) -> float:
        """What is held against a limit. Rounding errors have no direction, so they change a norm less."""
        return max(self.distance, 3 * self.change)

    @property
    def noise(self) -> float:
        """The distance for the next operator to expect. That of a sum over rows may be too small."""
        return min(self.error / self.norm, 3 * self.distance) if self.norm else self.distance


def gap_of(
    a: Sketch, b: Sketch, halves: int, scale: float = 1.0, square_scale: float | None = 1.0
) -> Gap | None:
    """None if both hold NaN or infinity, as masks do, and are not bitwise equal.

    Args:
        a: The reference's.
        b: The candidate's.
        halves: How many of the two weightings of the rows mean the same in both.
        scale: A factor for `b`'s sums.
        square_scale: One for its sum of squares. None if those cannot be compared.
    """
    is_exact = (
        a.dtype == b.dtype
        and (a.checksum * b.count - b.checksum * a.count) % (2**32 * math.gcd(a.count, b.count)) == 0
    )
    if not (a.is_finite and b.is_finite):
        if a.is_finite or b.is_finite:
            return Gap(math.inf, 1.0)
        return Gap(0.0, 1.0, is_exact=True) if is_exact else None
    ours, theirs = a.norm, b.norm * math.sqrt(square_scale or 1.0)
    if square_scale is None:
        ours = theirs = b.norm if a.is_term else a.norm
    sums = a.sums[:halves], b.sums[:halves] * scale
    error, *lengths = (
        float(np.linalg.norm(one)) / math.sqrt(halves or 1) for one in (sums[0] - sums[1], *sums)
    )
    error, norm = max(error, abs(ours - theirs)), max(ours, theirs)
    # What all rows have in common adds up in their sum, and so do the errors in it.
    largest = max(norm, *lengths) if a.shape[:1] == (None,) else norm
    distance = max(error / largest, abs(ours - theirs) / norm) if norm else 0.0
    ratio = theirs / ours if ours else math.inf if theirs else 1.0
    # A checksum alone is blind to an even number of flipped signs.
    is_exact &= distance < 1e-4
    return Gap(
        0.0 if is_exact else distance,
        1.0 if is_exact else ratio,
        error * (not is_exact),
        norm,
        is_exact,
        not halves,
    )


def shared_halves(a: Sketch, b: Sketch) -> int:
    """For two activations."""
    if len(a.shape) < 2 and len(b.shape) < 2:
        return 1
    if a.shape[-1:] != b.shape[-1:] or a.shape[-1] is None:
        return 0
    return 2 if a.shape == b.shape and len(a.shape) > 2 and None not in a.shape[1:] else 1


def same_order(a: Sketch, b: Sketch, limit: float) -> bool | None:
    """Whether two activations that agree have their rows in the same order. None if that is not known."""
    if (
        a.shape != b.shape
        or a.count != b.count
        or len(a.shape) not in (1, 2)
        or not (a.is_finite and b.is_finite)
    ):
        return None
    error = float(np.linalg.norm(a.sums[1] - b.sums[1]))
    return error <= min(limit, 0.05) * a.norm


def activation_gap(a: Sketch, b: Sketch, factor: float = 1.0, repeats: float = 1.0) -> Gap | None:
    """The smallest gap under any convention that the counts of elements allow.

    With more elements, `b` may be several copies, or the terms of a sum, or padded with zeros. `factor` is
    how much larger its elements are by convention, and `repeats` how many ranks it has for each of `a`'s that
    work on the same batch.
    """
    halves, scale, share = shared_halves(a, b), 1 / factor, a.count / b.count
    ways: list[tuple[float, float | None]]
    if a.is_term or b.is_term:
        ways = [(scale, None), (scale / repeats, None)]
    elif a.count == b.count:
        return gap_of(a, b, halves, scale, scale**2)
    else:
        ways = [(scale * share, scale**2 * share), (scale, scale**2), (scale, None), (scale / repeats, None)]
    gaps = [gap_of(a, b, halves, *way) for way in ways if halves or way[1] is not None]
    return min(filter(None, gaps), key=lambda gap: gap.size, default=None)


def live_gap(a: Sketch, b: Sketch, ours: Live | None, theirs: Live | None, repeats: float) -> Gap | None:
    """For two results that are padded differently, the gap of the rows that are no padding."""
    if not (ours and theirs and ours[0] and math.isfinite(sum(ours) + sum(theirs))):
        return None
    if a.shape[-1] is None or a.shape[-1:] != b.shape[-1:] or not (a.is_finite and b.is_finite):
        return None
    if not any(math.isclose(ours[0] * by, theirs[0], rel_tol=1e-6) for by in (1, repeats)):
        return None
    share = ours[0] / theirs[0]
    x, y = math.sqrt(abs(ours[2])), math.sqrt(abs(theirs[2] * share))
    if not (norm := max(x, y)):
        return Gap(0.0, 1.0)
    error = max(abs(ours[1] - theirs[1] * share), abs(x - y))
    largest = max(norm, float(min(np.linalg.norm(a.sums[0]), np.linalg.norm(b.sums[0]) * share)))
    distance = max(error / largest, abs(x - y) / norm)
    return Gap(distance, y / x if x else math.inf, distance * norm, norm)


def parameter_gap(a: Copies | None, b: Copies | None, factor: float = 1.0) -> Gap | None:
    """For a parameter's value, gradient or update. None if their layouts have nothing in common."""
    if a is None or b is None:
        return None
    ours, theirs = a.mean, b.mean
    if ours.shape == theirs.shape:
        return gap_of(ours, theirs, 2, 1 / factor, None if ours.is_term or theirs.is_term else factor**-2)
    # A script that shards by hand has plain tensors, and nothing says where they lie in the whole.
    if max(ours.count, theirs.count) % min(ours.count, theirs.count):
        return None
    return gap_of(ours, theirs, 0, 1.0, ours.count / theirs.count / factor**2)


def overall(gaps: Iterable[Gap]) -> float:
    """The distance of all of these tensors together."""
    gaps = list(gaps)
    if any(math.isinf(gap.distance) for gap in gaps):
        return math.inf
    return math.hypot(*(gap.error for gap in gaps)) / (math.hypot(*(gap.norm for gap in gaps)) or 1.0)


def lone_rank(a: Sketch, b: Sketch, ranks: int) -> int | None:
    """The one rank that accounts for the difference of two activations, if both runs are split alike."""
    if ranks < 2 or a.count != b.count or not (a.is_finite and b.is_finite):
        return None
    if not np.allclose(
        a.numbers[-2:], b.numbers[-2:], rtol=0, atol=ranks**2 * abs(a.numbers[-3] - b.numbers[-3])
    ):
        return None
    total, first, second = b.numbers[-3:] - a.numbers[-3:]
    if abs(total) < 1e-4 * a.numbers[-3]:
        return None
    rank = round(first / total)
    fits = abs(first / total - rank) < 0.005 * ranks and abs(second / total - rank**2) < 0.005 * ranks**2
    return rank if fits and 0 <= rank < ranks else None
