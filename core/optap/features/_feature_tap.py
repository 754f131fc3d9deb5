"""The tap as a feature's ``attach`` method sees it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from torch import nn

from optap.features._active_feature import ActiveFeature
from optap.features.results._step_results import Partial
from optap.tracing import Call, Handle, Run
from optap.tracing._hook_table import Hook
from optap.tracing._index import Match, ModuleIndex
from optap.tracing._outside import Outside
from optap.tracing._selectors import Selector, SelectorLike, as_selector
from optap.tracing._state import UnaddressedCallback
from optap.tracing._tracer import Tracer


@attrs.frozen
class _Both:
    """The matcher of a `FeatureTap` hook: both the entry's selector and the hook's own must match."""

    first: Match
    second: Match

    @property
    def by_visit(self) -> bool:
        return self.first.by_visit or self.second.by_visit

    def takes(self, op: str, index: int, visit: int) -> bool:
        return self.first.takes(op, index, visit) and self.second.takes(op, index, visit)

    def opens(self, composite: str) -> bool:
        return self.first.opens(composite) or self.second.opens(composite)


class FeatureTap:
    """What a feature's ``attach`` method is given, to hook whole calls.

    Its hooks are as on a `Tap`, but hold only for the calls that the entry selects, on its due steps.
    """

    def __init__(self, tracer: Tracer, feature: ActiveFeature) -> None:
        self._tracer = tracer
        self._feature = feature
        self._hooks: dict[Hook, Hook | None] = {}  # each with the copy that the tracer has now
        self._due = False

    @property
    def model(self) -> nn.Module:
        return self._tracer.model

    @property
    def name(self) -> str | None:
        """The model's name, where a tap has named models."""
        return self._feature.model

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._feature.folder

    @property
    def rank(self) -> int | None:
        """This process's global rank, in a job that has several."""
        return self._feature.rank

    @property
    def selector(self) -> Selector:
        """The entry's ``select`` and ``exclude``."""
        return self._feature.config.selector

    @property
    def is_outside(self) -> bool:
        """Whether this is no model, but the code in a block of `Tap.outside`."""
        return isinstance(self.model, Outside)

    @property
    def shared(self) -> dict[Any, Any]:
        """One dict for this entry's instances on all of the tap's models."""
        return self._feature.buffer.shared.setdefault(self._feature.index, {})

    @property
    def current_step(self) -> int:
        return self._tracer.step

    @property
    def is_due(self) -> bool:
        """Whether the entry's schedule names the current step."""
        return self._due

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that the entry selects, by the names that their sites have."""
        selected = self._feature.config.selector.matches_parameter
        return {names[0]: one for one, names in self._tracer.index.parameters().items() if selected(*names)}

    def before(self, selector: SelectorLike, hook: Callable[[Call], object]) -> Handle:
        return self._add("before", selector, hook)

    def after(self, selector: SelectorLike, hook: Callable[[Call, Any], Any]) -> Handle:
        return self._add("after", selector, hook)

    def around(self, selector: SelectorLike, hook: Callable[[Call, Run], Any]) -> Handle:
        return self._add("around", selector, hook)

    def before_forward(self, hook: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], object]) -> Handle:
        """Call ``hook(module, args, kwargs)`` as an outermost call of the model, or of a part of it, begins.

        It only looks on, only while the feature has hooks on operators, and not in recomputation.
        """
        return self._on_forward(self._tracer.before_forward, hook)

    def after_forward(self, hook: Callable[[nn.Module, Any], object]) -> Handle:
        """As `before_forward`, but ``hook(module, output)`` is called when that call has returned."""
        return self._on_forward(self._tracer.after_forward, hook)

    def _on_forward(self, hooks: list[Callable[..., object]], hook: Callable[..., object]) -> Handle:
        def when_due(*args: Any) -> None:
            if self._due:
                hook(*args)

        hooks.append(when_due)
        return Handle(lambda: hooks.remove(when_due))

    def record(
        self, address: str | None, values: Mapping[str, Any], *, tensor: str | None = None, visit: int = 0
    ) -> None:
        """Write one record. Tensors among the values are read back when the step ends."""
        feature = self._feature
        feature.fired = True
        feature.buffer.record(feature.key(self.current_step, address, tensor, None, visit or None), values)

    def accumulate(self, address: str | None, partial: Partial, *, tensor: str | None = None) -> None:
        """Merge `partial` into one record for the step, over all ranks."""
        feature = self._feature
        feature.fired = True
        feature.buffer.accumulate(feature.key(self.current_step, address, tensor), partial)

    def _add(
        self, kind: Literal["before", "after", "around"], selector: SelectorLike, function: Any
    ) -> Handle:
        narrower = as_selector(selector)

        def select(index: ModuleIndex) -> dict[int, _Both]:
            chosen, ours = index.match(self._feature.config.selector), index.match(narrower)
            return {key: _Both(match, ours[key]) for key, match in chosen.items() if key in ours}

        hook = Hook(kind, function, select)
        self._hooks[hook] = None
        self._switch(hook, self._due)

        def remove() -> None:
            self._switch(hook, False)
            del self._hooks[hook]

        return Handle(remove)

    def _switch(self, hook: Hook, on: bool) -> None:
        live = self._hooks[hook]
        if on and live is None:
            self._hooks[hook] = live = attrs.evolve(hook)
            self._tracer.add(live)
        elif not on and live is not None:
            self._feature.fired |= live.fired and not getattr(self._feature.plugin, "hooks_only_watch", False)
            self._hooks[hook] = None
            self._tracer.remove(live)

    def _set_due(self, due: bool) -> None:
        self._due = due
        for hook in self._hooks:
            self._switch(hook, due)


def watch_unaddressed(tap: FeatureTap, callback: UnaddressedCallback | None) -> None:
    """Have `callback` hear of the model's calls that are no operators, such as ``item()``. None ends that."""
    tap._tracer.on_unaddressed_call = callback
