"""What `diff` returns."""

import os
import textwrap
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from optap import Finding
from optap_plugins.analysis.diffing.parting import Phase
from optap_plugins.analysis.truth import warn_of_truth_test
from optap_plugins.run_store.whole_run import whole_run
from optap_plugins.terminal import printable
from optap_plugins.wording import figure

_PLACES = {
    "weights": "in the weights",
    "data": "in the data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "gradients": "in the gradients",
    "update": "in the update",
}


@attrs.frozen(kw_only=True, repr=False)
class Diff:
    """Where two runs part, and why. ``print`` it."""

    reference: str
    candidate: str
    outcome: Literal["equal", "rounding", "differs", "unknown"]
    step: int | None = None
    """The first in which they part, as the reference counts."""
    phase: Phase | None = None
    """``weights``, ``data``, ``forward`` (with the loss), ``backward``, ``gradients`` or ``update``."""
    culprit: str | None = None
    """An operator's address, or the name of a parameter, a buffer or an argument of the model."""
    model: str | None = None
    source: str | None = None
    """``file:line`` of the operator, or of the optimizer's step."""
    ranks: tuple[int, ...] = ()
    """Those on which alone it is so, if that is known."""
    distance: float | None = None
    """The length of the difference there, relative to the tensor's."""
    limit: float | None = None
    """The distance that rounding could explain there."""
    cause: str = ""
    """The likely cause, or why there is no verdict."""
    unjudged_from: int | None = None
    """The step from which on noise would hide a fault, other than in the data or the learning rate."""
    notes: tuple[str, ...] = ()
    """What was covered, and what was not."""
    settings: dict[str, tuple[Any, Any]] = attrs.Factory(dict)
    """The reference's and the candidate's value of each setting that differs."""
    commands: tuple[str, ...] = ()
    """To record both runs again, for a closer look."""
    steps: tuple[dict[str, Any], ...] = ()
    """For each step that both have in full: the ``step``, its distance in each phase, and the ``limit``."""
    operators: tuple[dict[str, Any], ...] = ()
    """For some of those steps and each operator, its distance ``forward`` and ``backward``."""

    @property
    def ok(self) -> bool:
        """Whether the runs are equal, or differ by no more than rounding, as far as they can be judged."""
        return self.outcome in ("equal", "rounding")

    @property
    def summary(self) -> str:
        """The verdict in one sentence."""
        if self.ok:
            how = "are bitwise equal" if self.outcome == "equal" else "differ only by rounding"
            until = "" if self.unjudged_from is None else f" before step {self.unjudged_from}"
            return f"The runs {how}{until}."
        if self.step is None or self.phase is None:
            return "Unknown."
        where = f"in step {self.step}, {_PLACES[self.phase]}{f', at {self.culprit}' if self.culprit else ''}"
        return f"The runs part {where}." if self.outcome == "differs" else f"Unknown: the runs part {where}."

    @property
    def conclusions(self) -> list[Finding]:
        """The verdict as a finding, in the words with which a report begins."""
        is_call = self.culprit is not None and self.culprit.count("/") == 2
        finding = Finding(
            "runs_agree" if self.ok else "runs_part" if self.outcome == "differs" else "no_verdict",
            " ".join(filter(None, (self.summary, self.cause, *self.notes[: self.ok]))),
            level="fine" if self.ok else "fault" if self.outcome == "differs" else "warning",
            address=self.culprit if is_call else None,
            parameter=None if is_call or self.phase == "data" else self.culprit,
            source=self.source,
            step=self.step,
            feature="diff",
        )
        return [finding]

    def to_dict(self) -> dict[str, Any]:
        """What ``optap diff --json`` prints."""
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "operators")
        return {"ok": self.ok, "summary": self.summary, **fields}

    def to_records(self) -> Iterator[dict[str, Any]]:
        """What a run folder holds: the distances by operator and by step, and the verdict."""
        for row in (*self.operators, *self.steps):
            labels = {
                name: row[name] for name in ("step", "address", "visit") if row.get(name) or name == "step"
            }
            values = {
                name: value
                for name, value in row.items()
                if name not in ("step", "address", "visit", "source")
            }
            yield {**labels, "feature": "diff", "values": values}
        verdict = {name: value for name, value in self.to_dict().items() if name != "steps"}
        yield {
            "step": max((row["step"] for row in self.steps), default=0),
            "feature": "diff",
            "values": {"verdict": verdict},
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a new run folder, whole or not at all, for ``optap report``."""
        details = {"command": "diff", "reference": self.reference, "candidate": self.candidate}
        by_step: dict[int, list[dict[str, Any]]] = {}
        for record in self.to_records():
            by_step.setdefault(record["step"], []).append(record)
        with whole_run(folder, details=details) as run:
            sources = {row["address"]: row["source"] for row in self.operators}
            run.add_operators({"address": address, "source": source} for address, source in sources.items())
            for step in sorted(by_step):
                run.write(step, by_step[step])

    def __bool__(self) -> bool:
        warn_of_truth_test("diff")
        return True

    def __str__(self) -> str:
        def wrapped(text: str, indent: str = "") -> str:
            options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
            return textwrap.fill(
                printable(text), 100, initial_indent=indent, subsequent_indent=indent, **options
            )

        lines = [printable(self.summary), *[wrapped(self.cause, "  ")] * bool(self.cause)]
        if (
            self.outcome == "differs"
            and self.distance is not None
            and self.limit is not None
            and self.phase != "data"
        ):
            lines.append(
                f"  The distance is {figure(self.distance)}; rounding explains up to {figure(self.limit)}."
            )
        lines += [f"  {printable(self.source)}"] if self.source else []
        lines += ["", *map(wrapped, self.notes)] if self.notes else []
        if self.settings:
            lines += ["", "Settings that differ (reference, candidate):"]
            shown = {
                name: ["-" if one in (None, "") else one for one in both]
                for name, both in self.settings.items()
            }
            lines += [printable(f"  {name}: {ours} | {theirs}") for name, (ours, theirs) in shown.items()]
        if self.commands:
            is_kept = any("--keep" in command for command in self.commands)
            lines += ["", "To keep the whole tensors of that place:" if is_kept else "To record both again:"]
            lines += [f"  {printable(command)}" for command in self.commands]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return (
            f"<Diff outcome={self.outcome!r}, step={self.step}, phase={self.phase!r}, "
            f"culprit={self.culprit!r}>"
        )
