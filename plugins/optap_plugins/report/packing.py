"""Columns as bytes that compress well. ``assets/data.js`` reads them back."""

import base64
import gzip
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optap_plugins.report.thinning import Points

_QUIET_NAN, _INFINITY, _SIGN = 0x7FF80000, 0x7FF00000, 0x80000000


def compressed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode("ascii")


def pack(points: Points, into: bytearray) -> dict[str, Any]:
    """Append the points in the order of operator, variant and step, and return where they lie."""
    points = points[np.lexsort((points["step"], points["variant"], points["operator"]))]
    fields = [_differences(points[name]) for name in ("operator", "variant", "step")]
    fields.append(_upper_halves(points["value"]))
    widths = [(int(field.max()).bit_length() + 7) // 8 for field in fields]
    place = {"offset": len(into), "count": len(points), "widths": widths}
    for field, width in zip(fields, widths, strict=True):
        # All first bytes, then all second ones: the upper bytes hardly change from point to point.
        into += field.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
    return place


def _differences(numbers: NDArray[Any]) -> NDArray[np.int64]:
    """From each to the next, with the sign in the lowest bit."""
    gaps = np.asarray(np.diff(numbers, prepend=0), dtype=np.int64)
    return np.asarray(2 * np.abs(gaps) + (gaps < 0), dtype=np.int64)


def _upper_halves(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Six digits in four bytes. Unlike float32, this keeps the range of float64."""
    bits = np.abs(values).view(np.int64)
    halves = np.minimum(((bits >> 31) + 1) >> 1, _INFINITY - 1)
    halves = np.where(np.isinf(values), _INFINITY, halves) + _SIGN * (values < 0)
    return np.where(np.isnan(values), _QUIET_NAN, halves)
