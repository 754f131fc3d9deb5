"""MX and NVFP4: formats with an 8-bit scale for each short block."""

import math
from typing import ClassVar

import attrs
import torch

from optap.provisional import loads_old_fields
from optap_plugins.dtypes.formats import elements
from optap_plugins.dtypes.formats.base import Format, Scales
from optap_plugins.dtypes.formats.blocks import block_max, constant, divide, is_readable
from optap_plugins.dtypes.formats.hadamard import run_length
from optap_plugins.dtypes.formats.options import block_sizes, one_of, word

_MX = """, with a power of two as the scale of each block.

    Options:
        scaling: floor (OCP MX v1.0), or rceil, which never clips.
        block_size: elements in a block, or rows and columns of a tile.
        hadamard: round after a random Hadamard transform of runs of this length, such as 16.
        rounding: nearest or stochastic.
        seed: fixes the stochastic draws.
    """


@loads_old_fields()
@attrs.define(kw_only=True)
class _Mx(Format):
    """The base of the MX formats, which differ only in their `element`."""

    has_exact_scales: ClassVar[bool] = True
    """The scales are powers of two, so dividing by them rounds nothing."""

    scaling: str = attrs.field(default="floor", converter=word, validator=one_of("floor", "rceil"))
    block_size: tuple[int, ...] = attrs.field(default=(32,), converter=block_sizes)
    hadamard: int | None = attrs.field(default=None, validator=run_length)

    @property
    def bits(self) -> float:
        return self.element.bits + 8 / math.prod(self.block_size)

    def scales_of(self, tensor: torch.Tensor) -> Scales:
        element, block = self.element, self.block_size[-tensor.dim() :]
        amax = block_max(tensor, block, torch.abs)
        # The binade of inf and NaN is inf. Its inverse is 0, and 0 times the scale makes the block NaN.
        scales = elements.binade(amax).clamp_min_(2.0 ** (element.emax - 127))
        if self.scaling == "floor" and element.emax > 0:
            inverses = torch.div(constant(2.0**element.emax, scales), scales)
            scales.mul_(constant(2.0**-element.emax, scales))
        else:
            scales.nan_to_num_(posinf=math.nan).mul_(2.0**-element.emax)
            if self.scaling == "rceil":
                # Exact, where a logarithm would be rounded.
                scales = torch.where(amax > scales * element.largest, scales * 2, scales).clamp_max_(2.0**127)
            # The smallest scale is subnormal. Where those are flushed to zero, its inverse would be inf.
            inverses = scales.reciprocal().clamp_max_(2.0**127)
        # Only rceil, and mxint8's -2, can round a value up into the binade above the block's amax.
        in_range = self.scaling == "floor" and isinstance(element, elements.FloatElement)
        return Scales(block, scales, inverses, stored_as=torch.float8_e8m0fnu, in_range=in_range)


class MxFp8E4M3(_Mx):
    __doc__ = "8-bit floats up to 448" + _MX
    element = elements.E4M3


class MxFp8E5M2(_Mx):
    __doc__ = "8-bit floats up to 57344" + _MX
    element = elements.E5M2


class MxFp6E2M3(_Mx):
    __doc__ = "6-bit floats up to 7.5" + _MX
    element = elements.E2M3


class MxFp6E3M2(_Mx):
    __doc__ = "6-bit floats up to 28" + _MX
    element = elements.E3M2


class MxFp4(_Mx):
    __doc__ = "4-bit floats up to 6" + _MX
    element = elements.E2M1


class MxInt8(_Mx):
    __doc__ = "Multiples of 1/64 from -2 to 127/64" + _MX
    element = elements.IntElement(8, -128, 127, unit=1 / 64)


@loads_old_fields()
@attrs.define(kw_only=True)
class NvFp4(Format):
    """4-bit floats up to 6, with an fp8 scale for each block and a float32 scale for the tensor.

    Options:
        block_size: elements in a block, or rows and columns of a tile.
        hadamard: round after a random Hadamard transform of runs of this length, such as 16.
        rounding: nearest or stochastic.
        seed: fixes the stochastic draws.
    """

    element = elements.E2M1

    block_size: tuple[int, ...] = attrs.field(default=(16,), converter=block_sizes)
    hadamard: int | None = attrs.field(default=None, validator=run_length)

    @property
    def bits(self) -> float:
        return self.element.bits + 8 / math.prod(self.block_size)

    def scales_of(self, tensor: torch.Tensor) -> Scales:
        block, fp8 = self.block_size[-tensor.dim() :], elements.E4M3
        amax = block_max(tensor, block, torch.abs)
        largest = amax.amax()
        # The guards below cost a tenth of a small tensor's time, and an ordinary tensor needs none.
        guarded = not (is_readable(largest) and 2.0**-100 < largest.item() < math.inf)
        if guarded:
            largest = amax.nan_to_num_(math.nan, math.nan).nan_to_num(0.0).amax()
        tensor_scale = divide(largest, fp8.largest * self.element.largest)
        if guarded:
            tensor_scale.masked_fill_(tensor_scale == 0, 1.0)
        exact = divide(amax, self.element.largest).div_(tensor_scale).clamp_(fp8.smallest_normal, fp8.largest)
        # Veltkamp's splitting: in the normal range, the subtraction rounds to fp8's mantissa.
        shift = 2.0 ** (23 - fp8.mantissa_bits)
        stored = torch.sub(exact, exact, alpha=shift, out=amax).add_(exact, alpha=shift)
        scales = torch.mul(stored, tensor_scale, out=exact)
        if guarded:
            # A product that underflows belongs to a block that rounds to zeros under any larger scale too.
            scales.masked_fill_(scales == 0, 1.0)
        # A scale is at most 1/16 too small, which leaves the elements below 7.
        return Scales(
            block,
            scales,
            stored=stored,
            tensor_scale=tensor_scale,
            stored_as=fp8.storage,
            fits=not guarded,
            in_range=True,
        )
