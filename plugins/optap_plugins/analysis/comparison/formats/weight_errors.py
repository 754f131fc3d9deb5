"""Does a format explain how a decoded weight differs from the reference's?

docs/internals/quantized.md gives the limits and their reasons.
"""

import math

import attrs
import torch

from optap_plugins.analysis.comparison.formats.declared import Blocks, DeclaredFormat

_SIGMAS = 6.0
_SIGMAS_OF_A_BLOCK = 8.0  # there are many more blocks, and each has few elements
_WHOLE_MARGIN = 1.5
_BLOCK_MARGIN = 3.0
_LOST = 0.5  # the relative error from which a block is not the reference's at all


@attrs.frozen
class WeightFault:
    """How a quantized weight is wrong."""

    how: str
    """The rest of a sentence that begins with the weight's name."""
    is_sure: bool = True
    """False for an error that is merely large. GPTQ and clipping make those on purpose."""


@attrs.frozen
class _Sums:
    """One number for each block. With w the reference's weight, d the candidate's error, f the error of
    quantizing afresh, v the variance of rounding, and u a window that is 0 at both ends of the block's range.

    The window leaves out what clipping does, which would look like a scale that is too small.
    """

    ww: torch.Tensor
    dw: torch.Tensor
    dd: torch.Tensor
    ff: torch.Tensor
    v: torch.Tensor
    uv: torch.Tensor
    udd: torch.Tensor
    fits: torch.Tensor
    """For g = w (slope) and g = 1 (offset): ugg, ugd, ugf, uuggv, and u|g| times the largest error."""


def _sums(blocks: Blocks, decoded: torch.Tensor, rounding: float) -> _Sums:
    rows = []
    for part in blocks.pieces():
        w, got = blocks.values[part].float(), decoded[part].float()
        d, f = got - w, blocks.rounded(part) - w
        ff = f * f
        if blocks.format.scales == "e8m0":  # the first variant clips, and the second does not
            f = blocks.rounded(part, 1) - w
            ff = torch.maximum(ff, f * f)
        reach = (blocks.spacing(part) / 2 + 2 * rounding * w.abs()) * ((w != 0) | (d != 0))
        v = reach.square() / 3
        low, high = got.amin(1, keepdim=True), got.amax(1, keepdim=True)
        u = ((w - low) * (high - w)).clamp_(min=0) / ((high - low) / 2).square().clamp_(min=1e-37)
        u *= reach > 0
        terms = [w * w, d * w, d * d, ff + (rounding * w).square(), v, u * v, u * d * d]
        for ug, g in ((u * w, w), (u, 1.0)):
            terms += [ug * g, ug * d, ug * f, ug * ug * v, ug.abs() * reach]
        rows.append(torch.stack([it.sum(1) for it in terms]))
    found = torch.cat(rows, 1).cpu().double()
    ww, dw, dd, ff, v, uv, udd = found[:7]
    return _Sums(ww, dw, dd, ff, v, uv, udd, found[7:].unflatten(0, (2, 5)))


def weight_fault(
    decoded: torch.Tensor,
    right: torch.Tensor,
    format: DeclaredFormat,
    rounding: float,
    peak: float | None = None,
) -> WeightFault | None:
    """None if `decoded` could be the matrix `right` in `format`, but for a relative `rounding`."""
    blocks = Blocks(format, right, peak)
    sums = _sums(blocks, blocks.split(decoded.to(right.device)), rounding)
    if not bool(sums.ww.sum().isfinite()):
        return None  # the reference's own weight is not finite, and the results show what comes of that
    if not bool(sums.dd.sum().isfinite()):
        return WeightFault(f"has NaN or infinity in {_places(blocks, ~sums.dd.isfinite())}.")
    ww, dw, dd = (float(it.sum()) for it in (sums.ww, sums.dw, sums.dd))
    if not dd:
        return None
    # Libraries keep scales above some tiny number, which a block of next to nothing may feel.
    expected = torch.maximum(sums.v, sums.ff) + sums.v.mean() / 400
    # Few elements may round luckily, which the variance of rounding does not.
    fresh = float((sums.ff if right.numel() >= 256 else expected).sum())
    is_large = dd > _WHOLE_MARGIN**2 * fresh + 1e-12 * ww
    sizes = f"Its error is {_share(dd, ww)}, where {format} explains {_share(fresh, ww)}."
    if is_large and ww + dw < 0.5 * math.sqrt(ww * max(ww + 2 * dw + dd, 0.0)):
        return WeightFault(f"{_unrelated(decoded.to(right.device), right)}. {sizes}")
    if how := _systematic(blocks, sums, rounding):
        return WeightFault(how)
    large = sums.dd > _BLOCK_MARGIN**2 * expected
    if not (is_large or large.any()):
        return None
    is_lost = bool((large & (sums.dd > _LOST**2 * sums.ww)).any())
    worst = int((sums.dd / expected).argmax())
    hint = _unused_levels(blocks, decoded, worst)
    if is_large and (large.double().mean() > 0.5 or not large.any()):
        return WeightFault(f"is further from the reference's than its format allows. {sizes}{hint}", is_lost)
    there = [_share(float(it[large].sum()), float(sums.ww[large].sum())) for it in (sums.dd, sums.v)]
    return WeightFault(
        f"differs in {_places(blocks, large)}. Its error there is {there[0]}, where {format} explains "
        f"{there[1]}.{hint}",
        is_lost,
    )


