"""The built-in batch strategies."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_batch_strategies(register: Register) -> None:
    pass
