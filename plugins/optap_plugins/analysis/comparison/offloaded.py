"""The tape of an offloaded module, made from the values that its runtime shows."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import attrs
import torch
from torch import nn

import optap
from optap.runtime import Inspection, Offloaded
from optap.tracing import tensors_in
from optap_plugins.analysis.comparison.alignment import Pair
from optap_plugins.analysis.comparison.arguments import named_outputs
from optap_plugins.analysis.comparison.result import Comparison, Row
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, unit
from optap_plugins.capture import TensorStore
from optap_plugins.examples import Example, split_example


def record(
    module: Offloaded, example: Example, result: Any, reference: Tape, store: TensorStore
) -> tuple[Tape, list[Pair]]:
    """A runtime fuses and folds operators, so only some of the reference's calls get a counterpart."""
    tape = Tape(store, knows_inputs=False)
    tape.example = [tape.keep(tensor, "example") for tensor in tensors_in(example)]
    args, kwargs = split_example(example)
    try:
        inspection = module.inspect(*args, **kwargs)
    except optap.OptapError as error:
        warnings.warn(f"Only the results are compared. {error}", optap.OptapWarning, stacklevel=4)
        inspection = Inspection(result, {})
    path = _path_of(inspection.values, reference)
    pairs = []
    for ours in reference.calls:
        tensor = inspection.values.pop((_below(path, ours.address), ours.visit), None)
        if tensor is None or reference.shapes(ours.outputs) != [tuple(tensor.shape)]:
            continue
        if tensor.is_floating_point() != reference.values[ours.outputs[0]].dtype.is_floating_point:
            continue
        number = len(tape.calls)
        output = tape.keep(tensor, "op", made_by=number)
        tape.calls.append(TapeCall(number, ours.address, ours.visit, ours.source, [], [output], ours.options))
        pairs.append(Pair(ours, tape.calls[-1], True))
    tape.outputs = {name: tape.keep(it, "unseen") for name, it in named_outputs(inspection.output)}
    return tape, pairs


def _below(path: str, address: str) -> str:
    return f"{path}{'.' if path and not address.startswith('/') else ''}{address}"


def _path_of(values: dict[tuple[str, int], Any], reference: Tape) -> str:
    """A module that was offloaded as a part of a model gives the addresses that it has in that model."""
    parts = next(iter(values), ("", 0))[0].partition("/")[0].split(".")
    return max(
        (".".join(parts[:count]) for count in range(len(parts) + 1)),
        key=lambda path: sum((_below(path, it.address), it.visit) in values for it in reference.calls),
    )


def lower_precision(module: Offloaded) -> torch.dtype | None:
    """The dtype that the runtime computes in, if it is coarser than the module's."""
    dtype = getattr(torch, module.precision, None)
    own = max((unit(it.dtype) for it in module.parameters()), default=unit(torch.float32))
    return dtype if isinstance(dtype, torch.dtype) and unit(dtype) > own else None


def parts_of(
    reference: nn.Module, candidate: nn.Module, tape: Tape
) -> Iterator[tuple[TapeCall, nn.Module, Offloaded, Example]]:
    """The first call of each offloaded part of `candidate`: the original, the part and its inputs."""
    ours, theirs = dict(reference.named_modules()), dict(candidate.named_modules())
    for call in tape.calls:
        part, original = theirs.get(unquote(call.module)), ours.get(unquote(call.module))
        if isinstance(part, Offloaded) and original is not None and call.visit == 0:
            original = original.original if isinstance(original, Offloaded) else original
            yield call, original, part, _example_of(call, tape, original)


def _example_of(call: TapeCall, tape: Tape, module: nn.Module) -> Example:
    assert call.captured is not None
    args, kwargs = call.captured.bind(tape.tensors(call.inputs))
    names = inspect.signature(module.forward).parameters
    return dict(zip(names, args, strict=False)) | kwargs if kwargs else args


def spliced(
    whole: Comparison, call: TapeCall, part: Comparison, takes: Callable[[str, int], bool]
) -> Comparison:
    """`whole`, with the rows from inside the offloaded part that `call` calls."""

    def moved(row: Row) -> Row:
        address = _below(call.module, row.address)
        return attrs.evolve(row, address=address, reference_address=address, source=row.source or call.source)

    inner = [row for row in map(moved, part.rows) if takes(row.address, row.visit)]
    found = {(row.address, row.visit) for row in inner}
    is_known = part.culprit is not None
    at = next((at for at, row in enumerate(whole.rows) if row.address == call.address), None)
    rows = [row for row in whole.rows if not (is_known and row.address == call.address)]
    return attrs.evolve(
        whole,
        rows=[*rows[:at], *inner, *rows[at:]] if at is not None else [*rows, *inner],
        only_reference=[it for it in whole.only_reference if (it.address, it.visit) not in found],
        notes=[*whole.notes, *(f"In {call.module}: {note}" for note in part.notes)],
        hidden=whole.hidden or part.hidden,
    )
