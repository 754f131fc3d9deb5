"""What a run's folder lacks, as findings, and what that takes from the run's all-clears."""

import attrs

from optap import Finding
from optap.features import Coverage

_MOST_GAPS = 8
_NEVER_WRITTEN = ("unwritten", "silent_ranks")
_UNCHECKED = "An earlier release wrote {steps}, and kept no account of records that it failed to write."


def gap_findings(coverage: Coverage) -> list[Finding]:
    """A warning for the losses, and a note for the steps that did not run to their end on all ranks."""
    found = []
    if losses := coverage.losses:
        left = f"The folder holds {coverage.complete.named('step')} in full."
        message = f"{_sentences(losses)} {left}"
        was_written = any(gap.cause not in _NEVER_WRITTEN for gap in losses)
        remedy = "If this is a copy, copy the folder again. Else run" if was_written else "Run"
        advice = f"A fault may be in what is lost. {remedy} those steps again."
        found.append(Finding("lost_records", message, advice=advice))
    if others := tuple(gap for gap in coverage.gaps if not gap.is_loss):
        found.append(Finding("partial_steps", _sentences(others), level="note"))
    return found


def _sentences(gaps: tuple[object, ...]) -> str:
    more = [f"There are {len(gaps) - _MOST_GAPS:,} more such gaps."] * (len(gaps) > _MOST_GAPS)
    return " ".join([*map(str, gaps[:_MOST_GAPS]), *more])


def qualified(finding: Finding, coverage: Coverage) -> Finding:
    """An all-clear with the limits that the folder sets it. If records are lost, it is a mere note."""
    if finding.level != "fine":
        return finding
    sentences = [finding.message]
    if unknown := coverage.partial | coverage.lost:
        sentences.append(f"This does not cover {unknown.named('step')}.")
    if any(gap.cause == "unknown_end" for gap in coverage.gaps):
        sentences.append("The run may have had further steps.")
    if coverage.unchecked:
        sentences.append(_UNCHECKED.format(steps=coverage.unchecked.named("step")))
    if not coverage.losses:
        return attrs.evolve(finding, message=" ".join(sentences))
    title = f"{finding.title or finding.kind.replace('_', ' ').capitalize()}, in the records that are left"
    return attrs.evolve(finding, message=" ".join(sentences), level="note", title=title)
