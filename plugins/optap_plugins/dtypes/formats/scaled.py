"""fp8, integers and the generic float: one float32 scale for the tensor, each row or each block."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch

from optap.provisional import loads_old_fields
from optap_plugins.dtypes.formats import elements
from optap_plugins.dtypes.formats.base import Format, Scales
from optap_plugins.dtypes.formats.blocks import Block, block_max, divide, finite_magnitudes
from optap_plugins.dtypes.formats.hadamard import run_length
from optap_plugins.dtypes.formats.options import block_sizes, flag, one_of, whole_number, word

_SCALINGS = ("tensor", "row", "block", "delayed", "none")
_history_lock = threading.Lock()  # DataParallel has one thread for each device
_OPTIONS = """

    Options:{}
        scaling: tensor, row, block, delayed or none.
        block_size: elements in a block, or rows and columns of a tile. It implies ``scaling: block``.
        hadamard: with blocks, round after a random Hadamard transform of runs of this length, such as 16.
        history: for delayed scaling, how many steps' amax count.
        margin: powers of two to leave free above amax.
        rounding: nearest or stochastic.
        seed: fixes the stochastic draws.
    """


@attrs.define
class _AmaxHistory:
    """The largest magnitudes of past training steps and of the current one, for delayed scaling.

    A format with ``scaling: delayed`` keeps one as its state.
    """

    past: torch.Tensor | None = None
    current: torch.Tensor | None = None

    def observe(self, amax: torch.Tensor) -> torch.Tensor:
        """The amax to scale by. `amax` counts only from the next step, so a recomputation scales alike."""
        seen = amax.reshape(1)
        with _history_lock:
            self.current = seen if self.current is None else torch.maximum(self.current.to(seen.device), seen)
            if self.past is None:
                return amax
            self.past = self.past.to(amax.device)
            largest = self.past.amax()
        return torch.where(largest > 0, largest, amax)

    def end_step(self, length: int) -> None:
        if self.current is not None:
            steps = [self.current] if self.past is None else [self.past.to(self.current.device), self.current]
            self.past, self.current = torch.cat(steps)[-length:], None


@loads_old_fields()
@attrs.define(kw_only=True)
class _Scaled(Format):
    """The base of the formats with float32 scales: the fp8 ones, the integers and `Float`."""

    _default_scaling: ClassVar[str] = "tensor"

    block_size: tuple[int, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(block_sizes)
    )
    scaling: str = attrs.field(converter=word, validator=one_of(*_SCALINGS))
    history: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(whole_number(1, 2**20))
    )
    margin: int = attrs.field(default=0, validator=whole_number(0, 64))
    hadamard: int | None = attrs.field(default=None, validator=run_length)
    _amax: _AmaxHistory = attrs.field(init=False, factory=_AmaxHistory, repr=False, eq=False)

    @scaling.default
    def _implied_scaling(self) -> str:
        return "block" if self.block_size else self._default_scaling

    def __attrs_post_init__(self) -> None:
        if self.block_size and self.scaling != "block":
            raise ValueError(f"block_size goes with scaling 'block', not {self.scaling!r}.")
        if self.hadamard and self.scaling != "block":
            raise ValueError(f"hadamard goes with scaling 'block', not {self.scaling!r}.")
        if self.history and self.scaling != "delayed":
            raise ValueError(f"history goes with scaling 'delayed', not {self.scaling!r}.")
        if self.margin and self.scaling == "none":
            raise ValueError("margin needs a scale, and scaling is 'none'.")
        if self.scaling == "block" and self.block_size is None:
            self.block_size = (128,)

    @property
    def bits(self) -> float:
        return self.element.bits + (32 / math.prod(self.block_size) if self.block_size else 0.0)

    def scales_of(self, tensor: torch.Tensor) -> Scales | None:
        if self.scaling == "none":
            return None
        block = self._block(tensor)
        amax = block_max(tensor, block, finite_magnitudes)
        if self.scaling == "delayed":
            amax = self._amax.observe(amax)
        return Scales(block, self._usable(divide(amax, self.element.largest)))

    def end_step(self) -> None:
        self._amax.end_step(self.history or 1024)

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = {"history": self._amax.past, "current": self._amax.current}
        return {key: value.to("cpu", copy=True) for key, value in state.items() if value is not None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._amax.past, self._amax.current = (
            torch.as_tensor(state[key], dtype=torch.float32).clone() if key in state else None
            for key in ("history", "current")
        )

    def _block(self, tensor: torch.Tensor) -> Block:
        if self.scaling == "row":
            return (tensor.shape[-1],)
        return self.block_size and self.block_size[-tensor.dim() :]

    def _usable(self, scales: torch.Tensor) -> torch.Tensor:
        if self.margin or self.element.largest < 1:
            scales.mul_(2.0**self.margin).clamp_max_(torch.finfo(torch.float32).max)
        return scales.masked_fill_(scales == 0, 1.0)


class Fp8E4M3(_Scaled):
    __doc__ = "8-bit floats up to 448, with 3 mantissa bits." + _OPTIONS.format("")
    element = elements.E4M3


class Fp8E5M2(_Scaled):
    __doc__ = "8-bit floats up to 57344, with 2 mantissa bits." + _OPTIONS.format("")
    element = elements.E5M2


@loads_old_fields()
@attrs.define(kw_only=True)
class _Integer(_Scaled):
    """The base of `Int8` and `Int4`, which are symmetric or have zero points."""

    _symmetric: ClassVar[elements.IntElement]
    _full: ClassVar[elements.IntElement]

    affine: bool = attrs.field(default=False, validator=flag)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.affine and self.scaling in ("delayed", "none"):
            raise ValueError(f"affine goes with scaling 'tensor', 'row' or 'block', not {self.scaling!r}.")

    @property
    def element(self) -> elements.IntElement:
        return self._full if self.affine else self._symmetric

    @property
    def bits(self) -> float:
        zero_point = self.element.bits / math.prod(self.block_size) if self.affine and self.block_size else 0
        return super().bits + zero_point

    def scales_of(self, tensor: torch.Tensor) -> Scales | None:
        if not self.affine:
            return super().scales_of(tensor)
        block, element = self._block(tensor), self.element
        above = block_max(tensor, block, lambda values: values.nan_to_num(0.0, 0.0, 0.0).relu_())
        below = block_max(tensor, block, lambda values: values.nan_to_num(0.0, 0.0, 0.0).neg_().relu_())
        # In halves, because the whole span may be beyond float32.
        scales = self._usable(divide(above / 2 + below / 2, (element.highest - element.lowest) / 2))
        zero_points = (below * 2.0**self.margin / scales).round_().add_(element.lowest)
        return Scales(block, scales, zero_points=zero_points.clamp_max_(element.highest))


_AFFINE = "\n        affine: use every code, from the minimum to the maximum, with a zero point."


class Int8(_Integer):
    __doc__ = "Integers from -127 to 127." + _OPTIONS.format(_AFFINE)
    _symmetric = elements.IntElement(8, -127, 127)
    _full = elements.IntElement(8, -128, 127)


class Int4(_Integer):
    __doc__ = "Integers from -7 to 7." + _OPTIONS.format(_AFFINE)
    _symmetric = elements.IntElement(4, -7, 7)
    _full = elements.IntElement(4, -8, 7)


@functools.cache
def _float_element(
    exponent_bits: int, mantissa_bits: int, bias: int | None, specials: str, saturate: bool
) -> elements.FloatElement:
    bias = 2 ** (exponent_bits - 1) - 1 if bias is None else bias
    reserved = {"ieee": 2**mantissa_bits, "nan": 1, "none": 0}[specials]
    exponent, mantissa = divmod(2 ** (exponent_bits + mantissa_bits) - 1 - reserved, 2**mantissa_bits)
    if exponent < 1:
        raise ValueError(
            f"with specials {specials!r}, these bits leave no normal number. Add an exponent bit."
        )
    if exponent - bias > 127 or bias > 127:
        raise ValueError(f"exponents from {1 - bias} to {exponent - bias} do not fit float32's -126 to 127.")
    if not saturate and specials != "ieee":
        raise ValueError("without saturation an overflow is inf, which needs specials 'ieee'.")
    largest = math.ldexp(1 + mantissa / 2**mantissa_bits, exponent - bias)
    return elements.FloatElement(exponent_bits, mantissa_bits, largest, 2.0 ** (1 - bias), saturate)


@loads_old_fields()
@attrs.define(kw_only=True)
class Float(_Scaled):
    __doc__ = "Any float that fits into float32. It has no scale by default." + _OPTIONS.format("""
        exponent_bits: from 1 to 8.
        mantissa_bits: from 1 to 23, without the leading one.
        bias: of the exponent. Default: 2^(exponent_bits - 1) - 1.
        specials: the codes that are no numbers: ieee (the top exponent), nan (the top code) or none.
        saturate: whether an overflow gives the largest value. Otherwise it gives inf.""")
    _default_scaling = "none"

    exponent_bits: int = attrs.field(default=8, validator=whole_number(1, 8))
    mantissa_bits: int = attrs.field(default=10, validator=whole_number(1, 23))
    bias: int | None = attrs.field(default=None, validator=attrs.validators.optional(whole_number(-127, 127)))
    specials: str = attrs.field(default="ieee", converter=word, validator=one_of("ieee", "nan", "none"))
    saturate: bool = attrs.field(default=True, validator=flag)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.element.saturate and self.scaling != "none":
            raise ValueError("a scaled format always saturates. Leave out saturate, or scaling.")

    @property
    def element(self) -> elements.FloatElement:
        return _float_element(self.exponent_bits, self.mantissa_bits, self.bias, self.specials, self.saturate)
