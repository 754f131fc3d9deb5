"""From a `RowVerdict` to a `Comparison`: the rows, the shares and the notes."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator

import attrs

from optap_plugins.analysis.comparison.assemble import Phase, and_more, notes_on_results
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.checks.forward import error_between
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.rows import Repair, Row, Unpaired
from optap_plugins.analysis.comparison.runs.tape import CallKey, Tape, TapeCall
from optap_plugins.analysis.comparison.two_ways.matching import NARROW, CallMatch
from optap_plugins.analysis.comparison.two_ways.origins import forward_origins, makers_of
from optap_plugins.analysis.comparison.two_ways.outside import OUTSIDE
from optap_plugins.analysis.comparison.two_ways.row_case import UNUSED
from optap_plugins.analysis.comparison.two_ways.row_repro import reproducer_of
from optap_plugins.analysis.comparison.two_ways.row_verdict import RowVerdict
from optap_plugins.capture.tensors import dtype_name


def compare_rows(stack: contextlib.ExitStack, ours: Side, theirs: Side, settings: Settings) -> Comparison:
    """The whole comparison of two sides that `splits_otherwise` has chosen."""
    verdict = RowVerdict(stack, ours, theirs, settings)
    verdict.conclude()
    reference, candidate = ours.tape, theirs.tape
    shares = _shares(verdict)
    rows = _rows(verdict, shares)
    by_address: dict[str, float] = defaultdict(float)
    for (key, _), share in shares.items():
        by_address[key[0]] += share
    repair, attempt = None, verdict.attempt if verdict.suspects else None
    if attempt is not None:
        item = max(attempt.items, key=verdict.errors.__getitem__)
        of = item.name if item.kind == "result" else f"the gradient of {item.name}"
        # Where a repair is made at the readers of the culprit, those are no further suspects.
        groups = {it.group for it in verdict.repaired}
        is_direct = any(it.theirs[0].address == verdict.suspects[0].call.address for it in groups)
        others = len(groups) - 1 if is_direct else len(verdict.suspects) - 1
        repair = Repair(
            of=of, before=attempt.before, after=attempt.after, others=others, alike=len(verdict.suspects) == 1
        )
    left, right = (tape.untapped or tape.tapped for tape in (reference, candidate))
    culprit = next(iter(verdict.suspects), None)
    return Comparison(
        reference=ours.label,
        candidate=theirs.label,
        rows=list(rows.values()),
        outputs={
            a: error_between(reference, [left.outputs[a]], candidate, [right.outputs[b]])
            if a in left.outputs and b in right.outputs
            else None
            for a, b in verdict.runs.outputs.items()
        },
        only_reference=_unpaired(verdict, reference),
        only_candidate=_unpaired(verdict, verdict.case.candidate),
        notes=list(dict.fromkeys(_notes(verdict, list(rows.values())))),
        hidden=verdict.hidden,
        unknown=verdict.unknown,
        passed_over=bool(verdict.accepted),
        gradients={
            item.name: error for item, error in verdict.real_errors.items() if item.kind == "gradient"
        },
        shares=sorted(by_address.items(), key=lambda it: -it[1]),
        confirmed=None if attempt is None else attempt.removes,
        repair=repair,
        culprit_row=None if culprit is None else list(rows).index((culprit.call.key, culprit.phase)),
        reproducer=None if culprit is None else reproducer_of(culprit, verdict.runs.outputs),
    )


def _unpaired(verdict: RowVerdict, tape: Tape) -> list[Unpaired]:
    return [
        Unpaired(call.address, call.visit, call.source)
        for call in tape.calls
        if not (call in verdict.case.group_of or call.is_cast or call.module == OUTSIDE)
        and verdict.settings.selects(call)
    ]


def _shares(verdict: RowVerdict) -> dict[tuple[CallKey, Phase], float]:
    """By how much each call adds to the error of its inputs; but a culprit has what its repair removes."""
    case, attempt = verdict.case, verdict.attempt
    if not any(verdict.errors.values()):
        return {}
    errors: dict[TapeCall, float] = {}
    effects: dict[tuple[CallKey, Phase], float] = {}
    for call in case.candidate.calls:
        errors[call] = before = max((errors[it] for it in makers_of(case.candidate, call)), default=0.0)
        if (match := case.calls.get(call)) is not None and match.error is not None:
            errors[call] = match.error.rel_l2**2
            group = case.group_of[call]
            effect = (errors[call] - before) * case.weights[group] / len(group.theirs)
            if match.state != "differs" and call.computes and 0 < effect < math.inf:
                effects[call.key, "forward"] = effect
    blamed = {(it.call.key, it.phase): 1.0 for it in verdict.suspects}
    measured = float(bool(blamed))
    if blamed and attempt is not None and attempt.removes:
        measured = 1 - (attempt.after / attempt.before) ** 2
    elif blamed or verdict.hidden or verdict.accepted:
        return {}  # nothing has measured how much of the error is whose
    effects = {key: it for key, it in effects.items() if key not in blamed}
    shares: dict[tuple[CallKey, Phase], float] = {}
    for parts, total in ((blamed, measured), (effects, 1 - measured)):
        whole = sum(parts.values())
        shares |= {key: total * part / whole for key, part in parts.items() if total}
    return shares


def _rows(
    verdict: RowVerdict, shares: dict[tuple[CallKey, Phase], float]
) -> dict[tuple[CallKey, Phase], Row]:
    """Forward in the candidate's order, then backward in reverse."""
    case, tape = verdict.case, verdict.case.candidate
    calls = {call.key: call for call in (*tape.calls, *tape.uninitialised)}
    rows: dict[tuple[CallKey, Phase], Row] = {}

    def add(call: TapeCall, phase: Phase, match: CallMatch | None) -> None:
        value, group = tape.values[call.outputs[0]], case.group_of.get(call)
        unchecked = case.unchecked.get(group) if group and match is None else None
        if match is not None and match.error is None:
            unchecked = "none of its rows that reach the results has a counterpart" if match.extra else UNUSED
        elif match is not None and match.state == "differs":
            unchecked = "its rows differ, as those of an earlier operator do or without harm"
        elif (
            match is not None and group and all(it.ours.width < NARROW for it in case.matches[group].values())
        ):
            unchecked = "its rows are so short that they agree by chance, so the next operator covers it"
        rows[call.key, phase] = Row(
            address=call.address,
            visit=call.visit,
            phase=phase,
            reference_address=None if group is None else group.ours[0].address,
            source=call.source,
            dtype=dtype_name(value.dtype),
            shape=value.shape,
            error=None if match is None else match.error,
            own=None,
            explained=None if match is None else match.explained,
            status="unchecked" if unchecked else "ok",
            detail=unchecked,
            forward=call.forward,
            share=shares.get((call.key, phase), 0.0),
        )

    for call in filter(verdict.settings.selects, tape.calls):
        if call in case.calls or case.group_of.get(call) in case.unchecked:
            add(call, "forward", case.calls.get(call))
        if call in verdict.backward:
            add(call, "backward", verdict.backward[call])
    for blame in verdict.suspects:
        key, cause = (blame.call.key, blame.phase), blame.cause
        if key not in rows:
            add(calls[blame.call.key], blame.phase, None)
        rows[key] = attrs.evolve(
            rows[key],
            status="suspect",
            error=blame.own or rows[key].error,
            own=blame.own,
            reason=cause.reason,
            detail=cause.detail,
            advice=cause.advice,
        )
    order = sorted(
        rows, key=lambda it: (it[1] == "backward", calls[it[0]].number * (-1) ** (it[1] == "backward"))
    )
    return {key: rows[key] for key in order}


