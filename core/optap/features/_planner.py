"""Turn the entries that are due into one hook on the modules that need it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import torch

from optap.features._active_feature import ActiveFeature
from optap.features._call_sites import CallSites, SiteKey, selected_sites
from optap.features._operator import run_operator
from optap.features._site_runner import CallPlan, SiteAction, SiteRunner
from optap.tracing import Call, Run
from optap.tracing._call import gemm_axes, roles_of
from optap.tracing._hook_table import Hook
from optap.tracing._index import Match, Matcher, ModuleIndex
from optap.tracing._rules import Rules
from optap.tracing._tracer import Tracer

# Each due feature, with the modules in which it has nothing to do.
_Due: TypeAlias = dict[ActiveFeature, frozenset[int]]


@attrs.frozen
class _GemmsOf:
    """The matcher of a ``gemms_only`` feature: the selected GEMMs, and operators that the selector names."""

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
    """The matcher of the `Planner`'s hook: it takes an operator if the selector of any due feature does."""

    matches: list[Matcher]

    @property
    def by_visit(self) -> bool:
        return any(match.by_visit for match in self.matches)

    def takes(self, op: str, index: int, visit: int) -> bool:
        return any(match.takes(op, index, visit) for match in self.matches)

    def opens(self, composite: str) -> bool:
        return any(match.opens(composite) for match in self.matches)


class Planner:
    """Keeps one hook on the modules in which some feature is due. Each `ModelSession` has one.

    At the first call of an address in a step, it makes that address's `CallPlan`. Later calls reuse it.
    """

    def __init__(
        self, tracer: Tracer, features: list[ActiveFeature], on_first_call: Callable[[Call], None]
    ) -> None:
        self._tracer = tracer
        self._features = [f for f in features if f.takes_calls and (f.methods or f.annotates)]
        self._by_visit = any(
            pattern.visit is not None
            for feature in self._features
            for patterns in feature.config.selector._patterns()
            for pattern in patterns
        )
        self._on_first_call = on_first_call
        self._seen: set[str] = set()
        self._due: _Due = {}
        self._hook: Hook | None = None
        self._plans: dict[tuple[object, ...], CallPlan] = {}

    def start_step(self, step: int) -> None:
        due: _Due = {}
        for feature in self._features:
            if (
                feature.config.schedule.due(step)
                and (idle := feature.idle_modules(self._tracer.index, step)) is not None
            ):
                due[feature] = idle
        # Notes are of no use while no feature inspects or modifies.
        if not any(feature.methods for feature in due):
            due = {}
        if due != self._due:
            old, self._due, self._hook = self._hook, due, None
            if due:
                self._hook = Hook("around", self._around, self._select, innermost=True)
                self._tracer.add(self._hook)
            if old is not None:
                self._tracer.remove(old)

    def end_step(self, step: int) -> None:
        self._plans.clear()
        for feature in self._due:
            feature.end_step(self._tracer.index, step)

    def _select(self, index: ModuleIndex) -> Mapping[int, _AnyOf]:
        found: dict[int, _AnyOf] = {}
        for feature, idle in self._due.items():
            for key, match in index.match(feature.config.selector).items() if feature.methods else ():
                if key not in idle:
                    matcher = _GemmsOf(match, self._tracer.rules) if feature.gemms_only else match
                    found.setdefault(key, _AnyOf([])).matches.append(matcher)
        return found

    def _around(self, call: Call, run: Run) -> Any:
        tensors = call.tensors
        if call.recomputing and self in call.memory:
            # The first call's roles hold, since a checkpoint may hand weights back as plain tensors.
            plan, roles, parameter = call.memory[self]
        else:
            roles, parameter = roles_of(call, tensors)
            plan = self._plan_of(call, tensors, roles, parameter)
            if call._memory is not None:
                call.memory[self] = plan, roles, parameter
        if not (plan.inspect or plan.modify):
            return run(in_place=True)
        return run_operator(call, run, SiteRunner(call, plan, parameter), tensors, roles)

    def _plan_of(
        self, call: Call, tensors: list[torch.Tensor], roles: dict[str, int], parameter: torch.Tensor | None
    ) -> CallPlan:
        sites = CallSites(tuple(roles), gemm_axes(call, [tensors[place] for place in roles.values()]))
        key = (call.address, call.step, call.visit if self._by_visit else 0, sites)
        plan = self._plans.get(key)
        if plan is None:
            plan = CallPlan(sites)
            self._fill(call, SiteRunner(call, plan, parameter))
            self._plans[key] = plan
            if call.address not in self._seen and (plan.inspect or plan.modify):
                self._seen.add(call.address)
                self._on_first_call(call)
        return plan

    def _fill(self, call: Call, runner: SiteRunner) -> None:
        """Ask each due feature which of the call's sites it takes, and put the answers into the plan."""
        module, number, sites = id(call.owner), call._hooks.index, runner.plan.sites
        index = self._tracer.index
        here = {
            feature: match.names(call.op, number)
            for feature, idle in self._due.items()
            if module not in idle
            and (match := index.match(feature.config.selector).get(module)) is not None
            and match.takes(call.op, number, call.visit)
        }
        for feature in here:
            if len(feature.matched) < len(feature.config.selector._patterns()[0]):
                patterns = index.match(feature.config.selector)[module].select
                feature.matched.update(p.text for p in patterns if p.takes_op(call.op, number))
        notes: dict[SiteKey, dict[str, Any]] = {}

        def actions(feature: ActiveFeature, method: str) -> list[SiteAction]:
            keys = selected_sites(
                sites, method, feature.config.tensors, feature.config.gemms, feature.default_tensors
            )
            full_keys = [sites.with_gemm(key) for key in keys]
            return [
                SiteAction(
                    feature, *key, sites.summed_axes[full_key], here[feature], notes.setdefault(full_key, {})
                )
                for key, full_key in zip(keys, full_keys, strict=True)
            ]

        for feature in here:
            if feature.annotates:
                for action in actions(feature, feature.methods[-1] if feature.methods else "annotate"):
                    feature.fired |= not feature.methods
                    feature.plugin.annotate(runner.site(action))
        for feature in here:
            for method in feature.methods:
                for action in actions(feature, method):
                    if not feature.enabled(method, module, runner.site(action)):
                        feature.declined = True
                    elif method == "inspect_tensor":
                        runner.plan.inspect.setdefault(action.tensor, []).append(action)
                    else:
                        runner.plan.modify.setdefault((action.tensor, action.gemm), []).append(action)
