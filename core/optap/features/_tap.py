"""The `Tap`: features and hooks on models, from attaching to detaching."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn

from optap._errors import ConfigError, OptapError
from optap._log import warn, warn_every_time
from optap._signals import is_failure
from optap.features._ranks import Group
from optap.features._reducer import Folder, reducer_for
from optap.features._session import ModelSession
from optap.features._unused import UnusedEntryReport
from optap.features.config._reader import ConfigSource, load_config
from optap.tracing import Call, Handle, Run, Selector, untraced
from optap.tracing._hook_table import Hook
from optap.tracing._outside import Outside
from optap.tracing._rules import Rules
from optap.tracing._selectors import SelectorLike, as_selector
from optap.tracing._tracer import Tracer

# The attached taps, oldest first. It is weak, so that a model that is dropped takes its taps with it.
_attached: "weakref.WeakKeyDictionary[Tap, None]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def attached_to(model: nn.Module) -> Iterator[tuple["Tap", ModelSession]]:
    """The taps on `model`, on a part of it or on a model that contains it, each with that model's session."""
    with _lock:
        taps = list(_attached)
    modules = set(map(id, model.modules())) if taps else set()
    for tap in taps:
        for session in list(tap._models.values()):
            if not modules.isdisjoint(map(id, session.tracer.model.modules())):
                yield tap, session


def cut_short(tap: "Tap") -> None:
    """Tell `tap`, before it is detached, that its current step will not finish."""
    tap._is_cut_short = True


def run_all(actions: Iterable[Callable[[], object]]) -> None:
    """Run every action in order, even if some raise."""
    for action in (remaining := iter(list(actions))):
        try:
            action()
        except BaseException:
            run_all(remaining)
            raise


