"""What a number format does to a tensor, as sums that merge."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import attrs
import torch

from optap.provisional import hadamard_transform, supports_dtype
from optap.runtime import ElementRange, Encoded
from optap_plugins.dtypes.formats.blocks import pieces
from optap_plugins.dtypes.formats.jobs import kernel_for
from optap_plugins.features.quantization.site_format import SiteFormat, arrange
from optap_plugins.kernels import QuantErrorJob

if TYPE_CHECKING:
    from optap.features import Site

QuantStat = Literal["underflows%", "overflows%", "mse", "sqnr_db", "scale_inv_min", "scale_inv_max"]
Totals: TypeAlias = dict[str, torch.Tensor]
_Limits: TypeAlias = tuple[torch.Tensor | float, float]

NEED_ENCODING = ("overflows%", "scale_inv_min", "scale_inv_max")
_MERGE = {"scale_inv_min": torch.minimum, "scale_inv_max": torch.maximum}
# The totals that each statistic needs.
_TOTALS = {
    **{stat: (stat,) for stat in ("underflows%", "overflows%")},
    **dict.fromkeys(["mse", "sqnr_db"], ("signal", "error")),
    **dict.fromkeys(_MERGE, tuple(_MERGE)),
}


@attrs.frozen
class QuantError:
    """The partial result of ``quant_stats``: one site's totals for each format, which the core merges.

    A total that a format cannot give is absent.
    """

    stats: tuple[QuantStat, ...]
    count: int
    totals: dict[str, Totals]
    """For each format, by the prefix that its values get in the record, such as ``mxfp4.``."""
    in_use: frozenset[str]
    """The labels of the formats that ``fake_quant`` applied: several, if the visits differ."""

    def merge(self, other: Self) -> Self:
        totals = {prefix: _merged(mine, other.totals[prefix]) for prefix, mine in self.totals.items()}
        return attrs.evolve(
            self, count=self.count + other.count, totals=totals, in_use=self.in_use | other.in_use
        )

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"format": "+".join(sorted(self.in_use))} if self.in_use else {}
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


def _merged(first: Totals, second: Totals) -> Totals:
    both = first.keys() & second.keys()
    merged = {
        name: _MERGE.get(name, torch.add)(first[name], second[name].to(first[name].device)) for name in both
    }
    return first | second | merged


def measure(
    format: SiteFormat, site: "Site", tensors: Sequence[torch.Tensor], stats: Sequence[QuantStat]
) -> Totals:
    """The totals that `stats` need, on the device of the tensors, which are rounded one by one."""
    return functools.reduce(_merged, (_measure(format, site, tensor, stats) for tensor in tensors))


def _measure(format: SiteFormat, site: "Site", tensor: torch.Tensor, stats: Sequence[QuantStat]) -> Totals:
    kernel = kernel_for(format.format, QuantErrorJob, tensor) if tensor.numel() else None
    if kernel and (fused := kernel(torch.atleast_1d(arrange(site, tensor.detach())))) is not None:
        return {name: _as_tensor(fused[name]) for stat in stats for name in _TOTALS[stat]}
    needs_scales = any(stat in NEED_ENCODING for stat in stats) or getattr(format.format, "hadamard", None)
    encoded = format.encode(site, tensor) if needs_scales else None
    if encoded is None:
        rounded, block, grids, limits = format.round_trip(site, tensor), None, [], None
    else:
        tensor = arrange(site, tensor)
        if encoded.hadamard_signs is not None:
            # It is the transformed elements that underflow or are clipped. The error's norm is the same.
            tensor = hadamard_transform(tensor.detach(), encoded.hadamard_signs)
            encoded = attrs.evolve(encoded, hadamard_signs=None, dtype=torch.float32)
        rounded, block = encoded.decode(), encoded.block
        grids = [grid for grid in (encoded.block_scales(), encoded.zero_points) if grid is not None]
        limits = _limits(format, encoded)
    tensor, rounded = torch.atleast_1d(tensor, rounded.contiguous())
    grids = [grid.contiguous() if block else grid.reshape((1,) * tensor.dim()) for grid in grids]
    found = (_measure_piece(stats, limits, *piece) for piece in pieces(block, [tensor, rounded], grids))
    return functools.reduce(_merged, found)


def _as_tensor(total: torch.Tensor | float) -> torch.Tensor:
    return (
        total if isinstance(total, torch.Tensor) else torch.tensor(total, dtype=torch.float64, device="cpu")
    )


def _limits(format: SiteFormat, encoded: Encoded) -> _Limits | None:
    """The values, in units of the scale, beyond which an element counts as clipped."""
    limits: ElementRange | None = getattr(format.format, "element_range", None)
    if limits is None:
        return None
    if encoded.zero_points is not None:
        # The codes run from -largest - 1 to largest. Rounding the zero point moves the ends by half a code.
        end = (limits.largest + 1) * (1 + 2**-20)
        return -end, end
    # amax / (amax / largest) may come out an ulp or two above largest. Powers of two divide exactly.
    exact = encoded.scales is None or encoded.scales.dtype is torch.float8_e8m0fnu
    exact = exact or getattr(format.format, "has_exact_scales", False)  # in float32, where float8 is lacking
    slack = 1 if exact else 1 + 2**-21
    # Two's complement reaches further down than up.
    lowest = -limits.largest if encoded.codebook is None else encoded.codebook.nan_to_num(0, 0, 0).amin()
    return lowest * slack, limits.largest * slack


def _measure_piece(
    stats: Sequence[QuantStat],
    limits: _Limits | None,
    tensor: torch.Tensor,
    rounded: torch.Tensor,
    scales: torch.Tensor | None = None,
    zero_points: torch.Tensor | None = None,
) -> Totals:
    totals = {}
    if tensor.itemsize < 4:
        tensor, rounded = tensor.float(), rounded.float()
    nonzero = tensor.bool()
    if "underflows%" in stats:
        totals["underflows%"] = torch.count_nonzero(nonzero & ~rounded.bool())
    if "mse" in stats or "sqnr_db" in stats:
        # The squares of float32's largest and smallest values need float64, which MPS lacks.
        dtype = torch.float64 if supports_dtype(tensor.device, torch.float64) else torch.float32
        wide = tensor.to(dtype, copy=True)
        totals["signal"] = torch.linalg.vector_norm(wide).square()
        totals["error"] = torch.linalg.vector_norm(wide.sub_(rounded)).square()
    if "overflows%" in stats and limits is not None:
        # An inf counts also where it has made its block's scale NaN. A scale that underflowed clips nothing.
        scaled = tensor.float() if scales is None else tensor.float() / scales.where(scales > 0, 3e38)
        scaled = scaled if zero_points is None else scaled + (zero_points + 0.5)
        totals["overflows%"] = torch.count_nonzero((scaled < limits[0]) | (scaled > limits[1]))
    if scales is not None and any(stat in _MERGE for stat in stats):
        within = [axis for axis, size in enumerate(scales.shape) if size == 1]
        counted = (nonzero.any(within, keepdim=True) if within else nonzero) & (scales > 0)
        totals["scale_inv_min"] = torch.where(counted, scales, math.inf).amin()
        totals["scale_inv_max"] = torch.where(counted, scales, 0).amax()
    return totals
