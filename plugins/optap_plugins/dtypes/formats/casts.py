"""fp16 and bf16: plain casts, in which overflow gives inf."""

from typing import ClassVar

import attrs
import torch

from optap_plugins.dtypes.formats import elements
from optap_plugins.dtypes.formats.base import Format


@attrs.define(kw_only=True)
class _Cast(Format):
    """The base of `Fp16` and `Bf16`, which have no scales and round with torch's own cast where they can."""

    element: ClassVar[elements.FloatElement]

    def scales_of(self, tensor: torch.Tensor) -> None:
        return None

    def round_trip(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.rounding != "nearest" or tensor.dtype is torch.float64:
            return super().round_trip(tensor)
        return tensor.detach().to(self.element.storage, copy=True).to(tensor.dtype)


class Fp16(_Cast):
    """IEEE half precision.

    Options:
        rounding: nearest or stochastic.
        seed: fixes the stochastic draws.
    """

    element = elements.FP16


class Bf16(_Cast):
    """bfloat16.

    Options:
        rounding: nearest or stochastic.
        seed: fixes the stochastic draws.
    """

    element = elements.BF16
