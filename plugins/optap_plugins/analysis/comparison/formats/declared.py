"""A quantization format as a candidate declares it, and what that format does to a tensor."""

import math
from collections.abc import Iterator

import attrs
import torch
from torch.nn import functional as F

from optap_plugins.dtypes.formats import elements

FLOAT_ELEMENTS = {
    "float4_e2m1": elements.E2M1,
    "float6_e2m3": elements.E2M3,
    "float6_e3m2": elements.E3M2,
    "float8_e4m3": elements.E4M3,
    "float8_e5m2": elements.E5M2,
    "float16": elements.FP16,
}
WHOLE = 0
"""In a block's size: all of that axis."""
_PIECE = 1 << 18
_MOST_HEADROOM = 16


def _check_element(_: object, __: object, name: str) -> None:
    if name not in FLOAT_ELEMENTS and name not in {f"int{bits}" for bits in range(2, 17)}:
        raise ValueError(f"{name!r} is no type of element")


@attrs.frozen
class DeclaredFormat:
    """Elements with a scale for each block of a matrix. The readers of quantized weights make it.

    It says nothing of the scales' values: those follow from the tensor, as they would for a healthy one.
    """

    element: str = attrs.field(validator=_check_element)
    """``int2`` to ``int16``, or a key of `FLOAT_ELEMENTS`."""
    block: tuple[int, int] = attrs.field(
        default=(WHOLE, WHOLE), validator=attrs.validators.deep_iterable(attrs.validators.ge(0))
    )
    """The rows and columns that share a scale."""
    has_zero_points: bool = False
    scales: str = attrs.field(
        default="float", validator=attrs.validators.in_(("float", "e8m0", "e4m3", "none"))
    )
    """``e4m3`` is for such scales without a float32 one for the tensor, which have a lower bound."""
    static_range: float | None = None
    """For activations with a calibrated scale, the largest magnitude that it allows."""

    def __str__(self) -> str:
        rows, columns = self.block
        named = {(WHOLE, WHOLE): "per tensor", (1, WHOLE): "per row", (WHOLE, 1): "per column"}
        size = str(rows * columns) if 1 in self.block else f"{rows or 'all'}x{columns or 'all'}"
        words = [self.element]
        if self.scales != "none":
            words.append(named.get(self.block, f"in blocks of {size}"))
        words += ["with zero points"] * self.has_zero_points
        words += ["with power-of-two scales"] * (self.scales == "e8m0")
        return " ".join(words + ["with a static scale"] * (self.static_range is not None))

    def transposed(self) -> "DeclaredFormat":
        return attrs.evolve(self, block=self.block[::-1])

    def quantize(self, matrix: torch.Tensor, variant: int = 0, peak: float | None = None) -> torch.Tensor:
        """`matrix` rounded to the nearest values of this format, in its own shape and dtype.

        Args:
            matrix: It has two axes.
            variant: If not 0, the scales are a little different, which gives other errors of the same size.
            peak: The largest magnitude of a larger matrix that this is part of, for a scale per tensor.
        """
        blocks = Blocks(self, matrix, peak)
        result = torch.empty_like(blocks.values)
        for part in blocks.pieces():
            result[part] = blocks.rounded(part, variant)
        return blocks.join(result)


class Blocks:
    """A matrix with each block of a format as one row of `values`, and the scales that those should have."""

    def __init__(self, format: DeclaredFormat, matrix: torch.Tensor, peak: float | None = None) -> None:
        self.format, self._shape = format, matrix.shape
        rows, columns = (
            min(size or whole, whole) for size, whole in zip(format.block, matrix.shape, strict=True)
        )
        is_one = (rows, columns) == matrix.shape
        # A single block is taken row by row, to bound the memory and to say where a fault is.
        self.size = (1, columns) if is_one else (rows, columns)
        self.grid = -(-matrix.shape[0] // self.size[0]), -(-matrix.shape[1] // self.size[1])
        self.values = self.split(matrix.detach())
        low = self.values.amin(1, keepdim=True).float().clamp_(max=0)
        high = self.values.amax(1, keepdim=True).float().clamp_(min=0)
        if is_one:
            low, high = low.min().expand_as(low), high.max().expand_as(high)
            if peak is not None:
                low, high = low.clamp(max=-peak), high.clamp(min=peak)
        self._float = FLOAT_ELEMENTS.get(format.element)
        self._low, self._amax = low, torch.maximum(high, -low)
        self._span = high - low if format.has_zero_points else 2 * self._amax
        if format.static_range is not None:
            # A calibrated range is wider than one example's. One that is far wider is a wrong scale.
            self._amax = self._amax * (format.static_range / self._amax).clamp(1, _MOST_HEADROOM)
            self._low, self._span = -self._amax, 2 * self._amax

    def split(self, matrix: torch.Tensor) -> torch.Tensor:
        """Any matrix of this shape, laid out as `values` is. Short blocks are filled with zeros."""
        (rows, columns), (down, across) = self.size, self.grid
        if matrix.shape != (rows * down, columns * across):
            matrix = F.pad(matrix, (0, columns * across - matrix.shape[1], 0, rows * down - matrix.shape[0]))
        return matrix.reshape(down, rows, across, columns).transpose(1, 2).reshape(down * across, -1)

    def join(self, values: torch.Tensor) -> torch.Tensor:
        (rows, columns), (down, across) = self.size, self.grid
        matrix = values.reshape(down, across, rows, columns).transpose(1, 2).reshape(down * rows, -1)
        return matrix[: self._shape[0], : self._shape[1]]

    def pieces(self) -> Iterator[slice]:
        count = max(1, _PIECE // self.values.shape[1])
        return (slice(start, start + count) for start in range(0, len(self.values), count))

    def _scales(self, part: slice, variant: int) -> torch.Tensor:
        amax, kind = self._amax[part], self.format.scales
        if kind == "none":
            return torch.ones_like(amax)
        scales: torch.Tensor
        if self._float is None:
            levels = 2 ** int(self.format.element.removeprefix("int"))
            scales = self._span[part] / (levels - (1 if self.format.has_zero_points else 2))
        else:
            scales = amax / self._float.largest
        if kind == "e8m0":
            # The OCP's rule rounds the exponent down and clips. Others round it up.
            is_down = self._float is not None and variant % 2 == 0
            scales = (
                amax.log2().floor() - self._float.emax if self._float and is_down else scales.log2().ceil()
            ).exp2()
        else:
            scales = scales * (1 + 0.1 * (variant * 0.6180339887 % 1))
        return scales.clamp(min=elements.E4M3.smallest_normal if kind == "e4m3" else 1e-30)

    def rounded(self, part: slice, variant: int = 0) -> torch.Tensor:
        """These blocks in the format, as float32."""
        scales = self._scales(part, variant)
        codes: torch.Tensor = self.values[part].float() / scales
        # An integer's scale covers its whole block, and a whole zero point does not move the grid.
        codes = codes.round_() if self._float is None else self._float.round_(codes)
        return codes.mul_(scales)

    def spacing(self, part: slice) -> torch.Tensor:
        """For each element, the distance between the format's values near it: twice the largest error."""
        values = self.values[part].float()
        scales = self._scales(part, int(self.format.scales == "e8m0"))
        if self._float is None:
            return scales.expand_as(values)
        # An element may lie anywhere in its binade, as the candidate's scale need not be this one.
        relative = values.abs() * math.sqrt(0.5)
        spacing = torch.maximum(relative, scales * self._float.smallest_normal) / 2**self._float.mantissa_bits
        return torch.maximum(spacing, 2 * (self.rounded(part) - values).abs_())
