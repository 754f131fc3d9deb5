"""Everything that is known of one comparison once both sides have run and their calls are checked."""

from collections.abc import Callable

import attrs
import torch

from optap.tracing import Selector
from optap_plugins.analysis.comparison.checks.backward import BackwardCheck, check_backward
from optap_plugins.analysis.comparison.checks.forward import Check, ForwardChecker
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.checks.quantized_calls import Quantization
from optap_plugins.analysis.comparison.checks.quantized_review import Review, review
from optap_plugins.analysis.comparison.checks.replay_builder import ReplayBuilder
from optap_plugins.analysis.comparison.experiments.choices import (
    Choice,
    find_choices,
    imposing,
    reseeded_call,
)
from optap_plugins.analysis.comparison.experiments.scores import Parameters, match_parameters
from optap_plugins.analysis.comparison.experiments.shares import sensitivities, tangents
from optap_plugins.analysis.comparison.runs.recording import record
from optap_plugins.analysis.comparison.runs.runner import ModelRunner
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall
from optap_plugins.capture import TensorStore
from optap_plugins.progress import Bars
from optap_plugins.repro import Program, Tensors

_MOST_ALIGNMENTS = 3


@attrs.frozen
class Settings:
    """What the user asks of a verdict."""

    selector: Selector
    tolerance: float
    strict: bool
    memory_mb: float
    """For each of the stores that are in use at one time."""
    bars: Bars

    def selects(self, call: TapeCall) -> bool:
        return self.selector.matches(call.address, call.visit)


@attrs.frozen(eq=False)
class Side:
    """One model's recorded runs, and its runner if it can be run again here."""

    tape: Tape
    runner: ModelRunner | None
    label: str
    configured: bool = False
    """A config changes what it computes."""
    precision: torch.dtype | None = None
    """What a runtime says that it computes in, if that is coarser than the module's dtype."""
    program: Callable[[Check, Tensors], Program] | None = None
    """For a runtime: how a script computes the values that a check has judged."""


@attrs.frozen(eq=False)
class Case:
    """The checks of one comparison. `examine` makes it, and `Verdict` draws the conclusions."""

    ours: Side
    theirs: Side
    settings: Settings
    reference: Tape
    """The reference's tape that the checks use: with the candidate's `choices`, if any of them differ."""
    outputs: dict[str, str]
    """For each result of the reference that is compared, the candidate's name."""
    choices: list[Choice]
    reseeded: Pair | None
    builder: ReplayBuilder
    checks: list[Check]
    backward: list[BackwardCheck]
    parameters: list[Parameters]
    review: Review
    """What the formats of the candidate's quantized layers explain, and what they do not."""

    @property
    def candidate(self) -> Tape:
        return self.theirs.tape

    @property
    def results(self) -> list[tuple[int, int]]:
        return _results(self.reference, self.candidate, self.outputs)


def paired_outputs(reference: Tape, candidate: Tape) -> dict[str, str]:
    """By name; or in order, as for a tuple against a mapping."""
    ours, theirs = reference.tapped.outputs, candidate.tapped.outputs
    shared = {name: name for name in ours if name in theirs}
    left, right = [it for it in ours if it not in shared], [it for it in theirs if it not in shared]
    is_renamed = reference.shapes(map(ours.__getitem__, left)) == candidate.shapes(
        map(theirs.__getitem__, right)
    )
    if len(left) == len(right) and (is_renamed or not shared):
        shared |= zip(left, right, strict=True)
    return {
        a: b for a, b in shared.items() if reference.has_plain([ours[a]]) and candidate.has_plain([theirs[b]])
    }


def _results(reference: Tape, candidate: Tape, outputs: dict[str, str]) -> list[tuple[int, int]]:
    return [(reference.tapped.outputs[a], candidate.tapped.outputs[b]) for a, b in outputs.items()]


def examine(
    ours: Side, theirs: Side, settings: Settings, pair: Callable[[Tape, list[tuple[int, int]]], list[Pair]]
) -> Case:
    """Pair the calls with `pair`, which gets the reference's tape and the results, and check them all."""
    assert ours.runner is not None
    reference, candidate, bars = ours.tape, theirs.tape, settings.bars
    outputs = paired_outputs(reference, candidate)
    quantization = Quantization(reference, candidate)

    def pair_with(tape: Tape) -> list[Pair]:
        links = [*quantization.links(tape), *_results(tape, candidate, outputs)]
        return quantization.paired(tape, pair(tape, links))

    pairs = pair_with(reference)
    reseeded = reseeded_call(reference, candidate, pairs) if candidate.knows_inputs else None
    choices: dict[TapeCall, Choice] = {}
    # Calls that depend on a choice pair up only once it is the same, and may make choices of their own.
    for _ in range(0 if settings.strict else _MOST_ALIGNMENTS):
        found = find_choices(reference, candidate, pairs, draws=reseeded is None)
        if not any(it.differs and it.pair.candidate not in choices for it in found):
            break
        choices = {it.pair.candidate: it for it in found} | choices
        bars.stage("Running the reference with the candidate's choices", None)
        reference = Tape(reference.store, reference.values)
        record(ours.runner, reference, bars.advance, *imposing(list(choices.values()), on_reference=True))
        pairs = pair_with(reference)

    bars.stage("Checking operators", len(pairs) * (1 + reference.has_gradients))
    with TensorStore(memory_mb=settings.memory_mb) as store:
        sensitivity = sensitivities(reference, candidate, outputs, store)
        checker = ForwardChecker(reference, candidate, sensitivity, quantization.calls)
        checker.run(pairs, _results(reference, candidate, outputs), bars.advance)
    reviewed = review(quantization, checker.checks, configured=theirs.configured)
    backward, parameters = [], []
    if reference.has_gradients:
        parameters = match_parameters(reference, candidate, checker.checks)
        with TensorStore(memory_mb=settings.memory_mb) as store:
            tangent = tangents(reference, candidate, parameters, store)
            backward = list(check_backward(checker.checks, tangent, bars.advance))
    return Case(
        ours,
        theirs,
        settings,
        reference,
        outputs,
        list(choices.values()),
        reseeded,
        checker.builder,
        checker.checks,
        backward,
        parameters,
        reviewed,
    )
