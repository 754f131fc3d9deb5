"""Describe the culprit of a comparison by rows as a `Repro`.

The two sides have tensors of other shapes, so each runs on its own. What they must agree on is one row.
"""

from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch

from optap_plugins.analysis.comparison.repro.programs import TapeProgram
from optap_plugins.analysis.comparison.repro.suspects import WITHOUT_SCRIPT
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, coarsest
from optap_plugins.analysis.comparison.two_ways.blame import Blame, wrong_pairs
from optap_plugins.analysis.comparison.two_ways.correspondence import Correspondence
from optap_plugins.analysis.comparison.two_ways.matching import Match, Pairs
from optap_plugins.analysis.comparison.two_ways.row_case import MARGIN, RowCase
from optap_plugins.analysis.comparison.two_ways.tensor_rows import row_errors
from optap_plugins.repro import (
    Gradients,
    NotReproducibleError,
    Operators,
    Repro,
    Reproducer,
    Tensors,
    notes_on,
)

_MOST_BETWEEN = 24  # calls from the culprit to the row that shows its effect
_MOST_AFTER = 64  # calls from the last rows that agree to the results


@attrs.frozen(eq=False)
class RowPlace:
    """Where the reference and the candidate have one row that shows the fault."""

    case: RowCase
    values: Sequence[int]
    indices: Sequence[tuple[int | slice, ...]]
    noise: float
    """The relative error that rounding gives the row."""


def reproducer_of(blame: Blame, outputs: dict[str, str]) -> Reproducer:
    return Reproducer.of(lambda tensors: list(_repros(blame, outputs, tensors)))


def _repros(blame: Blame, outputs: dict[str, str], tensors: Tensors) -> Iterator[Repro]:
    if blame.cause.reason in WITHOUT_SCRIPT:
        raise NotReproducibleError(WITHOUT_SCRIPT[blame.cause.reason])
    if (row := _wrong_row(blame)) is None:
        raise NotReproducibleError("it is not known which of the reference's rows its wrong rows stand for")
    tapes = row.case.reference, row.case.candidate
    if blame.gradients is not None:
        what = "Each side gives the gradient of one row, whose values are the same on both."
        ends = [_ends(tape, names) for tape, names in zip(tapes, (outputs, outputs.values()), strict=True)]
        sides = [_gradient_of_row(tapes[it], row, it, ends[it], tensors) for it in (0, 1)]
    else:
        what = "Each side gives its result for the same row of the data."
        sides = [_row(tapes[it], row, it, _calls(blame, row, it), tensors) for it in (0, 1)]
    notes = notes_on(blame.call.address, blame.phase, blame.call.source, blame.cause.detail, what)
    expected, got = sides
    if blame.cause.reason == "bits":
        yield Repro(notes=notes, got=got, expected=expected, batch_only=True)
        return
    # The inputs of the two sides differ by the rounding of all that came before, and that is no fault.
    dtype = coarsest(tape.values[number].narrowest for tape, number in zip(tapes, row.values, strict=True))
    yield Repro(notes=notes, got=got, expected=expected, dtype=dtype, noise=row.noise, batch_only=True)


def _wrong_row(blame: Blame) -> RowPlace | None:
    """Among the first wrong rows, or among the nearest after them whose counterparts are known."""
    if (case := blame.case) is None:
        return None
    if blame.gradients is not None:
        return _worst(case, blame.gradients, blame.gradients.pairs)
    first, correspondence = blame.origin.call, Correspondence(case)
    for call in [first, *_after(case.candidate.calls, set(first.outputs))][:_MOST_BETWEEN]:
        for match in case.matches[case.group_of[call]].values() if call in case.group_of else ():
            if (pairs := wrong_pairs(correspondence, match)) is not None:
                return _worst(case, match, pairs)
    return None


def _worst(case: RowCase, match: Match, pairs: Pairs) -> RowPlace:
    """The pair of rows whose error is the furthest beyond its limit."""
    errors, limits = row_errors(match.theirs, pairs[0], match.ours, pairs[1]), match.limits[pairs[1]]
    at = int((errors[:, 0] / (limits + 1e-6 * errors[:, 2]).clamp(min=1e-30)).argmax())
    values, indices = [], []
    for rows, number in ((match.ours, pairs[1][at]), (match.theirs, pairs[0][at])):
        owner, *position = rows.position(number[None])[0].tolist()
        along = dict(zip(rows.axes, position, strict=True))
        values.append(rows.numbers[owner])
        indices.append(tuple(along.get(axis, slice(None)) for axis in range(len(rows.shapes[owner]))))
    return RowPlace(
        case, values, indices, float(limits[at] / errors[at, 1:3].max().clamp(min=1e-30)) / MARGIN
    )


def _calls(blame: Blame, row: RowPlace, side: int) -> list[TapeCall]:
    """The call that makes the row, and the few that lead to it from the culprit or its counterparts."""
    tape = (row.case.reference, row.case.candidate)[side]
    last = tape.producer(row.values[side])
    assert last is not None
    group = row.case.group_of.get(blame.call)
    firsts = {blame.call} if side else set(group.ours if group else ())
    before = tape.ancestors([row.values[side]], lambda _: False)
    first = next((it for it in reversed(before) if it in firsts), last)
    calls = _after(before, set(first.outputs))
    return [first, *calls] if len(calls) < _MOST_BETWEEN and first is not last else [last]


def _after(calls: Sequence[TapeCall], starts: set[int]) -> list[TapeCall]:
    """Those of `calls` that depend on the values `starts`."""
    found = []
    for call in calls:
        if not starts.isdisjoint(call.inputs):
            starts = starts | set(call.outputs)
            found.append(call)
    return found


def _row(tape: Tape, row: RowPlace, side: int, calls: list[TapeCall], tensors: Tensors) -> Operators:
    program = TapeProgram(tape, tensors, ("expected", "got")[side])
    program.add_all(calls)
    return program.operators(
        [program.apply("__getitem__", program.variable(row.values[side]), row.indices[side])]
    )


def _ends(tape: Tape, names: Iterable[str]) -> list[int]:
    """The values that were differentiated: those with a gradient that no call with a gradient reads."""
    calls = [it for it in tape.calls if it.output_gradients]
    read = {number for call in calls for number in call.inputs}
    found = [
        call.outputs[at] for call in calls for at in call.output_gradients if call.outputs[at] not in read
    ]
    return found or [tape.tapped.outputs[it] for it in names]


def _gradient_of_row(tape: Tape, row: RowPlace, side: int, ends: list[int], tensors: Tensors) -> Operators:
    """How much the row counts in the results: its gradient, through all the calls that follow."""
    start = row.values[side]
    calls = _after(tape.ancestors(ends, start.__eq__), {start})
    if len(calls) > _MOST_AFTER:
        raise NotReproducibleError(f"more than {_MOST_AFTER} operators lie between it and the loss")
    program = TapeProgram(tape, tensors, ("expected", "got")[side])
    name = program.read(start)
    program.add_all(calls)
    reached = [it for it in ends if it in program.names and tape.values[it].is_float]
    weights = tuple(tensors.add(_weight(tape, it), "g", "the gradient of a result") for it in reached)
    gradients = Gradients((name,), weights, row.indices[side])
    return program.operators(map(program.variable, reached), gradients)


def _weight(tape: Tape, number: int) -> torch.Tensor:
    if (gradient := tape.gradient_of(number)) is not None:
        return tape.store.get(gradient)
    return torch.randn(tape.values[number].shape, generator=torch.Generator().manual_seed(0), device="cpu")
