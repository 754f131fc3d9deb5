import optap.testing


class TestTensorBoard(optap.testing.SinkSuite):
    name = "tensorboard"
