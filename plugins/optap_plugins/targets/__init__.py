"""Targets: the runtimes for which ``tune`` makes a really quantized model."""

import optap
from optap.hookspecs import Register
from optap_plugins.targets.protocol import Offer, QuantizedModel, Quantizer, Target, Weight

__all__ = ["Offer", "QuantizedModel", "Quantizer", "Target", "Weight"]


@optap.hookimpl
def optap_register_targets(register: Register) -> None:
    register("onnxruntime", "optap_plugins.targets.onnx_runtime.target:OnnxRuntimeTarget")
