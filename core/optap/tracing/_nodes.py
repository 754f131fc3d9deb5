"""A graph that optap 0.1 pickled names this module. The code is in `optap.tracing.graph`."""

from optap.tracing.graph._nodes import Edge, Node, TensorInfo

__all__ = ["Edge", "Node", "TensorInfo"]
