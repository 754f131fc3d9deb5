"""How much an error in each value moves the error of the results, to first order.

If E is the error of the results and J their Jacobian by a value, an own error d in that value adds
<E, J d> to |E|^2. One backward pass of E gives that for all values. For gradients it is a forward pass.
"""

import math
from collections.abc import Callable, Mapping

import torch

from optap_plugins.analysis.comparison.checks.replay_builder import own_replay
from optap_plugins.analysis.comparison.distance import agreed, sums_of
from optap_plugins.analysis.comparison.experiments.scores import Parameters
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.capture import TensorStore

_STEP = 1e-3  # of a finite difference, relative to the inputs

Lookup = Callable[[int], torch.Tensor | None]


def _work(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor
    )


def _error(got: torch.Tensor, expected: torch.Tensor, squares: float) -> torch.Tensor:
    expected = _work(expected)
    error = got.to(expected, copy=True).sub_(expected)
    if not float(error.abs().max()) < 9900:
        error = error.masked_fill_(agreed(got.to(expected), expected), 0).nan_to_num_(0, 0, 0)
    return error.div_(squares)


def sensitivities(reference: Tape, candidate: Tape, outputs: Mapping[str, str], store: TensorStore) -> Lookup:
    """For each of the reference's values, the gradient of half the results' squared relative error."""
    pending: dict[int, torch.Tensor] = {}

    def add(number: int, gradient: torch.Tensor) -> None:
        pending[number] = pending[number] + gradient if number in pending else gradient

    for ours, theirs in outputs.items():
        a, b = reference.tapped.outputs[ours], candidate.tapped.outputs[theirs]
        value = reference.values[a]
        if (
            value.dtype.is_floating_point
            and value.shape == candidate.values[b].shape
            and candidate.has_plain([b])
        ):
            got, expected = candidate.store.get(b), reference.store.get(a)
            if (sums := sums_of(got, expected)).errors and sums.expected:
                add(a, _error(got, expected, sums.expected))
    cast = {reference.values[call.outputs[0]].root for call in reference.calls if call.is_cast}
    for call in reversed(reference.calls) if pending else ():
        gradients = {at: pending.pop(number) for at, number in enumerate(call.outputs) if number in pending}
        for at, gradient in gradients.items():
            store.put(call.outputs[at], gradient)
        for place, gradient in (
            input_gradients(reference, call, gradients, cast) if gradients else {}
        ).items():
            add(call.inputs[place], gradient)
    for number, gradient in pending.items():
        store.put(number, gradient)

    def lookup(number: int) -> torch.Tensor | None:
        # A cast that had nothing to do has returned its input, which is what later calls have read.
        found = (it for it in (number, reference.values[number].root) if it in store)
        return next(map(store.get, found), None)

    return lookup


def input_gradients(
    tape: Tape, call: TapeCall, gradients: dict[int, torch.Tensor], cast: set[int]
) -> dict[int, torch.Tensor]:
    """By place, the gradients of the call's inputs.

    A weight's rounding is part of the own error of the call that reads it, so only a `cast` one needs any.
    """
    values = [tape.values[number] for number in call.inputs]
    places = [
        at
        for at, it in enumerate(values)
        if it.dtype.is_floating_point and (it.root in cast or not it.is_state)
    ]
    if not places or not tape.has_plain(call.inputs):
        return {}
    if call.is_cast:
        return {0: gradients[0].to(values[0].device)} if 0 in places else {}
    if call.op == "linear" and places == [0] and len(values[1].shape) == 2:  # most of the work, so no forward
        return {0: gradients[0] @ tape.store.get(call.inputs[1]).to(gradients[0])}
    replay = own_replay(tape, call)
    inputs = {
        it.ours: _work(tape.store.get(it.ours)).detach().to(tape.values[it.ours].device)
        for it in replay.inputs.values()
    }
    leaves = {call.inputs[at]: at for at in places}
    try:
        with torch.enable_grad():
            tensors = [inputs[number].requires_grad_() for number in leaves]
            results = replay.run("exact", substitute=lambda it: inputs[it.ours])
            roots = [
                (results[at], it.to(results[at])) for at, it in gradients.items() if results[at].requires_grad
            ]
            found = torch.autograd.grad(
                [it for it, _ in roots], tensors, [it for _, it in roots], allow_unused=True
            )
    except Exception:  # it has no derivative, so the errors that only it carries on get no share
        return {}
    return {
        at: it.nan_to_num(0, 0, 0) for at, it in zip(leaves.values(), found, strict=True) if it is not None
    }


def tangents(reference: Tape, candidate: Tape, parameters: list[Parameters], store: TensorStore) -> Lookup:
    """For each value, how it changes as the parameters move along the error of their gradients."""
    names = {
        it.ours[0]: (reference.tapped.gradients[it.ours[0]], candidate.tapped.gradients[it.theirs[0]])
        for it in parameters
        if not it.is_rearranged
        and it.ours[0] in reference.tapped.gradients
        and it.theirs[0] in candidate.tapped.gradients
    }
    names = {
        name: (a, b)
        for name, (a, b) in names.items()
        if reference.has_plain([a])
        and candidate.has_plain([b])
        and reference.values[a].dtype.is_floating_point
        if reference.values[a].shape == candidate.values[b].shape and 0 not in reference.values[a].shape
    }
    sums = [sums_of(candidate.store.get(b), reference.store.get(a)) for a, b in names.values()]
    squares = sum(it.expected for it in sums)
    if not squares or not any(it.errors for it in sums):
        return lambda _: None

    def tangent(number: int) -> torch.Tensor | None:
        if f"tangent {number}" in store:
            return store.get(f"tangent {number}")
        if (found := names.get(reference.values[number].name or "")) is None:
            return None
        return _error(candidate.store.get(found[1]), reference.store.get(found[0]), squares)

    for call in reference.calls:
        if reference.has_plain(call.inputs):
            for number, result in zip(call.outputs, _forward(reference, call, tangent), strict=False):
                if result.is_floating_point():
                    store.put(f"tangent {number}", result)
    return tangent


def _forward(tape: Tape, call: TapeCall, tangent: Lookup) -> list[torch.Tensor]:
    """The tangents of the call's results, by a finite difference, which every operator allows."""
    moved = {number: it for number in call.inputs if (it := tangent(number)) is not None and it.numel()}
    if call.is_cast:
        return [moved[call.inputs[0]]] if call.inputs[0] in moved else []
    if not moved:
        return []
    replay = own_replay(tape, call)
    try:
        if not call.computes:
            return replay.run("exact", substitute=lambda it: moved.get(it.ours))
        sizes = [
            math.sqrt(sums_of(x := tape.store.get(n), x).expected) / (float(it.norm()) or 1e-30)
            for n, it in moved.items()
        ]
        step = _STEP * min(filter(None, sizes), default=1.0)
        moved = {n: torch.add(tape.store.get(n).to(it), it, alpha=step) for n, it in moved.items()}
        after = replay.run("exact", substitute=lambda it: moved.get(it.ours))
        is_wide = all(tape.values[number].dtype == replay.wide for number in call.outputs)
        before = tape.tensors(call.outputs) if is_wide else replay.run("exact")
        return [
            (a - b.to(a.device)).div_(step).nan_to_num_(0, 0, 0) if a.is_floating_point() else a
            for a, b in zip(after, before, strict=True)
        ]
    except Exception:  # it cannot be run again, so the errors that only it carries on get no share
        return []
