"""The built-in operator rules. Unlike a third party's, all but ``einsum`` apply without being named."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_operator_rules(register: Register) -> None:
    register("roles", "optap_plugins.rules.roles:rules")
    register("gemms", "optap_plugins.rules.gemms:rules")
    register("einsum", "optap_plugins.rules.einsum:EinsumRules")
    register("attention", "optap_plugins.rules.attention:rules")
    register("modules", "optap_plugins.rules.modules:rules")
