"""What a number format does to a tensor, as sums that merge."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import attrs
import torch

from optap.runtime import Encoded
from optap_plugins.features.site_format import SiteFormat, arrange

if TYPE_CHECKING:
    from optap.features import Site

QuantStat = Literal["underflows%", "overflows%", "mse", "sqnr_db", "scale_inv_min", "scale_inv_max"]

_MERGE = {"scale_inv_min": torch.minimum, "scale_inv_max": torch.maximum}


@attrs.frozen
class QuantError:
    """One site's totals for each format. A total that a format cannot give is absent."""

    stats: tuple[QuantStat, ...]
    count: int
    totals: dict[str, dict[str, torch.Tensor]]
    """By the prefix of the format's values."""
    in_use: str | None

    def merge(self, other: Self) -> Self:
        totals = {
            prefix: {
                name: _MERGE.get(name, torch.add)(total, other.totals[prefix][name].to(total.device))
                for name, total in mine.items()
            }
            for prefix, mine in self.totals.items()
        }
        return attrs.evolve(self, count=self.count + other.count, totals=totals)

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"format": self.in_use} if self.in_use else {}
        for prefix, totals in self.totals.items():
            values = self._values({name: float(total) for name, total in totals.items()})
            result |= {prefix + stat: values[stat] for stat in self.stats if stat in values}
        return result

    def _values(self, totals: dict[str, float]) -> dict[str, float]:
        values = {name: 100 * total / self.count for name, total in totals.items() if name.endswith("%")}
        if totals.get("scale_inv_max", 0) > 0:
            values |= {name: totals[name] for name in _MERGE}
        if "error" in totals:
            values["mse"] = totals["error"] / self.count
            ratio = totals["signal"] / totals["error"] if totals["error"] else math.inf
            values["sqnr_db"] = 10 * math.log10(ratio) if ratio else -math.inf
        return values


def measure(
    format: SiteFormat, site: "Site", tensor: torch.Tensor, stats: Sequence[QuantStat]
) -> dict[str, torch.Tensor]:
    """The totals that `stats` need, on the tensor's device."""
    wants_scales = any(stat in _MERGE for stat in stats)
    encoded = format.encode(site, tensor) if wants_scales or "overflows%" in stats else None
    if encoded is None:
        rounded = format.round_trip(site, tensor)
    else:
        tensor, rounded = arrange(site, tensor), encoded.decode()
    if tensor.itemsize == 1:
        tensor, rounded = tensor.float(), rounded.float()
    totals = {}
    if "underflows%" in stats:
        totals["underflows%"] = torch.count_nonzero(tensor.bool() & ~rounded.bool())
    if "mse" in stats or "sqnr_db" in stats:
        # The squares of float32's largest and smallest values need float64, which MPS lacks.
        wide = tensor.to(torch.float32 if tensor.is_mps else torch.float64, copy=True)
        totals["signal"] = torch.linalg.vector_norm(wide).square()
        totals["error"] = torch.linalg.vector_norm(wide.sub_(rounded)).square()
    if encoded is None:
        return totals
    scales = encoded.block_scales()
    scales = None if scales is None else encoded.spread(scales)
    if "overflows%" in stats and (limits := getattr(format.format, "element_range", None)):
        totals["overflows%"] = torch.count_nonzero(_clipped(tensor, encoded, scales, limits.largest))
    if wants_scales and scales is not None:
        counted = tensor.bool() & (scales > 0)
        totals["scale_inv_min"] = torch.where(counted, scales, math.inf).amin()
        totals["scale_inv_max"] = torch.where(counted, scales, 0).amax()
    return totals


def _clipped(
    tensor: torch.Tensor, encoded: Encoded, scales: torch.Tensor | None, largest: float
) -> torch.Tensor:
    steps = tensor.float() if scales is None else tensor.float() / scales
    if encoded.zero_points is not None:
        # The codes run from -largest - 1 to largest. Rounding the zero point moves the ends by half a step.
        return (steps + encoded.spread(encoded.zero_points) + 0.5).abs() > (largest + 1) * (1 + 2**-20)
    # amax / (amax / largest) may come out an ulp or two above largest. Powers of two divide exactly.
    exact = encoded.scales is None or encoded.scales.dtype is torch.float8_e8m0fnu
    return (steps.abs() > largest * (1 if exact else 1 + 2**-21)) | tensor.isinf()