class Tap:
    """Features and hooks on one or more models, with one step count and one run folder.

    `attach` makes a tap for one model. Make one directly to `add` several; a selector of the
    config is then an error only when the tap is detached, if it matched in none.
    """

    def __init__(
        self,
        config: ConfigSource = None,
        *,
        out: Folder = None,
        resume: bool = False,
        group: Group = None,
        _model: Any = ...,
    ) -> None:
        self._config = load_config(config)
        with self._config.plugin_scope():
            self._rules = Rules(self._config.rules)
            self._reducer = reducer_for(self._config, group, out)
        self._unused = UnusedEntryReport(self._config)
        self._models: dict[str | None, ModelSession] = {}
        self._hooks: dict[Handle, tuple[Selector, list[tuple[Tracer, Hook]]]] = {}
        self._states: dict[str, Any] = {}  # loaded, for models that are not there yet
        self._attached = True
        self._is_cut_short = False  # the run has ended in the middle of a step
        first = None if _model is ... else self._prepare(_model, None)
        self._reducer.open(out, resume, self._unused)
        self._step = self._reducer.first_step
        if first is not None:
            try:
                self._open(first, None)
            except BaseException:
                self._reducer.close(None)
                raise
        with _lock:
            _attached[self] = None

    def __repr__(self) -> str:
        """Such as ``<Tap on Net: fake_quant(format='int4') on '*.mlp.*', 2 hooks; step 3>``."""
        models = [name or type(model).__name__ for name, model in self.models.items()]
        work = [entry.summary() for entry in self._config.entries]
        work = work if len(work) <= 4 else [*work[:3], f"{len(work) - 3} more entries"]
        if self._hooks:
            work.append(f"{len(self._hooks)} hook{'s' * (len(self._hooks) > 1)}")
        state = [f"step {self._step}" if self._attached else "detached"]
        if self.folder is not None:
            state.append(f"folder {self.folder}")
        return (
            f"<Tap on {', '.join(models) or 'no model'}: {', '.join(work) or 'no hooks'}; {', '.join(state)}>"
        )

    # Models

    @property
    def models(self) -> dict[str | None, nn.Module]:
        """The tapped models by name. The model of `attach` has none."""
        return {name: session.tracer.model for name, session in self._models.items()}

    def add(self, model: nn.Module, name: str) -> None:
        """Tap one more model. Its records carry `name` as ``model``."""
        self._check_attached()
        if name in self._models:
            raise OptapError(f"This tap has a model named {name!r} already.")
        if any(model is other for other in self.models.values()):
            raise OptapError(f"This tap has this {type(model).__name__} already.")
        if self._models and (given := [entry for entry in self._config.entries if entry.is_instance]):
            raise ConfigError(
                f"{given[0].where()}: one instance of {given[0].use} cannot serve several models. "
                "Give its class under 'use', so that each model gets its own."
            )
        self._open(self._prepare(model, name), name)

    def remove(self, model: nn.Module) -> None:
        """Stop tapping one model. What it has recorded stays."""
        for name, session in self._models.items():
            if session.tracer.model is model:
                del self._models[name]
                keep = partial(self._keep_states, session)
                run_all([*session.end_step(self._step), keep, partial(self._close, session)])
                return
        raise OptapError(f"This tap does not have this {type(model).__name__}.")

    def outside(self, name: str = "script") -> contextlib.AbstractContextManager[None]:
        """Tap the operators that this thread runs in a ``with`` block outside the tapped models: the loss.

        They are those of one more model, `name`, which has no modules. Their addresses are ``/log/0``
        and so on, and count from the start of each step. The block may span calls, steps or a whole run.
        """
        self._check_attached()
        if not isinstance(self.models.get(name), Outside):
            self.add(Outside(), name)
        tracer = self._models[name].tracer
        assert isinstance(tracer.model, Outside)
        return tracer.model._tap_block(tracer)

    def _prepare(self, model: nn.Module, name: str | None) -> ModelSession:
        def on_first_call(call: Call) -> None:
            self._reducer.buffer.note_operator(name, call.address, call.source)

        session = ModelSession(model, name, self._config, self._rules, self._reducer.buffer, on_first_call)
        self._unused.note_selectors(session)
        if session.modifies:
            self._warn_of_stacking(model)
        return session

    def _warn_of_stacking(self, model: nn.Module) -> None:
        others = {tap: None for tap, session in attached_to(model) if session.modifies and tap is not self}
        if others:
            warn_every_time(
                f"This {type(model).__name__} is modified already by {' and '.join(map(repr, others))}. "
                "The new tap's changes come on top, and detaching it leaves the others on. If a notebook "
                "cell ran twice, call optap.detach(model), which takes all taps off, and attach again."
            )

    def _open(self, session: ModelSession, name: str | None) -> None:
        try:
            self._load_states(session)
            session.open(self.folder, self._step)
        except BaseException:
            session.close()
            raise
        self._models[name] = session
        session.tracer.owner = self

    def _close(self, session: ModelSession) -> None:
        session.tracer.owner = None
        detachers = session.close()
        self._unused.note_outcome(session)
        run_all(detachers)

    # Hooks

    def before(self, selector: SelectorLike, hook: Callable[[Call], object]) -> Handle:
        """Call ``hook(call)`` before each selected operator. It may assign ``call.args`` and ``.kwargs``."""
        return self._hook("before", selector, hook)

    def after(self, selector: SelectorLike, hook: Callable[[Call, Any], Any]) -> Handle:
        """Call ``hook(call, output)`` after each selected operator. It returns a replacement, or None."""
        return self._hook("after", selector, hook)

    def around(self, selector: SelectorLike, hook: Callable[[Call, Run], Any]) -> Handle:
        """Call ``hook(call, run)`` in place of each selected operator; ``run()`` runs that.

        Unlike the other hooks, it is always called again when checkpointing recomputes the
        operator, with ``call.recomputing`` set.
        """
        return self._hook("around", selector, hook)

    def _hook(self, kind: Literal["before", "after", "around"], like: SelectorLike, function: Any) -> Handle:
        self._check_attached()
        selector = as_selector(like)
        tracers = [session.tracer for session in self._models.values()]
        if not tracers:
            raise OptapError("This tap has no model to hook. Add one first.")
        complaints = [tracer.index.complaints(selector) for tracer in tracers]
        for pattern, message in complaints[0].items():
            if all(pattern in others for others in complaints):
                raise ConfigError(message)
        hooks = [(tracer, tracer.hook(kind, selector, function)) for tracer in tracers]

        def remove() -> None:
            self._hooks.pop(handle, None)
            for tracer, hook in hooks:
                tracer.remove(hook)
                tracer.index.forget(selector)

        handle = Handle(remove)
        self._hooks[handle] = selector, hooks
        return handle

    # Steps and records

    @property
    def current_step(self) -> int:
        return self._step

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._reducer.folder

    @property
    def rank(self) -> int | None:
        """This process's global rank, in a job that has several."""
        return self._reducer.buffer.rank

    @property
    def records(self) -> list[dict[str, Any]]:
        """The latest records of finished steps. `read_records` gives all of a run folder's."""
        return self._reducer.records()

    def step(self) -> None:
        """End the current step: merge and write its records, and plan the next."""
        self._check_attached()
        if any(session.tracer.notices_graph_capture() for session in self._models.values()):
            return  # no kernel of the step has run, and reading results would break the capture
        try:
            self._end_step()
        finally:
            self._start_step(self._step + 1)

    def _start_step(self, step: int) -> None:
        self._step = step
        for session in self._models.values():
            session.start_step(step)

    def _end_step(self) -> None:
        actions = [action for session in self._models.values() for action in session.end_step(self._step)]
        if actions or self._reducer.buffer:
            with untraced():
                run_all([*actions, self._write])
        else:
            self._write()

    def _write(self) -> None:
        if not self._attached and self._step and not self._reducer.buffer:
            tracers = (session.tracer for session in self._models.values())
            if all(one.is_outside or not one.forwards for one in tracers):
                return  # what a script runs after its last step is no further one
        self._reducer.end_step(self._step, is_last=not self._attached, is_finished=not self._is_cut_short)

    def detach(self) -> None:
        """End an unfinished step, and leave the models exactly as they were. A second call does nothing."""
        self._detach(sys.exception(), quiet=False)  # as in a ``finally``

    def _detach(self, error: object, *, quiet: bool) -> None:
        if not self._attached:
            return
        self._attached, failing = False, is_failure(error)
        self._is_cut_short |= failing
        with _lock:
            _attached.pop(self, None)
        models, hooks = list(self._models.values()), list(self._hooks.values())
        unfinished = self._reducer.buffer or any(session.tracer.forwards for session in models)
        try:
            closing = [partial(self._close, session) for session in models]
            closing.append(partial(self._reducer.close, None if failing else self._unused))
            run_all([self._end_step, *closing] if unfinished else closing)
        finally:
            self._hooks.clear()
        if quiet:
            return
        for message in self._unused.warnings() if self._reducer.is_writer else ():
            warn(message)
        for selector, pairs in hooks:
            if any(tracer.has_run for tracer, _ in pairs) and not any(hook.fired for _, hook in pairs):
                texts = ", ".join(map(repr, selector.select))
                warn(
                    f"The hook on {texts} never fired: no operator that ran matched. `optap ops` lists them."
                )
        if self._reducer.is_writer and (errors := self._unused.errors()):
            raise ConfigError(errors)

    def _check_attached(self) -> None:
        if not self._attached:
            raise OptapError("This tap is detached. Attach a new one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object = None, *_: object) -> None:
        # After an error it is expected that some entries never fired, so there is no warning.
        self._detach(error or kind, quiet=kind is not None)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The step and the features' state, to save beside the model's."""
        features = dict(self._states)
        for session in self._models.values():
            features |= session.states()
        return {"version": 1, "step": self._step, "features": features}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave for the same config."""
        self._check_attached()
        if not isinstance(state, Mapping) or state.get("version") != 1:
            raise OptapError("This is no state of a tap, or it is that of a newer optap.")
        entries = [f"{index}:{entry.use}" for index, entry in enumerate(self._config.entries)]
        for key in state["features"]:
            if key.partition("@")[0] not in entries:
                raise ConfigError(f"The state holds the entry {key!r}, and this config has {entries}.")
        self._states = dict(state["features"])
        for session in self._models.values():
            self._load_states(session)
        self._start_step(state["step"])

    def _keep_states(self, session: ModelSession) -> None:
        """Keep the features' state of a removed model, in case a model is added under its name again."""
        self._states |= session.states()

    def _load_states(self, session: ModelSession) -> None:
        for key, feature in session.stateful().items():
            if key in self._states:
                feature.load_state_dict(self._states.pop(key))
        for feature in session.features:
            feature.forget_answers()
