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
    register("encoded", "optap_plugins.dtypes.formats.encoded:EncodedValue")
    register("fp16", "optap_plugins.dtypes.formats.casts:Fp16")
    register("bf16", "optap_plugins.dtypes.formats.casts:Bf16")
    register("fp8_e4m3", "optap_plugins.dtypes.formats.scaled:Fp8E4M3")
    register("fp8_e5m2", "optap_plugins.dtypes.formats.scaled:Fp8E5M2")
    register("int8", "optap_plugins.dtypes.formats.scaled:Int8")
    register("int4", "optap_plugins.dtypes.formats.scaled:Int4")
    register("float", "optap_plugins.dtypes.formats.scaled:Float")
    register("mxfp8", "optap_plugins.dtypes.formats.microscaled:MxFp8E4M3")
    register("mxfp8_e4m3", "optap_plugins.dtypes.formats.microscaled:MxFp8E4M3")
    register("mxfp8_e5m2", "optap_plugins.dtypes.formats.microscaled:MxFp8E5M2")
    register("mxfp6_e2m3", "optap_plugins.dtypes.formats.microscaled:MxFp6E2M3")
    register("mxfp6_e3m2", "optap_plugins.dtypes.formats.microscaled:MxFp6E3M2")
    register("mxfp4", "optap_plugins.dtypes.formats.microscaled:MxFp4")
    register("mxint8", "optap_plugins.dtypes.formats.microscaled:MxInt8")
    register("nvfp4", "optap_plugins.dtypes.formats.microscaled:NvFp4")
