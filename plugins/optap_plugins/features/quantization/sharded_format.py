"""Round each rank's part of a DTensor to what the whole would give, or say why that cannot be done."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any

import attrs
import torch

import optap
from optap.features import local_part
from optap_plugins.features.quantization.site_format import SiteFormat, arrange, axis_order

if TYPE_CHECKING:
    from optap.features import Site

_PROBE = (131, 1031)  # primes: a block of this size is the whole axis


@attrs.frozen
class _ScaleLayout:
    """Which elements of a tensor share a scale in a format. `obstacle` compares that with the shards."""

    block: tuple[int | None, ...]  # along the last axes; None for a whole axis
    tensor_wide: bool
    by_extremes: bool = False
    """Whether scales that span more than a block follow from the largest and the smallest value."""
    hadamard: int | None = None
    """The length of the runs that a Hadamard transform mixes."""


_layouts: "weakref.WeakKeyDictionary[SiteFormat, _ScaleLayout | None]" = weakref.WeakKeyDictionary()


def _scale_layout(format: SiteFormat) -> _ScaleLayout | None:
    """Found by encoding a test tensor, so that a third party's format need not know of shards."""
    if format not in _layouts:
        _layouts[format] = _probe(format) if hasattr(format.format, "encode") else None
    return _layouts[format]


def _probe(format: SiteFormat) -> _ScaleLayout:
    def fresh() -> Any:
        made: Any = format.fork().format
        return made.seeded(0) if format.is_random else made

    values = torch.arange(_PROBE[0] * _PROBE[1], dtype=torch.float32, device="cpu").sin().view(_PROBE)
    values *= torch.linspace(0.1, 3, _PROBE[1], dtype=torch.float32, device="cpu")
    whole = fresh().encode(values)
    sizes = zip(reversed(whole.block or ()), reversed(_PROBE), strict=False)
    layout = _ScaleLayout(
        tuple(size if size < length else None for size, length in sizes)[::-1],
        whole.tensor_scale is not None or (whole.scales is not None and whole.block is None),
    )
    if whole.hadamard_signs is not None:
        return attrs.evolve(layout, hadamard=len(whole.hadamard_signs))
    if (scales := whole.block_scales()) is None:
        return layout
    left = values[:, : (layout.block and layout.block[-1]) or 64]
    part = fresh().encode(_with_extremes(left, _extremes(values, layout), layout))
    corner = (0,) * scales.dim()
    return attrs.evolve(layout, by_extremes=bool(part.block_scales()[corner] == scales[corner]))


def obstacle(format: SiteFormat, site: "Site", *, reduces: bool = False) -> str | None:
    """Why this rank's part does not round as it would within the whole, if it does not."""
    if (shard := site.shard) is None:
        return None
    if shard.partial:
        return "it is a Partial DTensor, and rounding the terms of a sum is not rounding the sum"
    if (layout := _scale_layout(format)) is None:
        return f"{format.label} defines no encode(), which would show which elements share a scale"
    axes = _arranged_axes(site)
    if layout.hadamard and shard.splits(axes[-1], layout.hadamard):
        return f"its shards do not end on the edges of the runs that {format.label} transforms"
    for size, merged in zip(reversed(layout.block), reversed(axes), strict=False):
        if (size is not None or merged is not axes[-1]) and shard.splits(merged, size):
            return f"its shards do not end on the edges of the blocks of {format.label} ({size or 'whole'})"
    if _shared_axes(site, layout) and not (reduces and layout.by_extremes):
        scale = "the whole tensor" if layout.tensor_wide else "each row"
        return f"{format.label} has one scale for {scale}, and that lies on several ranks"
    return None


def _arranged_axes(site: "Site") -> list[list[int]]:
    """For each axis that the format sees, the tensor's axes that make it up."""
    assert site.shard is not None
    count = len(site.shard.shape)
    summed = [axis % count for axis in site.summed_axes or ()]
    return [[axis] for axis in range(count) if axis not in summed] + [summed] * bool(summed)


