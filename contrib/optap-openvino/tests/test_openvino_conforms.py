import optap.testing


class TestOpenVino(optap.testing.BackendSuite):
    name = "openvino"
