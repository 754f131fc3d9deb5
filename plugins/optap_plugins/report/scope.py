"""Which steps, operators and ranks of a run a report speaks for."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from optap import Finding
from optap.features import Coverage
from optap.provisional import RangeSet, Schedule
from optap_plugins.report.runs import Run
from optap_plugins.run_store.manifest import starts_of
from optap_plugins.wording import listed


def without_retaken(records: Iterator[dict[str, Any]], coverage: Coverage) -> Iterator[dict[str, Any]]:
    """Leave out the figures of an unfinished step that a resumed run has taken again. Its findings stay."""
    for record in records:
        if (
            "unfinished" not in record
            or record.get("step") not in coverage.complete
            or Finding.from_record(record)
        ):
            yield record


@attrs.frozen
class Scope:
    """Where one feature looked in a run, as `RunData.scope` gives it."""

    steps: int
    """On how many of the steps that the folder holds in full it was due."""
    limits: str
    """Sentences on the steps, operators and ranks that it was limited to. Empty if there were no limits."""
    entries: tuple[Mapping[str, Any], ...] = ()
    """Its config entries in the run and its resumptions, whose options may set further limits."""


def scope_of(run: Run, feature: str) -> Scope:
    coverage, starts = run.coverage, starts_of(run.folder.manifest)
    # Each resumption has a config of its own, which holds until the next.
    firsts = [step if type(step := start.get("step")) is int else 0 for start in starts]
    ends = [*firsts[1:], max((part.stop for part in coverage.complete.ranges), default=0)]
    due: list[range] = []
    selections: dict[str, None] = {}
    entries: list[Mapping[str, Any]] = []
    for start, first, end in zip(starts, firsts, ends, strict=True):
        for entry in _entries(start, feature):
            entries.append(entry)
            selections[_selection(entry)] = None
            due += _due_steps(entry, coverage.complete & RangeSet([range(first, end)]))
    steps = RangeSet(due)
    limits = []
    if len(steps) != max(ends[-1], len(coverage.complete)):
        limits.append(f"It covers {steps.named('step')}.")
    if any(selections):
        limits.append(f"It looked at {listed([one or 'all operators' for one in selections], 4)}.")
    if coverage.ranks:
        limits.append(f"It ran on {coverage.ranks.named('rank')}.")
    return Scope(len(steps), " ".join(limits), tuple(entries))


def _entries(start: Mapping[str, Any], feature: str) -> list[dict[str, Any]]:
    config = start.get("config")
    entries = config.get("features") if isinstance(config, dict) else None
    never_fired = found if isinstance(found := start.get("never_fired"), list) else []
    return [
        entry
        for index, entry in enumerate(entries if isinstance(entries, list) else ())
        if index not in never_fired
        if isinstance(entry, dict) and str(entry.get("use")).rpartition(":")[2] == feature
    ]


def _selection(entry: Mapping[str, Any]) -> str:
    """The entry's selectors in words; empty if it takes every operator."""
    select, exclude = (listed([repr(one) for one in entry.get(key, ())], 3) for key in ("select", "exclude"))
    return f"{select or 'all operators'} but {exclude}" if exclude else select


def _due_steps(entry: Mapping[str, Any], steps: RangeSet) -> list[range]:
    schedule = Schedule(**{key: entry[key] for key in attrs.fields_dict(Schedule) if key in entry})
    if schedule == Schedule():
        return list(steps.ranges)
    every = schedule.every
    multiples = (step for part in steps.ranges for step in part[-part.start % every :: every])
    return [range(step, step + 1) for step in multiples if schedule.due(step)]
