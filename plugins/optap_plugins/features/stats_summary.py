"""The partial result of ``stats``: a few sums and extremes, from which every statistic follows."""

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import attrs
import torch

Stat: TypeAlias = Literal[
    "min",
    "max",
    "mean",
    "std",
    "l1_norm",
    "l2_norm",
    "amax",
    "dynamic_range",
    "max_blockwise_dynamic_range",
    "nan_count",
    "inf_count",
    "zero_fraction",
    "histogram",
]

# A Python number for a tensor on the host, where reading one costs nothing; else a tensor on its device.
Number: TypeAlias = Any


def larger(a: Number, b: Number) -> Number:
    """As `max`, but a NaN on either side wins."""
    if isinstance(a, torch.Tensor):
        return a.clamp(min=b)
    if isinstance(b, torch.Tensor):
        return b.clamp(min=a)
    return a if a >= b or a != a else b


def _smaller(a: Number, b: Number) -> Number:
    return -larger(-a, -b)


_MERGE: dict[str, Callable[[Number, Number], Number]] = {
    "low": _smaller,
    "high": larger,
    "smallest": _smaller,
    "block_range": larger,
    **dict.fromkeys(["total", "squares", "magnitudes", "nans", "infs", "zeros"], operator.add),
}


@attrs.define(eq=False)
class Summary:
    """What is known of `count` elements. A part that no statistic in `stats` needs is None."""

    stats: tuple[Stat, ...]
    count: int
    low: Number = None
    high: Number = None
    total: Number = None
    squares: Number = None
    deviations: Number = None
    """The sum of squared distances from the mean, which `squares` cannot give for a mean far from zero."""
    magnitudes: Number = None
    smallest: Number = None
    """The smallest magnitude above zero, or inf."""
    block_range: Number = None
    nans: Number = None
    infs: Number = None
    zeros: Number = None
    bins: torch.Tensor | None = None
    """``bins[i]`` counts the magnitudes whose binary exponent is ``first_bin + i``."""
    first_bin: int = 0

    def merge(self, other: Self) -> Self:
        if not (self.count and other.count):
            return self if self.count else other
        merged = type(self)(self.stats, self.count + other.count)
        for part, combine in _MERGE.items():
            if (own := getattr(self, part)) is not None:
                setattr(merged, part, combine(own, getattr(other, part)))
        if self.deviations is not None:
            # Chan, Golub and LeVeque's update.
            gap = self.total / self.count - other.total / other.count
            weight = self.count * other.count / merged.count
            merged.deviations = self.deviations + other.deviations + gap * gap * weight
        if self.bins is not None and other.bins is not None:
            spans = [(self.first_bin, self.bins), (other.first_bin, other.bins)]
            merged.first_bin = first = min(start for start, _ in spans)
            merged.bins = self.bins.new_zeros(max(start + len(bins) for start, bins in spans) - first)
            for start, bins in spans:
                merged.bins[start - first : start - first + len(bins)] += bins.to(self.bins.device)
        return merged

    def result(self) -> dict[str, Any]:
        return {stat: _RESULTS[stat](self) for stat in self.stats} if self.count else {}


def _amax(summary: Summary) -> float:
    return float(larger(abs(float(summary.low)), abs(float(summary.high))))


def _dynamic_range(summary: Summary) -> float:
    amax = _amax(summary)
    return math.log2(amax) - math.log2(summary.smallest) if amax else 0.0


def _histogram(summary: Summary) -> dict[str, int]:
    assert summary.bins is not None
    return {str(exponent): n for exponent, n in enumerate(summary.bins.tolist(), summary.first_bin) if n}


_RESULTS: dict[Stat, Callable[[Summary], Any]] = {
    "min": lambda s: float(s.low),
    "max": lambda s: float(s.high),
    "mean": lambda s: float(s.total) / s.count,
    "std": lambda s: math.sqrt(float(s.deviations) / (s.count - 1)) if s.count > 1 else math.nan,
    "l1_norm": lambda s: float(s.magnitudes),
    "l2_norm": lambda s: math.sqrt(s.squares),
    "amax": _amax,
    "dynamic_range": _dynamic_range,
    "max_blockwise_dynamic_range": lambda s: float(s.block_range),
    "nan_count": lambda s: int(s.nans),
    "inf_count": lambda s: int(s.infs),
    "zero_fraction": lambda s: int(s.zeros) / s.count,
    "histogram": _histogram,
}
