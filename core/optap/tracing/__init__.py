"""Operator calls: their addresses, the hooks around them, and their graph."""

from optap._torch import after_backward, eager_unless_inlined
from optap.tracing._call import Call
from optap.tracing._gradients import GradientWatch
from optap.tracing._hooks import Run
from optap.tracing._rules import GemmAxes, ModuleRule, OperatorRule
from optap.tracing._selectors import Selector
from optap.tracing._state import is_tracing, untraced
from optap.tracing._tensor_tree import map_tensors, named_tensors, tensors_in
from optap.tracing._tracer import Handle
from optap.tracing.graph._graph import Graph, trace
from optap.tracing.graph._nodes import Edge, Node, TensorInfo

__all__ = [
    "Call",
    "Edge",
    "GemmAxes",
    "GradientWatch",
    "Graph",
    "Handle",
    "ModuleRule",
    "Node",
    "OperatorRule",
    "Run",
    "Selector",
    "TensorInfo",
    "after_backward",
    "eager_unless_inlined",
    "is_tracing",
    "map_tensors",
    "named_tensors",
    "tensors_in",
    "trace",
    "untraced",
]
