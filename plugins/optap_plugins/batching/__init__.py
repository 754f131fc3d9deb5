"""The built-in batch strategies."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_batch_strategies(register: Register) -> None:
    # The first that suits the backend is the default.
    register("dynamic", "optap_plugins.batching.real_size:Dynamic")
    register("pad", "optap_plugins.batching.fixed_size:Pad")
    register("bucket", "optap_plugins.batching.fixed_size:Bucket")
    register("strict", "optap_plugins.batching.real_size:Strict")
