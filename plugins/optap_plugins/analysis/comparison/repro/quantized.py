"""Show the fault of a quantized layer. Its format's own error is no fault, so it is the noise here."""

import contextlib
from collections.abc import Callable

import attrs
import torch

from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.quantized_calls import QuantizedCall
from optap_plugins.analysis.comparison.repro import regions
from optap_plugins.repro import NotReproducibleError, Operators, Repro, Tensors
from optap_plugins.repro.trials import error_between


def quantized_repro(check: Check, notes: tuple[str, ...], tensors: Tensors) -> Repro:
    replay = check.replay
    fresh = {key: attrs.evolve(it, is_trusted=False) for key, it in replay.quantized.items()}
    noise = error_between(attrs.evolve(replay, quantized=fresh).run("control"), replay.run("exact"))
    ours, results = regions.expected_of([check], tensors)
    got = None
    with contextlib.suppress(NotReproducibleError):  # its weight or its kernel may be a library's
        got = regions.forward_sides([check], tensors).got
    if got is None:
        if any(it.layer.weight.decode is None for it in replay.formats):
            raise NotReproducibleError("the numbers that its quantized weight stands for are not at hand")
        got = _with_weights(check, tensors, QuantizedCall.decoded, "decoded from the candidate's")
        got = got.in_dtype(replay.dtype)
    return Repro(
        notes=(*notes, "The tolerance allows for the error that the format itself has."),
        got=got,
        expected=ours.operators(results).in_dtype(torch.float64),
        control=_with_weights(check, tensors, _quantized_afresh, "").in_dtype(replay.dtype),
        dtype=replay.dtype,
        noise=noise,
        recorded=tuple(tensors.add(it, "r").key for it in replay.candidate.tensors(check.got)),
    )


def _quantized_afresh(call: QuantizedCall, weight: torch.Tensor) -> torch.Tensor:
    return call.format.quantize(call.as_matrix(call.scaled(weight)), 0, call.peak)


def _with_weights(
    check: Check, tensors: Tensors, make: Callable[[QuantizedCall, torch.Tensor], torch.Tensor], comment: str
) -> Operators:
    """The reference's operators, with what `make` gives for each weight that the candidate has quantized."""
    weights = {}
    for call in check.replay.formats:
        right = check.replay.reference.store.get(number := call.call.inputs[call.place])
        weight, scale = make(call, right).reshape(right.shape), call.layer.weight.input_scale
        weight = weight if scale is None else weight * scale.to(weight)
        weights[number] = tensors.add(weight.to(right.dtype), "w", comment)
    program, results = regions.expected_of([check], tensors, weights)
    return program.operators(results)
