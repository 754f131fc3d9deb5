"""The ``onnxruntime`` target and its options."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import nn

import optap
from optap_plugins.backends.onnx_runtime import OnnxRuntime
from optap_plugins.targets.protocol import Quantizer, Weight


@attrs.frozen(kw_only=True)
class OnnxRuntimeTarget:
    """An ONNX file, quantized by ONNX Runtime's own quantizers and measured on its CPU provider.

    Options:
        block_size: How many weights share a scale in ``int4``, ``int8_block`` and ``int8_weight_only``.
    """

    formats: ClassVar[tuple[str, ...]] = ("int4", "int8", "int8_static", "int8_block", "int8_weight_only")

    block_size: int = attrs.field(default=64, validator=attrs.validators.in_((16, 32, 64, 128, 256)))

    def __attrs_post_init__(self) -> None:
        OnnxRuntime()  # says what to install, if something is missing

    def prepare(self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any]) -> Quantizer:
        from optap_plugins.targets.onnx_runtime.quantizer import OnnxQuantizer

        if not batches:
            raise optap.ConfigError(
                "The target onnxruntime needs inputs, to export the model and to calibrate it. Give batches."
            )
        if device := next((it.device for it in model.parameters() if not it.is_cpu), None):
            raise optap.ConfigError(
                f"The target onnxruntime quantizes for the CPU, and the model is on {device}. Move it there."
            )
        if not any(weight.tensor.dtype == torch.float32 for weight in weights):
            raise optap.ConfigError(
                f"The target onnxruntime quantizes float32 weights, and these are {weights[0].tensor.dtype}. "
                "Load the model in float32."
            )
        return OnnxQuantizer(model, weights, batches, self.block_size)
