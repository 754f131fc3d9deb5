"""The built-in sinks."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_sinks(register: Register) -> None:
    pass
