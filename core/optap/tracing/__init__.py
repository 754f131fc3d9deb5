"""Operator calls: their addresses, the hooks around them, and their graph.

How a hook comes to run:

1. A `Tracer` (`_tracer`) holds the hooks on one model. It matches their selectors (`_selectors`) against
   the model's modules (`_index`), and keeps the outcome as a table for each module (`_hook_table`).
2. It wraps the calls of the model's modules (`_wrappers`). Entering a module opens a scope (`_scopes`),
   which is kept in a thread-local (`_state`), and turns a TorchFunctionMode on if the module has hooks.
3. The mode (`_mode`) sees each operator. It counts the operator in the scope, which gives its address,
   looks that up in the module's table, and calls the hooks (`_hooks`) with a `Call` (`_call`).
"""

from optap._pickles import moved_classes
from optap._torch import after_backward, eager_unless_inlined
from optap.tracing._call import Call
from optap.tracing._gradients import GradientWatch
from optap.tracing._hooks import Run
from optap.tracing._optimizers import OptimizerListener, watch_optimizers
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
    "OptimizerListener",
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
    "watch_optimizers",
]

moved_classes("optap.tracing._graph", Graph="optap.tracing:Graph")
moved_classes(
    "optap.tracing._nodes",
    Edge="optap.tracing:Edge",
    Node="optap.tracing:Node",
    TensorInfo="optap.tracing:TensorInfo",
)
