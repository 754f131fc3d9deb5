"""The torchao target of ``optap tune``."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_targets(register: Register) -> None:
    register("torchao", "optap_torchao.target:Torchao")
