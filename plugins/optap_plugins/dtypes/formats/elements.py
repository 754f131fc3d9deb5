"""The grids that single elements are rounded to, and their codes."""

import functools
import math
from typing import TypeAlias

import attrs
import torch

from optap.runtime import ElementRange, ElementType
from optap_plugins.dtypes.formats.blocks import constant

_EXPONENT_BITS = 0x7F800000


def binade(values: torch.Tensor) -> torch.Tensor:
    """The power of two at or below each float32 magnitude: 0 for subnormals, inf for inf and NaN."""
    bits = values.view(torch.int32)
    return bits.bitwise_and(constant(_EXPONENT_BITS, bits)).view(torch.float32)


def _to_integers(values: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    if noise is None:
        return values.round_()
    # floor(value + noise) would round the sum, and so move values that are on the grid already.
    below = values.floor()
    return torch.copysign(below.add_(noise < values - below), values, out=values)


@attrs.frozen(slots=False)
class FloatElement:
    """The `element` of a floating-point `Format`: a sign, an exponent and a mantissa, with subnormals.

    float32 holds all of its values.
    """

    exponent_bits: int
    mantissa_bits: int
    largest: float
    smallest_normal: float
    saturate: bool = True
    native: torch.dtype | None = None
    packed_as: ElementType | None = None

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def range(self) -> ElementRange:
        return ElementRange(self.largest, self.smallest_normal, self.smallest_normal / 2**self.mantissa_bits)

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def storage(self) -> torch.dtype:
        return self.native or (torch.uint8 if self.bits <= 8 else torch.float32)

    @functools.cached_property
    def codebook(self) -> list[float] | None:
        if self.storage is not torch.uint8:
            return None
        unit, count = self.range.smallest_subnormal, 2**self.mantissa_bits
        values = [
            unit * (mantissa + count) * 2.0 ** (exponent - 1) if exponent else unit * mantissa
            for exponent in range(2**self.exponent_bits)
            for mantissa in range(count)
        ]
        reserved = sum(value > self.largest for value in values)
        values[len(values) - reserved :] = [math.nan] * reserved
        if reserved and not self.saturate:
            values[-reserved] = math.inf
        return values + [-value for value in values]

    def round_(
        self, values: torch.Tensor, noise: torch.Tensor | None = None, *, fits: bool = False
    ) -> torch.Tensor:
        """Round float32 `values` in place: to nearest even, or up where `noise` is below the fraction.

        `fits` promises that none rounds to more than `largest`.
        """
        if not self.saturate:
            spacing = binade(values).clamp_(self.smallest_normal, 2.0**self.emax)
        else:
            spacing = binade(values if fits else values.clamp_(-self.largest, self.largest))
            spacing.clamp_min_(self.smallest_normal)
        unit = 2.0**-self.mantissa_bits
        if self.smallest_normal * unit >= 2.0**-126:
            _to_integers(values.div_(spacing.mul_(constant(unit, spacing))), noise).mul_(spacing)
        else:
            # The smallest spacing is subnormal in float32, and would be zero where those are flushed.
            _to_integers(values.div_(spacing).div_(unit), noise).mul_(unit).mul_(spacing)
        if not self.saturate:
            torch.where(values.abs() > self.largest, values * math.inf, values, out=values)
        return values

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        """The codes of rounded values, in a dtype that copies to `storage` exactly."""
        if self.codebook is None:
            return values
        magnitudes = values.nan_to_num(0.0).abs_().clamp_max_(self.largest)
        binades = binade(magnitudes).clamp_min_(self.smallest_normal)
        lowest = (126 + math.frexp(self.smallest_normal)[1]) << 23
        codes = (binades.view(torch.int32) - lowest) >> (23 - self.mantissa_bits)
        codes += magnitudes.div_(binades).mul_(2**self.mantissa_bits).int()
        if not self.saturate:
            codes += values.isinf()
        return codes.add_(values.signbit(), alpha=1 << (self.bits - 1))


@attrs.frozen(slots=False)
class IntElement:
    """The `element` of an integer `Format`: the integers from `lowest` to `highest`, each worth `unit`."""

    bits: int
    lowest: int
    highest: int
    unit: float = 1.0

    @property
    def largest(self) -> float:
        return self.highest * self.unit

    @property
    def range(self) -> ElementRange:
        return ElementRange(self.largest, self.unit, self.unit)

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @property
    def storage(self) -> torch.dtype:
        return torch.int8 if self.unit == 1 else torch.uint8

    @property
    def packed_as(self) -> ElementType | None:
        return ElementType.INT4 if self.bits == 4 else None

    @functools.cached_property
    def codebook(self) -> list[float] | None:
        return None if self.unit == 1 else [code * self.unit for code in (*range(128), *range(-128, 0))]

    def round_(
        self, values: torch.Tensor, noise: torch.Tensor | None = None, zero_points: torch.Tensor | float = 0.0
    ) -> torch.Tensor:
        if self.unit != 1:
            values /= self.unit
        # The addition also turns -0 into 0, which is all that an integer can hold.
        _to_integers(values, noise).add_(zero_points).clamp_(self.lowest, self.highest)
        return values if self.unit == 1 else values.mul_(self.unit)

    def codes(self, values: torch.Tensor) -> torch.Tensor:
        codes = values.nan_to_num(0.0)
        return codes if self.unit == 1 else codes.div_(self.unit).int().bitwise_and_(0xFF)


Element: TypeAlias = FloatElement | IntElement

E2M1 = FloatElement(2, 1, 6.0, 1.0, packed_as=ElementType.FLOAT4_E2M1)
E2M3 = FloatElement(2, 3, 7.5, 1.0)
E3M2 = FloatElement(3, 2, 28.0, 0.25)
E4M3 = FloatElement(4, 3, 448.0, 2.0**-6, native=torch.float8_e4m3fn)
E5M2 = FloatElement(5, 2, 57344.0, 2.0**-14, native=torch.float8_e5m2)
FP16 = FloatElement(5, 10, 65504.0, 2.0**-14, saturate=False, native=torch.float16)
BF16 = FloatElement(8, 7, torch.finfo(torch.bfloat16).max, 2.0**-126, saturate=False, native=torch.bfloat16)
