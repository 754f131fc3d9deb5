"""The tape of an offloaded module, made from the values that its runtime shows."""

import warnings
from typing import Any

import torch

import optap
from optap.runtime import Inspection, Offloaded
from optap_plugins.analysis.comparison.runs.inputs_outputs import copy_example, example_tensors, named_outputs
from optap_plugins.analysis.comparison.runs.recording import keep_if_new
from optap_plugins.analysis.comparison.runs.shortcuts import is_product
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, TapeCall, unit
from optap_plugins.examples import Example, call_model, split_example


def record(module: Offloaded, example: Example, reference: Tape, tape: Tape) -> None:
    """Fill an empty tape. A runtime fuses and folds operators, so it shows only some of the reference's."""
    tape.example = [tape.keep(tensor, "example") for tensor in example_tensors(example)]
    result = call_model(module, copy_example(example))
    args, kwargs = split_example(example)
    try:
        inspection = module.inspect(*args, **kwargs)
    except optap.OptapError as error:
        warnings.warn(f"Only the results are compared. {error}", optap.OptapWarning, stacklevel=5)
        inspection = Inspection(result, {})
    path = _path_of(inspection.values, reference)
    for ours in reference.calls:
        tensor = inspection.values.pop((below(path, ours.address), ours.visit), None)
        if tensor is None or reference.shapes(ours.outputs) != [tuple(tensor.shape)]:
            continue
        if tensor.is_floating_point() != reference.values[ours.outputs[0]].dtype.is_floating_point:
            continue
        number = len(tape.calls)
        output = tape.keep(tensor, "op", made_by=number)
        tape.calls.append(TapeCall(number, ours.address, ours.visit, ours.source, [], [output], ours.options))
    shown = {call.key: call.outputs[0] for call in tape.calls}
    for name, tensor in named_outputs(inspection.output).items():
        maker = (
            reference.producer(reference.tapped.outputs[name]) if name in reference.tapped.outputs else None
        )
        tape.tapped.outputs[name] = keep_if_new(tape, tensor, shown.get(maker.key) if maker else None)
    tape.untapped = Results(
        {
            name: keep_if_new(tape, it, tape.tapped.outputs.get(name))
            for name, it in named_outputs(result).items()
        }
    )


def below(path: str, address: str) -> str:
    """The address of a call in a part of a model, as the whole model has it."""
    return f"{path}{'.' if path and not address.startswith('/') else ''}{address}"


def _path_of(values: dict[tuple[str, int], Any], reference: Tape) -> str:
    """A module that was offloaded as a part of a model gives the addresses that it has in that model."""
    parts = next(iter(values), ("", 0))[0].partition("/")[0].split(".")
    return max(
        (".".join(parts[:count]) for count in range(len(parts) + 1)),
        key=lambda path: sum((below(path, it.address), it.visit) in values for it in reference.calls),
    )


def note_tf32(module: Offloaded, tape: Tape) -> None:
    """Mark the products of a runtime that was asked for TF32, which is no dtype of torch."""
    for call in filter(is_product, tape.calls) if module.precision == "tf32" else ():
        call.shortcut = "tf32"


def lower_precision(module: Offloaded) -> torch.dtype | None:
    """The dtype that the runtime computes in, if it is coarser than the module's."""
    dtype = getattr(torch, module.precision, None)
    own = max((unit(it.dtype) for it in module.parameters()), default=unit(torch.float32))
    return dtype if isinstance(dtype, torch.dtype) and unit(dtype) > own else None
