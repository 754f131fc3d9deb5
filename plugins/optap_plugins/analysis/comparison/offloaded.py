"""The tape of an offloaded module, made from the values that its runtime shows."""

import torch

from optap.runtime import Offloaded
from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.alignment import Pair
from optap_plugins.analysis.comparison.arguments import named_tensors
from optap_plugins.analysis.comparison.store import Store
from optap_plugins.analysis.comparison.tape import Step, Tape, unit
from optap_plugins.examples import Example


def inspect(module: Offloaded, example: Example, reference: Tape, store: Store) -> tuple[Tape, list[Pair]]:
    """A runtime fuses and folds operators, so only some of the reference's calls get a counterpart."""
    tape = Tape(store, knows_inputs=False)
    tape.example = [tape.keep(tensor, "example") for tensor in tensors_in(example)]
    inspection = module.inspect(example)
    pairs = []
    for ours in reference.steps:
        tensor = inspection.values.pop((ours.address, ours.visit), None)
        if tensor is None or reference.shapes(ours.outputs) != [tuple(tensor.shape)]:
            continue
        value = reference.values[ours.outputs[0]]
        if tensor.is_floating_point() != value.dtype.is_floating_point:
            continue
        number = len(tape.steps)
        output = tape.keep(tensor, "op", step=number)
        tape.steps.append(Step(number, ours.address, ours.visit, ours.source, [], [output], ours.options))
        pairs.append(Pair(ours, tape.steps[-1], True))
    tape.outputs = {name: tape.keep(it, "unseen") for name, it in named_tensors(inspection.output)}
    return tape, pairs


def lower_precision(module: Offloaded) -> torch.dtype | None:
    """The dtype that the runtime computes in, if it is coarser than the module's."""
    dtype = getattr(torch, module.precision, None)
    own = max((unit(it.dtype) for it in module.parameters()), default=unit(torch.float32))
    return dtype if isinstance(dtype, torch.dtype) and unit(dtype) > own else None
