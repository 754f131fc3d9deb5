"""Fused CPU kernels for optap's statistics and number formats."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_kernels(register: Register) -> None:
    register("numba", "optap_kernels.provider:NumbaKernels")
