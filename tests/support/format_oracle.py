"""The number formats, block by block in NumPy, with gfloat rounding the elements."""

import itertools
import math
from fractions import Fraction

import numpy as np
import torch
from gfloat import formats, round_ndarray

F32 = np.float32
ELEMENTS = {
    "fp8_e4m3": formats.format_info_ocp_e4m3,
    "fp8_e5m2": formats.format_info_ocp_e5m2,
    "mxfp8": formats.format_info_ocp_e4m3,
    "mxfp8_e4m3": formats.format_info_ocp_e4m3,
    "mxfp8_e5m2": formats.format_info_ocp_e5m2,
    "mxfp6_e2m3": formats.format_info_ocp_e2m3,
    "mxfp6_e3m2": formats.format_info_ocp_e3m2,
    "mxfp4": formats.format_info_ocp_e2m1,
    "mxint8": formats.format_info_ocp_int8,
    "nvfp4": formats.format_info_ocp_e2m1,
}
INTEGERS = {"int8": 127, "int4": 7}
MX = [name for name in ELEMENTS if name.startswith("mx") and name != "mxfp8"]


def saturated(info, values):
    values = np.asarray(values, np.float64)
    return round_ndarray(info, values.ravel(), sat=True).reshape(values.shape)


def mx_exponent(name, amax, scaling="floor"):
    info, amax = ELEMENTS[name], float(amax)
    if not amax:
        return -127
    exponent = math.frexp(amax)[1] - 1 - info.emax
    if scaling == "rceil":
        exponent -= 2
        while Fraction(2) ** exponent < Fraction(amax) / Fraction(info.max):
            exponent += 1
    return min(127, max(-127, exponent))


def _mx(name, block, scaling):
    scale = 2.0 ** mx_exponent(name, abs(block).max(), scaling or "floor")
    return saturated(ELEMENTS[name], block.astype(np.float64) / scale) * scale


def _nvfp4(block, tensor_amax):
    g = tensor_amax / F32(448 * 6) or F32(1)
    scale = F32(saturated(ELEMENTS["fp8_e4m3"], np.clip(abs(block).max() / F32(6) / g, 2.0**-6, 448))) * g
    return saturated(ELEMENTS["nvfp4"], block / (scale or F32(1))) * float(scale)


def _symmetric(name, block):
    largest = INTEGERS.get(name) or ELEMENTS[name].max
    scale = abs(block).max() / F32(largest) or F32(1)
    if name in INTEGERS:
        return (np.clip(np.rint(block / scale), -largest, largest) + 0.0).astype(np.float64) * float(scale)
    return saturated(ELEMENTS[name], block / scale) * float(scale)


def blocks_of(shape, block):
    """The index of each block: `block` has a size for each of the last axes, or is None for the tensor."""
    sizes = shape if block is None else (*(1,) * len(shape), *block)[-len(shape) :]
    ranges = [
        [slice(at, at + size) for at in range(0, n, size)] for n, size in zip(shape, sizes, strict=True)
    ]
    return itertools.product(*ranges)


def reference(tensor, name, scaling=None, block_size=None):
    """What ``fake_quantize`` should give for a finite tensor."""
    values = np.atleast_1d(tensor.detach().cpu().float().numpy())
    block = (block_size,) if isinstance(block_size, int) else block_size
    if block is None and name.startswith(("mx", "nv")):
        block = (16,) if name == "nvfp4" else (32,)
    block = block or {"row": values.shape[-1:], "block": (128,)}.get(scaling)
    result = np.empty(values.shape)
    with np.errstate(over="ignore"):
        for index in blocks_of(values.shape, block):
            if name == "nvfp4":
                result[index] = _nvfp4(values[index], abs(values).max())
            else:
                is_mx = name.startswith("mx")
                result[index] = (
                    _mx(name, values[index], scaling) if is_mx else _symmetric(name, values[index])
                )
    limit = min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float32).max)
    return torch.from_numpy(result.clip(-limit, limit).astype(F32)).to(tensor).reshape(tensor.shape)


def assert_same_bits(actual, expected):
    """Signs of zero count. NaNs need only be in the same places."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = ((actual == expected) & (actual.signbit() == expected.signbit())) | (
        actual.isnan() & expected.isnan()
    )
    assert same.all(), (
        f"{(~same).sum()} differ: {actual[~same][:5].tolist()} != {expected[~same][:5].tolist()}"
    )


def finite_bfloat16():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    return values[values.isfinite()]


def hadamard_matrix(size):
    """Transformer Engine's matrix for 16, from its signs. A smaller one has the first of those."""
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1][:size])
    sylvester = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return signs[:, None] * torch.tensor(sylvester, dtype=torch.float64) / math.sqrt(size)
