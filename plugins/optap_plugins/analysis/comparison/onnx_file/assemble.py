"""The whole comparison with a file, and its result: the rows, the shares and the notes."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.assemble import and_more
from optap_plugins.analysis.comparison.case import Settings, Side
from optap_plugins.analysis.comparison.distance import Distance, distance
from optap_plugins.analysis.comparison.experiments.shares import sensitivities
from optap_plugins.analysis.comparison.onnx_file import activations
from optap_plugins.analysis.comparison.onnx_file.binding import shaped_like
from optap_plugins.analysis.comparison.onnx_file.blame import Blame, principal, where
from optap_plugins.analysis.comparison.onnx_file.candidate import OnnxFile
from optap_plugins.analysis.comparison.onnx_file.case import FileCase, run_file
from optap_plugins.analysis.comparison.onnx_file.graph import Node
from optap_plugins.analysis.comparison.onnx_file.repro import reproducer_of
from optap_plugins.analysis.comparison.onnx_file.running import GraphRunner
from optap_plugins.analysis.comparison.onnx_file.segments import Segment
from optap_plugins.analysis.comparison.onnx_file.verdict import FileVerdict
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.rows import Repair, Row, Unpaired
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, unit
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import dtype_name


def compare_file(stack: contextlib.ExitStack, ours: Side, file: OnnxFile, settings: Settings) -> Comparison:
    runner = GraphRunner(file.backend, file.backend_name)
    settings.bars.stage("Running the file", None)
    store = stack.enter_context(TensorStore(memory_mb=settings.memory_mb))
    case = FileCase(ours, run_file(file.path, file.graph, runner, ours), settings, store)
    case.check()
    own, effects = _own_errors(case)
    verdict = FileVerdict(case, effects)
    verdict.conclude()
    return _assemble(verdict, own)


def _own_errors(case: FileCase) -> tuple[dict[Segment, Distance | None], dict[Segment, float]]:
    """Each segment's own error in the file as it is, and to first order its part of the results' error."""
    reference, own, effects = case.reference, {}, {}
    results = Tape(TensorStore())
    for name, output in case.file.outputs.items():
        like = reference.store.get(reference.tapped.outputs[name])
        results.tapped.outputs[output] = results.keep(
            shaped_like(case.file.results[output], like).to(like.device), "op"
        )
    with TensorStore(memory_mb=case.settings.memory_mb) as store:
        sensitivity = sensitivities(reference, results, case.file.outputs, store)
        for segment in case.segments:
            got, right = case.actual(segment.match), case.checker.expected(segment, case.actual, {})
            own[segment] = None if right is None else distance(got, right)
            weight = sensitivity(segment.number)
            if right is not None and weight is not None and got.shape == right.shape == weight.shape:
                terms = (got - right).masked_fill_(right < -9000, 0) * weight.cpu()
                effects[segment] = abs(float(terms.nan_to_num(0, 0, 0).sum()))
    return own, effects


def _assemble(verdict: FileVerdict, own: dict[Segment, Distance | None]) -> Comparison:
    case, attempt = verdict.case, verdict.attempt
    shares = _shares(verdict)
    rows = _rows(verdict, own, shares)
    by_address: dict[str, float] = defaultdict(float)
    for segment, share in shares.items():
        by_address[_subject(verdict, segment)[0].address] += share
    repair = None
    if attempt is not None and verdict.suspects:
        first, *others = verdict.repaired
        alike = all(it.is_like(first) for it in others)
        of = next(iter(attempt.items)).name
        repair = Repair(of=of, before=attempt.before, after=attempt.after, others=len(others), alike=alike)
    tape, ordered = case.reference, sorted(rows, key=lambda it: it.number)
    rights = {
        name: tape.store.get((tape.untapped or tape.tapped).outputs[name]) for name in case.file.outputs
    }
    covered = {call for it in case.segments for call in it.calls}
    return Comparison(
        reference=case.ours.label,
        candidate=f"{case.file.path.name} on {case.file.runner.name}",
        rows=[rows[call] for call in ordered],
        outputs={
            name: distance(shaped_like(case.file.results[output], rights[name]), rights[name])
            for name, output in case.file.outputs.items()
        },
        only_reference=[
            Unpaired(it.address, it.visit, it.source)
            for it in tape.calls
            if it not in covered and case.settings.selects(it)
        ],
        only_candidate=[],
        notes=list(_notes(verdict, [rows[call] for call in ordered])),
        hidden=verdict.hidden,
        unknown=verdict.unknown,
        passed_over=bool(verdict.accepted),
        shares=sorted(by_address.items(), key=lambda it: -it[1]),
        confirmed=attempt.removes if attempt is not None and repair else None,
        repair=repair,
        culprit_row=ordered.index(verdict.suspects[0].call) if verdict.suspects else None,
        reproducer=reproducer_of(case, verdict.suspects[0]) if verdict.suspects else None,
    )


def _blame_of(verdict: FileVerdict, segment: Segment) -> Blame | None:
    blames = (*verdict.suspects, *verdict.accepted, *verdict.unread, *verdict.harmless)
    return next((it for it in blames if it.segment is segment), None)


def _subject(verdict: FileVerdict, segment: Segment) -> tuple[TapeCall, Node | None]:
    """The call that has the segment's row and its share, and that call's node."""
    if (blame := _blame_of(verdict, segment)) is not None:
        return blame.call, blame.node
    call, node = principal(segment)
    layers = {it.weight.call for it in segment.quantized if it.format}
    return layers.pop() if len(layers) == 1 else call, node


def _shares(verdict: FileVerdict) -> dict[Segment, float]:
    """To first order, but for a confirmed culprit, whose repair has measured its share."""
    attempt, harmless = verdict.attempt, {it.segment for it in verdict.harmless}
    effects = {it: size for it, size in verdict.effects.items() if it not in harmless and 0 < size < math.inf}
    blamed, measured = {}, 0.0
    if attempt is not None and attempt.removes and not verdict.case.lowered.is_quantized:
        blamed = {it.segment: effects.pop(it.segment, 1e-300) for it in verdict.repaired}
        measured = 1 - (attempt.after / attempt.before) ** 2 if effects else 1.0
    shares: dict[Segment, float] = {}
    for parts, total in ((blamed, measured), (effects, 1 - measured)):
        whole = sum(parts.values())
        shares |= {it: total * part / whole for it, part in parts.items() if total}
    return shares


def _rows(
    verdict: FileVerdict, own: dict[Segment, Distance | None], shares: dict[Segment, float]
) -> dict[TapeCall, Row]:
    case = verdict.case
    rows: dict[TapeCall, Row] = {}
    # Several segments may have one call, as the parts of a split do. The first that is blamed counts.
    for segment in dict.fromkeys([*(it.segment for it in verdict.suspects), *case.segments]):
        call, node = _subject(verdict, segment)
        if call in rows:
            rows[call] = attrs.evolve(rows[call], share=rows[call].share + shares.get(segment, 0.0))
        elif case.settings.selects(call):
            got, judgement = case.actual(segment.match), segment.judgement
            row = Row(
                address=call.address,
                visit=call.visit,
                phase="forward",
                reference_address=call.address,
                source=call.source,
                dtype=dtype_name(got.dtype),
                shape=case.reference.values[call.outputs[0]].shape,
                error=distance(got, case.reference.store.get(segment.number)),
                own=own[segment],
                explained=_explained(case, segment),
                status="unchecked" if judgement.unchecked else "ok",
                detail=judgement.unchecked or _format_detail(segment),
                forward=call.forward,
                share=shares.get(segment, 0.0),
                node=None if node is None else node.name,
            )
            rows[call] = _with_blame(verdict, row, _blame_of(verdict, segment))
    return rows


def _explained(case: FileCase, segment: Segment) -> float | None:
    if (explained := segment.judgement.explained) is None or not case.lowered.is_quantized:
        return explained
    by_weights = None
    if segment.quantized:
        right, decoded = (
            case.checker.expected(segment, case.actual, it) for it in ({}, case.checker.decoded([segment]))
        )
        by_weights = None if right is None or decoded is None else distance(decoded, right)
    return explained + activations.explained_error(case, segment) + (by_weights.rel_l2 if by_weights else 0.0)


def _format_detail(segment: Segment) -> str | None:
    return next((f"its weight is in {it.format}" for it in segment.quantized if it.format), None)


def _with_blame(verdict: FileVerdict, row: Row, blame: Blame | None) -> Row:
    if blame is None:
        return row
    if blame in verdict.suspects:
        cause, detail = blame.cause, f"{blame.cause.detail} {where(blame.segment, blame.node)}"
        if blame.cause.reason == "weight" and verdict.case.lowered.is_quantized:
            row = attrs.evolve(row, explained=None)  # the format of a wrong weight explains nothing
        return attrs.evolve(row, status="suspect", reason=cause.reason, detail=detail, advice=cause.advice)
    if blame in verdict.unread:
        return attrs.evolve(row, status="unchecked", explained=None, detail="its format is not known")
    if blame in verdict.harmless:
        return attrs.evolve(row, detail="it differs, and later operators give the right results all the same")
    return attrs.evolve(row, explained=max(verdict.case.settings.tolerance, row.explained or 0.0))


def _notes(verdict: FileVerdict, rows: list[Row]) -> Iterator[str]:
    case, file = verdict.case, verdict.case.file
    yield from file.notes
    for side, names, paired in (
        ("reference", case.reference.tapped.outputs, file.outputs.keys()),
        ("file", file.results, file.outputs.values()),
    ):
        if alone := [it for it in names if it not in paired]:
            yield f"Not compared, as only the {side} returns it: {alone[0]}{and_more(len(alone))}."
    if harmless := verdict.harmless:
        verb = "differ" if len(harmless) > 1 else "differs"
        first = f"{harmless[0].call.address}{and_more(len(harmless))}"
        yield f"{first} {verb}, without harm to the results of this example."
    formats = Counter(str(pair.format) for it in case.segments for pair in it.quantized if pair.format)
    for format, count in formats.most_common(3):
        subject = f"{count:,} weights are" if count > 1 else "1 weight is"
        yield f"{subject} in {format}. The error that this format explains counts as rounding."
    if unit(file.dtype) > unit(case.reference.dtype or torch.float32):
        name = file.runner.precision if file.runner.precision == "tf32" else dtype_name(file.dtype)
        yield f"The file is computed in {name}. The error that this explains counts as rounding."
    if case.segments and case.flipped:
        yield (
            f"{case.flipped[0].calls[-1].address} is the first whose indices or booleans flip with its "
            "inputs. The error that this explains counts as rounding."
        )
    yield from verdict.notes
    if verdict.accepted:
        yield (
            f"{verdict.accepted[0].call.address}{and_more(len(verdict.accepted))} differed by more than "
            "rounding, and select, exclude or tolerance passed over that. The verdict covers the other "
            "operators, and not the results."
        )
    if unchecked := [row for row in rows if row.status == "unchecked"]:
        yield (
            f"Not checked: {len(unchecked):,} of {len(rows):,} rows. The first is {unchecked[0].address}: "
            f"{unchecked[0].detail}."
        )
