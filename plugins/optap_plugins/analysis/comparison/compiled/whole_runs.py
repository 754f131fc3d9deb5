"""Judge whole runs of a compiled model against the same model's eager run."""

import math
from functools import partial

import attrs
import torch

from optap_plugins.analysis.comparison.case import Settings
from optap_plugins.analysis.comparison.compiled.trials import Criterion, is_newly_nonfinite
from optap_plugins.analysis.comparison.compiled.wide import wide_dtype, widening
from optap_plugins.analysis.comparison.experiments.noise import Noise, Rounding
from optap_plugins.analysis.comparison.experiments.scores import Errors, Item, Parameters, Scorer
from optap_plugins.analysis.comparison.precision import HARMFUL
from optap_plugins.analysis.comparison.runs.recording import run_for_results
from optap_plugins.analysis.comparison.runs.runner import Hook, ModelRunner
from optap_plugins.analysis.comparison.runs.tape import Results, Tape, coarsest


@attrs.frozen
class WholeRun:
    """The results and gradients of one run, and how they compare with eager's."""

    results: Results
    errors: Errors
    wrong: Errors
    """Those of the `errors` that the criterion does not allow."""
    more_precise: Errors
    """Those that are beyond the noise only because eager rounds more."""


class RunJudge:
    """Runs the model under whichever stance is set, and judges that against its eager `tape`."""

    def __init__(self, runner: ModelRunner, tape: Tape, settings: Settings, criterion: Criterion) -> None:
        self.runner, self.tape, self._settings, self._criterion = runner, tape, settings, criterion
        self._eager = tape.untapped or tape.tapped
        self._scorer = self._scorer_for(self._eager)
        activations = tape.activations()
        roundings = {
            call.key: Rounding({}, tape.values[call.outputs[0]].dtype, call.outputs[0] in activations)
            for call in tape.calls
            if call.computes and tape.values[call.outputs[0]].is_float
        }
        self._dtype = coarsest(it.results for it in roundings.values())
        announce = partial(settings.bars.stage, "Measuring the rounding noise", None)
        self.noise = Noise(runner, self._scorer, [], self._dtype, [], settings.memory_mb, announce, roundings)
        self._unrounded: Scorer | Exception | None = None

    def _scorer_for(self, target: Results) -> Scorer:
        parameters = [Parameters((it,), (it,)) for it in self.tape.trainable]
        return Scorer(self.tape, target, {it: it for it in self._eager.outputs}, parameters)

    def run(self, *hooks: Hook) -> Results:
        return run_for_results(self.runner, self.tape, self._eager, *hooks)

    def judge(self, results: Results) -> WholeRun:
        """Call it where compiled regions run eagerly, as it may run the model again."""
        errors = self._scorer.of_tape(self.tape, results)
        if self._criterion == "finite":
            wrong = {item: math.inf for item, it in errors.items() if it and self._is_lost(item, results)}
            return WholeRun(results, errors, wrong, {})
        wrong = {item: it for item, it in errors.items() if not it <= self._settings.tolerance}
        if self._criterion == "bits":
            return WholeRun(results, errors, wrong, {})
        wrong = {item: errors[item] for item in self.noise.exceeding(wrong)}
        precise = self._more_precise(results, wrong) if wrong else {}
        return WholeRun(
            results, errors, {item: it for item, it in wrong.items() if item not in precise}, precise
        )

    def _is_lost(self, item: Item, results: Results) -> bool:
        numbers = [
            (it.outputs if item.kind == "result" else it.gradients).get(item.name)
            for it in (results, self._eager)
        ]
        if numbers[0] is None:
            return False
        got = self.tape.store.get(numbers[0])
        return is_newly_nonfinite(
            got, torch.zeros_like(got) if numbers[1] is None else self.tape.store.get(numbers[1])
        )

    def _more_precise(self, results: Results, wrong: Errors) -> Errors:
        """Those that are clearly nearer than eager's to a run that never rounds to the model's dtypes."""
        if self._unrounded is None:
            self._settings.bars.stage("Running the model without rounding", None)
            try:
                self._unrounded = self._scorer_for(self.run(widening(wide_dtype(self._dtype))))
            except Exception as error:  # then no error is excused
                self._unrounded = error.with_traceback(None)
        if isinstance(self._unrounded, Exception):
            return {}
        ours, eager = (self._unrounded.of_tape(self.tape, it) for it in (results, self._eager))

        def is_nearer(item: Item) -> bool:
            far = eager.get(item, 0.0)
            return ours.get(item, math.inf) <= (far / 2 if math.isfinite(far) else HARMFUL)

        return {item: error for item, error in wrong.items() if is_nearer(item)}
