"""Turn the entries that are due into one hook on the modules that need it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import torch

from optap.features._entry import Running
from optap.features._layout import Layout, Place, taken
from optap.features._operator import run_operator
from optap.features._work import Job, Jobs, Work
from optap.tracing import Call, Run
from optap.tracing._call import roles_of
from optap.tracing._hook_table import Hook
from optap.tracing._index import Match, Matcher, ModuleIndex
from optap.tracing._rules import Rules
from optap.tracing._tracer import Tracer

_Due: TypeAlias = dict[Running, frozenset[int]]  # with the modules in which each entry sleeps


@attrs.frozen
class _GemmsOf:
    match: Match
    rules: Rules

    @property
    def by_visit(self) -> bool:
        return self.match.by_visit

    def takes(self, op: str, index: int, visit: int) -> bool:
        return self.match.takes(op, index, visit) and (self.rules.is_gemm(op) or self.match.names(op, index))

    def opens(self, composite: str) -> bool:
        return self.match.opens(composite)


@attrs.frozen
class _AnyOf:
    matches: list[Matcher]

    @property
    def by_visit(self) -> bool:
        return any(match.by_visit for match in self.matches)

    def takes(self, op: str, index: int, visit: int) -> bool:
        return any(match.takes(op, index, visit) for match in self.matches)

    def opens(self, composite: str) -> bool:
        return any(match.opens(composite) for match in self.matches)


class Planner:
    def __init__(self, tracer: Tracer, entries: list[Running], on_first_call: Callable[[Call], None]) -> None:
        self._tracer = tracer
        self._entries = [entry for entry in entries if entry.kinds or entry.annotates]
        self._by_visit = any(
            pattern.visit is not None
            for entry in self._entries
            for patterns in entry.entry.selector._patterns()
            for pattern in patterns
        )
        self._on_first_call = on_first_call
        self._seen: set[str] = set()
        self._due: _Due = {}
        self._hook: Hook | None = None
        self._jobs: dict[tuple[object, ...], Jobs] = {}

    def start_step(self, step: int) -> None:
        due: _Due = {}
        for entry in self._entries:
            if (
                entry.entry.schedule.due(step)
                and (asleep := entry.asleep(self._tracer.index, step)) is not None
            ):
                due[entry] = asleep
        if not any(entry.kinds for entry in due):  # notes alone are for nobody
            due = {}
        if due != self._due:
            old, self._due, self._hook = self._hook, due, None
            if due:
                self._hook = Hook("around", self._around, self._select, innermost=True)
                self._tracer.add(self._hook)
            if old is not None:
                self._tracer.remove(old)

    def end_step(self, step: int) -> None:
        self._jobs.clear()
        for entry in self._due:
            entry.end_step(self._tracer.index, step)

    def _select(self, index: ModuleIndex) -> Mapping[int, _AnyOf]:
        found: dict[int, _AnyOf] = {}
        for entry, asleep in self._due.items():
            for key, match in index.match(entry.entry.selector).items() if entry.kinds else ():
                if key not in asleep:
                    matcher = _GemmsOf(match, self._tracer.rules) if entry.gemms_only else match
                    found.setdefault(key, _AnyOf([])).matches.append(matcher)
        return found

    def _around(self, call: Call, run: Run) -> Any:
        tensors = call.tensors
        if call.recomputing and self in call.memory:
            # As the first time: a checkpoint may hand weights back as plain tensors
            jobs, roles, parameter = call.memory[self]
        else:
            roles, parameter = roles_of(call, tensors)
            jobs = self._jobs_of(call, tensors, roles, parameter)
            if call._memory is not None:
                call.memory[self] = jobs, roles, parameter
        if not (jobs.inspect or jobs.modify):
            return run(in_place=True)
        return run_operator(call, run, Work(call, jobs, parameter), tensors, roles)

    def _jobs_of(
        self, call: Call, tensors: list[torch.Tensor], roles: dict[str, int], parameter: torch.Tensor | None
    ) -> Jobs:
        layout = _layout_of(call, tensors, roles)
        key = (call.address, call.step, call.visit if self._by_visit else 0, layout)
        jobs = self._jobs.get(key)
        if jobs is None:
            jobs = Jobs(layout)
            self._fill(call, Work(call, jobs, parameter))
            self._jobs[key] = jobs
            if call.address not in self._seen and (jobs.inspect or jobs.modify):
                self._seen.add(call.address)
                self._on_first_call(call)
        return jobs

    def _fill(self, call: Call, work: Work) -> None:
        module, number, layout = id(call.owner), call._hooks.index, work.jobs.layout
        index = self._tracer.index
        here = {
            entry: match.names(call.op, number)
            for entry, asleep in self._due.items()
            if module not in asleep
            and (match := index.match(entry.entry.selector).get(module)) is not None
            and match.takes(call.op, number, call.visit)
        }
        for entry in here:
            if len(entry.matched) < len(entry.entry.selector._patterns()[0]):
                patterns = index.match(entry.entry.selector)[module].select
                entry.matched.update(p.text for p in patterns if p.takes_op(call.op, number))
        notes: dict[Place, dict[str, Any]] = {}

        def jobs(entry: Running, kind: str) -> list[Job]:
            places = taken(layout, kind, entry.entry.tensors, entry.entry.gemms, entry.default_tensors)
            homes = [layout.home(place) for place in places]
            return [
                Job(entry, *place, layout.places[home], here[entry], notes.setdefault(home, {}))
                for place, home in zip(places, homes, strict=True)
            ]

        for entry in here:
            if entry.annotates:
                for job in jobs(entry, entry.kinds[-1] if entry.kinds else "annotate"):
                    entry.fired |= not entry.kinds
                    entry.feature.annotate(work.site(job))
        for entry in here:
            for kind in entry.kinds:
                for job in jobs(entry, kind):
                    if not entry.enabled(kind, module, work.site(job)):
                        entry.declined = True
                    elif kind == "inspect_tensor":
                        work.jobs.inspect.setdefault(job.tensor, []).append(job)
                    else:
                        work.jobs.modify.setdefault((job.tensor, job.gemm), []).append(job)


def _layout_of(call: Call, tensors: list[torch.Tensor], roles: dict[str, int]) -> Layout:
    axes_of = call._op.gemm
    if axes_of is None or len(roles) != 2:
        return Layout(tuple(roles), None)
    return Layout(tuple(roles), axes_of(*(tensors[place].ndim for place in roles.values())))
