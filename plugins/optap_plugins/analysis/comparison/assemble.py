"""From a `Verdict` to a `Comparison`: the rows, the shares and the notes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import attrs

import optap
from optap_plugins.analysis.comparison import quantized
from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.forward import error_between
from optap_plugins.analysis.comparison.checks.judging import Judgement
from optap_plugins.analysis.comparison.checks.suspects import Suspect, principal_call
from optap_plugins.analysis.comparison.distance import Distance
from optap_plugins.analysis.comparison.experiments.scores import Item, frozen, largest
from optap_plugins.analysis.comparison.repro.suspects import reproducer_of
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.rows import Repair, Row, Unpaired
from optap_plugins.analysis.comparison.runs.shortcuts import notes_on_shortcuts
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.analysis.comparison.verdict import Verdict
from optap_plugins.capture.tensors import dtype_name

Phase: TypeAlias = Literal["forward", "backward"]
RowKey: TypeAlias = tuple[TapeCall, Phase]


def assemble(verdict: Verdict) -> Comparison:
    case, attempt = verdict.case, verdict.attempt
    shares = _shares(verdict)
    rows = _rows(verdict, shares)
    culprit = attempt.suspects[0] if attempt and attempt.removes else next(iter(verdict.suspects), None)
    if attempt is None and len(verdict.suspects) > 1:
        culprit = min(verdict.suspects, key=lambda it: it.cause.reason == "precision")
    repair = confirmed = None
    if attempt is not None and attempt.suspects[0] is culprit:
        item = max(attempt.items, key=lambda it: verdict.errors.get(it, 0.0))
        others = attempt.suspects[1:]
        alike = all(it.is_like(attempt.suspects[0]) or it.cause.reason == "precision" for it in others)
        of = item.name if item.kind == "result" else f"the gradient of {item.name}"
        repair = Repair(of=of, before=attempt.before, after=attempt.after, others=len(others), alike=alike)
        confirmed = attempt.removes
    by_address: dict[str, float] = defaultdict(float)
    for (call, _), share in shares.items():
        by_address[call.address] += share
    natural, candidate = case.ours.tape, case.candidate
    ours, theirs = (tape.untapped or tape.tapped for tape in (natural, candidate))
    paired = {call for it in case.checks if it.pair for call in (it.pair.reference, it.pair.candidate)}
    return Comparison(
        reference=case.ours.label,
        candidate=case.theirs.label,
        rows=list(rows.values()),
        outputs={
            a: _at_least(
                error_between(natural, [ours.outputs[a]], candidate, [theirs.outputs[b]]),
                verdict.real_errors.get(Item("result", a), 0.0),
            )
            if a in ours.outputs and b in theirs.outputs
            else None
            for a, b in case.outputs.items()
        },
        only_reference=_unpaired(case, case.reference, paired),
        only_candidate=_unpaired(case, candidate, paired),
        notes=list(_notes(verdict, list(rows.values()))),
        hidden=verdict.hidden,
        unknown=verdict.unknown,
        passed_over=bool(verdict.accepted),
        gradients={
            item.name: error for item, error in verdict.real_errors.items() if item.kind == "gradient"
        },
        shares=sorted(by_address.items(), key=lambda it: -it[1]),
        confirmed=confirmed,
        repair=repair,
        culprit_row=None if culprit is None else list(rows).index((culprit.call, culprit.phase)),
        reproducer=None if culprit is None else reproducer_of(case, culprit),
    )


def _at_least(error: Distance | None, judged: float) -> Distance | None:
    """A distance leaves out what looks like a mask, and must not call results equal that are not."""
    if error is not None and judged and not (error.max_abs or error.mismatches):
        return attrs.evolve(error, max_abs=math.nan, rel_l2=judged)
    return error


def _unpaired(case: Case, tape: Tape, paired: set[TapeCall]) -> list[Unpaired]:
    calls = (call for call in tape.calls if call not in paired and case.settings.selects(call))
    return [Unpaired(call.address, call.visit, call.source) for call in calls]


def _shares(verdict: Verdict) -> dict[RowKey, float]:
    """To first order, but for a confirmed culprit, whose repair has measured its share."""
    case, attempt = verdict.case, verdict.attempt
    blamed = {check: it.call for it in verdict.suspects if it.phase == "forward" for check in it.checks}
    blamed |= {
        check: it.call
        for it in (*quantized.explained_by_formats(case), *verdict.unread)
        for check in it.checks
    }
    harmless = {check for it in verdict.harmless for check in it.checks if check.judgement.failure}
    effects: dict[RowKey, float] = defaultdict(float)
    for check in case.checks:
        if check.judgement.effect and check not in harmless:
            call = blamed.get(check) or (check.pair.candidate if check.pair else principal_call(check))
            if call := call or next(iter(check.theirs), None):
                effects[call, "forward"] += abs(check.judgement.effect)
    for it in case.backward:
        if it.judgement.effect and it.forward.pair is not None and it.forward not in harmless:
            effects[it.forward.pair.candidate, "backward"] += abs(it.judgement.effect)
    repaired, measured = set(), 0.0
    if attempt is not None and attempt.removes and not attempt.is_apart:
        repaired = {(it.call, it.phase) for it in attempt.suspects}
        measured = 1 - (attempt.after / attempt.before) ** 2
    shares: dict[RowKey, float] = {}
    for keys, total in ((repaired, measured), (effects.keys() - repaired, 1 - measured)):
        weights = {key: effects[key] if math.isfinite(effects[key]) else 0.0 for key in keys}
        if not any(weights.values()):
            weights = dict.fromkeys(keys & repaired, 1.0)
        whole = sum(weights.values())
        shares |= {key: total * part / whole for key, part in weights.items() if part and total}
    return dict(sorted(shares.items(), key=lambda it: it[0][0].number))


def _rows(verdict: Verdict, shares: dict[RowKey, float]) -> dict[RowKey, Row]:
    """Forward in the candidate's order, then backward in reverse."""
    case = verdict.case
    rows: dict[RowKey, Row] = {}
    places: dict[RowKey, float] = {}

    def add(
        key: RowKey, tape: Tape, other: TapeCall | None, judgement: Judgement, error: Distance | None
    ) -> None:
        call, value = key[0], tape.values[key[0].outputs[0]]
        rows[key] = Row(
            address=call.address,
            visit=call.visit,
            phase=key[1],
            reference_address=None if other is None else other.address,
            source=call.source,
            dtype=dtype_name(value.dtype),
            shape=value.shape,
            error=error,
            own=judgement.own,
            explained=judgement.explained,
            status="unchecked" if judgement.unchecked else "ok",
            detail=judgement.unchecked,
            forward=call.forward,
            share=shares.get(key, 0.0),
        )
        places[key] = call.number

    flips = {it.pair.candidate: it.error for it in case.choices if it.differs and it.kind == "discrete"}
    unchecked = {
        it.reader: it.judgement.unchecked for it in case.checks if it.reader and it.judgement.unchecked
    }
    for check in case.checks:
        if (pair := check.pair) is not None and case.settings.selects(pair.candidate):
            judgement = attrs.evolve(
                check.judgement, unchecked=check.judgement.unchecked or unchecked.get(pair)
            )
            add(
                (pair.candidate, "forward"),
                case.candidate,
                pair.reference,
                judgement,
                flips.get(pair.candidate, check.error),
            )
    for it in case.backward:
        if (pair := it.forward.pair) is not None and case.settings.selects(pair.candidate):
            add((pair.candidate, "backward"), case.candidate, pair.reference, it.judgement, it.error)
    formats = quantized.formats_by_call(case)
    for layer in (*quantized.explained_by_formats(case), *verdict.unread):
        key, check = (layer.call, layer.phase), layer.checks[0]
        if key not in rows and case.settings.selects(layer.call):
            add(key, case.candidate, None, layer.judgement, check.error)
        if key in rows and layer.call in formats:
            rows[key] = attrs.evolve(rows[key], detail=f"its weight is in {formats[layer.call]}")
        elif key in rows:
            rows[key] = attrs.evolve(rows[key], status="unchecked", explained=None, detail=layer.cause.detail)
    counterparts = {it.pair.candidate: it.pair.reference for it in case.checks if it.pair}
    for suspect in verdict.suspects:
        key, cause, judgement = (suspect.call, suspect.phase), suspect.cause, suspect.judgement
        if key not in rows:
            tape = case.reference if suspect.in_reference else case.candidate
            other = suspect.call if suspect.in_reference else counterparts.get(suspect.call)
            add(key, tape, other, judgement, suspect.checks[0].error if suspect.checks else None)
            if suspect.in_reference:  # it comes after the last pair before it
                numbers = (b.number for b, a in counterparts.items() if a.number < suspect.call.number)
                places[key] = max(numbers, default=-1) + 0.5
        own, explained = judgement.own or rows[key].own, judgement.explained or rows[key].explained
        changes: dict[str, Any] = {"reason": cause.reason, "detail": cause.detail, "advice": cause.advice}
        rows[key] = attrs.evolve(rows[key], status="suspect", own=own, explained=explained, **changes)
    for suspects, is_accepted in ((verdict.harmless, False), (verdict.accepted, True)):
        for suspect in suspects:
            if (row := rows.get(key := (suspect.call, suspect.phase))) is not None and row.status == "ok":
                explained = (
                    max(case.settings.tolerance, row.explained or 0.0) if is_accepted else row.explained
                )
                rows[key] = attrs.evolve(
                    row, explained=explained, detail=None if is_accepted else _remark(suspect)
                )
    order = sorted(
        rows, key=lambda key: (key[1] == "backward", places[key] * (1 if key[1] == "forward" else -1))
    )
    return {key: rows[key] for key in order}


