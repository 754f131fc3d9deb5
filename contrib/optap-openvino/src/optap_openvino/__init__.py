"""The OpenVINO backend of `optap.offload`."""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_backends(register: Register) -> None:
    register("openvino", "optap_openvino.backend:OpenVino")
