"""The partial result of ``stats``: a few sums and extremes, from which every statistic follows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, TypeAlias

import attrs
import torch

from optap_plugins.capture.tensors import dtype_name
from optap_plugins.features.stats.masks import HIGHEST_MASK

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


def _wide(number: Number) -> Number:
    """A device's extremes keep the tensor's dtype until they meet another number, which saves launches."""
    return number.double() if isinstance(number, torch.Tensor) else float(number)


def largest(numbers: Sequence[Number]) -> Number:
    """As `max`, but a NaN anywhere wins."""
    best, *rest = map(_wide, numbers)
    for number in rest:
        if type(best) is float and type(number) is float:
            if number > best or number != number:
                best = number
        else:
            best = best.clamp(min=number) if isinstance(best, torch.Tensor) else number.clamp(min=best)
    return best


def _least(numbers: Sequence[Number]) -> Number:
    return -largest([-_wide(number) for number in numbers])


def _sum(numbers: Sequence[Number]) -> Number:
    return sum(numbers[1:], numbers[0])


_MERGE: dict[str, Callable[[Sequence[Number]], Number]] = {
    "low": _least,
    "high": largest,
    "smallest": _least,
    "block_range": largest,
    **dict.fromkeys(["total", "squares", "deviations", "magnitudes", "nans", "infs", "zeros"], _sum),
}


@attrs.define(eq=False)
class Summary:
    """The partial result of the built-in statistics over `count` elements.

    `summarize` makes it, and the core merges it. A field that no statistic in `stats` needs is None.
    """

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
    dtypes: frozenset[torch.dtype] = frozenset()
    may_hold_integers: bool = False
    """Whether a reader who sees whole extremes at this operator would take the tensor for indices."""
    unmasked_low: Number = None
    """The smallest element that is no mask's, or inf. None if that is `low`, or was not looked for."""

    @classmethod
    def of(cls, summaries: Sequence[Self]) -> Self:
        """The summary of all the elements of `summaries`."""
        summaries = [summary for summary in summaries if summary.count] or summaries[:1]
        first = min(summaries, key=lambda summary: len(summary.stats))  # a shard may lack one
        if len(summaries) == 1:
            return first
        merged = cls(first.stats, sum(summary.count for summary in summaries))
        for part, combine in _MERGE.items():
            # The host and a device keep different sums on the way to the same statistic.
            numbers = [getattr(summary, part) for summary in summaries]
            if all(number is not None for number in numbers):
                setattr(merged, part, combine(numbers))
        merged.may_hold_integers = first.may_hold_integers
        merged.dtypes = first.dtypes.union(*(summary.dtypes for summary in summaries))
        if merged.low is not None and any(summary.unmasked_low is not None for summary in summaries):
            lows = [one.low if one.unmasked_low is None else one.unmasked_low for one in summaries]
            merged.unmasked_low = _least(lows)
        if merged.deviations is not None:
            # The spread within the groups, and that between them.
            mean = merged.total / merged.count
            for summary in summaries:
                gap = summary.total / summary.count - mean
                merged.deviations = merged.deviations + gap * gap * summary.count
        if spans := [(summary.first_bin, summary.bins) for summary in summaries if summary.bins is not None]:
            merged.first_bin = lowest = min(start for start, _ in spans)
            merged.bins = spans[0][1].new_zeros(max(start + len(bins) for start, bins in spans) - lowest)
            for start, bins in spans:
                merged.bins.narrow(0, start - lowest, len(bins)).add_(bins.to(merged.bins.device))
        return merged

    def merge(self, other: Self) -> Self:
        return self.of([self, other])

    def on_host(self) -> Self:
        """The summary of a device's tensor in the form that one of the host has, for merging among ranks."""
        for part in (*_MERGE, "unmasked_low"):
            if isinstance(number := getattr(self, part), torch.Tensor):
                setattr(self, part, number.item())
        if self.bins is not None:
            used = self.bins.nonzero().view(-1).tolist() or [0]
            self.first_bin, self.bins = self.first_bin + used[0], self.bins[used[0] : used[-1] + 1].clone()
        return self

    def result(self) -> dict[str, Any]:
        return {stat: _RESULTS[stat](self) for stat in self.stats} if self.count else {}

    def record_context(self) -> dict[str, Any]:
        """What it takes to tell integers, masks and infinities from a model's own numbers.

        It is empty where the values leave no doubt, as they do for most tensors.
        """
        dtype = {"dtype": ", ".join(sorted(map(dtype_name, self.dtypes)))}
        if not any(one.is_floating_point for one in self.dtypes):
            return dtype
        if self.low is None:
            return {}
        context: dict[str, Any] = {}
        low, high, amax = float(self.low), float(self.high), _amax(self)
        shows_both_ends = "amax" in self.stats or {"min", "max"} <= set(self.stats)
        if amax >= -HIGHEST_MASK:
            context |= {"min": low, "max": high}
        if self.unmasked_low is not None and float(self.unmasked_low) > low:
            context["unmasked_min"] = float(self.unmasked_low)
        if "histogram" in self.stats and (amax == math.inf or not shows_both_ends):
            context |= {"nan_count": int(self.nans), "inf_count": int(self.infs)}
        looks_whole = self.may_hold_integers and any(end % 1 == 0 for end in (low, high))
        return dtype | context if context or looks_whole else {}


def _amax(summary: Summary) -> float:
    return float(largest([abs(float(summary.low)), abs(float(summary.high))]))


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
