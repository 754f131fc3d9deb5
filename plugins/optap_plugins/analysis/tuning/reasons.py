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


@attrs.define
class RoundingStats:
    """What a format did to one tensor of one operator. `Estimator` fills it, and `explain` reads it.

    The values stay on the tensor's device until they are read.
    """

    count: int = 0
    _parts: list[torch.Tensor] = attrs.Factory(list)

    def add(self, tensor: torch.Tensor, rounded: torch.Tensor) -> None:
        self.count += tensor.numel()
        lost = torch.count_nonzero(tensor) - torch.count_nonzero(rounded)
        values = [*torch.aminmax(tensor), *torch.aminmax(rounded), _median_magnitude(tensor), lost]
        self._parts.append(torch.stack([value.float() for value in values]))

    def read(self) -> tuple[dict[str, float], bool]:
        """The statistics by name, and whether the format's range was too small."""
        parts = torch.stack([part.cpu() for part in self._parts]).double()
        before, after = parts[:, :2].abs().amax(1), parts[:, 2:4].abs().amax(1)
        overflowed = before.isfinite() & (~after.isfinite() | ((after > 0) & (after < _CLIPPED * before)))
        values = {
            "amax": float(before.max()),
            "outlier_ratio": float((before / parts[:, 4]).nan_to_num(0, 0).max()),
            "underflows%": 100 * max(0.0, float(parts[:, 5].sum())) / self.count,
        }
        return values, bool(overflowed.any())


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
