"""Choose the calls of both sides that a script runs for a suspect, and make a program of each side's."""

from collections.abc import Mapping, Sequence

import attrs
import torch

from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.precision import HARMFUL
from optap_plugins.analysis.comparison.repro.programs import TapeProgram
from optap_plugins.analysis.comparison.runs.options import FLOAT_NAMED
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.repro import Gradients, Input, NotReproducibleError, Operators, Tensors

_FARTHEST = 8  # checks from the suspect, up to which a script follows its effect or its cause

UNSEEN = (
    "a value changes where no operator was seen, as in a hook, NumPy or a custom kernel, "
    "so it needs the model's code"
)


@attrs.frozen
class Sides:
    """The same piece of both models, on the candidate's activations."""

    expected: Operators
    """The reference's operators, in its own dtypes."""
    got: Operators
    recorded: tuple[str, ...] = ()


def expected_of(
    checks: Sequence[Check], tensors: Tensors, replaced: Mapping[int, Input] | None = None
) -> tuple[TapeProgram, list[str]]:
    """The reference's calls of these checks, and the results of the last in the candidate's shapes.

    `replaced` has other inputs for some of the reference's values.
    """
    last = checks[-1]
    reference, candidate = last.replay.reference, last.replay.candidate
    program = TapeProgram(reference, tensors, "expected")
    calls = _between(reference, [call for it in checks for call in it.replay.calls], last.replay.outputs)
    for number, other_input in (replaced or {}).items():
        program.take(number, other_input)
    calls = [it for it in calls if program.names.keys().isdisjoint(it.outputs)]
    made = {number for call in calls for number in call.outputs}
    read = {*last.replay.outputs, *(number for call in calls for number in call.inputs)} - made
    for given in (it for check in checks for it in check.replay.inputs.values()):
        if given.ours in read and given.theirs is not None and given.ours not in program.names:
            name = program.read(given.ours, (candidate, given.theirs))
            shape, other = reference.values[given.ours].shape, candidate.values[given.theirs].shape
            if (
                not last.is_direct
                and shape != other
                and torch.Size(shape).numel() == torch.Size(other).numel()
            ):
                program.names[given.ours] = program.apply("reshape", name, shape)
    program.add_all(calls)
    results = list(map(program.variable, last.replay.outputs))
    for at, (a, b) in enumerate(zip(last.replay.outputs, last.got, strict=False)):
        shape, other = reference.values[a].shape, candidate.values[b].shape
        if not last.is_direct and shape != other and torch.Size(shape).numel() == torch.Size(other).numel():
            results[at] = program.apply("reshape", results[at], other)
    return program, results


def forward_sides(checks: Sequence[Check], tensors: Tensors) -> Sides:
    """For checks that lead from one to the next. The results are those of the last."""
    last, candidate = checks[-1], checks[-1].replay.candidate
    ours, expected = expected_of(checks, tensors)
    theirs = TapeProgram(candidate, tensors, "got")
    if len(checks) == 1 and last.is_direct and last.theirs[0].captured is None:
        got = _add_saved(theirs, last)
    else:
        theirs.add_all(_between(candidate, [call for it in checks for call in it.theirs], last.got))
        got = list(map(theirs.variable, last.got))
        _check_seen(checks, theirs)
    recorded = tuple(tensors.add(it, "r").key for it in candidate.tensors(last.got))
    program = theirs.operators(got)
    return Sides(ours.operators(expected), program, () if program.is_random else recorded)


def _between(tape: Tape, calls: list[TapeCall], ends: list[int]) -> list[TapeCall]:
    """Those of `calls` that lead to `ends`, with the casts between them, which need have no check."""
    inner = {number for call in calls for number in call.outputs}
    return tape.ancestors(
        ends, lambda it: it not in inner and tape.values[it].root not in inner, kernels=True
    )


def _check_seen(checks: Sequence[Check], theirs: TapeProgram) -> None:
    """Raise if the candidate's side would merely load a result that code outside the operators has made."""
    candidate = theirs.tape
    read = {candidate.values[number].root for number in theirs.stored}
    starts = {link[1] for check in checks for link in check.replay.links}
    made = {candidate.values[number].root for number in theirs.names}
    is_unseen = any(candidate.values[it].origin == "unseen" for it in read - starts)
    if is_unseen and not (starts and starts <= made and any(it.theirs for it in checks)):
        raise NotReproducibleError(UNSEEN)