def _shared_axes(site: "Site", layout: _ScaleLayout) -> list[int]:
    """The sharded axes along which one scale runs from end to end."""
    if (shard := site.shard) is None:
        return []
    if layout.tensor_wide:
        axes = list(range(len(shard.shape)))
    else:
        axes = _arranged_axes(site)[-1] if layout.block[-1:] == (None,) else []
    return [axis for axis in axes if shard.splits([axis])]


def round_distributed(format: SiteFormat, site: "Site", tensor: Any, *, reduces: bool) -> torch.Tensor:
    """A DTensor like `tensor`, rounded, with a straight-through gradient."""
    if reason := obstacle(format, site, reduces=reduces):
        advice = "Choose"
        if not obstacle(format, site, reduces=True):
            advice = "Set `reduce_scales: true`, at one small all-reduce for each such tensor; or choose"
        raise optap.ConfigError(
            f"fake_quant cannot round the {site.tensor} of {site.address} ({list(tensor.shape)}, placed as "
            f"{list(tensor.placements)}) as it would the whole tensor: {reason}. {advice} "
            "a format whose blocks fit into the shards, or exempt this tensor with keep_precision."
        )
    if site.shard is not None and format.is_random:
        warnings.warn(
            f"{format.label} draws its random numbers shard by shard, so it rounds a sharded tensor to "
            "the same distribution as the whole one, but not to the same values.",
            optap.OptapWarning,
            stacklevel=1,
        )
    local = local_part(tensor)[0]
    layout = _scale_layout(format) if site.shard is not None else None
    if layout is not None and (axes := _shared_axes(site, layout)):
        rounded = _round_with_shared_scales(format, site, tensor, layout, axes)
    else:
        rounded = format.round_trip(site, local)
    result: torch.Tensor = _StraightThrough.apply(tensor, rounded)  # type: ignore[no-untyped-call]
    return result


def _round_with_shared_scales(
    format: SiteFormat, site: "Site", tensor: Any, layout: _ScaleLayout, axes: list[int]
) -> torch.Tensor:
    """Round this rank's part with the whole tensor's extremes appended, so that it gets the same scales."""
    local = local_part(tensor)[0]
    arranged = arrange(site, local)
    extremes = _extremes(arranged, layout)
    for dim, placement in enumerate(tensor.placements):
        if getattr(placement, "dim", None) in axes:
            group = tensor.device_mesh.get_group(dim)
            torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    as_arranged = attrs.evolve(site, summed_axes=None)
    rounded = format.round_trip(as_arranged, _with_extremes(arranged, extremes, layout))
    order = axis_order(site, local) or list(range(local.dim()))
    result = torch.empty_like(local)
    target = result.permute(order)
    target.copy_(rounded[..., : arranged.shape[-1]].reshape(target.shape))
    return result


def _extremes(values: torch.Tensor, layout: _ScaleLayout) -> torch.Tensor:
    """The largest finite magnitudes above and below zero, along a new last axis."""
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    finite = finite.flatten() if layout.tensor_wide else finite
    if not finite.shape[-1]:
        return finite.new_zeros((*finite.shape[:-1], 2))
    return torch.stack([finite.amax(-1), -finite.amin(-1)], -1).clamp_(min=0)


def _with_extremes(values: torch.Tensor, extremes: torch.Tensor, layout: _ScaleLayout) -> torch.Tensor:
    # Zeros fill a short last block, so that the extremes get a block of their own.
    gap = -values.shape[-1] % ((layout.block and layout.block[-1]) or 1)
    signed = torch.stack([extremes[..., 0], -extremes[..., 1]], -1).expand(*values.shape[:-1], 2)
    return torch.cat([values, values.new_zeros((*values.shape[:-1], gap)), signed], -1)


class _StraightThrough(torch.autograd.Function):
    """Puts a rounded local part into a DTensor, for `round_distributed`, and passes the gradient through.

    ``to_local`` and ``from_local`` would redistribute the gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Any, local: torch.Tensor) -> Any:
        return (
            type(tensor)
            .from_local(
                local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
            )
            .detach()
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