def _notes(verdict: RowVerdict, rows: list[Row]) -> Iterator[str]:
    case = verdict.case
    forwards = [
        len({it.forward for it in tape.calls if it.module != OUTSIDE})
        for tape in (case.reference, case.candidate)
    ]
    counts = f", in {forwards[0]:,} and {forwards[1]:,} forwards" if forwards[0] != forwards[1] else ""
    yield f"The two runs split or pad the data differently{counts}, so rows were matched by their values."
    yield from notes_on_results(case.reference, case.candidate, verdict.runs.outputs)
    is_right = not (verdict.suspects or verdict.hidden or verdict.unknown or verdict.accepted)
    if is_right and (origins := forward_origins(case, verdict.runs.outputs.values())):
        first = min(origins, key=lambda it: it.call.number).call.address
        ending = "" if len(origins) > 1 else "s"
        yield f"{first}{and_more(len(origins))} differ{ending}, without harm to the results of this example."
    yield from verdict.notes + verdict.runs.failures
    if verdict.accepted:
        yield (
            f"{verdict.accepted[0].call.address}{and_more(len(verdict.accepted))} differed by more than "
            "rounding, and select, exclude or tolerance passed over that."
        )
    if unchecked := [
        row for row in rows if row.status == "unchecked" and row.error is None and row.detail != UNUSED
    ]:
        yield (
            f"Not checked: {len(unchecked):,} of {len(rows):,} rows. The first is {unchecked[0].address}: "
            f"{unchecked[0].detail}."
        )
    if left := [it for it in case.reference.tapped.gradients if ("gradient", it) not in verdict.errors]:
        yield (
            f"The gradient of {left[0]}{and_more(len(left))} was not compared: the candidate has no "
            "trainable parameter with the same name or values."
        )
