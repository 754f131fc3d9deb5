"""The kernel for a `SummaryJob`."""

import math
from typing import Any, Self

import numpy as np
import torch

from optap_kernels import _statistics_loop as loop
from optap_kernels._compiling import compiled
from optap_kernels._threads import in_parallel
from optap_plugins.provisional import SummaryJob

_FLAGS = {
    **dict.fromkeys(["low", "high", "total", "squares", "deviations", "nans", "infs"], 0),
    "magnitudes": loop.MAGNITUDES,
    **dict.fromkeys(["smallest", "zeros"], loop.ZEROS),
    **dict.fromkeys(["bins", "first_bin"], loop.HISTOGRAM),
}
_NO_BINS = np.zeros(0, np.int64)


class SummaryKernel:
    """Computes the fields of a `SummaryJob` for contiguous tensors of one dtype. `NumbaKernels` makes it."""

    def __init__(self, fields: frozenset[str], dtype: int) -> None:
        self._flags = sum({_FLAGS[field] for field in fields})
        self._needs_deviations = "deviations" in fields
        self._dtype = dtype
        self._loop = compiled(loop.summarize, loop.SIGNATURE)

    @classmethod
    def create(cls, job: SummaryJob, dtype: int) -> Self | None:
        return cls(job.fields, dtype) if job.fields and job.fields <= _FLAGS.keys() else None

    def __call__(self, tensor: torch.Tensor) -> dict[str, Any]:
        parts = self._run(tensor, self._flags)
        *numbers, bins = parts[0]
        if len(parts) > 1:
            lows, highs, smallests, *sums = zip(*parts, strict=True)
            *numbers, bins = min(lows), max(highs), min(smallests), *map(sum, sums)
        low, high, smallest, total, squares, magnitudes, nans, infs, zeros = numbers
        if nans:
            low = high = smallest = math.nan
        found = {"low": low, "high": high, "smallest": smallest, "total": total, "squares": squares}
        found |= {"magnitudes": magnitudes, "nans": nans, "infs": infs, "zeros": zeros}
        if self._needs_deviations:
            mean = total / tensor.numel()
            found["deviations"] = squares - total * mean
            if (
                found["deviations"] < squares / 20
            ):  # The difference has lost digits, so read the tensor again.
                found["deviations"] = sum(part[4] for part in self._run(tensor, loop.DEVIATIONS, mean))
        if self._flags & loop.HISTOGRAM:
            used = bins.nonzero()[0].tolist() or [0]
            found["first_bin"] = loop.FIRST_BIN + used[0]
            found["bins"] = torch.from_numpy(bins[used[0] : used[-1] + 1].copy())
        return found

    def _run(self, tensor: torch.Tensor, flags: int, mean: float = 0.0) -> list[tuple[Any, ...]]:
        def task(start: int, stop: int) -> tuple[Any, ...]:
            bins = np.zeros(loop.BINS, np.int64) if flags & loop.HISTOGRAM else _NO_BINS
            return *self._loop(tensor.data_ptr(), self._dtype, start, stop, flags, mean, bins), bins

        return in_parallel(task, tensor.numel(), tensor.numel())
