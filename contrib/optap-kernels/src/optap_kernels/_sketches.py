"""The kernel for a `SketchJob`."""

from typing import Any

import numpy as np
import torch

from optap_kernels import _sketches_loop as loop
from optap_kernels._compiling import compiled
from optap_kernels._threads import in_parallel


class SketchKernel:
    """Computes the sums of a `SketchJob` for matrices of one dtype. `NumbaKernels` makes it."""

    def __init__(self, dtype: int) -> None:
        self._dtype = dtype
        self._loop = compiled(loop.sketch, loop.SIGNATURE)

    def __call__(
        self, matrix: torch.Tensor, rows: torch.Tensor, across: torch.Tensor, keys: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        height, width = matrix.shape
        by_row, hashes = np.zeros((2, height)), np.zeros(height, np.uint32)

        def task(start: int, stop: int) -> Any:
            columns = np.zeros((2, width))
            weights = rows.numpy(), across.data_ptr(), keys.data_ptr()
            self._loop(matrix.data_ptr(), self._dtype, start, stop, *weights, columns, by_row, hashes)
            return columns

        first, *others = map(torch.from_numpy, in_parallel(task, height, matrix.numel()))
        squares, products = torch.from_numpy(by_row)
        return {
            "columns": sum(others, first).float(),
            "norms": squares.sqrt().float(),
            "products": products.float(),
            "hashes": torch.from_numpy(hashes.view(np.int32)),
        }
