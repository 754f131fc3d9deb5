"""The built-in execution backends."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_backends(register: Register) -> None:
    # The first that is usable is the default.
    register("onnxruntime", "optap_plugins.backends.onnx_runtime:OnnxRuntime")
    register("eager", "optap_plugins.backends.eager:Eager")
