"""The built-in operator rules."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_operator_rules(register: Register) -> None:
    pass
