"""The built-in sinks."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_sinks(register: Register) -> None:
    register("jsonl", "optap_plugins.sinks.jsonl:JsonLines")
    register("console", "optap_plugins.sinks.console:Console")
    register("csv", "optap_plugins.sinks.csv:Csv")
    register("structlog", "optap_plugins.sinks.structlog:Structlog")
