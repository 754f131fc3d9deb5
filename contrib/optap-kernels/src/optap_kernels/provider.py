"""The plugin, which chooses a kernel for a job. numba is imported only once there is one to compile."""

from typing import Any

import torch

from optap_plugins.provisional import FormatJob, QuantErrorJob, SketchJob, SummaryJob

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The dtypes that are served. A compiled loop knows each by its position here."""


class NumbaKernels:
    """Statistics, sketches and formats in one pass over a CPU tensor of float32, bfloat16 or float16."""

    def kernel(self, job: object, dtype: torch.dtype, device: torch.device) -> Any:
        if device.type != "cpu" or dtype not in DTYPES:
            return None
        if isinstance(job, SummaryJob):
            from optap_kernels._statistics import SummaryKernel

            return SummaryKernel.create(job, DTYPES.index(dtype))
        if isinstance(job, SketchJob):
            from optap_kernels._sketches import SketchKernel

            return SketchKernel(DTYPES.index(dtype))
        if isinstance(job, FormatJob):
            from optap_kernels._formats import FormatKernel

            if (kernel := FormatKernel.create(job, dtype, DTYPES.index(dtype))) is not None:
                return kernel.measure if isinstance(job, QuantErrorJob) else kernel.round_trip
        return None
