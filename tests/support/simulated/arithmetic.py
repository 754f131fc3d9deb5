"""The shortcuts that a GPU takes in products and convolutions, under torch's own switches for CUDA."""

import torch

from simulated.memory import map_values
from simulated.state import settings

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_CONVOLUTIONS = ("convolution", "convolution_backward")
_SLICE = 8  # terms in one partial sum


def compute(op, args, kwargs):
    """``op(*args, **kwargs)`` on CPU tensors, as exactly as the device would."""
    name, matmul = op._opname, torch.backends.cuda.matmul
    if name in _PRODUCTS or name in _CONVOLUTIONS:
        switch = matmul if name in _PRODUCTS else torch.backends.cudnn.conv
        if switch.fp32_precision == "tf32":
            args = map_values(_to_tf32, args)
    if name in ("mm", "addmm") and settings.reduced_precision and not kwargs:
        is_allowed = {
            torch.float16: matmul.allow_fp16_reduced_precision_reduction,
            torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
        }
        if is_allowed.get(args[0].dtype):
            return _sum_of_slices(*args[-2:], start=args[0] if name == "addmm" else 0)
    return op(*args, **kwargs)


def _to_tf32(value):
    """A float32 factor, rounded to 10 bits of mantissa. A bias is no factor."""
    if not isinstance(value, torch.Tensor) or value.dtype is not torch.float32 or value.dim() < 2:
        return value
    dropped = 23 - 10
    rounded = (value.view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped
    return torch.where(value.isfinite(), rounded.view(torch.float32), value)


def _sum_of_slices(left, right, start):
    pairs = zip(left.split(_SLICE, 1), right.split(_SLICE, 0), strict=True)
    return sum((a @ b for a, b in pairs), start)
