"""The check ``nan``."""

import math
from typing import Any

import attrs
import torch

from optap.provisional import captures_noticed
from optap_plugins.doctor.context import CheckContext
from optap_plugins.doctor.replay import ReplayError
from optap_plugins.doctor.samples import largest, read, readable, some_of
from optap_plugins.doctor.tape import Tape, results_in
from optap_plugins.features.nonfinite.findings import RECEIVED, as_finding
from optap_plugins.features.nonfinite.optimizers import blame_optimizer
from optap_plugins.features.training.losses import Backward
from optap_plugins.features.training.steps import OptimizerStep, total_loss
from optap_plugins.wording import GRAPH_NOT_CHECKED

_NONFINITE = {"use": "nonfinite", "action": "record"}
_ADVICE = "optap nan taps every operator of every step, and will name the one that makes it."
_DISCARDED = "The script has discarded gradients whose norm is not finite"
_LAST_CALLS = 64  # more entries than this are an evaluation, and not a step that was cut short
_SKIPPED_STEPS = 50  # in a row, after which a GradScaler is not merely looking for its scale


def _not_finite(tensors: dict[str, Any]) -> list[str]:
    found = ((name, readable(tensor)) for name, tensor in tensors.items())
    values = {name: one for name, one in found if one is not None and one.is_floating_point()}
    # A sum is the fastest test, but it may overflow where no element does.
    sums = read({name: one.sum() for name, one in values.items()})
    sizes = read({name: largest(values[name]) for name, total in sums.items() if not math.isfinite(total)})
    return [name for name, size in sizes.items() if not math.isfinite(size)]


