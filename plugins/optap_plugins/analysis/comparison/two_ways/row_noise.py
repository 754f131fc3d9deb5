"""The rounding noise of the results, and of each row on the way to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from optap.tracing import Call, Run, tensors_in
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.checks.downcasts import declared_dtype
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.distance import NONE
from optap_plugins.analysis.comparison.experiments.choices import Choice, imposing
from optap_plugins.analysis.comparison.experiments.noise import Noise, Rounding
from optap_plugins.analysis.comparison.experiments.scores import Scorer
from optap_plugins.analysis.comparison.experiments.shares import Lookup
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, coarsest, key_of, unit
from optap_plugins.analysis.comparison.two_ways.groups import Group
from optap_plugins.analysis.comparison.two_ways.relevance import is_choice
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import is_plain


def sample_noise(
    ours: Side, candidate: Tape, groups: list[Group], scorer: Scorer, settings: Settings, store: TensorStore
) -> tuple[Noise, Lookup]:
    """A `Noise` that has taken one sample, and the reference's values in that sample."""
    assert ours.runner is not None
    reference = ours.tape
    calls, activations = {call.key: call for call in reference.calls}, reference.activations()

    def keep(call: Call, run: Run) -> Any:
        result = run(in_place=True)
        if (taped := calls.pop(key_of(call), None)) is not None and not taped.is_cast:
            for number, tensor in zip(taped.outputs, tensors_in(result), strict=False):
                value = reference.values[number]
                if value.is_float and is_plain(tensor) and tensor.shape == value.shape:
                    store.put(number, tensor)
        return result

    # A top-k that flips would make the noise so large that it hides faults.
    choices = [
        Choice(Pair(call, call, None), reference, "discrete", False, NONE)
        for call in reference.calls
        if is_choice(reference, call, activations) and reference.has_plain(call.outputs)
    ]
    announce: Callable[[], None] = partial(settings.bars.stage, "Measuring the rounding noise", None)
    noise = Noise(
        ours.runner,
        scorer,
        [],
        coarsest(map(declared_dtype, (reference, candidate))),
        [keep, *imposing(choices, on_reference=True)],
        settings.memory_mb,
        announce,
        _roundings(reference, candidate, groups),
    )
    noise.sample()

    def noisy(number: int) -> Any:
        return (store if number in store else reference.store).get(number)

    return noise, noisy


def _roundings(reference: Tape, candidate: Tape, groups: list[Group]) -> dict[CallKey, Rounding]:
    """Each call rounds as coarsely as its counterparts do, unless that is coarser than the models' dtypes."""
    own = declared_dtype(reference)
    declared = coarsest((own, declared_dtype(candidate)))
    others = {call: group.theirs[0] for group in groups for call in group.ours}
    activations, found = reference.activations(), {}
    for call in reference.calls:
        values = [reference.values[number] for number in call.outputs]
        if not (call.computes and any(it.is_float for it in values)):
            continue
        varies, inputs = call.outputs[0] in activations, {}
        dtypes = [it.dtype for it in values]
        if (other := others.get(call)) is None:
            dtypes += [declared] if varies and declared != own else []
        else:
            theirs = coarsest(candidate.values[number].dtype for number in other.outputs)
            dtypes.append(min(theirs, declared, key=unit))
            for place, (a, b) in enumerate(zip(call.inputs, other.inputs, strict=False)):
                narrowest = theirs if theirs == other.autocast else candidate.values[b].narrowest
                dtype = min(narrowest, declared, key=unit)
                if unit(dtype) > unit(reference.values[a].dtype) > 0 and not (call.in_place and place == 0):
                    inputs[place] = dtype
        found[call.key] = Rounding(inputs, coarsest(dtypes), varies)
    return found
