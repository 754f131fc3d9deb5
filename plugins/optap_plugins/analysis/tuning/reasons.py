"""Why a format harms an operator: what it does to each tensor."""

import itertools
import math
from collections.abc import Mapping

import attrs
import torch

# A normal sample of any practical size stays under 10 times its median magnitude.
_OUTLIER_RATIO = 50
_SAMPLES = 2048
# A rounded maximum this far under the true one was clipped. MX formats clip by up to a quarter by design.
_CLIPPED = 0.7
_MOST_PARTS = 16


@attrs.define
class RoundingStats:
    """What a format did to one tensor of one operator. `Estimator` fills it, and `explain` reads it.

    The values stay on the tensor's device until they are read, or those of many calls have come together.
    """

    count: int = 0
    _lost: float = 0.0
    _amax: float = 0.0
    _outlier_ratio: float = 0.0
    _overflowed: bool = False
    _parts: list[torch.Tensor] = attrs.Factory(list)

    def add(self, tensor: torch.Tensor, rounded: torch.Tensor) -> None:
        self.count += tensor.numel()
        lost = torch.count_nonzero(tensor) - torch.count_nonzero(rounded)
        values = [*torch.aminmax(tensor), *torch.aminmax(rounded), _median_magnitude(tensor), lost]
        self._parts.append(torch.stack([value.float() for value in values]))
        if len(self._parts) == _MOST_PARTS:
            self.settle()

    def settle(self) -> None:
        """Bring the values to the host, and add them up."""
        if not self._parts:
            return
        parts, self._parts = torch.stack([part.cpu() for part in self._parts]).double(), []
        before, after = parts[:, :2].abs().amax(1), parts[:, 2:4].abs().amax(1)
        overflowed = before.isfinite() & (~after.isfinite() | ((after > 0) & (after < _CLIPPED * before)))
        ratio = float((before / parts[:, 4]).nan_to_num(0, 0).max())
        self.merge(
            RoundingStats(0, float(parts[:, 5].sum()), float(before.max()), ratio, bool(overflowed.any()))
        )

    def merge(self, other: "RoundingStats") -> None:
        """Count in `other`, which is settled."""
        self.count += other.count
        self._lost += other._lost
        self._amax = other._amax if math.isnan(other._amax) else max(self._amax, other._amax)
        self._outlier_ratio = max(self._outlier_ratio, other._outlier_ratio)
        self._overflowed |= other._overflowed

    def read(self) -> tuple[dict[str, float], bool]:
        """The statistics by name, and whether the format's range was too small."""
        self.settle()
        underflows = 100 * max(0.0, self._lost) / self.count
        values = {"amax": self._amax, "outlier_ratio": self._outlier_ratio, "underflows%": underflows}
        return values, self._overflowed


def _median_magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """The median magnitude of the non-zero elements, from a sample. An RMS would follow the outliers."""
    size = tensor.numel()
    # A stride that shares a factor with the shape would meet the same few channels again and again.
    stride = next(n for n in itertools.count(max(1, size // _SAMPLES)) if math.gcd(n, size) == 1)
    places = torch.arange(min(size, _SAMPLES), device=tensor.device) * stride % size
    sample = tensor.take(places).float().abs_()
    return sample.masked_fill_(sample == 0, math.nan).nanmedian()


@attrs.frozen
class Reason:
    """Why a format harms an operator. `explain` makes it, and its fields go into `RankedOperator`."""

    tensor: str | None
    """The tensor whose rounding does most of the harm."""
    cause: str
    """overflow, outliers, underflow or rounding."""
    why: str
    tensors: dict[str, dict[str, float]]


def explain(rounding_stats: Mapping[str, RoundingStats], raw_losses: Mapping[str, float]) -> Reason:
    """Name the tensor that matters most, and the cause. `raw_losses` may have any common factor."""
    read = {name: stats.read() for name, stats in rounding_stats.items()}
    if not read:
        return Reason(None, "rounding", "rounding", {})
    overflowed = [name for name in read if read[name][1]]
    shares = {name: raw_losses.get(name, 0.0) for name in read}
    if not all(map(math.isfinite, shares.values())):
        shares = {name: float(name in overflowed) for name in read}
    total = sum(shares.values())
    tensors = {name: {"share": shares[name] / total if total else 0.0, **read[name][0]} for name in read}
    name = max(shares, key=shares.__getitem__)
    ratio, lost = tensors[name]["outlier_ratio"], tensors[name]["underflows%"]
    if name in overflowed:
        cause, detail = "overflow", f" (amax {tensors[name]['amax']:.3g})"
    elif ratio >= _OUTLIER_RATIO and lost >= 5:  # a format that loses no small value copes with them
        cause, detail = "outliers", f" ({ratio:,.0f}x the median), {lost:.0f}% underflow"
    elif lost >= 25:
        cause, detail = "underflow", f" ({lost:.0f}%)"
    else:
        cause, detail = "rounding", ""
    return Reason(name, cause, f"{name}: {cause}{detail}", tensors)
