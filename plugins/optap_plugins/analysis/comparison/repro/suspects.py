"""For each reason that a suspect can have, the ways to show it in a script."""

from collections.abc import Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.case import Case
from optap_plugins.analysis.comparison.checks.downcasts import declared_dtype
from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.repro import regions
from optap_plugins.analysis.comparison.repro.quantized import quantized_repro
from optap_plugins.analysis.comparison.repro.regions import Sides
from optap_plugins.analysis.comparison.runs.tape import coarsest, unit
from optap_plugins.repro import NotReproducibleError, Operators, Program, Repro, Reproducer, Tensors, notes_on

WITHOUT_SCRIPT = {
    "config": "the config makes the difference, and it takes optap to apply a config",
    "random": "the operator is right, and other code has seeded or reset its generator",
    "uninitialised": "the results depend on what new memory happens to hold, which no script can repeat",
}
"""For the reasons that no script can show, why."""


def reproducer_of(case: Case, suspect: Suspect) -> Reproducer:
    return Reproducer.of(lambda tensors: list(_repros(case, suspect, tensors)))


def against_reference(
    notes: tuple[str, ...],
    reference: Operators,
    got: Program,
    dtype: torch.dtype,
    recorded: tuple[str, ...] = (),
) -> list[Repro]:
    """`got`, which rounds to `dtype`, against `reference`: in float64, or as it is if it cannot run so."""
    control = reference.in_dtype(dtype)
    if reference.is_random:  # in another dtype, the same generator draws other numbers
        return [Repro(notes=notes, got=got, expected=control, dtype=dtype)]
    rounding = coarsest([dtype, *(it.dtype for it in reference.operands)])
    return [
        Repro(notes=notes, got=got, expected=expected, control=control, dtype=it, recorded=recorded)
        for expected, it in ((reference.in_dtype(torch.float64), dtype), (reference, rounding))
    ]


def _repros(case: Case, suspect: Suspect, tensors: Tensors) -> Iterator[Repro]:
    reason, call = suspect.cause.reason, suspect.call
    if reason in WITHOUT_SCRIPT:
        raise NotReproducibleError(WITHOUT_SCRIPT[reason])
    if not suspect.checks:
        raise NotReproducibleError(regions.UNSEEN)
    check = next((it for it in suspect.checks if it.judgement.failure), suspect.checks[0])
    notes, dtype = (
        notes_on(call.address, suspect.phase, call.source, suspect.cause.detail),
        check.replay.dtype,
    )
    if case.theirs.program is not None:
        yield from _of_runtime(case.theirs.program(check, tensors), check, notes, tensors, reason)
        return
    if check.replay.formats and suspect.phase == "forward":
        yield quantized_repro(check, notes, tensors)
        return
    if any(it.replay.formats for it in suspect.checks):
        raise NotReproducibleError(
            "its gradients pass through a quantized layer, whose own error would hide it"
        )
    if reason == "precision":
        yield from _of_precision(case, check, notes, tensors)
        return
    sides = _sides(case, suspect, check, tensors)
    if reason == "bits":
        yield Repro(notes=notes, got=sides.got, expected=sides.expected, recorded=sides.recorded)
        return
    for repro in against_reference(notes, sides.expected, sides.got, dtype, sides.recorded):
        # A shortcut such as TF32 is no fault here, and the healthy twin would overflow too.
        repro = attrs.evolve(repro, noise=2 * max(it.replay.slack for it in suspect.checks))
        yield attrs.evolve(repro, control=None) if reason in ("overflow", "nonfinite") else repro
    if reason == "option" and not sides.got.is_random:
        yield from _of_small_option(sides, notes)


def _of_runtime(
    got: Program, check: Check, notes: tuple[str, ...], tensors: Tensors, reason: str
) -> list[Repro]:
    ours, results = regions.expected_of([check], tensors)
    recorded = tuple(tensors.add(it, "r").key for it in check.replay.candidate.tensors(check.got))
    if reason == "bits":
        return [Repro(notes=notes, got=got, expected=ours.operators(results), recorded=recorded)]
    return against_reference(notes, ours.operators(results), got, check.replay.dtype, recorded)


def _sides(case: Case, suspect: Suspect, check: Check, tensors: Tensors) -> Sides:
    reason = suspect.cause.reason
    if reason in ("gradient", "backward"):
        return regions.gradient_sides(case, suspect.checks, tensors)
    if suspect.phase == "backward":
        return regions.backward_sides(check, tensors)
    if reason == "nonfinite":
        return regions.forward_sides(
            regions.since_cause(case, suspect.checks[0], suspect.checks[1:]), tensors
        )
    checks = [check]
    if check.reader is not None and not (check.theirs or check.replay.calls):  # it is given another tensor
        checks += [it for it in case.checks if it.pair is check.reader]
    return regions.forward_sides(checks, tensors)


def _of_precision(case: Case, check: Check, notes: tuple[str, ...], tensors: Tensors) -> Iterator[Repro]:
    """Rounding is the fault here. It is shown by the harm that it does, or else against a wider dtype."""
    if check in case.checks and (path := regions.until_harm(case, check)) and len(path) > 1:
        try:
            sides = regions.forward_sides(path, tensors)
        except NotReproducibleError:  # the operator alone may still do
            pass
        else:
            expected, dtype = sides.expected.in_dtype(torch.float64), path[-1].replay.dtype
            yield Repro(notes=notes, got=sides.got, expected=expected, dtype=dtype, recorded=sides.recorded)
    sides = regions.forward_sides([check], tensors)
    declared = coarsest(map(declared_dtype, (case.reference, case.candidate)))
    made = (case.candidate.values[number].narrowest for call in check.theirs for number in call.outputs)
    is_stray = unit(coarsest(made, declared)) > unit(declared)
    yield from against_reference(
        notes, sides.expected, sides.got, declared if is_stray else torch.float32, sides.recorded
    )


def _of_small_option(sides: Sides, notes: tuple[str, ...]) -> Iterator[Repro]:
    """Rounding may hide what an option does, as another eps. So both run in float64, on the same weights."""
    expected, got = sides.expected.in_dtype(torch.float64), sides.got.in_dtype(torch.float64)
    if len(expected.operands) == len(got.operands):
        weights = iter(it for it in expected.operands if it.key.startswith("w"))
        operands = tuple(
            attrs.evolve(next(weights, it), name=it.name) if it.key.startswith("w") else it
            for it in got.operands
        )
        notes = (*notes, "Both sides run in float64 here, since rounding hides the difference.")
        yield Repro(
            notes=notes, got=attrs.evolve(got, operands=operands), expected=expected, dtype=torch.float64
        )
