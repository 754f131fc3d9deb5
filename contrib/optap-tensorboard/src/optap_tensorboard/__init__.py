"""A sink that shows optap's records in TensorBoard."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_sinks(register: Register) -> None:
    register("tensorboard", "optap_tensorboard.sink:TensorBoard")
