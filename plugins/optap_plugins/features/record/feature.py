"""The ``record`` feature."""

import zlib
from typing import Any

import attrs
import torch

from optap.features import FeatureTap, Site
from optap.provisional import Schedule, is_transformed
from optap.tracing import Call, Handle, Run
from optap_plugins._torch import clipping_frame
from optap_plugins.features.record.calls import calling_frame
from optap_plugins.features.record.draws import Draws, may_draw, run_drawing
from optap_plugins.features.record.recorder import Recorder
from optap_plugins.kernels import Kernels

_SEED = "optap.record.seed"


@attrs.define(kw_only=True, eq=False)
class Record:
    """Keeps sketches of the data, each operator's result and gradient, and the parameters, for optap diff.

    Options:
        full: pairs of a first and a last step to record in full; the others get only the data, the loss and
            the optimizer's options. Default: the first 16, and then each power of two; or, if the entry has
            a schedule, all that are due.
        operators: record the operators too. Without them, torch.compile can stay on.
        draws: the random numbers of the models' operators: the script's own; the same in any run with the
            same shapes; or none for dropout, and the same for the others.
        steps: end the script, with the status 0, after this many steps.
        command: how the script was started, for the commands that optap diff prints.
    """

    full: tuple[tuple[int, int | None], ...] | None = None
    operators: bool = True
    draws: Draws = "own"
    steps: int | None = attrs.field(default=None, validator=attrs.validators.optional(attrs.validators.ge(1)))
    command: dict[str, str] | None = None
    default_tensors = ("grad", "update")

    _tap: FeatureTap = attrs.field(init=False, repr=False)
    _recorder: Recorder = attrs.field(init=False, repr=False)
    _kernels: Kernels = attrs.field(init=False, factory=Kernels, repr=False)
    _hook: Handle | None = attrs.field(init=False, default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        Schedule(windows=self.full)  # which checks them

    def attach(self, tap: FeatureTap) -> None:
        self._tap = tap
        if not (tap.shared.get(Recorder) and tap.shared[Recorder].taps):
            first = tap.shared.setdefault("first step", tap.current_step)
            facts = {"draws": self.draws, "operators": self.operators}
            tap.shared[Recorder] = Recorder(first, self.full, facts, self._kernels, operators=self.operators)
        self._recorder = recorder = tap.shared[Recorder]
        recorder.add(tap)
        tap.before_forward(self._before_forward)
        tap.after_forward(lambda *_: recorder.calls.after_forward(tap))
        self._plan(tap.current_step)

    def _plan(self, step: int) -> None:
        changes_draws = self.draws != "own" and not self._tap.is_outside
        is_wanted = changes_draws or self._recorder.has_operators(step)
        if is_wanted and self._hook is None:
            self._hook = self._tap.around("*", self._around)
        elif not is_wanted and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _before_forward(self, *call: Any) -> None:
        if self._recorder.sync() is not None:
            self._recorder.calls.before_forward(self._tap, *call)

    def _around(self, call: Call, run: Run) -> Any:
        recorder, tap = self._recorder, self._tap
        if is_transformed() or recorder.sync() is None:
            return run(in_place=True)
        begun = recorder.calls.begin(tap, call) if recorder.has_operators(call.step) else None
        if begun is not None:
            recorder.note_autocast()
        draws = 0
        if may_draw(call.op) and tap.is_outside:
            result, draws = run_drawing(call, run, "own", 0)
        elif may_draw(call.op):
            if _SEED not in call.memory:  # a recomputation must draw the same again
                number = next(recorder.draws) if call.owner.training else -1
                call.memory[_SEED] = zlib.crc32(repr((call.step, tap.rank or 0, number)).encode())
            result, draws = run_drawing(call, run, self.draws, call.memory[_SEED])
        else:
            result = run(in_place=True)
        if begun is not None:
            recorder.calls.end(begun, call, result, draws)
        elif call.op == "clamp" and clipping_frame(calling_frame()) is not None:
            recorder.on_clipping(result)
        return result

    def inspect_tensor_enabled(self, site: Site, step: int) -> bool:
        return self._recorder.is_full(step)

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() or tensor.is_complex()

    def inspect_tensor(self, site: Site, tensor: torch.Tensor) -> None:
        self._recorder.on_parameter(site, tensor)

    def end_step(self, step: int) -> None:
        recorder = self._recorder
        recorder.end_step(step)
        recorder.is_scheduled |= not self._tap.is_due
        self._plan(step + 1)
        # A model that is removed in the middle of a step ends the step too, but the first one stays.
        is_last = self.steps is not None and step + 1 == recorder.first_step + self.steps
        if is_last and self._tap is next(iter(recorder.taps)):
            raise SystemExit(0)

    def detach(self) -> None:
        self._recorder.remove(self._tap)
