"""The ``torchao`` target and its options. torchao takes seconds to import, so that waits for `prepare`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
from torch import nn

from optap_plugins.targets import Quantizer, Weight


@attrs.frozen(kw_only=True)
class Torchao:
    """A PyTorch model whose weights torchao's ``quantize_`` has replaced.

    Options:
        group_size: How many weights share a scale in ``int4``.
    """

    formats: ClassVar[tuple[str, ...]] = (
        *("mxfp4", "nvfp4", "int4"),
        *("int8_weight_only", "int8", "fp8_weight_only", "fp8", "mxfp8"),
    )

    group_size: int = attrs.field(default=64, validator=attrs.validators.in_((32, 64, 128, 256)))

    def prepare(self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any]) -> Quantizer:
        from optap_torchao._quantizer import TorchaoQuantizer

        return TorchaoQuantizer(model, weights, self.group_size)
