"""Add what an `Investigation` found to the comparison of the two models as they run eagerly."""

from collections.abc import Collection, Iterator
from typing import Any

import attrs

from optap_plugins._torch import is_compiled
from optap_plugins.analysis.comparison.case import Settings, Side, paired_outputs
from optap_plugins.analysis.comparison.checks.causes import ADVICE
from optap_plugins.analysis.comparison.checks.forward import error_between
from optap_plugins.analysis.comparison.checks.weights import difference
from optap_plugins.analysis.comparison.compiled.compilers import Regions
from optap_plugins.analysis.comparison.compiled.graphs import OPENED, NodeCall
from optap_plugins.analysis.comparison.compiled.investigation import Investigation
from optap_plugins.analysis.comparison.compiled.locating import FirstStage
from optap_plugins.analysis.comparison.compiled.repro import reproducer_of
from optap_plugins.analysis.comparison.compiled.trials import Criterion, Outcome
from optap_plugins.analysis.comparison.experiments.scores import Item, Parameters, Scorer
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.rows import Compilation, Repair, Row
from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.wording import count

_WRONG = {
    "shape": "gives another shape or dtype than eagerly",
    "overflow": "gives NaN or infinity where eager does not",
    "error": "gives another result than eagerly, from the same inputs",
    "bits": "gives other bits than eagerly, from the same inputs",
    "distribution": "draws from another distribution than eagerly",
}
_NAMED = 6
_NOT_CHECKED = (
    "The candidate has a compiled module whose compiled code was not checked. "
    "For that, compare it without a config, and with torch.compile turned on."
)


def check_compiled(
    eager: Comparison, ours: Side, theirs: Side | None, regions: Regions, settings: Settings
) -> Comparison:
    """`eager` compares the two sides with their compiled regions run eagerly. This adds the compiled runs.

    `theirs` is None for a candidate without a tape.
    """
    result, investigations = eager, []
    for role, side in (("candidate", theirs), ("reference", ours)):
        if side is None or side.runner is None:
            continue
        if not regions.of(side.runner):
            if side is theirs and any(map(is_compiled, side.runner.model.modules())):
                result = attrs.evolve(result, notes=[*result.notes, _NOT_CHECKED])
            continue
        with TensorStore(memory_mb=settings.memory_mb) as store:
            criterion: Criterion = "bits" if settings.strict else "rounding"
            found = Investigation(side.runner, side.tape, regions, settings, criterion, store)
            found.run()
            result = _with_compiled(result, found, role)
        investigations.append(found)
    if theirs is None or not any(error for found in investigations for error in found.real.errors.values()):
        return result
    return _with_real_errors(result, ours.tape, theirs.tape, investigations)


def _with_compiled(eager: Comparison, found: Investigation, role: str) -> Comparison:
    """`role` is the side that `found` is about."""
    names = " and ".join(dict.fromkeys(it.name for it in found.compilers))
    rows, first = list(eager.rows), next(iter(eager.suspects), None)
    places = {(it.address, it.forward, it.visit, it.phase): at for at, it in enumerate(rows)}
    culprit = None if first is None else rows.index(first)
    for row in _suspect_rows(found):
        at = places.setdefault((row.address, row.forward, row.visit, row.phase), len(rows))
        if at == len(rows):
            rows.append(row)
        elif rows[at].status != "suspect":
            rows[at] = attrs.evolve(row, reference_address=rows[at].reference_address)
        culprit = at if culprit is None else culprit
    is_ours = first is None and bool(found.faults)
    group = tuple(dict.fromkeys(it.address for fault in found.faults[:1] for it in fault.group.operators))
    stage = found.stage.stage if found.stage else None
    compilation = Compilation(backend=names, stage=stage, group=group, compiles=found.compiles)
    if eager.compiled is not None and not is_ours:
        compilation = attrs.evolve(eager.compiled, compiles=eager.compiled.compiles + found.compiles)
    label: dict[str, Any] = {role: f"{getattr(eager, role)}, compiled with {names}"}
    result = attrs.evolve(
        eager,
        **label,
        rows=rows,
        culprit_row=culprit,
        notes=[*eager.notes, *_notes(found, role)],
        hidden=eager.hidden or found.hidden,
        unknown=eager.unknown or found.unknown,
        passed_over=eager.passed_over or bool(found.accepted),
        compiled=compilation,
    )
    if not is_ours:
        return result
    shares = [(result.culprit or "", 1.0)] if found.confirmed and len(found.faults) == 1 else []
    reproducer = reproducer_of(found.faults[0], found.stage, result.suspects[0].detail or "")
    return attrs.evolve(
        result, confirmed=found.confirmed, repair=_repair(found), shares=shares, reproducer=reproducer
    )


def _with_real_errors(
    result: Comparison, reference: Tape, candidate: Tape, investigations: list[Investigation]
) -> Comparison:
    """With the errors between the two sides as they really run. Where those do not correspond, from eager."""
    real = {tape: tape.untapped or tape.tapped for tape in (reference, candidate)}
    outputs, gradients = dict(result.outputs), dict(result.gradients)
    pairs = _paired_parameters(reference, candidate, gradients)
    for found in investigations:
        tape, eager = found.tape, real[found.tape]
        real[tape] = found.real.results
        for item, error in found.real.errors.items():
            if item.kind == "gradient":
                name, is_paired = _plain_name(item.name), item.name in (*pairs, *pairs.values())
                if not is_paired and error > gradients.get(name, 0.0):
                    gradients[name] = error
            elif item.kind == "result" and error and item.name in real[tape].outputs:
                numbers = [eager.outputs[item.name]], [real[tape].outputs[item.name]]
                outputs[item.name] = error_between(tape, numbers[0], tape, numbers[1])
    ours, theirs = real[reference], real[candidate]
    for a, b in paired_outputs(reference, candidate).items():
        if a in result.outputs and a in ours.outputs and b in theirs.outputs:
            if a != b and b not in result.outputs:
                outputs.pop(b, None)
            apart = error_between(reference, [ours.outputs[a]], candidate, [theirs.outputs[b]])
            outputs[a] = apart or outputs[a]
    scorer = Scorer(reference, ours, {}, [Parameters((a,), (b,)) for a, b in pairs.items()])
    gradients |= {item.name: error for item, error in scorer.of_tape(candidate, theirs).items()}
    return attrs.evolve(result, outputs=outputs, gradients=gradients)


