"""The runs of a comparison by rows: measure their errors, match their rows, and run the candidate again."""

import contextlib
import math
from collections.abc import Sequence

from optap_plugins.analysis.comparison.case import Settings, Side, paired_outputs
from optap_plugins.analysis.comparison.culprit import Attempt
from optap_plugins.analysis.comparison.experiments.scores import Errors, Parameters, Scorer, largest
from optap_plugins.analysis.comparison.runs.inputs_outputs import named_outputs
from optap_plugins.analysis.comparison.runs.recording import record
from optap_plugins.analysis.comparison.runs.runner import Hook, describe
from optap_plugins.analysis.comparison.runs.tape import Tape
from optap_plugins.analysis.comparison.two_ways.correspondence import recheck
from optap_plugins.analysis.comparison.two_ways.groups import group_calls, same_weights
from optap_plugins.analysis.comparison.two_ways.relevance import relevance
from optap_plugins.analysis.comparison.two_ways.row_case import RowCase, Yardstick
from optap_plugins.analysis.comparison.two_ways.row_noise import sample_noise
from optap_plugins.analysis.comparison.two_ways.splicing import Splice, splicing
from optap_plugins.analysis.comparison.two_ways.splitting import is_rearranged
from optap_plugins.capture import TensorStore


class RowRuns:
    """Measures runs of the candidate against the reference's. `RowVerdict` asks for them."""

    def __init__(self, stack: contextlib.ExitStack, ours: Side, theirs: Side, settings: Settings) -> None:
        assert theirs.runner is not None
        self.runner, self._stack, self._settings = theirs.runner, stack, settings
        self.hooks: list[Hook] = []
        """Those of every further run of the candidate."""
        self.failures: list[str] = []
        """A note for each further run that raised."""
        reference, candidate = ours.tape, theirs.tape
        self.outputs = paired_outputs(reference, candidate)
        parameters = _parameters(reference, candidate)
        self.scorer = Scorer(reference, reference.tapped, self.outputs, parameters)
        self.errors = self.scorer.of_tape(candidate, candidate.tapped)
        """Those of the first tapped runs."""
        real = Scorer(reference, reference.untapped or reference.tapped, self.outputs, parameters)
        self.real_errors = real.of_tape(candidate, candidate.untapped or candidate.tapped)
        """Those of the untapped runs."""
        # An item may appear only untapped, as a gradient that is otherwise missing on both sides.
        self.scorer.sizes = real.sizes | self.scorer.sizes
        self.scorer.dtypes = real.dtypes | self.scorer.dtypes
        groups = group_calls(reference, candidate)
        self.noise, noisy = sample_noise(ours, candidate, groups, self.scorer, settings, self._store())
        self._yardstick = Yardstick(
            reference,
            relevance(reference, [reference.tapped.outputs[it] for it in self.outputs], self._store()),
            None if settings.strict else noisy,
            is_rearranged(reference, candidate),
        )

    def _store(self) -> TensorStore:
        """Up to six are in use at one time."""
        return self._stack.enter_context(TensorStore(memory_mb=self._settings.memory_mb / 6))

    def wrong(self, errors: Errors, kinds: Sequence[str] = ("result", "gradient")) -> Errors:
        """The results that rounding does not explain; or if there are none, such gradients."""
        for kind in kinds:
            part = {item: error for item, error in errors.items() if item.kind == kind and error}
            if wrong := part if self._settings.strict else self.noise.exceeding(part):
                return {item: part[item] for item in wrong}
        return {}

    def examine(self, tape: Tape) -> RowCase:
        groups, bars = group_calls(self._yardstick.tape, tape), self._settings.bars
        bars.stage("Matching rows", len(groups))
        gradients = relevance(tape, [tape.tapped.outputs[it] for it in self.outputs.values()], self._store())
        case = RowCase(self._yardstick, tape, gradients, groups, bars.advance)
        recheck(case)
        return case

    def rerun(self, *hooks: Hook) -> RowCase | None:
        """None if the candidate cannot run with these hooks."""
        self._settings.bars.stage("Running the candidate again", None)
        tape = Tape(self._store())
        try:
            record(self.runner, tape, self._settings.bars.advance, *hooks, *self.hooks)
        except Exception as error:  # the verdict stands without the further run
            self.failures.append(f"The candidate did not run with the repair: {describe(error)}")
            return None
        return self.examine(tape)

    def attempt(self, splices: Sequence[Splice], wrong: Errors) -> Attempt | None:
        """What a repair does to the `wrong` errors. None if the candidate cannot run with it."""
        self._settings.bars.stage("Trying a repair", None)
        gradients = any(item.kind == "gradient" for item in wrong)
        try:
            with (
                TensorStore(memory_mb=self._settings.memory_mb / 6) as store,
                self.runner.run(splicing(splices), *self.hooks, gradients=gradients) as run,
            ):
                result = run.forward()
                if gradients:
                    run.backward(result, store.put)
                source = (lambda name: store.get(name) if name in store else None) if gradients else None
                errors = self.scorer.errors(named_outputs(result).get, source, is_reference=False)
        except Exception as error:  # the verdict stands, unconfirmed
            self.failures.append(f"The candidate did not run with the repair: {describe(error)}")
            return None
        is_within_noise = all(errors.get(it, math.inf) <= self.noise.limit(it) for it in wrong)
        return Attempt((), list(wrong), largest(wrong, wrong), largest(errors, wrong), is_within_noise)


def _parameters(reference: Tape, candidate: Tape) -> list[Parameters]:
    """Those of both sides that hold the same numbers or have the same name, and the example's tensors."""
    weights = same_weights(reference, candidate).items()
    names = {reference.values[a].name: candidate.values[b].name for b, a in weights}
    others = set(candidate.trainable)
    pairs = ((name, names.get(name) or name) for name in reference.trainable)
    return [Parameters((a,), (b,)) for a, b in pairs if b in others]
