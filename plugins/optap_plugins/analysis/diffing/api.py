"""`diff`: go through the steps of two recorded runs, and draw the conclusion."""

import os
from collections.abc import Iterator
from typing import Any

import attrs

import optap
from optap_plugins.analysis.diffing.commands import command_at, command_for
from optap_plugins.analysis.diffing.judge import Judge
from optap_plugins.analysis.diffing.parameters import overall_of
from optap_plugins.analysis.diffing.parting import Parting
from optap_plugins.analysis.diffing.reading import RecordedRun, find_offset
from optap_plugins.analysis.diffing.result import Diff
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Parameter, Update
from optap_plugins.wording import count, listed

_MOST_OPERATOR_STEPS = 24  # whose distances by operator are kept, beside those of the step at which they part


def diff(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *,
    exact: bool = False,
    noise: str | os.PathLike[str] | None = None,
    offset: int | None = None,
) -> Diff:
    """Find the first step, phase and operator or parameter at which two recorded runs part.

    It needs no model, and holds one step of each run in memory.

    Args:
        reference: A folder that ``optap record``, or the feature ``record``, has written.
        candidate: Another.
        exact: Name the first tensor that is not bitwise equal, even if rounding explains it.
        noise: A second run of the reference. Differences like those between the two count as rounding.
        offset: The reference's step that is the candidate's step 0, as after resuming from a checkpoint.
            Default: found from the weights and the optimizer's state.
    """
    runs = RecordedRun(reference), RecordedRun(candidate)
    walk = _Walk(*runs, find_offset(*runs) if offset is None else offset, Judge(exact=exact))
    second, second_judge = None if noise is None else RecordedRun(noise), Judge()
    if second is not None and not any(one.is_full for step in runs[0].steps for one in second.updates(step)):
        raise optap.OptapError(
            f"{second.name} has none of the reference's steps in full, so it shows no noise."
        )
    for step in sorted(set(runs[0].steps) & {step + walk.offset for step in runs[1].steps}):
        ours, theirs = runs[0].updates(step), runs[1].updates(step - walk.offset)
        others = second.updates(step) if second else []
        if ours and theirs and len(ours) != len(theirs):
            skips = runs[0].skips(step, ours[-1]), runs[1].skips(step - walk.offset, theirs[-1])
            if any(skips):  # a turn whose optimizer is not called is recorded as one with the next
                walk.note(step, walk.judge.skips.in_other_turns())
                continue
        for number, (a, b) in enumerate(zip(ours, theirs, strict=False)):
            measured = second_judge.measure(a, others[number], {}).distances() if number < len(others) else {}
            skips = runs[0].skips(step, a), runs[1].skips(step - walk.offset, b)
            walk.add(step, walk.judge.measure(a, b, measured, skips))
        if ours and theirs and len(ours) != len(theirs):
            cause = (
                f"Backward passes and optimizers take {count(len(theirs), 'turn')}, and {len(ours)} in the "
                "reference."
            )
            walk.note(step, Parting(phase="update", cause=cause, verdict="unknown"))
    return walk.conclude()


