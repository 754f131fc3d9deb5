"""Which elements of a run reach its results. Padding does not, and need have no counterpart."""

from collections.abc import Iterator

import torch

from optap_plugins.analysis.comparison.experiments.shares import Lookup, input_gradients
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.capture import TensorStore


def relevance(tape: Tape, results: list[int], store: TensorStore) -> Lookup:
    """For each value, the gradient of a random projection of the results, which both sides share.

    It replays the tape, so neither ``no_grad`` nor a ``detach`` in the run hides a dependence.
    """
    activations = tape.activations()
    pending: dict[int, torch.Tensor] = {}

    def add(number: int, gradient: torch.Tensor) -> None:
        pending[number] = pending[number] + gradient if number in pending else gradient

    for number in _starts(tape, results, activations):
        add(number, _random(tape, number))
    indices = set(results)  # the integers and booleans that the results depend on
    for call in reversed(tape.calls):
        gradients = {at: pending.pop(number) for at, number in enumerate(call.outputs) if number in pending}
        for at, gradient in gradients.items():
            store.put(call.outputs[at], gradient)
        if call.op.endswith("_like") or call.op.startswith("new_"):  # only the input's shape counts
            continue
        if gradients or not indices.isdisjoint(call.outputs):
            indices.update(number for number in call.inputs if not tape.values[number].is_float)
            if not gradients and is_choice(tape, call, activations):
                for number in filter(lambda it: tape.values[it].is_float, call.inputs):
                    add(number, _random(tape, number))
        if not gradients:
            continue
        found = input_gradients(tape, call, gradients, set())
        for place, number in enumerate(call.inputs):
            value = tape.values[number]
            if place in found:
                add(number, found[place])
            elif value.is_float and not tape.root(number).is_state and (not found or value.dtype.is_complex):
                add(number, _assumed(tape, number, next(iter(gradients.values()))))

    def lookup(number: int) -> torch.Tensor | None:
        # A call that had nothing to do has returned its input, which is what later calls have read.
        found = (it for it in (number, tape.values[number].root) if it in store)
        return next(map(store.get, found), None)

    return lookup


def is_choice(tape: Tape, call: TapeCall, activations: set[int]) -> bool:
    """Whether it makes indices or booleans from activations, as ``topk`` and ``argmax`` do."""
    has_floats = any(tape.values[it].is_float and it in activations for it in call.inputs)
    return call.computes and has_floats and not all(tape.values[it].is_float for it in call.outputs)


def _starts(tape: Tape, results: list[int], activations: set[int]) -> Iterator[int]:
    """The floats among the results."""
    if any(tape.producer(number) is None for number in results):
        # A result has come through Python numbers, so it may be made from any value that nothing reads.
        read = {tape.values[number].root for call in tape.calls for number in call.inputs}
        results = results + [
            number
            for call in tape.calls
            if all(tape.values[it].root not in read for it in call.outputs)
            for number in call.outputs
            if number in activations
        ]
    return (number for number in dict.fromkeys(results) if tape.values[number].is_float)


def _random(tape: Tape, number: int) -> torch.Tensor:
    value = tape.values[number]
    dtype = torch.promote_types(value.dtype, torch.float32)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(value.shape, generator=generator, device="cpu").to(value.device, dtype)


def _assumed(tape: Tape, number: int, gradient: torch.Tensor) -> torch.Tensor:
    """For a call without a derivative: an input matters wherever the result does, along their first axes."""
    assumed, shared = _random(tape, number), 0
    while shared < min(assumed.dim(), gradient.dim()) - 1 and assumed.shape[shared] == gradient.shape[shared]:
        shared += 1
    if not gradient.numel():
        return assumed
    matters = (gradient != 0).reshape(*gradient.shape[:shared], -1).any(-1).to(assumed.device)
    return assumed * matters.reshape(matters.shape + (1,) * (assumed.dim() - shared))
