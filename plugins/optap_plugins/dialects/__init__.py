"""The built-in config dialects."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_config_dialects(register: Register) -> None:
    register("transformer_engine", "optap_plugins.dialects.transformer_engine:TransformerEngine")
