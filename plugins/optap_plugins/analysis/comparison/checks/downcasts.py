"""Find casts to a dtype that is coarser than any that the two models are meant to run in."""

import attrs
import torch

from optap_plugins.analysis.comparison.checks.causes import MORE_PRECISION, Cause
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.judging import floor_of
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, coarsest, unit
from optap_plugins.capture.tensors import dtype_name


def declared_dtype(tape: Tape) -> torch.dtype:
    """The coarsest dtype of a model's parameters, its example and its autocast, or else of its buffers."""
    chosen = [tape.values[number].narrowest for number in (*tape.state(), *tape.example)]
    buffers = [tape.values[number].origin == "buffer" for number in (*tape.state(), *tape.example)]
    dtypes = [dtype for dtype, is_buffer in zip(chosen, buffers, strict=True) if not is_buffer]
    dtypes += [call.autocast for call in tape.calls if call.autocast]
    if tape.dtype is not None and not any(tape.values[it].origin == "parameter" for it in tape.state()):
        dtypes.append(tape.dtype)
    return coarsest(dtypes, coarsest(chosen))


def stray_downcasts(checks: list[Check], declared: torch.dtype) -> list[Suspect]:
    """A suspect for each call that leaves the `declared` precision, where the reference does not."""
    if not checks or not (candidate := checks[0].replay.candidate).knows_inputs:
        return []
    reference = checks[0].replay.reference
    origins: dict[
        int, TapeCall
    ] = {}  # for each value that has been through a coarser dtype, where that began
    for call in candidate.calls:
        inherited = next((origins[number] for number in call.inputs if number in origins), None)
        for number in call.outputs:
            if unit(candidate.values[number].narrowest) > unit(declared):
                origins[number] = inherited or call
    found: dict[TapeCall, Suspect] = {}
    for check in checks if origins else ():
        replay, judgement = check.replay, check.judgement
        numbers = [number for call in check.theirs for number in (*call.outputs, *call.inputs)]
        stray = next((it for it in numbers if it in origins), None)
        if stray is None or not judgement.passed or judgement.own is None:
            continue
        dtype = candidate.values[stray].narrowest
        ours = (number for call in replay.calls for number in (*call.inputs, *call.outputs))
        is_shared = any(
            unit(reference.values[it].narrowest) >= unit(dtype) for it in (*ours, *replay.outputs)
        )
        if is_shared or not (judgement.own.rel_l2 > floor_of(declared) or judgement.own.mismatches):
            continue
        detail = f"It rounds to {dtype_name(dtype)}, in a model that is otherwise in {dtype_name(declared)}."
        cause = Cause("precision", detail, MORE_PRECISION)
        judgement = attrs.evolve(judgement, explained=floor_of(declared))
        call = origins[stray]
        found.setdefault(call, Suspect(call, cause, [], judgement)).checks.append(check)
    return list(found.values())