def _share(squares: float, of: float) -> str:
    return f"{math.sqrt(squares / of):.1e}" if of else "inf"


def _places(blocks: Blocks, chosen: torch.Tensor) -> str:
    """Names the blocks that are `chosen`, or their rows if they are whole rows."""
    grid = chosen.view(blocks.grid)
    row, column = (int(it) * size for it, size in zip(grid.nonzero()[0], blocks.size, strict=True))
    if blocks.size[0] == 1 and bool((grid.any(1) == (grid.double().mean(1) > 0.5)).all()):
        count, noun, first = int(grid.any(1).sum()), "row", f"row {row}"
    elif blocks.size[1] == 1 and blocks.grid[0] == 1:
        count, noun, first = int(grid.sum()), "column", f"column {column}"
    else:
        count, noun, first = int(grid.sum()), "block", f"the block at [{row}, {column}]"
    return first + (f" and {count - 1:,} more {noun}{'s' * (count > 2)}" if count > 1 else "")


def _systematic(blocks: Blocks, sums: _Sums, rounding: float) -> str | None:
    """An error that follows the weight is a wrong scale, and one that is constant a wrong zero point."""
    found = []
    for is_slope, (ugg, ugd, ugf, variance, reach) in zip((True, False), sums.fits, strict=True):
        fitted = (ugd.square() / ugg).nan_to_num(0, 0, 0)
        # What is left after the fit says how noisy a block is. GPTQ's are noisier than rounding.
        noisier = ((sums.udd - fitted) / sums.uv).nan_to_num(0, 0, 0).clamp(min=1)
        variance = variance * noisier.clamp(min=noisier.median())
        wrong = ugd.abs() > torch.maximum(1.25 * reach, _SIGMAS_OF_A_BLOCK * variance.sqrt())
        total, weight, uv = float(ugd.sum()), float(ugg.sum()), float(sums.uv.sum())
        # Rounding is unbiased only where the weights spread over several of the format's values.
        bias = float(reach.sum())
        if float(sums.fits[0, 0].sum()) > 6 * uv:
            own = 0.3 * uv + 2 * rounding * weight if is_slope else 0.3 * bias
            bias = min(bias, own + 1.5 * abs(float(ugf.sum())))
        is_everywhere = abs(total) > bias + _SIGMAS * math.sqrt(float(variance.sum()))
        local = float(fitted[wrong].sum())
        if is_everywhere and (total**2 / weight >= 0.7 * local or wrong.double().mean() > 0.5):
            found.append((total**2 / weight, is_slope, total / weight, ""))
        elif local:
            first = int(wrong.nonzero()[0])
            found.append((local, is_slope, float(ugd[first] / ugg[first]), f" in {_places(blocks, wrong)}"))
    if not found:
        return None
    fitted_part, is_slope, size, where = max(found)
    if fitted_part < 0.25 * float((sums.udd - sums.uv).sum()) and not where:
        return None  # most of the error is something else, which its size shows
    how = f"{1 + size:.3g} times the reference's" if is_slope else f"off by {size:+.2g}"
    cause = "scale" if is_slope else "zero point"
    return f"is {how}{where}, as with a wrong {cause}. It is in {blocks.format}."


def _unrelated(decoded: torch.Tensor, right: torch.Tensor) -> str:
    def is_like(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        a, b = (it[:256].float().flatten() for it in (ours, theirs))
        return ours.shape == theirs.shape and float(torch.cosine_similarity(a, b, dim=0)) > 0.8

    if is_like(decoded.T, right):
        return "is the transpose of the reference's"
    if is_like(-decoded[:256], right[:256]):
        return "has the opposite sign of the reference's"
    ours, theirs = decoded[:256], right[:256]
    if right.shape[1] % 2 == 0:
        swapped = ours.unflatten(1, (-1, 2)).flip(2).flatten(1)
        halves = [it.unflatten(1, (2, -1)).mT.flatten(1) for it in (ours, theirs)]
        if is_like(swapped, theirs) or is_like(halves[0], theirs) or is_like(ours, halves[1]):
            return "has the reference's values in another order, as if packed in one and unpacked in another"
    return (
        "is not the reference's in its format. It may be stale or another layer's, or have a wrong layout, "
        "packing order or zero point"
    )


def _unused_levels(blocks: Blocks, decoded: torch.Tensor, at: int) -> str:
    used = len(blocks.split(decoded)[at].unique())
    possible = len(blocks.rounded(slice(at, at + 1)).unique())
    if 2 * used > possible:
        return ""
    return (
        f" The worst block has {used} distinct value{'s' * (used > 1)} and could have {possible}, "
        "as with a scale that is too large."
    )
