"""Helpers that the built-in plugins share with optap's separate packages. They may change or go.

A third-party plugin that uses one should pin the version of optap.
"""

from optap_plugins.files import atomic_write, temporary_folder
from optap_plugins.findings import FindingLog, finding_lines
from optap_plugins.kernels import (
    FormatJob,
    Kernel,
    KernelProvider,
    QuantErrorJob,
    RoundTripJob,
    SketchJob,
    SummaryJob,
)

__all__ = [
    "FindingLog",
    "FormatJob",
    "Kernel",
    "KernelProvider",
    "QuantErrorJob",
    "RoundTripJob",
    "SketchJob",
    "SummaryJob",
    "atomic_write",
    "finding_lines",
    "temporary_folder",
]
