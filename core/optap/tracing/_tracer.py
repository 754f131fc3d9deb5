"""The hooks on one model."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from optap import _torch
from optap._errors import OptapError
from optap._gc import gc_paused
from optap._log import warn
from optap.tracing import _wrappers
from optap.tracing._hook_table import Hook, HookPlan
from optap.tracing._index import ModuleIndex
from optap.tracing._rules import Rules
from optap.tracing._selectors import Selector
from optap.tracing._state import ForwardPass, UnaddressedCallback, state

_serials = itertools.count()
_MODULES_PER_TAPPED = 8  # checked for changes, on average, for each one that is tapped


class Handle:
    """Removes a hook, by `remove` or at the end of a ``with`` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Tracer:
    """Keeps a model's modules wrapped for as long as it has hooks, and no longer."""

    def __init__(self, model: nn.Module, rules: Rules, *, innermost: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise OptapError(f"optap taps a torch.nn.Module, and this is a {type(model).__name__}.")
        self.model = model
        self.rules = rules
        self.owner: object = None  # its tap, which must live for as long as these hooks can run
        # Newer tracers go around older ones, as nested modes do.
        self.order = (innermost, -next(_serials))
        self.on_unaddressed_call: UnaddressedCallback | None = None  # sees the calls that have no address
        self.is_outside = False  # it taps the code around the models, and nothing inside them
        self.on_change: Callable[[Tracer], None] | None = None  # told of a new step, and of new hooks
        # Told of each outermost call: of its module and arguments, and of its module and result.
        self.before_forward: list[Callable[..., object]] = []
        self.after_forward: list[Callable[..., object]] = []
        self.single_use = False  # it serves one call at once, so the model cannot change before that
        self.step = 0
        self.forwards = 0  # in this step
        self.has_run = False
        with gc_paused():
            self._index = ModuleIndex(model, rules)
        self._stale = False
        self._scan_budget = 0
        self._hooks: dict[Hook, None] = {}
        self._plan: HookPlan | None = None  # None: to be made when next needed
        self._held: Counter[HookPlan] = Counter()  # the plans of forwards that are running
        self._wrapped: dict[int, nn.Module] = {}
        self._complete = False  # no compiled part was left unwrapped
        self._notified: set[object] = set()
        watch = nn.modules.module.register_module_module_registration_hook(_watcher(weakref.ref(self)))
        self._unwatch = weakref.finalize(self, watch.remove)

    @property
    def index(self) -> ModuleIndex:
        if self._stale:
            self._stale = False
            self._index = ModuleIndex(self.model, self.rules)
            self._plan = None
        return self._index

    def add(self, hook: Hook) -> None:
        with _wrappers.lock:
            self._hooks[hook] = None
            self.replan()

    def remove(self, hook: Hook) -> None:
        with _wrappers.lock:
            hook.active = False
            self._hooks.pop(hook, None)
            self.replan()

    def hook(self, kind: Literal["before", "after", "around"], selector: Selector, function: Any) -> Hook:
        if not callable(function):
            raise OptapError(f"A hook is a function, not {function!r}. The selector comes first.")
        hook = Hook(kind, function, lambda index: index.match(selector))
        self.add(hook)
        return hook

    def replan(self) -> None:
        """Note that what the hooks select has changed."""
        with _wrappers.lock:
            self._plan = None
            # While all is wrapped, the next forward can make the plan: adding n hooks stays linear.
            if not (self._hooks and self._wrapped and self._complete):
                if self._hooks and not (self._wrapped or self.single_use) and self._index.is_stale():
                    self._stale = True
                self._current_plan()
            if self.on_change is not None:
                self.on_change(self)

    def _current_plan(self) -> HookPlan:
        index = self.index
        if self._plan is None:
            with gc_paused():
                self._plan = HookPlan(index, self._hooks)
                self._complete = self._plan.complete
                self._rewrap()
        return self._plan

    def _rewrap(self) -> None:
        wanted: dict[int, nn.Module] = {}
        for plan in (self._plan, *self._held):
            wanted.update(self._wrapped if plan is None else plan.modules)
        added = wanted.keys() - self._wrapped.keys()
        for key in self._wrapped.keys() - wanted.keys():
            _wrappers.unwrap(self._wrapped.pop(key), self)
        for key in added:
            _wrappers.wrap(wanted[key], self)
            self._wrapped[key] = wanted[key]
        if added:
            _torch.refresh_pending_calls()

    def begin(self) -> ForwardPass:
        """Start an outermost call. Its plan is held until it is released."""
        with _wrappers.lock:
            # The first of a step, and ever fewer after it.
            if not (self.forwards & (self.forwards - 1) or self.single_use):
                self._look_for_changes()
            forward = ForwardPass(self, self._current_plan(), self.step, self.forwards)
            self.forwards += 1
            self.has_run = True
            self._held[forward.plan] += 1
            return forward

    def _look_for_changes(self) -> None:
        """torch tells of no ``insert``, ``del`` or write to ``_modules``. A small tap looks less often."""
        self._scan_budget += _MODULES_PER_TAPPED * len(self._current_plan().tables)
        if self._scan_budget >= len(self._index.nodes):
            self._scan_budget = 0
            self._stale |= self._index.was_rearranged()

    def hold(self, plan: HookPlan) -> None:
        with _wrappers.lock:
            self._held[plan] += 1
            if plan is not self._plan:
                self._rewrap()

    def release(self, plan: HookPlan) -> None:
        with _wrappers.lock:
            self._held[plan] -= 1
            if self._held[plan] <= 0:
                del self._held[plan]
                if plan is not self._plan:
                    self._rewrap()

    def start_step(self, step: int) -> None:
        self.step, self.forwards = step, 0
        if self._stale:
            self.replan()
        if self.on_change is not None:
            self.on_change(self)

    def catch_up(self) -> None:
        """A step that begins during a forward, as in a pre-hook, holds for the rest of that call."""
        for scope in state.scope:
            forward = scope.forward
            if forward.tracer is self and not (forward.recomputing or self.is_outside):
                with _wrappers.lock:
                    old, forward.plan = forward.plan, self._current_plan()
                    forward.step, forward.number, self.forwards = self.step, 0, 1
                    self.hold(forward.plan)
                    self.release(old)

    def notify(self, topic: object, message: str) -> None:
        """Warn, once for each topic."""
        if topic not in self._notified:
            self._notified.add(topic)
            warn(message)

    def close(self) -> None:
        with _wrappers.lock:
            for hook in self._hooks:
                hook.active = False
            self._hooks.clear()
            self._unwatch()
            self.replan()


def _watcher(reference: "weakref.ref[Tracer]") -> Callable[[nn.Module, str, nn.Module | None], None]:
    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if (tracer := reference()) is not None and id(parent) in tracer._index.nodes:
            tracer._stale = True
            _wrappers.refresh(parent)
            is_new = child is not None and id(child) not in tracer._index.nodes
            if is_new and any(s.forward.tracer is tracer and s.table is not None for s in state.scope):
                tracer.notify(
                    "grown",
                    f"{type(parent).__name__} gets its module {name!r} during a forward. Until that forward "
                    "ends, the new module's operators count as those of its caller.",
                )

    return on_new_child
