"""The syntaxes of config files: YAML, which includes JSON, and TOML."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_config_formats(register: Register) -> None:
    register("yaml", "optap_plugins.config_files.formats:Yaml")
    register("toml", "optap_plugins.config_files.formats:Toml")