def _remark(suspect: Suspect) -> str:
    verb = "overflows" if suspect.cause.reason == "overflow" else "differs"
    return f"it {verb}, and later operators give the right results all the same"


def and_more(count: int) -> str:
    return f" and {count - 1:,} more" if count > 1 else ""


def _notes(verdict: Verdict, rows: list[Row]) -> Iterator[str]:
    case = verdict.case
    yield from notes_on_results(case.reference, case.candidate, case.outputs)
    for reasons, verb in ((True, "overflow"), (False, "differ")):
        if harmless := [it for it in verdict.harmless if (it.cause.reason == "overflow") == reasons]:
            ending = "" if len(harmless) > 1 else "s"
            first = f"{harmless[0].call.address}{and_more(len(harmless))}"
            yield f"{first} {verb}{ending}, without harm to the results of this example."
    yield from quantized.notes(case)
    yield from verdict.notes
    if case.ours.runner is not None and (taps := optap.taps(case.ours.runner.model)):
        yield f"The reference ran with {taps[0]!r} on it. optap.detach(model) takes that off."
    if verdict.accepted and any(verdict.real_errors.values()):
        yield (
            f"{verdict.accepted[0].call.address}{and_more(len(verdict.accepted))} differed by more than "
            "rounding, and select, exclude or tolerance passed over that. The verdict covers the other "
            "operators, and not the results."
        )
    if case.theirs.precision is not None:
        name = dtype_name(case.theirs.precision)
        yield f"The runtime computes in {name}, a lower precision than the module's."
    if any(verdict.real_errors.values()) and not case.settings.strict:
        yield from notes_on_shortcuts(case.reference, case.candidate)
    yield from _notes_on_replays(case)
    if not any(check.pair for check in case.checks):
        yield "No operator has a counterpart, so only the results were checked."
    if unchecked := [row for row in rows if row.status == "unchecked"]:
        yield (
            f"Not checked: {len(unchecked):,} of {len(rows):,} rows. The first is {unchecked[0].address}: "
            f"{unchecked[0].detail}."
        )
    if verdict.suspects and verdict.attempt is None and verdict.repairer and verdict.repairer.failure:
        yield f"The candidate did not run with the repair: {verdict.repairer.failure}"
    for row in rows:
        is_rounding = (
            row.status == "ok" and row.phase == "forward" and "float" in row.dtype and not row.detail
        )
        if (
            is_rounding
            and row.own is not None
            and max(0.1, case.settings.tolerance) < row.own.rel_l2 < math.inf
        ):
            yield (
                f"Rounding to {row.dtype} alone changes the result of {row.address} by {row.own.rel_l2:.0%}. "
                "If the error of the results matters, keep that operator in a wider dtype."
            )
            break
    yield from _notes_on_choices(verdict)
    if case.reference.has_gradients:
        yield from _notes_on_gradients(case)


