"""Open the offloaded parts of a candidate, each of which the whole comparison sees as one operator."""

import inspect
from collections.abc import Callable, Iterator
from urllib.parse import unquote

import attrs
from torch import nn

from optap.runtime import Offloaded
from optap_plugins.analysis.comparison.result import Comparison, Row
from optap_plugins.analysis.comparison.runs.offloaded import below
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.examples import Example


def offloaded_parts(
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
        address = below(call.module, row.address)
        return attrs.evolve(row, address=address, reference_address=address, source=row.source or call.source)

    inner = [row for row in map(moved, part.rows) if takes(row.address, row.visit)]
    found = {(row.address, row.visit) for row in inner}
    is_known = part.culprit is not None
    at = next((at for at, row in enumerate(whole.rows) if row.address == call.address), None)
    rows = [row for row in whole.rows if not (is_known and row.address == call.address)]
    rows = [*rows[:at], *inner, *rows[at:]] if at is not None else [*rows, *inner]
    culprit = next(iter(whole.suspects), None)
    is_replaced = is_known and (culprit is None or culprit.address == call.address)
    if is_replaced:
        culprit = moved(part.suspects[0])
    return attrs.evolve(
        whole,
        rows=rows,
        culprit_row=rows.index(culprit) if culprit in rows else None,
        # The repair was of the whole part, and not of the call inside it.
        confirmed=None if is_replaced else whole.confirmed,
        repair=None if is_replaced else whole.repair,
        reproducer=(part if is_replaced else whole)._reproducer,
        shares=_spliced_shares(whole, call, part),
        only_reference=[it for it in whole.only_reference if (it.address, it.visit) not in found],
        notes=[*whole.notes, *(f"In {call.module}: {note}" for note in part.notes)],
        hidden=whole.hidden or part.hidden,
    )


def _spliced_shares(whole: Comparison, call: TapeCall, part: Comparison) -> list[tuple[str, float]]:
    """The part's share of the whole, divided as the error of its own results is."""
    shares = dict(whole.shares)
    if part.shares and (total := shares.pop(call.address, 0.0)):
        shares |= {below(call.module, address): total * share for address, share in part.shares}
    return sorted(shares.items(), key=lambda it: -it[1])
