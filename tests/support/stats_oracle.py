"""Every statistic by its definition, in float64 with NumPy."""

import collections
import math

import numpy as np
import pytest


def _range(values):
    magnitudes = np.abs(values)
    if magnitudes.max() == 0:
        return 0.0
    return np.log2(magnitudes.max()) - np.log2(magnitudes[magnitudes != 0].min())


def _blocks(array, block_size, dims):
    matrix = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    height = block_size if dims == 2 else 1
    for row in range(0, matrix.shape[0], height):
        for column in range(0, matrix.shape[1], block_size):
            yield matrix[row : row + height, column : column + block_size]


def _histogram(values):
    exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1] - 1
    return {str(exponent): n for exponent, n in collections.Counter(exponents.tolist()).items()}


def expected_stats(tensors, stats, block_size=32, dims=1):
    """What one pass over the concatenation of `tensors` gives."""
    arrays = [tensor.detach().cpu().double().numpy() for tensor in tensors if tensor.numel()]
    x = np.concatenate([array.ravel() for array in arrays])
    definitions = {
        "min": x.min,
        "max": x.max,
        "mean": x.mean,
        "std": lambda: x.std(ddof=1) if x.size > 1 else math.nan,
        "l1_norm": lambda: np.abs(x).sum(),
        "l2_norm": lambda: np.sqrt((x * x).sum()),
        "amax": lambda: np.abs(x).max(),
        "dynamic_range": lambda: _range(x),
        "max_blockwise_dynamic_range": lambda: np.max(
            [_range(block) for array in arrays for block in _blocks(array, block_size, dims)]
        ),
        "nan_count": lambda: np.isnan(x).sum(),
        "inf_count": lambda: np.isinf(x).sum(),
        "zero_fraction": lambda: (x == 0).mean(),
        "histogram": lambda: _histogram(x),
    }
    with np.errstate(all="ignore"):
        return {stat: definitions[stat]() for stat in stats}


def assert_stats(values, tensors, *, rel=1e-6, **blocks):
    """Check the `values` of a record against float64."""
    assert values
    for stat, expected in expected_stats(tensors, values, **blocks).items():
        exact = stat in ("histogram", "min", "max", "amax", "nan_count", "inf_count")
        close = (
            expected if stat == "histogram" else pytest.approx(expected, 0 if exact else rel, 0, nan_ok=True)
        )
        assert values[stat] == close, f"{stat}: {values[stat]}, not {expected}"
