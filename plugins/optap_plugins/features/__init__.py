"""The built-in features."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_features(register: Register) -> None:
    pass