def _paired_parameters(reference: Tape, candidate: Tape, compared: Collection[str]) -> dict[str, str]:
    """The candidate's name for each of the `compared` ones: the same, or else that of the same values."""
    ours, theirs = (
        {tape.values[it].name: it for it in tape.state() if tape.store.has_plain(it)}
        for tape in (reference, candidate)
    )
    free = {_plain_name(it): it for it in candidate.trainable}
    names = [it for it in reference.trainable if it in compared]
    pairs = {it: free.pop(_plain_name(it)) for it in names if _plain_name(it) in free}
    for name in (it for it in names if it not in pairs and it in ours):
        weight = reference.store.get(ours[name])
        for key, other in free.items():
            if other in theirs and difference(candidate.store.get(theirs[other]), weight) is None:
                pairs[name] = free.pop(key)
                break
    return pairs


def _plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _in_words(item: Item) -> str:
    return item.name if item.kind == "result" else f"the gradient of {_plain_name(item.name)}"


def _furthest(errors: dict[Item, float]) -> Item:
    """A result, if one is among them."""
    return max(errors, key=lambda item: (item.kind == "result", errors[item]))


def _repair(found: Investigation) -> Repair | None:
    if found.repaired is None:
        return None
    item, first = _furthest(found.real.wrong), found.faults[0].group.calls
    return Repair(
        of=_in_words(item),
        before=found.real.errors[item],
        after=found.repaired.errors.get(item, 0.0),
        others=max(found.held_out - 1, 0),
        alike=len(first) == 1 and all(it.group.calls[-1].op == first[0].op for it in found.faults),
    )


def what_is_wrong(fault: Outcome, stage: FirstStage | None) -> tuple[str, str]:
    """The reason and the detail of a fault's row."""
    calls, ending = fault.group.operators, "" if stage is None else f" {stage.sentence}"
    if stage is not None and stage.stage == "dynamo":
        return "dynamo", f"From here on, the graph departs from the model's own code.{ending}"
    wrong = f"{'its backward' if fault.phase == 'backward' else 'it'} {_WRONG[fault.failure or 'error']}"
    if len(calls) == 1:
        if calls[0].op == OPENED:
            wrong += f". For the compiler it is one node with the operators before it: {OPENED}"
        return "compiler", f"Compiled, {wrong}.{ending}"
    others = [it.address for it in calls[:-1]]
    listed = ", ".join(others[-_NAMED:]) + f" and {len(others) - _NAMED:,} more" * (len(others) > _NAMED)
    return "fusion", f"Compiled together with {listed}, {wrong}. Each of them is right alone.{ending}"


def _suspect_rows(found: Investigation) -> Iterator[Row]:
    """The culprit first. Each operator of a group has a row, and the group's last one is its culprit."""
    for fault in found.faults:
        *others, last = fault.group.operators
        reason, detail = what_is_wrong(fault, found.stage if fault is found.faults[0] else None)
        yield _row(last, fault, reason, detail)
        for call in others:
            part = attrs.evolve(fault, own=None, explained=None)
            yield _row(call, part, reason, f"It is part of the group that ends at {last.address}.")


def _row(call: NodeCall, fault: Outcome, reason: str, detail: str) -> Row:
    return Row(
        address=call.address,
        visit=call.visit,
        forward=call.forward,
        phase=fault.phase,
        reference_address=None,
        source=call.source,
        dtype=dtype_name(call.results[0].dtype),
        shape=call.results[0].shape,
        error=fault.own,
        own=fault.own,
        explained=fault.explained,
        status="suspect",
        reason=reason,
        detail=detail,
        advice=ADVICE[reason],
    )


def _notes(found: Investigation, role: str) -> Iterator[str]:
    real = found.real
    if found.compiles:
        what = "results and gradients" if found.tape.has_gradients else "results"
        if real.wrong:
            item = _furthest(real.wrong)
            how = f"the error of {_in_words(item)} against its eager run is {real.wrong[item]:.1e}"
        elif any(real.errors.values()):
            how = f"its {what} are eager's but for rounding"
        else:
            how = f"its {what} equal eager's"
        compiles, rows = count(found.compiles, "compilation"), "other rows" if found.faults else "rows"
        yield f"When the {role} runs compiled, {how} ({compiles}). The {rows} are those of its eager run."
    if real.more_precise and not real.wrong:
        item = _furthest(real.more_precise)
        yield (
            f"Compiled code keeps more precision than eager: {_in_words(item)} is "
            f"{real.more_precise[item]:.1e} away from eager's, and nearer to that of a run without rounding."
        )
    if found.accepted:
        yield (
            f"Compiled, {found.accepted[0].group.calls[-1].address} differs by more than rounding, and "
            "select, exclude or tolerance passed over that. The verdict covers the other operators, and not "
            "the results."
        )
    yield from found.notes