def _add_saved(program: TapeProgram, check: Check) -> list[str]:
    """A saved run has a call's options, so the reference's call stands in for it with those."""
    ours, theirs, pair = check.replay.calls[0], check.theirs[0], check.pair
    assert pair is not None and ours.captured is not None
    if pair.operands != list(range(len(theirs.inputs))) or ours.options.keys() != theirs.options.keys():
        return program.add(theirs)

    def option(path: str, leaf: object) -> object:
        other = theirs.options.get(path, leaf)
        if isinstance(leaf, torch.dtype):
            return FLOAT_NAMED.get(str(other), leaf)
        return leaf if other == ours.options.get(path, leaf) else other

    captured = attrs.evolve(ours.captured.map_options(option), autocast=theirs.autocast)
    # It holds no large weights.
    inputs = [
        program.read(b, None if b in program.tape.store else (check.replay.reference, a))
        for a, b in zip(ours.inputs, theirs.inputs, strict=True)
    ]
    return program.add(attrs.evolve(theirs, captured=captured), inputs)


def until_harm(case: Case, first: Check) -> list[Check] | None:
    """From `first` to the nearest check whose values are far off, as the cosines of rounded angles are."""
    paths = {link: [first] for link in first.links}
    for check in case.checks[case.checks.index(first) :]:
        before = [paths[link] for link in check.replay.links if link in paths]
        if check is first or (before and len(min(before, key=len)) < _FARTHEST):
            path = (
                [first] if check is first else [*dict.fromkeys(it for path in before for it in path), check]
            )
            if check.error is not None and check.error.rel_l2 > HARMFUL:
                return path
            paths |= dict.fromkeys(check.links, path)
    return None


def since_cause(case: Case, last: Check, causes: Sequence[Check]) -> list[Check]:
    """From those of the `causes` that are near to `last`, as from an underflow to the division by it."""
    paths: dict[tuple[int, int], list[Check]] = {}
    for check in case.checks[: case.checks.index(last) + 1]:
        before = [
            it for link in check.replay.links if len(path := paths.get(link, [])) < _FARTHEST for it in path
        ]
        path = [*dict.fromkeys(before), check]
        if check is last:
            return path
        if before or check in causes:
            paths |= dict.fromkeys(check.links, path)
    return [last]


def backward_sides(check: Check, tensors: Tensors) -> Sides:
    """The gradients of the inputs of one pair of calls, from the candidate's gradients of its results."""
    pair, reference, candidate = check.pair, check.replay.reference, check.replay.candidate
    assert pair is not None and pair.operands is not None
    ours, theirs = TapeProgram(reference, tensors, "expected"), TapeProgram(candidate, tensors, "got")
    left = [
        ours.read(it.ours, None if it.theirs is None else (candidate, it.theirs))
        for it in check.replay.inputs.values()
    ]
    right = list(map(theirs.read, pair.candidate.inputs))
    places = {
        at: place
        for at, place in enumerate(pair.operands)
        if at in pair.reference.input_gradients
        and place is not None
        and place in pair.candidate.input_gradients
    }
    incoming = pair.candidate.output_gradients
    weights = tuple(
        tensors.add(it, "g", "the gradient of a result") for it in candidate.tensors(incoming.values())
    )
    programs = []
    for program, call, inputs, wanted in (
        (ours, pair.reference, left, places),
        (theirs, pair.candidate, right, places.values()),
    ):
        results = program.add(call, inputs)
        gradients = Gradients(tuple(inputs[at] for at in wanted), weights)
        programs.append(program.operators([results[at] for at in incoming], gradients))
    recorded = candidate.tensors(pair.candidate.input_gradients[place] for place in places.values())
    return Sides(
        programs[0],
        programs[1],
        () if programs[1].is_random else tuple(tensors.add(it, "r").key for it in recorded),
    )


