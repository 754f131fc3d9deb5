"""The built-in metrics of ``tune``."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_metrics(register: Register) -> None:
    register("kl", "optap_plugins.metrics.builtin:Kl")
    register("relative_error", "optap_plugins.metrics.builtin:RelativeError")
