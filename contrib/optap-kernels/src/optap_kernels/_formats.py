"""The kernels for a `RoundTripJob` and a `QuantErrorJob`."""

import math
from typing import Any, Self

import numpy as np
import torch

from optap_kernels import _formats_loop as loop
from optap_kernels._compiling import compiled
from optap_kernels._simd import LANES
from optap_kernels._threads import in_parallel
from optap_plugins.provisional import FormatJob

_MX = {"floor": loop.FLOOR, "rceil": loop.RCEIL}
_AMAX = {"tensor": loop.TENSOR_AMAX, "row": loop.BLOCK_AMAX, "block": loop.BLOCK_AMAX}
# For each format, the loop's way to scale by the format's option `scaling`.
_SCALINGS: dict[str, dict[Any, int]] = {
    **dict.fromkeys(["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8"], _MX),
    **dict.fromkeys(["fp8_e4m3", "fp8_e5m2", "int8", "int4"], _AMAX),
    "nvfp4": {None: loop.NVFP4},
}
_KNOWN_OPTIONS = {"scaling", "block_size", "seed"}  # A seed has no effect on rounding to nearest.
_Layout = tuple[int, int, int]
# Where rows or odd blocks are shorter than this, torch is quicker on all but a small tensor.
_SHORTEST_SPAN, _SMALL_TENSOR = 24, 1 << 14


class FormatKernel:
    """Rounds tensors of one dtype through one format, or sums up the error. `NumbaKernels` makes it."""

    def __init__(self, scaling: int, block: int | None, rounding: loop.Rounding, dtype: int) -> None:
        self._scaling, self._block, self._dtype = scaling, block, dtype
        self._constants = np.array(rounding, np.float32)
        self._loop = compiled(loop.round_tiles, loop.SIGNATURE)

    @classmethod
    def create(cls, job: FormatJob, dtype: torch.dtype, dtype_code: int) -> Self | None:
        """None for a format or an option that the loop does not implement."""
        scaling = _SCALINGS.get(job.format, {}).get(job.options.get("scaling"))
        block, *more_axes = job.options.get("block_size") or (None,)
        if scaling is None or more_axes or not job.changed <= _KNOWN_OPTIONS:
            return None
        largest, spacing = job.element.largest, job.element.smallest_subnormal
        steps = job.element.smallest_normal / spacing  # in a binade
        is_float = steps > 1
        in_range = scaling == loop.NVFP4 or (scaling == loop.FLOOR and is_float)
        rounding = loop.Rounding(
            lowest=-largest - spacing if job.format == "mxint8" else -largest,
            largest=largest,
            binade=2.0 ** (math.frexp(largest)[1] - 1),
            shifter=1.5 * 2**23 / steps if is_float else 0.0,
            least_shifter=1.5 * 2**23 * spacing,
            zero=-0.0 if is_float else 0.0,
            slack=1.0 if scaling in _MX.values() else 1 + 2**-21,
            limit=math.inf if in_range else torch.finfo(dtype).max,
        )
        return cls(scaling, block, rounding, dtype_code)

    def round_trip(self, tensor: torch.Tensor) -> torch.Tensor | None:
        result = torch.empty_like(tensor)
        if not (tensor.is_contiguous() or tensor.stride() == result.stride()):
            tensor = result.copy_(tensor)  # which closes its gaps. The loop then works in place.
        return result if self._run(tensor, result, loop.WRITE) else None

    def measure(self, tensor: torch.Tensor) -> dict[str, float] | None:
        if not _is_dense(tensor):
            tensor = tensor.clone()
        if not (parts := self._run(tensor, tensor, loop.MEASURE)):
            return None
        _, _, *totals, least, largest = zip(*parts, strict=True)
        found = dict(zip(("underflows%", "overflows%", "signal", "error"), map(sum, totals), strict=True))
        return found | {"scale_inv_min": min(least), "scale_inv_max": max(largest)}

    def _run(self, source: torch.Tensor, target: torch.Tensor, action: int) -> list[tuple[Any, ...]]:
        """Each thread's totals, or none to decline. The tensors have no gaps, and the same strides."""
        count, length = source.numel(), source.shape[-1]
        flat = layout = (count, 1, loop.SPAN)
        if self._scaling != loop.TENSOR_AMAX:
            inner, block = source.stride(-1) if length > 1 else 1, min(self._block or length, length)
            # Rows of whole runs follow each other as one row does.
            layout = (count if inner == 1 and not length % block else length, inner, block)
            span = inner if inner > 1 else block if block % LANES else layout[0]
            if span < _SHORTEST_SPAN and count > _SMALL_TENSOR:
                return []
        amax = 0.0
        if self._scaling in (loop.NVFP4, loop.TENSOR_AMAX):
            amax = max(part[0] for part in self._pass(source, target, flat, loop.SCAN))
            if amax == math.inf:  # NVFP4 leaves out the whole block of an inf or a NaN.
                amax = max(part[1] for part in self._pass(source, target, layout, loop.SCAN))
        return self._pass(source, target, layout, action, amax)

    def _pass(
        self, source: torch.Tensor, target: torch.Tensor, layout: _Layout, action: int, amax: float = 0.0
    ) -> list[tuple[Any, ...]]:
        count, (length, inner, block) = source.numel(), layout
        # Runs share a tile only if each starts at a whole vector.
        step = block if inner > 1 or block % LANES else max(1, loop.SPAN // block) * block
        tiles = count // (length * inner) * -(-length // step) * -(-inner // loop.SPAN)
        rest = (length, inner, block, step, self._scaling, action, amax, self._constants)

        def task(start: int, stop: int) -> Any:
            return self._loop(source.data_ptr(), target.data_ptr(), self._dtype, start, stop, *rest)

        return in_parallel(task, tiles, count)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, each place once."""
    return (
        tensor.is_contiguous()
        or tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
    )
