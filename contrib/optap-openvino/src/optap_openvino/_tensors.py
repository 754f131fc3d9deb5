"""OpenVINO itself, and its tensors on the memory of descriptors."""

import functools
import sys
from typing import Any

import torch

import optap
from optap.runtime import Descriptor, ElementType
from optap_plugins.backends.onnx_graph import require

# The types that NumPy lacks, by OpenVINO's names.
_WITHOUT_NUMPY = {
    ElementType.BFLOAT16: "bf16",
    ElementType.FLOAT8_E4M3FN: "f8e4m3",
    ElementType.FLOAT8_E5M2: "f8e5m2",
    ElementType.FLOAT8_E8M0FNU: "f8e8m0",
}
_BY_NAME = {name: element for element, name in _WITHOUT_NUMPY.items()}


@functools.cache
def openvino() -> Any:
    """Importing OpenVINO sends usage data, unless its telemetry package seems to be missing."""
    modules: dict[str, Any] = sys.modules
    hide = "openvino_telemetry" not in modules
    if hide:
        modules["openvino_telemetry"] = None
    try:
        return require("openvino", "openvino")
    finally:
        if hide:
            del modules["openvino_telemetry"]


def shared(descriptor: Descriptor) -> Any:
    """An OpenVINO tensor on the memory of a contiguous descriptor."""
    if descriptor.memory != "cpu":
        raise optap.OptapError(f"{descriptor.name!r} is on {descriptor.device}. OpenVINO takes CPU tensors.")
    runtime, tensor = openvino(), descriptor.to_tensor()
    if descriptor.dtype not in _WITHOUT_NUMPY:
        return runtime.Tensor(tensor.numpy(), shared_memory=True)
    kind = getattr(runtime.Type, _WITHOUT_NUMPY[descriptor.dtype])
    return runtime.Tensor(tensor.reshape(-1).view(torch.uint8).numpy(), runtime.Shape(descriptor.shape), kind)


def copied(tensor: Any) -> torch.Tensor:
    data = torch.from_numpy(tensor.data.copy())
    element = _BY_NAME.get(tensor.element_type.get_type_name())
    return data if element is None else data.view(element.torch_dtype).reshape(tuple(tensor.shape))
