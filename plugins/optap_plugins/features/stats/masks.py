"""Tell the values that masks are filled with from a model's own numbers."""

import math

import torch

FP16_LARGEST = 65504
_FP32_LARGEST = torch.finfo(torch.float32).max

HIGHEST_MASK = -9000.0
"""No mask's value is above this. The mildest in common use is -1e4, to which scores are added."""

# The ends of the floating-point types, and the fractions of them that leave room for adding two masks.
_WIDE_MASKS = (_FP32_LARGEST, 0.7 * _FP32_LARGEST, _FP32_LARGEST / 2, 2e9, torch.finfo(torch.float64).max)
_NARROW_MASKS = (1e4, FP16_LARGEST / 2, FP16_LARGEST)


def mask_threshold(is_fp16: bool) -> float:
    """`summarize` looks for the smallest element above this, which lies between the scores and the masks."""
    return -60_000.0 if is_fp16 else -0.9e9


def is_type_limit(size: float) -> bool:
    """Whether a magnitude is so plainly a filling that no operator computes it by chance."""
    return size in (1e9, FP16_LARGEST) or 3.38e38 < size < 3.41e38


def is_mask_value(size: float, high: float | None) -> bool:
    """Whether -`size` is a usual filling plus a score. `high` is the tensor's largest element, if known."""
    if not -HIGHEST_MASK <= size < math.inf or (high is not None and high > size / 10):
        return False
    power = 10.0 ** round(math.log10(size)) if size < 1e300 else 0
    usual = (*_WIDE_MASKS, *_NARROW_MASKS, *[power] * (power >= 1e9 or high is not None))
    scores = 0.0 if high is None else min(2 * max(high, 0), size / 20)
    return any(abs(size - filling) <= filling / 100 + scores for filling in usual)