def notes_on_results(reference: Tape, candidate: Tape, outputs: dict[str, str]) -> Iterator[str]:
    ours, theirs = reference.tapped.outputs, candidate.tapped.outputs
    if alone := sorted((ours.keys() ^ theirs.keys()) - {*outputs, *outputs.values()}):
        yield f"Only one side returns {', '.join(alone[:5])}{', ...' if len(alone) > 5 else '.'}"
    if skipped := [name for name in ours if name in theirs and name not in outputs]:
        yield f"Not judged, as it is no plain dense tensor: the result {skipped[0]}{and_more(len(skipped))}."
    if other := [name for name, it in reference.numbers.items() if candidate.numbers.get(name, it) != it]:
        yield (
            f"Not judged, as it is a Python number: the result {other[0]}{and_more(len(other))}. It is "
            f"{reference.numbers[other[0]]} in the reference and {candidate.numbers[other[0]]} in the "
            "candidate. Return it as a tensor to have it judged."
        )


def _notes_on_replays(case: Case) -> Iterator[str]:
    if narrow := [it for it in case.checks if it.judgement.no_wide_run and it.replay.calls]:
        yield (
            f"{narrow[0].replay.calls[-1].address}{and_more(len(narrow))} could not be run in a wider dtype "
            f"({narrow[0].judgement.no_wide_run}), so its own rounding error is not known."
        )
    if failed := list(dict.fromkeys(case.reference.out_of_memory)):
        yield (
            f"Running {failed[0]}{and_more(len(failed))} again ran out of memory, so the shares and the "
            "causes may be incomplete. Use a smaller example."
        )


def _notes_on_choices(verdict: Verdict) -> Iterator[str]:
    error = largest(verdict.errors, (item for item in verdict.errors if item.kind == "result"))
    for is_discrete in (True, False):
        found = (it for it in verdict.case.choices if it.differs and (it.kind == "discrete") == is_discrete)
        if (choice := next(found, None)) is not None:
            what = (
                "whose indices or booleans flip with its inputs"
                if is_discrete
                else "to draw other random numbers"
            )
            yield (
                f"{choice.pair.candidate.address} is the first {what}. The rows are measured against a run "
                "of the reference with the candidate's choices. With those, the error of the results is "
                f"{error:.1e}."
            )


def _notes_on_gradients(case: Case) -> Iterator[str]:
    judged = {name for it in case.parameters for name in it.ours}
    if left := [name for name in case.reference.tapped.gradients if name not in judged]:
        yield (
            f"The gradient of {left[0]}{and_more(len(left))} was not compared: the candidate has no "
            "trainable parameter with the same values."
        )
    if extra := [name for name in frozen(case.reference) if name in case.candidate.tapped.gradients]:
        yield f"{extra[0]}{and_more(len(extra))} is frozen in the reference, and trained in the candidate."