def gradient_sides(case: Case, checks: Sequence[Check], tensors: Tensors) -> Sides:
    """The gradients through the calls around a Function, a detach or a frozen weight.

    `checks` are its repairs: each leads from values with wrong gradients to one whose gradient is right.
    """
    reference, candidate = case.reference, case.candidate
    links = dict(link for check in checks for link in check.replay.links)
    ends = {check.replay.outputs[0]: check.got[0] for check in checks}
    links = {
        a: _laid_out_as(case, a, b) for a, b in links.items() if a not in ends and b not in ends.values()
    }
    ours, theirs = TapeProgram(reference, tensors, "expected"), TapeProgram(candidate, tensors, "got")
    calls = [
        _from_starts(reference, list(ends), set(links)),
        _from_starts(candidate, list(ends.values()), set(links.values())),
    ]
    read = [{number for call in side for number in call.inputs} for side in calls]
    links |= _same_weights(case, *read)
    wanted: list[tuple[str, str]] = []
    is_explained = any(
        it.detaches or it.untracked or it in tape.functions
        for tape, side in zip((reference, candidate), calls, strict=True)
        for it in side
    )
    for a, b in links.items():
        value, other = reference.values[a], candidate.values[b]
        if a in read[0] and b in read[1] and value.shape == other.shape:
            names = ours.read(a, None if value.is_state else (candidate, b)), theirs.read(b)
            for program, number, name in zip((ours, theirs), (a, b), names, strict=True):
                found = program.tape.values[number]
                if found.origin == "parameter" and found.name not in program.tape.trainable:
                    program.names[number] = program.apply("detach", name, comment="its requires_grad is off")
                    is_explained = True
            wanted += [names] * value.is_float
    if not (is_explained and wanted):
        raise NotReproducibleError(
            "the gradient changes where no operator was seen, as in a hook, so it needs the model's code"
        )
    ours.add_all(calls[0])
    theirs.add_all(calls[1])
    expected = [
        name
        if reference.values[a].shape == (shape := candidate.values[b].shape)
        else ours.apply("reshape", name, shape)
        for (a, b), name in zip(ends.items(), map(ours.variable, ends), strict=True)
    ]
    weights = tuple(
        tensors.add(_weight(candidate, it), "g", "the gradient of a result") for it in ends.values()
    )
    left, right = (Gradients(names, weights) for names in zip(*wanted, strict=True))
    got = list(map(theirs.variable, ends.values()))
    return Sides(ours.operators(expected, left), theirs.operators(got, right))


def _laid_out_as(case: Case, ours: int, theirs: int) -> int:
    """The candidate's value `theirs`, or if that has other axes, a later view of it that is like `ours`."""
    reference, candidate, views = case.reference, case.candidate, {theirs}
    shape = reference.values[ours].shape
    for call in candidate.calls if candidate.values[theirs].shape != shape else ():
        if not (call.computes or call.detaches) and not views.isdisjoint(call.inputs[:1]):
            views.add(view := call.outputs[0])
            if (
                candidate.values[view].shape == shape
                and reference.has_plain([ours])
                and candidate.has_plain([view])
            ):
                error = distance(candidate.store.get(view), reference.store.get(ours))
                if error is not None and error.rel_l2 < HARMFUL:
                    return view
    return theirs


def _from_starts(tape: Tape, ends: list[int], starts: set[int]) -> list[TapeCall]:
    """The calls before `ends` that depend on `starts` or on a parameter. Each Function is one call."""
    live, found = set(starts), []
    for call in tape.ancestors(ends, starts.__contains__, whole_functions=True):
        if any(it in live or tape.values[it].origin == "parameter" for it in call.inputs):
            live.update(call.outputs)
            found.append(call)
    return found


def _same_weights(case: Case, ours: set[int], theirs: set[int]) -> dict[int, int]:
    """Among these values, the parameters that stand for each other one to one."""
    left, right = (
        {tape.values[it].name: it for it in numbers if tape.values[it].origin == "parameter"}
        for tape, numbers in ((case.reference, ours), (case.candidate, theirs))
    )
    found = {left[name]: right[name] for name in sorted(filter(None, left.keys() & right.keys()))}
    for it in case.parameters:
        if len(it.ours) == len(it.theirs) == 1 and it.ours[0] in left and it.theirs[0] in right:
            found[left[it.ours[0]]] = right[it.theirs[0]]
    # A weight that is transposed or permuted has its gradient in another order.
    return {
        a: b
        for a, b in found.items()
        if case.reference.has_plain([a])
        and case.candidate.has_plain([b])
        and (error := distance(case.candidate.store.get(b), case.reference.store.get(a))) is not None
        and error.rel_l2 < HARMFUL
    }


def _weight(tape: Tape, number: int) -> torch.Tensor:
    """The gradient that a value had, or a random one if it had none."""
    if (gradient := tape.gradient_of(number)) is not None and tape.store.get(gradient).any():
        return tape.store.get(gradient)
    return torch.randn(tape.values[number].shape, generator=torch.Generator().manual_seed(0), device="cpu")
