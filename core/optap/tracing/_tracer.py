"""The `Tracer`: it holds the hooks on one model, and wraps the model's modules while it has any.

This is the set-up side of tracing. Nothing here runs for each operator: `begin` and `release` run once for
each forward pass, and the rest when hooks, modules or the step change.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import nn

from optap import _torch
from optap._devices import is_capturing_graph
from optap._errors import OptapError
from optap._gc import gc_paused
from optap._log import warn
from optap.tracing import _wrappers
from optap.tracing._hook_table import Hook, HookPlan
from optap.tracing._index import ModuleIndex
from optap.tracing._rules import Rules
from optap.tracing._selectors import Selector
from optap.tracing._state import OUTSIDE, ForwardPass, UnaddressedCallback, state

_serials = itertools.count()
# How many modules `_look_for_changes` may visit, on average, for each module that has hooks.
_MODULES_PER_TAPPED = 8


@contextlib.contextmanager
def newer_taps_only() -> Iterator[None]:
    """Inside, this thread is seen by the taps that are attached there and by no other, even within a hook."""
    outer = state.scope, state.hidden_tracers
    try:
        state.scope, state.hidden_tracers = OUTSIDE, next(_serials)
        yield
    finally:
        state.scope, state.hidden_tracers = outer


class Handle:
    """What adding a hook returns. It removes the hook, by `remove` or at the end of a ``with`` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove: Callable[[], None] | None = remove

    def remove(self) -> None:
        """Remove the hook. A second call does nothing."""
        remove, self._remove = self._remove, None
        if remove is not None:
            remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Tracer:
    """The hooks on one model. A tap makes a tracer for each of its models, and `optap.trace` one per call.

    From its hooks it makes a `HookPlan`, and wraps the modules that the plan names. Without hooks, nothing is
    wrapped and the model runs at full speed. A model may have several tracers at once.

    Args:
        model: The model.
        rules: What is known about operators and module classes.
        innermost: Its hooks run inside those of the tracers that are not innermost, whatever their age.
    """

    def __init__(self, model: nn.Module, rules: Rules, *, innermost: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise OptapError(f"optap taps a torch.nn.Module, and this is a {type(model).__name__}.")
        self.model = model
        self.rules = rules
        self.owner: object = None  # its tap, which must live for as long as these hooks can run
        # Tracers of one model are sorted by this, outermost first: a newer one goes around an older one.
        self.order = (innermost, -next(_serials))
        # If set, it is told of the calls that have no address. The graph follows tensors through them.
        self.on_unaddressed_call: UnaddressedCallback | None = None
        self.is_outside = False  # its model is an `Outside`: it taps the code around the real models
        self.on_change: Callable[[Tracer], None] | None = None  # called when the step or the hooks change
        # Called around each forward pass, with (module, args, kwargs) and with (module, result).
        self.before_forward: list[Callable[..., object]] = []
        self.after_forward: list[Callable[..., object]] = []
        self.single_use = False  # it is used at once and for one call, so it need not look for changes
        self.step = 0
        self.forwards = 0  # how many forward passes have begun in this step
        self.has_run = False
        with gc_paused():
            self._index = ModuleIndex(model, rules)
        self._stale = False  # modules have changed since the index was made
        self._scan_budget = 0  # in modules; see `_look_for_changes`
        self._hooks: dict[Hook, None] = {}  # an ordered set
        self._plan: HookPlan | None = None  # None: to be made when next needed
        self._held: Counter[HookPlan] = Counter()  # the plans of the forward passes that are running
        self._wrapped: dict[int, nn.Module] = {}  # by id
        self._complete = False  # all modules are wrapped: the last plan left no compiled part alone
        self._notified: set[object] = set()
        watch = nn.modules.module.register_module_module_registration_hook(_watcher(weakref.ref(self)))
        self._unwatch = weakref.finalize(self, watch.remove)

    @property
    def index(self) -> ModuleIndex:
        """The model's modules by path. It is made anew if modules are known to have changed."""
        if self._stale:
            self._stale = False
            self._index = ModuleIndex(self.model, self.rules)
            self._plan = None
        return self._index

    def add(self, hook: Hook) -> None:
        """Add a hook. It applies from the next forward pass on."""
        with _wrappers.lock:
            self._hooks[hook] = None
            self.replan()

    def remove(self, hook: Hook) -> None:
        """Remove a hook. It stops at once, also in a forward pass that is running."""
        with _wrappers.lock:
            hook.active = False
            self._hooks.pop(hook, None)
            self.replan()

    def hook(self, kind: Literal["before", "after", "around"], selector: Selector, function: Any) -> Hook:
        """Make a hook that calls `function` on the operators that `selector` matches, and add it."""
        if not callable(function):
            raise OptapError(f"A hook is a function, not {function!r}. The selector comes first.")
        hook = Hook(kind, function, lambda index: index.match(selector))
        self.add(hook)
        return hook

    def replan(self) -> None:
        """Drop the plan, because the hooks or what they select have changed."""
        with _wrappers.lock:
            self._plan = None
            # If all modules are wrapped already, the next forward pass will make the plan, so that adding
            # n hooks makes one plan and not n. Otherwise it is needed now, to wrap or unwrap them.
            if not (self._hooks and self._wrapped and self._complete):
                if self._hooks and not (self._wrapped or self.single_use) and self._index.is_stale():
                    self._stale = True
                self._current_plan()
            if self.on_change is not None:
                self.on_change(self)

    def _current_plan(self) -> HookPlan:
        """The plan for the next forward pass. Making it also wraps and unwraps modules to suit."""
        index = self.index
        if self._plan is None:
            with gc_paused():
                self._plan = HookPlan(index, self._hooks)
                self._complete = self._plan.complete
                self._rewrap()
        return self._plan

    def _rewrap(self) -> None:
        """Wrap the modules that the current plan or a held one needs, and unwrap all others."""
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
        """Begin a forward pass. Its plan is held, and the caller must `release` that when the pass ends."""
        with _wrappers.lock:
            # Only after 0, 1, 2, 4, 8, ... forward passes of a step, so that generating text stays cheap.
            if not (self.forwards & (self.forwards - 1) or self.single_use):
                self._look_for_changes()
            forward = ForwardPass(self, self._current_plan(), self.step, self.forwards)
            self.forwards += 1
            self.has_run = True
            self._held[forward.plan] += 1
            return forward

    def _look_for_changes(self) -> None:
        """Check whether modules were rearranged in a way that torch has no hook for.

        Those ways are ``insert``, ``del`` and a write to ``_modules``. A check visits the whole model, so a
        tracer with hooks on few modules checks less often: the cost stays in proportion to what is tapped.
        """
        self._scan_budget += _MODULES_PER_TAPPED * len(self._current_plan().tables)
        if self._scan_budget >= len(self._index.nodes):
            self._scan_budget = 0
            self._stale |= self._index.was_rearranged()

    def hold(self, plan: HookPlan) -> None:
        """Keep the modules of `plan` wrapped, whatever happens to the hooks, until `release`."""
        with _wrappers.lock:
            self._held[plan] += 1
            if plan is not self._plan:
                self._rewrap()

    def release(self, plan: HookPlan) -> None:
        """Undo one `hold` or `begin`."""
        with _wrappers.lock:
            self._held[plan] -= 1
            if self._held[plan] <= 0:
                del self._held[plan]
                if plan is not self._plan:
                    self._rewrap()

    def start_step(self, step: int) -> None:
        """Count the forward passes from here on as those of `step`."""
        self.step, self.forwards = step, 0
        if self._stale:
            self.replan()
        if self.on_change is not None:
            self.on_change(self)

    def catch_up(self) -> None:
        """Move the forward pass that this thread is running, if any, to the current step and plan.

        The tap calls this after it has begun a step, which may happen in a pre-hook of the model.
        """
        for scope in state.scope:
            forward = scope.forward
            if forward.tracer is self and not (forward.recomputing or self.is_outside):
                with _wrappers.lock:
                    old, forward.plan = forward.plan, self._current_plan()
                    forward.step, forward.number, self.forwards = self.step, 0, 1
                    self.hold(forward.plan)
                    self.release(old)

    def notify(self, topic: object, message: str) -> None:
        """Give the user a warning, unless this tracer has already given one on `topic`."""
        if topic not in self._notified:
            self._notified.add(topic)
            warn(message)

    def notices_graph_capture(self) -> bool:
        """Whether a device's graph is being captured, so that tensors hold no values. It warns once."""
        if not is_capturing_graph():
            return False
        self.notify(
            "graph capture",
            f"{self.index.name} is tapped while a CUDA graph, or another device's, is captured. A replay "
            "runs no Python, so optap records nothing for it and counts no step. What a hook or fake_quant "
            "changes now stays in the graph, whatever the schedule says and after detaching. To get records, "
            "run those steps without the graph.",
        )
        return True

    def close(self) -> None:
        """Remove all hooks, which unwraps the model."""
        with _wrappers.lock:
            for hook in self._hooks:
                hook.active = False
            self._hooks.clear()
            self._unwatch()
            self.replan()


def _watcher(reference: "weakref.ref[Tracer]") -> Callable[[nn.Module, str, nn.Module | None], None]:
    """A hook for torch that tells the tracer of each new child module, without keeping the tracer alive."""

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
