"""What all built-in formats do once they know their scales: round, and then scale back or encode."""

import abc
import copy
import math
from collections.abc import Iterator
from typing import Self, cast

import attrs
import torch

from optap.provisional import hadamard_transform, supports_dtype
from optap.runtime import ElementRange, Encoded
from optap_plugins.dtypes.formats.blocks import Block, is_readable, pieces
from optap_plugins.dtypes.formats.elements import Element, FloatElement
from optap_plugins.dtypes.formats.hadamard import signs_for
from optap_plugins.dtypes.formats.jobs import kernel_for
from optap_plugins.dtypes.formats.options import one_of, whole_number, word
from optap_plugins.kernels import Kernels, RoundTripJob


@attrs.define
class Scales:
    """What `Format.scales_of` returns: the float32 values, one a block, that scale a tensor to elements."""

    block: Block
    scales: torch.Tensor
    inverses: torch.Tensor | None = None
    """To multiply by, where that is exact. Otherwise the tensor is divided by `scales`."""
    zero_points: torch.Tensor | None = None
    stored: torch.Tensor | None = None
    """With `tensor_scale`, the factors of `scales`."""
    tensor_scale: torch.Tensor | None = None
    stored_as: torch.dtype = torch.float32
    fits: bool = False
    """Whether the scales rule out an element whose nearest value is beyond the largest."""
    in_range: bool = False
    """Whether the scales rule out a result beyond the range of the tensor's dtype."""


@attrs.define(kw_only=True)
class Format(abc.ABC):
    """The base of the built-in number formats. A subclass gives its `element` and computes its scales."""

    rounding: str = attrs.field(default="nearest", converter=word, validator=one_of("nearest", "stochastic"))
    seed: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(whole_number(0, 2**63 - 1))
    )
    _kernels: Kernels = attrs.field(init=False, factory=Kernels, repr=False, eq=False)

    @property
    @abc.abstractmethod
    def element(self) -> Element: ...

    @abc.abstractmethod
    def scales_of(self, tensor: torch.Tensor) -> Scales | None:
        """The scales of a tensor that has elements and at least one axis."""

    @property
    def bits(self) -> float:
        return float(self.element.bits)

    @property
    def element_range(self) -> ElementRange:
        return self.element.range

    def seeded(self, seed: int) -> Self:
        if self.rounding == "nearest":
            return self
        reseeded = copy.copy(self)
        # An odd multiplier keeps the runs of different `seed` options apart.
        reseeded.seed = (seed + (self.seed or 0) * 0x9E3779B97F4A7C15) % 2**63
        return reseeded

    def round_trip(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if not tensor.numel():
            return tensor.clone()
        if not tensor.dim():
            return self.round_trip(tensor.reshape(1)).reshape(())
        if (kernel := kernel_for(self, RoundTripJob, tensor)) and (fused := kernel(tensor)) is not None:
            return cast(torch.Tensor, fused)
        if (signs := self._hadamard_signs(tensor)) is None:
            return self._round_trip(tensor)
        rounded = self._round_trip(hadamard_transform(tensor, signs))
        limit = min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float32).max)
        restored = hadamard_transform(rounded, signs, inverse=True).clamp_(-limit, limit)
        return torch.empty_like(tensor).copy_(restored)

    def encode(self, tensor: torch.Tensor) -> Encoded:
        if (signs := self._hadamard_signs(tensor)) is None:
            return self._encode(tensor)
        encoded = self._encode(hadamard_transform(tensor.detach(), signs))
        return attrs.evolve(encoded, dtype=tensor.dtype, hadamard_signs=signs)

    def _hadamard_signs(self, tensor: torch.Tensor) -> torch.Tensor | None:
        size = getattr(self, "hadamard", None)  # an option of the formats that have blocks
        return signs_for(size, tensor.device) if size else None

    def _round_trip(self, tensor: torch.Tensor) -> torch.Tensor:
        scales = self.scales_of(tensor)
        result = torch.empty_like(tensor)
        for values, target, grids in self._rounded(tensor, scales, result):
            if scales is not None:
                if scales.zero_points is not None:
                    values.sub_(grids[-1])
                values.mul_(grids[0])
                if not scales.in_range:
                    limit = min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float32).max)
                    values.clamp_(-limit, limit)
            if values is not target:
                target.copy_(values)
        return result

    def _encode(self, tensor: torch.Tensor) -> Encoded:
        element, shape = self.element, tensor.shape
        tensor = torch.atleast_1d(tensor.detach())
        scales = self.scales_of(tensor) if tensor.numel() else None
        codes = tensor.new_empty(tensor.shape, dtype=_storable(element.storage, tensor.device))
        for values, target, _ in self._rounded(tensor, scales, codes):
            target.copy_(element.codes(values))
        nans = None if element.storage.is_floating_point else tensor.isnan().reshape(shape)
        if nans is not None and is_readable(nans) and not nans.any():
            nans = None  # Elsewhere, asking would wait for the device.
        table = element.codebook
        codebook = None if table is None else torch.tensor(table, dtype=torch.float32, device="cpu")
        encoded = Encoded(
            codes.reshape(shape),
            codebook=None if codebook is None else codebook.to(tensor.device, non_blocking=True),
            nans=nans,
            packed_as=element.packed_as,
            dtype=tensor.dtype,
        )
        if scales is None:
            return encoded
        block = scales.block if shape else None

        def store(grid: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            if (held_as := _storable(dtype, grid.device)) is not dtype:
                grid = grid.nan_to_num(math.nan, math.nan)  # as a cast to a scale's 8 bits would
            return (grid.contiguous() if block else grid.reshape(())).to(held_as)

        return attrs.evolve(
            encoded,
            scales=store(scales.scales if scales.stored is None else scales.stored, scales.stored_as),
            block=block,
            zero_points=None if scales.zero_points is None else store(scales.zero_points, torch.int8),
            tensor_scale=scales.tensor_scale,
        )

    def _rounded(
        self, tensor: torch.Tensor, scales: Scales | None, result: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]]:
        """Piece by piece: the elements in float32, their place in `result`, and their grids."""
        element = self.element
        tensors = [tensor, result] if self.rounding == "nearest" else [tensor, result, self._noise(tensor)]
        candidates = (scales.scales, scales.inverses, scales.zero_points) if scales else ()
        all_grids = [grid for grid in candidates if grid is not None]
        for source, target, *grids in pieces(scales.block if scales else None, tensors, all_grids):
            noise = None if self.rounding == "nearest" else grids.pop(0)
            if source.dtype is target.dtype is torch.float32:
                values = target
            else:
                source = values = source.to(torch.float32, copy=True)
            if scales is None:
                values.copy_(source)
            elif scales.inverses is None:
                torch.div(source, grids[0], out=values)
            else:
                torch.mul(source, grids[1], out=values)
            if isinstance(element, FloatElement):
                element.round_(values, noise, fits=scales is not None and scales.fits and noise is None)
            else:
                element.round_(values, noise, grids[-1] if scales and scales.zero_points is not None else 0.0)
            yield values, target, grids

    def _noise(self, tensor: torch.Tensor) -> torch.Tensor:
        # Drawn at once, so that a seed gives the same result for any strides and number of threads.
        generator = None
        if self.seed is not None and not tensor.is_meta:
            # The CPU's generator reads only the low half of a seed.
            generator = torch.Generator(tensor.device).manual_seed(self.seed ^ self.seed >> 32)
        return torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device=tensor.device)


def _storable(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float32 with the same values on a device that lacks it, as MPS lacks float8."""
    return dtype if supports_dtype(device, dtype) else torch.float32
