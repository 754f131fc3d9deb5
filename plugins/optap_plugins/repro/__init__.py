"""Write a script and a safetensors file that show a fault without optap and without the model.

An analysis describes the fault as a `Repro`: two `Program` objects, one for the expected results and one for
those that it got, and the tensors that they read. It keeps that in a `Reproducer`, whose `save` shrinks the
tensors, writes the script and runs it. docs/internals/repro.md describes the method.
"""

from optap_plugins.repro.compiled import Compiled, steps_of_graph
from optap_plugins.repro.literals import Variable
from optap_plugins.repro.onnx_nodes import OnnxNodes, OnnxRunner, onnx_runtime
from optap_plugins.repro.operators import Gradients, Operators, Step, step_of
from optap_plugins.repro.program import Input, NotReproducibleError, Program, Repro, Tensors, notes_on
from optap_plugins.repro.reproducer import Reproducer, check_target, save_repro

__all__ = [
    "Compiled",
    "Gradients",
    "Input",
    "NotReproducibleError",
    "OnnxNodes",
    "OnnxRunner",
    "Operators",
    "Program",
    "Repro",
    "Reproducer",
    "Step",
    "Tensors",
    "Variable",
    "check_target",
    "notes_on",
    "onnx_runtime",
    "save_repro",
    "step_of",
    "steps_of_graph",
]