@attrs.define
class _Walk:
    """What has been seen of two runs so far."""

    reference: RecordedRun
    candidate: RecordedRun
    offset: int
    judge: Judge
    found: tuple[int, Parting] | None = None
    """The first fault, with its step."""
    lost: tuple[int, Parting] | None = None
    """The first place from which the runs cannot be judged."""
    judged: list[int] = attrs.Factory(list)
    """The steps whose gradients were compared."""
    skipped: list[int] = attrs.Factory(list)
    """The steps before `lost` that both runs' loss scalers have skipped."""
    later: str | None = None
    """What was found after `lost`, and may follow from that."""
    light: int = 0
    is_equal: bool = True
    settings: dict[str, tuple[Any, Any]] = attrs.Factory(dict)
    steps: dict[int, dict[str, Any]] = attrs.Factory(dict)
    operators: list[dict[str, Any]] = attrs.Factory(list)
    first: UpdatePair | None = None

    def add(self, step: int, both: UpdatePair) -> None:
        is_open = self.found is None
        if is_open:
            self._add_settings(both.a, both.b)
            self.note(step, parting := self.judge.judge(step, both))
            if parting is not None and self.found is None:
                self.note(step, self.judge.judge_exact_parts(step, both))
            gaps = [
                *(gap for one in both.pairs for gap in one.gaps.values()),
                *(one.gap for one in both.sweeps.forward),
            ]
            self.is_equal &= all(gap.is_exact for gap in gaps if gap is not None)
        has_gradients = any("grad" in one.gaps for one in both.pairs)
        if any(both.skips):
            if self.found is None and self.lost is None and step not in self.skipped[-1:]:
                self.skipped.append(step)
        elif self.found is None and self.lost is None and both.is_full and has_gradients:
            self.judged += [step] * (step not in self.judged[-1:])
            self.first = self.first or both
        elif self.found is None and not (both.a.number or self.judge.skips.are_uneven):
            self.light += 1
        if both.is_full:
            self._add_distances(step, both, self.judge.limit if is_open else None, is_open)

    def note(self, step: int, parting: Parting | None) -> None:
        if parting is not None and self.found is None:
            if self.judged[-1:] == [step]:  # an earlier turn of this step has agreed
                self.judged.pop()
            if parting.phase == "data" and self.lost is not None and self.lost[1].remedy == "--draws none":
                self.later = (
                    self.later or f"Their data differs too, from step {step}, as other draws may cause."
                )
            elif parting.verdict == "differs":
                self.found = step, parting
            elif self.lost is None:
                self.lost, self.judge.is_lost = (step, parting), True

    def _add_settings(self, a: Update, b: Update) -> None:
        both = [
            one.settings
            | {"ranks": one.ranks, "backward passes in a step": one.backwards, "loss scale": one.loss_scale}
            for one in (a, b)
        ]
        if a.settings and b.settings:
            for name in {**both[0], **both[1]}:
                if (ours := both[0].get(name)) != (theirs := both[1].get(name)):
                    self.settings.setdefault(name, (ours, theirs))

    def _add_distances(self, step: int, both: UpdatePair, limit: float | None, is_open: bool) -> None:
        sweeps = both.sweeps
        row = {
            name: overall_of(both.pairs, tensor)
            for name, tensor in (("weights", "value"), ("gradients", "grad"), ("update", "update"))
        }
        is_kept = len(self.steps) < _MOST_OPERATOR_STEPS or (is_open and self.found is not None)
        for place in sweeps.b.calls:
            gaps = {"forward": sweeps.forward[place].gap, "backward": sweeps.backward[place].gap}
            node, values = sweeps.b.nodes[place], {phase: gap.distance for phase, gap in gaps.items() if gap}
            row |= {phase: max(value, row.get(phase) or 0.0) for phase, value in values.items()}
            if values and is_kept and not both.a.number:
                self.operators.append(
                    {
                        "step": step,
                        "address": node.address,
                        "visit": node.visit,
                        "source": node.source,
                        **values,
                    }
                )
        known = self.steps.setdefault(step, {"step": step})
        known |= {
            name: max(value, known.get(name, 0.0))
            for name, value in {**row, "limit": limit}.items()
            if value is not None
        }

    def conclude(self) -> Diff:
        commands = [run.options.get("command") for run in (self.reference, self.candidate)]
        scripts = [one.get("script") if isinstance(one, dict) else None for one in commands]
        result = Diff(
            reference=self.reference.name,
            candidate=self.candidate.name,
            outcome="equal" if self.is_equal and not self.lost else "rounding",
            unjudged_from=self.lost and self.lost[0],
            notes=tuple(self._notes()),
            settings=({"script": (scripts[0], scripts[1])} if scripts[0] != scripts[1] else {})
            | self.settings,
            steps=tuple(self.steps.values()),
            operators=tuple(self.operators),
        )
        if found := self.found or (self.lost and self.lost[1].verdict == "unknown" and self.lost):
            return self._with_parting(result, *found)
        if doubt := self._doubt():
            cause, remedy = doubt
            again = (
                *command_for(self.reference, remedy, "again"),
                *command_for(self.candidate, remedy, "again"),
            )
            return attrs.evolve(result, outcome="unknown", cause=cause, commands=again)
        return result

    def _with_parting(self, result: Diff, step: int, parting: Parting) -> Diff:
        place = parting.theirs or parting.ours
        return attrs.evolve(
            result,
            outcome="differs" if parting.verdict == "differs" else "unknown",
            step=step,
            phase=parting.phase,
            culprit=place.name if isinstance(place, Parameter) else place.address if place else None,
            model=place.model if place else None,
            source=parting.source,
            ranks=parting.ranks,
            distance=parting.distance,
            limit=parting.limit,
            cause=parting.cause,
            commands=(
                *command_at(self.reference, parting.ours, parting, step, 0),
                *command_at(self.candidate, parting.theirs, parting, step, self.offset),
            ),
        )

    def _doubt(self) -> tuple[str, str] | None:
        """Why finding nothing is no all-clear, and the options with which to record again."""
        if self.first is None or not self.judged:
            return self._why_nothing_was_judged()
        for run, other, shift in (
            (self.reference, self.candidate, -self.offset),
            (self.candidate, self.reference, self.offset),
        ):
            if not {step + shift for step in run.lost_steps()}.isdisjoint(other.steps):
                return (
                    f"Nothing was found, but {run.name} has lost records of steps that the other run has.",
                    "",
                )
        a, b = self.first.a, self.first.b
        if any(one.settings.get("torch.compile") and one.settings.get("operators") for one in (a, b)):
            return (
                "Nothing was found, but a script uses torch.compile, which was off so that its operators "
                "could be recorded. To judge the compiled run, record only the parameters.",
                "--no-operators",
            )
        if doubt := self.judge.unseen_clipping.doubt():
            return doubt, ""
        lone = self._unpaired()
        if lone and (len(self.judged) < 2 or len(lone) > 2 * len(self.first.pairs)):
            return (
                f"Nothing was found, but only one run has {listed(lone, 3)}, and too little else shows "
                "their effect.",
                "",
            )
        return None

    def _why_nothing_was_judged(self) -> tuple[str, str]:
        if self.lost is not None:
            return (
                f"Rounding is too large to judge even step {self.lost[0]}. {self.lost[1].cause} Record both "
                "in float32.",
                "",
            )
        for run in (self.reference, self.candidate):
            if not any(run.updates(step) for step in run.steps):
                return f"{run.name} has no finished step with a backward pass.", ""
        if self.steps and set(self.steps) <= set(self.skipped):
            return (
                "Nothing was found, but the loss scalers have skipped each update that is recorded in full.",
                "",
            )
        if not self.steps:
            first = max(self.reference.steps[0], self.candidate.steps[0] + self.offset)
            where = f" Record the reference with --full {first}:{first + 3}." if self.offset >= 0 else ""
            return f"The runs have no step in common that both have recorded in full.{where}", ""
        return (
            "Nothing was found, but no gradient could be compared: no torch.optim optimizer has stepped "
            "parameters that both runs' models have.",
            "",
        )

    def _unpaired(self) -> list[str]:
        if self.first is None:
            return []
        paired = {one for both in self.first.pairs if "grad" in both.gaps for one in (both.ours, both.theirs)}
        both = (*self.first.a.parameters, *self.first.b.parameters)
        is_trained = [one for one in both if "grad" in one.tensors and one.tensors["grad"].mean.norm > 0]
        return list(dict.fromkeys(one.name for one in is_trained if one not in paired))

    def _notes(self) -> Iterator[str]:
        if self.first is not None and self.judged:
            operators = sum(1 for at in self.first.sweeps.b.calls if self.first.sweeps.forward[at].gap)
            also = "do the data and" if self.judge.compares_data else "does"
            light = f" In {count(self.light, 'other step')}, so {also} the learning rate." * bool(self.light)
            yield (
                f"In {_steps_in_words(self.judged)} the runs agree: "
                f"{count(len(self.first.pairs), 'parameter')} and {count(operators, 'operator')} were "
                f"compared.{light}"
            )
        if self.skipped:
            yield f"The loss scalers of both runs skip {_steps_in_words(self.skipped)}."
        if self.lost is not None and (self.found or self.lost[1].verdict == "drifted"):
            yield f"From step {self.lost[0]} on, the runs can no longer be judged. {self.lost[1].cause}"
        yield from filter(None, [self.later])
        if self.offset:
            later, whole = ("candidate", "reference") if self.offset > 0 else ("reference", "candidate")
            yield (
                f"The {later} begins at the {whole}'s step {abs(self.offset)}. Steps are counted as in the "
                "reference."
            )
        if lone := self._unpaired():
            yield (
                f"Only one run has {listed(lone, 4)} in this form, so only their effect on the others is "
                "judged."
            )
        yield from dict.fromkeys(self.judge.notes)
        ends = max(self.reference.steps, default=0), max(self.candidate.steps, default=0) + self.offset
        if ends[0] != ends[1] and self.found is None:
            yield f"The reference's last recorded step is {ends[0]}, and the candidate's {ends[1]}."
        for run in (self.reference, self.candidate):
            yield from (f"{run.name}: {gap}" for gap in run.folder.coverage().losses)


def _steps_in_words(steps: list[int]) -> str:
    spans: list[list[int]] = []
    for step in steps:
        if spans and spans[-1][1] == step - 1:
            spans[-1][1] = step
        else:
            spans.append([step, step])
    words = [str(first) if first == last else f"{first} to {last}" for first, last in spans]
    return f"step{'s' * (len(steps) > 1)} {listed(words, 8)}"
