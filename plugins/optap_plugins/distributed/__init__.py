"""The transport that merges the results of many ranks."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_rank_transports(register: Register) -> None:
    register("store", "optap_plugins.distributed.reducer:StoreTransport")
