"""Write and read run folders, and pass records on to the sinks."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_run_stores(register: Register) -> None:
    register("json_lines", "optap_plugins.run_store.store:JsonLinesStore")
