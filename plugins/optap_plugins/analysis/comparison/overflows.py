"""NaN and infinity: those that do no harm are excused, and those that reach the result never are."""

import math
from collections.abc import Iterable

import attrs
import torch

from optap_plugins.analysis.comparison.causes import Cause
from optap_plugins.analysis.comparison.distance import Distance, agreed, widened
from optap_plugins.analysis.comparison.forward import Finding, ForwardChecker
from optap_plugins.analysis.comparison.judging import floor_of
from optap_plugins.analysis.comparison.tape import TapeCall, unit


def excuse_harmless(checker: ForwardChecker, findings: list[Finding]) -> list[TapeCall]:
    """Clear the overflows that later operators absorb, as tanh does, with the results that float64 gives."""
    errors = {it.candidate: it.error for it in findings}
    excused = []
    for finding in findings:
        if finding.cause and finding.cause.reason == "overflow" and finding.reference and finding.candidate:
            if not _is_absorbed(checker, finding.candidate, errors):
                break  # the later ones cannot be told from its consequences
            finding.cause = None
            finding.remark = "it overflows, and later operators give the right results all the same"
            excused.append(finding.candidate)
    return excused


def _is_lost(error: Distance | None) -> bool:
    return error is not None and math.isinf(error.max_abs)


def _is_absorbed(
    checker: ForwardChecker, start: TapeCall, errors: dict[TapeCall | None, Distance | None]
) -> bool:
    candidate = checker.candidate
    if not candidate.knows_inputs:
        return False
    counterparts = {pair.candidate: pair.reference for pair in checker.matched}
    tainted = set(start.outputs)
    for call in candidate.calls[start.number + 1 :]:
        if tainted.isdisjoint(call.inputs):
            continue
        if call not in counterparts or call not in errors or _is_lost(errors[call]):
            tainted.update(call.outputs)
        elif not _is_right(checker, counterparts[call], call, tainted):
            return False
    return tainted.isdisjoint(candidate.outputs.values())


def _is_right(checker: ForwardChecker, ours: TapeCall, theirs: TapeCall, tainted: set[int]) -> bool:
    """Whether the call gives what float64 does, from the last values before the overflow."""
    candidate, replays = checker.candidate, checker.replays
    clean = {a: b for a, b in replays.anchors.items() if b not in tainted}
    working = max((candidate.values[number].dtype for number in tainted), key=unit)
    replay = attrs.evolve(replays, anchors=clean).segment(ours, theirs, working)
    try:
        assert replay is not None
        pairs = list(zip(candidate.tensors(theirs.outputs), replay.run("exact"), strict=True))
        return all(_is_close(widened(got), widened(right, got), floor_of(working)) for got, right in pairs)
    except Exception:  # what cannot be shown to be harmless is not
        return False


def _is_close(got: torch.Tensor, right: torch.Tensor, floor: float) -> bool:
    aside = agreed(got, right)
    got, right = got.masked_fill(aside, 0), right.masked_fill(aside, 0)
    return bool((got - right).abs().max() <= 8 * floor * right.abs().max())


def blame_nonfinite(findings: list[Finding], outputs: Iterable[Distance | None]) -> None:
    """A NaN that reaches the result is never mere rounding, even if each operator did right by its inputs."""
    if any(map(_is_lost, outputs)) and not any(it.cause for it in findings):
        for finding in findings:
            if _is_lost(finding.error):
                detail = "It is the first to give NaN or infinity on one side only, as after an underflow."
                finding.cause = Cause("nonfinite", detail)
                return
