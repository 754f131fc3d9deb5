"""The built-in execution backends."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_backends(register: Register) -> None:
    pass
