"""The built-in value types and number formats."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_dtypes(register: Register) -> None:
    pass
