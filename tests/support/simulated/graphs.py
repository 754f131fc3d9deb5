"""Graph capture, as with ``torch.cuda.graph``: kernels are recorded instead of run, and replayed later."""

import contextlib
import math

import torch

from simulated import state


class Graph:
    """The kernels of a `capture` block. Replaying runs them on the same memory, and no code of the caller."""

    def __init__(self):
        self._kernels = []

    def add(self, kernel, results=()):
        """Record `kernel`, a function that fills the CPU tensors `results`. Until then they hold garbage."""
        self._kernels.append(kernel)
        for tensor in results:
            if tensor.is_floating_point():
                tensor.fill_(math.nan)

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for kernel in self._kernels:
                kernel()


@contextlib.contextmanager
def capture():
    """A block whose kernels go into the `Graph` that it gives. A host sync in it raises, as on CUDA."""
    state.capturing.append(graph := Graph())
    try:
        yield graph
    finally:
        state.capturing.remove(graph)