class Nan:
    """Finds where a NaN or an overflow is born, by running the step again that shows one.

    Its findings have the kinds of the nonfinite feature, such as nan and overflow.
    """

    needs = "a backward pass or an evaluation"

    def __init__(self) -> None:
        self._last: OptimizerStep | None = None  # the latest, if its gradients were finite
        self._last_step = 0
        self._older: set[str] = set()
        self._skipped = 0
        self._unfinished: Tape | None = None  # of the latest step, if that had no backward pass
        self._is_done = False
        self._has_float16 = False  # a replay has shown it inside a model
        self._earlier_captures = captures_noticed()

    def before_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        if not context.owns(step) or self._is_done:
            return
        context.note_checked()
        if self._last is None:  # no step is to blame for what was there before it
            self._older = set(_not_finite(context.parameters))
        loss, self._skipped = step.loss or 0.0, 0
        # A GradScaler leaves it to a fused optimizer to skip a step whose gradients have overflowed.
        is_scaled = getattr(step.optimizer, "found_inf", None) is not None
        if math.isfinite(loss) and (is_scaled or math.isfinite(step.grad_norm)):
            if context.tape.tested and _not_finite({str(id(one)): one for one in context.tape.tested}):
                symptom = "The script has skipped a batch whose loss is not finite"
                self._explain(context, context.tape, symptom, context.backward_source)
            elif context.tape.earlier_norms:
                self._judge_discarded(context, context.tape, step.backwards)
            self._last, self._last_step = step, context.step
        elif not math.isfinite(loss):
            self._explain(context, context.tape, f"The loss is {loss}", context.backward_source)
        elif names := _not_finite(
            {context.name_of(one) or "a parameter": one.grad for one in step.parameters}
        ):
            symptom = f"The loss is finite, and the gradient of {some_of(names)} is not"
            self._explain(context, context.tape, symptom, context.backward_source, parameter=names[0])

    def _judge_discarded(self, context: CheckContext, tape: Tape, backwards: list[Backward]) -> None:
        """Report gradients that were not finite when the script tested or clipped them."""
        if all(math.isfinite(sum(one.norms or one.device_norms.tolist())) for one in tape.earlier_norms):
            return
        # Whatever scales a loss lets the gradients overflow now and then, to find its scale.
        dtypes = {one.dtype for one in context.parameters.values()}
        dtypes |= {entry.autocast[1] for entry in tape.entries if entry.autocast}
        is_scaled = any(one.scale is not None for one in backwards)
        if not (is_scaled or self._has_float16 or torch.float16 in dtypes):
            self._explain(context, tape, _DISCARDED, context.backward_source)

    def _judge_skipped(self, context: CheckContext) -> None:
        """The same for backward passes that no optimizer's step has followed."""
        context.open_tape.skip_step()
        self._judge_discarded(context, context.open_tape, context.pending_backwards)

    def after_optimizer(self, context: CheckContext, step: OptimizerStep) -> None:
        """A weight may be spoiled long before a loss shows it, as a row of an embedding may."""
        context.skip_until_inspected()
        if context.is_inspected and step is self._last and not self._is_done:
            self._blame_weights(context)

    def end_step(self, context: CheckContext) -> None:
        """No optimizer has stepped for these backward passes: a GradScaler skips, or the script has none."""
        backwards = context.pending_backwards
        self._unfinished = None if backwards else context.open_tape
        if not backwards or self._is_done or (loss := total_loss(backwards)) is None:
            return
        context.note_checked()
        scale = backwards[-1].scale
        self._skipped += scale is not None
        # The scale itself can make the loss infinite, in float16.
        if math.isnan(value := loss.item()) or (scale is None and math.isinf(value)):
            self._explain(context, context.open_tape, f"The loss is {value}", backwards[-1].source)
        elif self._skipped >= _SKIPPED_STEPS or (scale is not None and scale.item() <= 1):
            symptom = (
                f"The GradScaler has skipped {self._skipped} steps in a row, "
                "for gradients that are not finite"
            )
            self._explain(context, context.open_tape, symptom, backwards[-1].source)
        elif scale is None:
            self._judge_skipped(context)

    def after_call(self, context: CheckContext, output: Any) -> None:
        call = context.call
        if self._is_done or call is None or call.has_gradients or not context.is_call_inspected:
            return context.skip_until_inspected()
        context.note_checked()
        results = (readable(one) for one in results_in(output))
        peaks = read(
            {at: one.amax() for at, one in enumerate(results) if one is not None and one.is_floating_point()}
        )
        # Masked logits are -inf.
        if any(math.isnan(peak) or peak == math.inf for peak in peaks.values()):
            tape = Tape()
            tape.add_results(tape.add_call(call), results_in(output))
            self._explain(context, tape, "The model's result is not finite", call.source)

    def finish(self, context: CheckContext) -> None:
        if not self._is_done:
            self._blame_weights(context)  # the last step has no loss after it
        if not self._is_done and context.pending_backwards:
            self._judge_skipped(context)
        # A NaN may have ended the script before its backward pass: many operators refuse one.
        tape = context.open_tape if context.open_tape.entries else self._unfinished
        is_forward = tape is not None and all(entry.function is not None for entry in tape.entries)
        if not self._is_done and tape is not None and is_forward and 0 < len(tape.entries) <= _LAST_CALLS:
            self._explain(context, tape, None, None)
        self._last = self._unfinished = None

    def _blame_weights(self, context: CheckContext) -> bool:
        """Report the weights that the last optimizer step has made non-finite, if there are any."""
        if (last := self._last) is None:
            return False
        held = {
            name: one for one in last.parameters if (name := context.name_of(one)) and name not in self._older
        }
        if not (names := _not_finite(held)):
            return False
        self._is_done = True
        norm = last.norms[next(at for at, one in enumerate(last.parameters) if one is held[names[0]])]
        message, advice, details = blame_optimizer(
            last.optimizer, last.groups, held[names[0]], names[0], norm
        )
        if "option" not in details and captures_noticed() > self._earlier_captures:
            message = f"{names[0]} is not finite, and a graph's replay may have made it so."
            context.report(message, level="fault", advice=GRAPH_NOT_CHECKED, parameter=names[0])
        elif not (details.get("option") == "eps" and context.has_reported("lost_updates")):
            place: dict[str, Any] = {"parameter": names[0], "source": last.source, "step": self._last_step}
            context.report(message, level="fault", advice=advice, details=details, **place)
        return True

    def _explain(
        self, context: CheckContext, tape: Tape, symptom: str | None, source: str | None, **place: Any
    ) -> None:
        if context.has_reported("nan", "overflow", "inf") or self._blame_weights(context):
            self._is_done = True
            return
        self._is_done = True
        try:
            with torch.enable_grad():
                records = context.replay(tape, [_NONFINITE | {"loss_scaling": False}]).records
            reason = "When the step ran again, all was finite, so it may come from another rank or a hook."
        except ReplayError as error:
            records, reason = (
                error.records,
                f"optap could not run the step again to find the operator: {error}.",
            )
        if records and symptom == _DISCARDED and records[0]["values"].get("dtype") == "float16":
            self._has_float16, self._is_done = True, False
        elif records:
            found = as_finding(records[0])
            fields = attrs.asdict(
                found, recurse=False, filter=lambda field, _: field.name not in ("step", "rank")
            )
            facts = {key: value for key, value in records[0]["values"].items() if key not in fields}
            is_born_here = found.kind not in RECEIVED or context.rank is None or found.kind == "input"
            fields |= {
                "feature": None,
                "model": found.model or None,
                "details": facts | {"is_explained": is_born_here},
            }
            if found.kind == "overflow" and context.has_reported("growth"):
                fields["advice"] = (
                    "Values were growing before this step: mend the cause of that finding first."
                )
            context.report(**fields)
        elif symptom is not None:
            details = {"is_explained": False}
            context.report(
                f"{symptom}. {reason}", level="fault", advice=_ADVICE, source=source, details=details, **place
            )
