"""From two tapes to a `Comparison`."""

import math
from collections.abc import Callable
from typing import Literal

import torch

from optap_plugins.analysis.comparison.alignment import Pair
from optap_plugins.analysis.comparison.backward import check_backward
from optap_plugins.analysis.comparison.causes import ADVICE
from optap_plugins.analysis.comparison.distance import distance, largest_error
from optap_plugins.analysis.comparison.forward import Finding, ForwardChecker
from optap_plugins.analysis.comparison.judging import floor_of
from optap_plugins.analysis.comparison.overflows import blame_nonfinite, excuse_harmless
from optap_plugins.analysis.comparison.result import Comparison, Row, Unpaired
from optap_plugins.analysis.comparison.tape import Tape
from optap_plugins.capture.tensors import dtype_name, is_plain


def conclude(
    checker: ForwardChecker,
    pairs: list[Pair],
    untapped: dict[str, torch.Tensor] | None,
    names: tuple[str, str],
    tick: Callable[[], None],
) -> Comparison:
    reference, candidate = checker.reference, checker.candidate
    notes: list[str] = []
    outputs = _paired_outputs(reference, candidate, notes)
    checker.run(pairs, [(reference.outputs[a], candidate.outputs[b]) for a, b in outputs.items()], tick)
    errors = {a: checker.error_of([candidate.outputs[b]], [reference.outputs[a]]) for a, b in outputs.items()}
    forward = _in_order(checker)
    if harmless := excuse_harmless(checker, forward):
        more = f" and {len(harmless) - 1:,} more overflow" if len(harmless) > 1 else " overflows"
        notes.append(f"{harmless[0].address}{more}, without harm to the results of this example.")
    blame_nonfinite(forward, errors.values())
    rows = [_row(checker, finding, "forward") for finding in forward]
    if reference.has_gradients:
        rows += [_row(checker, finding, "backward") for finding in check_backward(checker, tick)]

    hidden = False
    if untapped is not None and all(b in untapped and is_plain(untapped[b]) for b in outputs.values()):
        seen = largest_error(errors.values())
        errors = {
            a: distance(untapped[b], reference.store.get(reference.outputs[a])) for a, b in outputs.items()
        }
        real = largest_error(errors.values())
        dtypes = [it.dtype for it in untapped.values()] + [
            reference.values[n].dtype for n in reference.outputs.values()
        ]
        floor = max([checker.tolerance, *(4 * floor_of(dtype) for dtype in dtypes)])
        hidden = real > 10 * max(seen, floor)
        if hidden or seen > 10 * max(real, floor):
            notes.append(
                f"The error of the results is {real:.1e} in an ordinary run, and {seen:.1e} when the "
                "operators are exposed. That turns off fusion, compilation and fast paths, so the rows "
                f"describe another computation{': look for the fault in those' if hidden else ''}."
            )
    notes += _notes(checker, rows)
    ours, theirs = {pair.reference for pair in checker.matched}, {pair.candidate for pair in checker.matched}
    only = [
        [
            Unpaired(call.address, call.visit, call.source)
            for call in tape.calls
            if call not in paired and checker.selector.matches(call.address, call.visit)
        ]
        for tape, paired in ((reference, ours), (candidate, theirs))
    ]
    return Comparison(
        reference=names[0],
        candidate=names[1],
        rows=rows,
        outputs=errors,
        only_reference=only[0],
        only_candidate=only[1],
        notes=notes,
        hidden=hidden or (checker.unexplained is not None and not any(row.reason for row in rows)),
    )


def _paired_outputs(reference: Tape, candidate: Tape, notes: list[str]) -> dict[str, str]:
    """By name; or in order, as for a tuple against a mapping."""
    shared = {name: name for name in reference.outputs if name in candidate.outputs}
    if not shared and len(reference.outputs) == len(candidate.outputs):
        shared = dict(zip(reference.outputs, candidate.outputs, strict=True))
    elif alone := sorted(reference.outputs.keys() ^ candidate.outputs.keys()):
        notes.append(f"Only one side returns {', '.join(alone[:5])}{', ...' if len(alone) > 5 else '.'}")
    if not reference.outputs:
        notes.append("The model returns no tensor, nor a tuple, mapping or dataclass of them.")
    return {a: b for a, b in shared.items() if reference.store.has_plain(reference.outputs[a])}


def _in_order(checker: ForwardChecker) -> list[Finding]:
    """In the candidate's order. A call that it lacks comes after the last pair before that."""

    def place(finding: Finding) -> float:
        if finding.candidate is not None:
            return finding.candidate.number
        number = finding.reference.number if finding.reference else 0
        return (
            max((it.candidate.number for it in checker.matched if it.reference.number < number), default=-1)
            + 0.5
        )

    return sorted(checker.findings, key=place)


def _row(checker: ForwardChecker, finding: Finding, phase: Literal["forward", "backward"]) -> Row:
    call = finding.candidate or finding.reference
    assert call is not None
    value = (checker.candidate if finding.candidate else checker.reference).values[call.outputs[0]]
    verdict, cause = finding.verdict, finding.cause
    return Row(
        address=call.address,
        visit=call.visit,
        phase=phase,
        reference_address=None if finding.reference is None else finding.reference.address,
        source=call.source,
        dtype=dtype_name(value.dtype),
        shape=value.shape,
        error=finding.error,
        own=verdict.own,
        explained=verdict.explained,
        status="suspect" if cause else "unchecked" if verdict.unchecked else "ok",
        reason=cause.reason if cause else None,
        detail=cause.detail if cause else verdict.unchecked or finding.remark,
        advice=ADVICE[cause.reason] if cause else None,
    )


def _notes(checker: ForwardChecker, rows: list[Row]) -> list[str]:
    notes = []
    if checker.precision is not None:
        notes.append(
            f"The runtime computes in {dtype_name(checker.precision)}, a lower precision than the module's."
        )
    if not checker.matched:
        notes.append(
            "No operator has a counterpart, so only the results were checked. Do the module names agree?"
        )
    if checker.unexplained is not None:
        notes.append(checker.unexplained)
    if unchecked := [row for row in rows if row.status == "unchecked"]:
        notes.append(
            f"Not checked: {len(unchecked):,} of {len(rows):,} rows. The first is {unchecked[0].address}: "
            f"{unchecked[0].detail}."
        )
    costly = [row for row in rows if row.status == "ok" and row.phase == "forward" and "float" in row.dtype]
    for row in costly:
        if row.own is not None and max(0.1, checker.tolerance) < row.own.rel_l2 < math.inf:
            notes.append(
                f"Rounding to {row.dtype} alone changes the result of {row.address} by {row.own.rel_l2:.0%}. "
                "If the error of the results matters, keep that operator in a wider dtype."
            )
            break
    if checker.first_flip is not None:
        notes.append(
            f"{checker.first_flip.address} is the first whose indices or booleans flip with its inputs. "
            "Accumulated errors after it can be large."
        )
    for finding in checker.findings:
        call, error = finding.candidate, finding.error
        if call and call.seed is not None and error and error.rel_l2 > 0.2 and not finding.cause:
            notes.append(
                f"{call.address} seems to draw other numbers from the same seed, as for another device, "
                "dtype or layout. Accumulated errors after it mean little; own errors still hold."
            )
            break
    return notes
