"""The random Hadamard transform, which spreads an outlier over its neighbours before a format rounds them."""

import math

import torch


def hadamard_transform(tensor: torch.Tensor, signs: torch.Tensor, *, inverse: bool = False) -> torch.Tensor:
    """``(run * signs) @ H / sqrt(n)`` in float32, for each run of n elements along the last axis.

    n is the length of `signs`, a power of two, and H is Sylvester's Hadamard matrix. A last, short run stays
    as it is. A run with an inf or a NaN becomes NaN, and a result beyond float32 is clipped.
    """
    size, result = len(signs), tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if not tensor.dim() or not (length := tensor.shape[-1] // size * size):
        return result
    whole = result[..., :length]
    # Dividing first keeps every sum in range.
    runs = whole.reshape(-1, size) / size
    if not inverse:
        runs *= signs
    # Sums and differences, because a matmul would depend on autocast, TF32 and the device's order of summing.
    for level in range(size.bit_length() - 1):
        first, second = runs.view(-1, 2, 2**level).unbind(1)
        runs = torch.stack([first + second, first - second], 1).view(-1, size)
    if inverse:
        runs *= signs
    limit = torch.finfo(torch.float32).max
    runs = runs.nan_to_num_(math.nan, math.nan, math.nan).mul_(math.sqrt(size)).clamp_(-limit, limit)
    whole.copy_(runs.view(whole.shape))
    return result
