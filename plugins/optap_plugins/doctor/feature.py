"""The ``doctor`` feature: it makes the checks, and calls them as the script runs."""

import contextlib
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
from torch import nn

import optap
from optap.features import FeatureTap
from optap.provisional import captures_noticed, is_capturing_graph, is_transformed, warn
from optap.tracing import Call, Handle, Run, Selector
from optap_plugins import _torch
from optap_plugins.autotap.calls import watch_calls
from optap_plugins.autotap.frames import script_line
from optap_plugins.doctor.context import CheckContext, ModelWatch
from optap_plugins.doctor.inspection import EagerStance, Inspection
from optap_plugins.doctor.protocol import METHODS
from optap_plugins.doctor.tape import ModelCall, Recorder
from optap_plugins.doctor.verdict import summary_of
from optap_plugins.features import CHECKS
from optap_plugins.features.training.feature import Training
from optap_plugins.features.training.steps import OptimizerStep, StepWatch
from optap_plugins.findings import finding_lines
from optap_plugins.plugin_specs import RegisteredName

if TYPE_CHECKING:
    CheckName: TypeAlias = str
else:
    CheckName = RegisteredName("check")

_OWN = tuple(f"optap:{name}" for name in CHECKS)


class _Shared:
    """What the doctors of all of a tap's models have in common. It hears of the script's calls for them."""

    def __init__(self) -> None:
        self.doctors: list[Doctor] = []
        self.recorder = Recorder()
        self.eager = EagerStance()
        self.reported: set[str] = set()
        self.names: set[str | None] = set()  # of all models so far
        self._handle: Handle | None = None
        self._called: list[Doctor] = []
        self._owners: dict[int, tuple[weakref.ref[nn.Module], list[Doctor]]] = {}  # by the module's id

    def add(self, doctor: "Doctor") -> None:
        self.doctors.append(doctor)
        self._owners.clear()
        self._handle = self._handle or watch_calls(self)
        self.recorder.models[doctor._watch.tap.name] = doctor._watch.tap.model

    def remove(self, doctor: "Doctor") -> None:
        self.doctors = [one for one in self.doctors if one is not doctor]
        self._owners.clear()
        self._called = []
        del self.recorder.models[doctor._watch.tap.name]
        if not self.doctors and self._handle is not None:
            self._handle.remove()
            self._handle = None
            self.recorder.clear()

    def _doctors_of(self, module: nn.Module) -> list["Doctor"]:
        """Those whose models `module` is a part of, or holds."""
        known = self._owners.get(id(module))
        if known is None or known[0]() is not module:
            if len(self._owners) > 1024:  # a script may make a module anew on every step
                self._owners.clear()
            members = set(map(id, module.modules()))
            models = ((one, one._watch.tap.model) for one in self.doctors)
            found = [one for one, model in models if not members.isdisjoint(map(id, model.modules()))]
            known = self._owners[id(module)] = weakref.ref(module), found
        return known[1]

    def before_call(self, module: nn.Module, caller: FrameType) -> None:
        self.recorder.pause()
        self._called = []
        if is_transformed() or is_capturing_graph():
            return
        call, self._called = ModelCall.of(module, caller), self._doctors_of(module)
        self.recorder.before_call(call)
        for doctor in self._called:
            if doctor._watch.parameters:
                for other in self.doctors:
                    other._watch.is_last_called = other in self._called
            doctor._before_call(call)

    def after_call(self, module: nn.Module, output: Any) -> None:
        for doctor in self._called:
            doctor._after_call(output)
        self.recorder.after_call(output)


@attrs.define(eq=False)
class _Running:
    """One check at work on one model."""

    name: str
    plugin: Any
    context: CheckContext
    error: str | None = None


