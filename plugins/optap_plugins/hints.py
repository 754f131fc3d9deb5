"""How to install the plugins that live in contrib/, for those who ask for one that they lack."""

import optap
from optap.hookspecs import Register
from optap.plugins import NotInstalled


def _contrib(distribution: str) -> NotInstalled:
    return NotInstalled(distribution, f"pip install ./contrib/{distribution} (in a clone of optap)")


@optap.hookimpl
def optap_register_backends(register: Register) -> None:
    register("openvino", _contrib("optap-openvino"))


@optap.hookimpl
def optap_register_targets(register: Register) -> None:
    register("torchao", _contrib("optap-torchao"))


@optap.hookimpl
def optap_register_sinks(register: Register) -> None:
    register("tensorboard", _contrib("optap-tensorboard"))


@optap.hookimpl
def optap_register_model_loaders(register: Register) -> None:
    register("hf", _contrib("optap-huggingface"))
