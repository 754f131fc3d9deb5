"""The versions, devices and switches that can change the numbers of a run."""

import functools
import operator
import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

import torch

from optap_plugins import _torch

_PACKAGES = (
    *("numpy", "transformers", "accelerate", "lightning", "pytorch_lightning", "deepspeed", "peft", "trl"),
    *(
        "datasets",
        "tokenizers",
        "torchvision",
        "torchao",
        "timm",
        "triton",
        "flash_attn",
        "transformer_engine",
    ),
)
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO", "PYTHONHASHSEED")
# Under torch.backends. The first are there for all devices, and the others for CUDA.
_SWITCHES = ("mkldnn.enabled", *(f"mkldnn.{kind}.fp32_precision" for kind in ("matmul", "conv", "rnn")))
_CUDA_SWITCHES = (
    *("cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    *("cuda.matmul.allow_fp16_accumulation", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"),
    *(f"cuda.{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "cudnn", "math")),
)


def read_settings(devices: Iterable[torch.device]) -> dict[str, Any]:
    """As they are now, for a model on `devices`."""
    devices = set(devices)
    settings: dict[str, Any] = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        **{
            name: str(getattr(sys.modules[name], "__version__", ""))
            for name in _PACKAGES
            if name in sys.modules
        },
        "devices": ", ".join(sorted({_device_name(device) for device in devices})),
        "threads": torch.get_num_threads(),
        "default dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.compile": bool(_torch.compiled_backends()),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    has_cuda = any(device.type != "cpu" for device in devices)
    for name in (*_SWITCHES, *_CUDA_SWITCHES * has_cuda):
        value = operator.attrgetter(name)(torch.backends)
        settings[name] = value() if callable(value) else value
    if any(device.type == "cuda" for device in devices):
        settings |= {"cuda": torch.version.cuda or torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    return settings


@functools.cache
def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return device.type if name is None else f"{device.type} ({name(device)})"