@attrs.define(kw_only=True, eq=False)
class Doctor:
    """Finds what is wrong with a training run, with no reference: lost updates, stale gradients, spikes...

    Options:
        checks: the checks to run. Default: optap's own.
        also: further checks to run, such as another plugin's.
        ignore: the names of checks to leave out, and selectors of operators and parameters not to report.
        curves: also record what the training feature does: the loss, the learning rate and the gradient norm.
        action: what a finding does beside its record: warn, print (a line on stderr), or record (no more).
    """

    checks: tuple[CheckName, ...] | None = None
    also: tuple[CheckName, ...] = ()
    ignore: tuple[str, ...] = ()
    curves: bool = True
    action: Literal["warn", "print", "record"] = "warn"
    _factories: dict[str, Any] = attrs.field(init=False, repr=False)
    _ignored: Selector | None = attrs.field(init=False, repr=False)
    _shared: _Shared = attrs.field(init=False, repr=False)
    _watch: ModelWatch = attrs.field(init=False, repr=False)
    _running: list[_Running] = attrs.field(init=False, factory=list, repr=False)
    _methods: dict[str, list[tuple[_Running, Callable[..., None]]]] = attrs.field(init=False, repr=False)
    # Those of `_methods` that have not asked to be skipped. It is `_methods` itself during an inspection.
    _active: dict[str, list[tuple[_Running, Callable[..., None]]]] = attrs.field(init=False, repr=False)
    _training: Training | None = attrs.field(init=False, default=None, repr=False)
    _inspection: Inspection = attrs.field(init=False, repr=False)
    _ended: int | None = attrs.field(init=False, default=None, repr=False)  # the last step that has
    _has_calls: bool = attrs.field(init=False, default=False, repr=False)  # in the tap's current step
    _counts: Counter[str] = attrs.field(init=False, factory=Counter, repr=False)
    _earlier_captures: int = attrs.field(init=False, factory=captures_noticed, repr=False)

    def __attrs_post_init__(self) -> None:
        chosen = dict.fromkeys((*(_OWN if self.checks is None else self.checks), *self.also))
        names = {name: name.rpartition(":")[2] for name in chosen}
        known = {*CHECKS, *names.values()}
        self._factories = {
            bare: optap.plugins.get("check", name) for name, bare in names.items() if bare not in self.ignore
        }
        if not self._factories:
            raise optap.ConfigError(f"doctor has no check left to run. Choose from: {', '.join(CHECKS)}.")
        selectors = [text for text in self.ignore if text not in known]
        self._ignored = Selector(selectors) if selectors else None

    def attach(self, tap: FeatureTap) -> None:
        self._shared = shared = tap.shared.get(_Shared) or tap.shared.setdefault(_Shared, _Shared())
        steps = StepWatch.of(tap)
        self._watch = ModelWatch(tap, steps, shared.recorder, self._ignored, self._record, shared.reported)
        with optap.untraced():
            self._watch.list_parameters()
        # A loss that the script makes anew on each step would be inspected on each.
        if self._watch.parameters or tap.name not in shared.names:
            made = ((name, _create(name, factory)) for name, factory in self._factories.items())
            self._running = [_Running(name, check, CheckContext(self._watch, name)) for name, check in made]
        shared.names.add(tap.name)
        self._methods = {
            method: [
                (one, getattr(one.plugin, method)) for one in self._running if hasattr(one.plugin, method)
            ]
            for method in METHODS
        }
        self._active = self._methods
        hook = self._around if self._methods["on_operator"] or self._methods["on_recomputation"] else None
        self._inspection = Inspection(self._watch, hook, self._on_unaddressed, shared.eager)
        if not shared.doctors:
            steps.on_begin = shared.recorder.pause
            steps.before[:] = [shared.recorder.end_tape]  # before any check reads the tape or the step
        shared.add(self)
        steps.before.append(self._before_optimizer)
        steps.after.append(self._after_optimizer)
        steps.losses.callbacks.append(self._on_backward)
        if self.curves:
            self._training = Training()
            self._training.attach(tap)
        self._begin_step()

    def _tell(self, method: str, *args: Any) -> None:
        for running, function in self._active[method]:
            if running.error is None and (not self._watch.has_diverged or running.name == "nan"):
                try:
                    function(running.context, *args)
                except Exception as error:
                    running.error = f"{type(error).__name__}: {error}"
                    warn(f"doctor's check {running.name} failed, and is called no more. {running.error}")
                if running.context._is_idle:
                    running.context._is_idle = False
                    if self._active is not self._methods:
                        self._active[method] = [one for one in self._active[method] if one[0] is not running]

    def _record(self, finding: optap.Finding) -> None:
        tap = self._watch.tap
        self._shared.reported.add(finding.kind)
        finding = attrs.evolve(finding, model=finding.model or tap.name)
        finding.record(tap)
        lines = finding_lines(attrs.evolve(finding, rank=tap.rank))
        if self.action == "warn":
            warn("\n".join(lines))
        elif self.action == "print":
            with contextlib.suppress(OSError, ValueError):  # the script may have closed the stream
                print(f"optap: {finding.kind}: {lines[0].partition(': ')[2]}", file=sys.stderr, flush=True)

    # Operators

    def _around(self, call: Call, run: Run) -> Any:
        output = run(in_place=True)
        # A dispatch mode, as selective checkpointing has, would take the checks' operators for the model's.
        if not (is_transformed() or is_capturing_graph() or _torch.has_dispatch_modes()):
            self._tell("on_recomputation" if call.recomputing else "on_operator", call, output)
        return output

    def _on_unaddressed(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """``item()``, ``float()`` and ``tolist()`` are no operators, and yet they cut the graph."""
        if type(result) in (float, list) and args and getattr(args[0], "requires_grad", False):
            with optap.untraced():
                op, source = "item" if type(result) is float else "tolist", script_line(sys._getframe())
                self._tell("on_outside", op, [args[0]], result, source or "")

    def _on_outside(self, *facts: Any) -> None:
        with optap.untraced():
            for doctor in self._shared.doctors:
                if doctor._watch.is_inspected:
                    doctor._tell("on_outside", *facts)

    # The script's calls and steps

    def _before_call(self, call: ModelCall) -> None:
        watch = self._watch
        watch.call = call
        if not watch.tap.is_due:
            return
        if watch.is_inspected and not watch.parameters:
            with optap.untraced():
                watch.list_parameters()  # those of a lazy module
        self._has_calls = True
        self._inspection.before_call(call)
        if watch.is_call_inspected:
            self._active = self._methods

    def _after_call(self, output: Any) -> None:
        if self._watch.tap.is_due:
            if self._active["after_call"]:
                with optap.untraced():
                    self._tell("after_call", output)
            self._inspection.after_call()
        if (call := self._watch.call) is not None:
            call.args, call.kwargs, call.tensors = (), {}, []  # the tape has what is needed later

    def _on_backward(self, _: object) -> None:
        self._watch.backwards += 1

    def _before_optimizer(self, step: OptimizerStep) -> None:
        watch = self._watch
        watch.gradients.update()
        self._counts["updates"] += step.owner is watch.tap
        watch.note_change(step)
        if math.isfinite(step.grad_norm + (step.loss or 0)):
            watch.has_diverged = False
        elif step.owner is watch.tap:
            watch.has_diverged = True  # the other checks would only find what follows from that
        self._tell("before_optimizer", step)

    def _after_optimizer(self, step: OptimizerStep) -> None:
        self._tell("after_optimizer", step)

    def _begin_step(self) -> None:
        self._inspection.begin_step()
        if self._watch.is_inspected:
            self._active = self._methods
        elif self._active is self._methods:
            self._active = dict(self._methods)
        inspected = [doctor for doctor in self._shared.doctors if doctor._watch.is_inspected]
        self._shared.recorder.on_operator = self._on_outside if inspected else None

    def end_step(self, step: int) -> None:
        watch, recorder = self._watch, self._shared.recorder
        is_trained, is_due = watch.steps.is_trained(watch.tap), watch.tap.is_due
        if is_trained:
            recorder.pause()
        watch.gradients.update()
        if is_due:
            self._counts["inspected"] += watch.is_inspected
            self._tell("end_step")  # the tap ends a step untraced
        if self._training is not None:
            self._training.end_step(step)
        # A model without weights may be removed in the middle of a step, which calls this too.
        if is_trained:
            watch.steps.end_step()
            watch.steps.losses.take()
            recorder.clear()
        if is_due:
            watch.next_step()
        self._has_calls = False
        self._ended = step
        self._begin_step()

    def detach(self) -> None:
        watch, counts = self._watch, self._counts
        if watch.steps.is_trained(watch.tap):
            self._shared.recorder.pause()
        try:
            with optap.untraced():
                if (self._has_calls or counts["updates"]) and not watch.age:  # nobody has ended a step
                    self._tell("end_step")
                watch.has_diverged = False
                watch.last_step = None if self._has_calls else self._ended
                watch.gradients.update()
                self._tell("finish")
            if watch.parameters or any(one.error for one in self._running):
                outcomes = [
                    (one.name, one.plugin, one.context._has_checked, one.error) for one in self._running
                ]
                counts["captures"] = captures_noticed() - self._earlier_captures
                counts["steps"], counts["backwards"] = watch.age, watch.backwards
                summary_of(outcomes, counts).record(watch.tap)
        finally:
            self._inspection.close()
            watch.gradients.close()
            watch.steps.before.remove(self._before_optimizer)
            watch.steps.after.remove(self._after_optimizer)
            watch.steps.losses.callbacks.remove(self._on_backward)
            if self._training is not None:
                self._training.detach()
            watch.steps.remove(watch.tap)
            self._shared.remove(self)


def _create(name: str, factory: Callable[[], Any]) -> Any:
    check = factory()
    if not any(hasattr(check, method) for method in METHODS):
        raise optap.PluginError(f"The check {name!r} has none of the methods {', '.join(METHODS)}.")
    return check
