"""torchao's configs under the names that ``tune`` gives them, and which of them work for a weight."""

from typing import Any

import attrs
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization as ao
from torchao.prototype.mx_formats import inference_workflow as mx

from optap_torchao._saving import stored_bytes


@attrs.frozen
class Recipe:
    """A config of torchao's for a format, with the number formats that simulate it."""

    format: str
    config: Any
    weight: str
    activation: str | None = None
    default: bool = False


def recipes(group_size: int) -> list[Recipe]:
    """Of those for one format, the first that works for a weight is taken."""
    # Left alone, a config changes global settings, the precision of float32 products among them.
    local = {"set_inductor_config": False}
    int8, fp8 = "int8(scaling=row)", "fp8_e4m3(scaling=row)"
    int4 = f"int4(scaling=block,block_size={group_size},affine=true)"
    mxfp8, mxfp4 = "mxfp8(scaling=rceil)", "mxfp4(scaling=rceil)"
    packed = ao.Int4WeightOnlyConfig(group_size, int4_packing_format="tile_packed_to_4d", **local)
    fp4 = torch.float4_e2m1fn_x2
    return [
        Recipe("mxfp4", mx.MXDynamicActivationMXWeightConfig(32, fp4, fp4), mxfp4, mxfp4),
        Recipe("nvfp4", mx.NVFP4DynamicActivationNVFP4WeightConfig(), "nvfp4", "nvfp4"),
        Recipe("int4", ao.Int4WeightOnlyConfig(group_size, **local), int4, default=True),
        Recipe("int4", packed, int4, default=True),
        Recipe("int8_weight_only", ao.Int8WeightOnlyConfig(**local), int8, default=True),
        Recipe("int8_weight_only", ao.IntxWeightOnlyConfig(), int8, default=True),  # it has a convolution
        Recipe("int8", ao.Int8DynamicActivationInt8WeightConfig(**local), int8, int8),
        Recipe("fp8_weight_only", ao.Float8WeightOnlyConfig(**local), fp8),
        Recipe(
            "fp8", ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), **local), fp8, fp8
        ),
        Recipe("mxfp8", mx.MXDynamicActivationMXWeightConfig(), mxfp8, mxfp8),
    ]


def trial_bytes(config: Any, weight: torch.Tensor, ops: frozenset[str]) -> int | None:
    """The size of `weight` under `config`; None if torchao cannot quantize it so, or run these operators.

    That depends on the device, the dtype, the shape and the installed kernels, so only a trial can tell.
    """
    holder = nn.Linear(1, 1, bias=False, device="meta")
    holder.weight = nn.Parameter(weight.detach(), requires_grad=False)
    try:
        ao.quantize_(nn.Sequential(holder), ao.FqnToConfig({"0": config}), filter_fn=None)
        if "linear" in ops:
            functional.linear(weight.new_ones(32, weight.shape[1]), holder.weight)
        if "embedding" in ops:
            functional.embedding(weight.new_zeros(2, dtype=torch.int64), holder.weight)
        if "conv2d" in ops:
            functional.conv2d(weight.new_ones(1, *weight.shape[1:]), holder.weight)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # torchao refuses with assertions, import errors and more
        return None
    # A config skips, without an error, a weight whose shape does not suit it.
    return None if type(holder.weight) is nn.Parameter else stored_bytes([holder.weight])
