"""The built-in value types and number formats."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_dtypes(register: Register) -> None:
    register("dense", "optap_plugins.dtypes.dense:Dense")
    register("numpy", "optap_plugins.dtypes.arrays:NumPy")
    register("affine", "optap_plugins.dtypes.affine:Affine")
    register("torch_quantized", "optap_plugins.dtypes.affine:TorchQuantized")
    register("external", "optap_plugins.dtypes.external:External")
    register("dlpack", "optap_plugins.dtypes.arrays:DLPack")
