"""What a run of the checks has covered, and the verdict over all models, ranks and processes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from optap import Finding
from optap_plugins.findings import in_order
from optap_plugins.wording import GRAPH_NOT_CHECKED, count, listed

SUMMARY = "checks_run"
"""The kind of the note that each model's doctor records at its end."""
SPIKE_PAUSE = 100
"""The steps after a spike in which a further jump counts as the same, on any rank."""


def summary_of(outcomes: list[tuple[str, Any, bool, str | None]], counts: Mapping[str, int]) -> Finding:
    """The note on one model, from each check's name, plugin, whether it judged anything, and its error."""
    checked = [name for name, _, has_checked, error in outcomes if has_checked and not error]
    failed = {name: error for name, _, _, error in outcomes if error}
    idle = {
        name: getattr(plugin, "needs", "something to judge")
        for name, plugin, has_checked, error in outcomes
        if not (has_checked or error)
    }
    details: dict[str, Any] = {"checked": checked, "not_checked": idle, "failed": failed}
    details["counts"] = {name: counts[name] for name in ("steps", "inspected", "updates", "backwards")}
    details |= {"graph_captured": True} if counts["captures"] else {}
    message = f"In {count(counts['steps'], 'step')}, doctor ran {listed(checked, 20) or 'no check'}."
    return Finding(SUMMARY, message, level="note", title="Checks that ran", details=details)


@attrs.frozen
class Verdict:
    """The outcome of ``doctor`` for a whole run. The command and the report show it."""

    findings: list[Finding]
    checked: list[str]
    not_checked: dict[str, str]
    """The checks that had nothing to judge, each with what it needs."""
    steps: int
    inspected: int
    doubts: list[str]
    """Sentences on what should have been checked and was not. With any, there is no all-clear."""

    @classmethod
    def of(cls, findings: Iterable[Finding], doubts: Iterable[str] = ()) -> "Verdict":
        """`findings` are all that the doctors have recorded, and `doubts` what their caller knows besides."""
        found: dict[object, Finding] = {}
        notes: list[Mapping[str, Any]] = []
        unmerged: dict[str, str] = {}
        for one in findings:
            if one.kind == SUMMARY:
                notes.append(one.details or {})
            elif one.level in ("fault", "warning"):
                # Each rank finds the same fault, and a merged finding comes on each inspected step.
                rank = one.rank if one.kind == "spike" else None
                found.setdefault((one.kind, one.model, one.address, one.parameter, one.title, rank), one)
            elif one.details and "needs" in one.details:
                unmerged[one.kind] = one.details["needs"]
        checked = {name: None for note in notes for name in note.get("checked", ()) if name not in unmerged}
        idle = {name: why for note in notes for name, why in note.get("not_checked", {}).items()} | unmerged
        most = {
            name: max((note.get("counts", {}).get(name, 0) for note in notes), default=0)
            for name in ("steps", "inspected", "updates", "backwards")
        }
        failures = {name: error for note in notes for name, error in note.get("failed", {}).items()}
        sentences = [*doubts, *(f"The check {name} failed: {error}" for name, error in failures.items())]
        if GRAPH_NOT_CHECKED not in sentences and any(note.get("graph_captured") for note in notes):
            sentences.append(GRAPH_NOT_CHECKED)
        if not most["updates"]:
            seen = "a backward pass, but no" if most["backwards"] else "no backward pass and no"
            sentences.append(
                f"optap saw {seen} step of a torch.optim.Optimizer on a model, and most checks need that."
            )
        return cls(
            in_order(_one_for_each_cause(_without_echoes(list(found.values())))),
            list(checked),
            {name: why for name, why in idle.items() if name not in checked},
            most["steps"],
            most["inspected"],
            sentences,
        )

    @property
    def outcome(self) -> Literal["findings", "unknown", "ok"]:
        return "findings" if self.findings else "unknown" if self.doubts else "ok"

    def coverage(self) -> list[str]:
        """Sentences on which checks ran, and which did not."""
        sentences = []
        if self.checked:
            sentences.append(
                f"Checked in {count(self.steps, 'step')}, with the operators of {self.inspected:,}: "
                f"{', '.join(self.checked)}."
            )
        if self.not_checked:
            reasons = (f"{name} (needs {why})" for name, why in self.not_checked.items())
            sentences.append(f"Not checked: {', '.join(reasons)}.")
        return sentences


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """A NaN or a spike on one rank reaches the others' gradients. Keep the finding that has its place."""
    spikes: list[Finding] = []
    for one in sorted((one for one in findings if one.kind == "spike"), key=_nearness_to_cause):
        others = (other for other in spikes if other.rank != one.rank and other.model == one.model)
        if all((one.step or 0) - (other.step or 0) >= SPIKE_PAUSE for other in others):
            spikes.append(one)
    explained = [one for one in findings if (one.details or {}).get("is_explained")]
    return spikes + [
        one
        for one in findings
        if one.kind != "spike"
        if (one.details or {}).get("is_explained", True)
        or not any(other.step == one.step and other.rank != one.rank for other in explained)
    ]


def _one_for_each_cause(findings: list[Finding]) -> list[Finding]:
    """Each model has its own checks, so a line that concerns several has given a finding for each."""
    groups: dict[object, list[Finding]] = {}
    for one in findings:
        has_cause = one.source and one.advice and one.kind != "spike"
        cause: object = (one.kind, one.level, one.source, one.advice) if has_cause else id(one)
        if any(other.model == one.model for other in groups.get(cause, ())):
            cause = id(one)
        groups.setdefault(cause, []).append(one)
    merged = []
    for first, *others in groups.values():
        places = [" in ".join(filter(None, (one.parameter or one.address, one.model))) for one in others]
        more = f" It is the same for {listed(places, 3)}." if others else ""
        merged.append(attrs.evolve(first, message=first.message + more))
    return merged


def _nearness_to_cause(spike: Finding) -> tuple[int, bool, bool]:
    """A loss is its rank's own, and a gradient is that of all ranks."""
    details = spike.details or {}
    return spike.step or 0, details.get("signal") != "loss", details.get("cause") == "unknown"
