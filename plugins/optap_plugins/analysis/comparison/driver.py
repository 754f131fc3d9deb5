"""One comparison: record both sides, whatever kind the candidate is, and judge them."""

from collections.abc import Callable
from pathlib import Path

import attrs
import torch
from torch import nn

import optap
from optap.features import Config, RunFolder, load_config
from optap.runtime import Offloaded
from optap.tracing import Selector
from optap_plugins.analysis.comparison import offloaded, saved
from optap_plugins.analysis.comparison.alignment import Pair, align
from optap_plugins.analysis.comparison.arguments import named_outputs
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.forward import ForwardChecker
from optap_plugins.analysis.comparison.isolation import example_for
from optap_plugins.analysis.comparison.recording import RunOptions, record, run_untapped
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, unit
from optap_plugins.analysis.comparison.verdict import conclude
from optap_plugins.capture import TensorStore, preserve_model
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.examples import Example, call_model
from optap_plugins.progress import Bars


@attrs.frozen
class ComparisonDriver:
    options: RunOptions
    """The candidate's."""
    selector: Selector
    tolerance: float
    memory_mb: float
    bars: Bars

    def run(self, reference: nn.Module, candidate: nn.Module | RunFolder, example: Example) -> Comparison:
        half = self.memory_mb / 2
        with TensorStore(memory_mb=half) as ours, TensorStore(memory_mb=half) as theirs:
            if isinstance(candidate, RunFolder):
                return self._with_saved(reference, candidate, example, ours)
            base = self._record(reference, example, self.options.config, ours)
            self.bars.stage("Running the candidate", None)
            label = label_of(candidate, self.options)
            if isinstance(candidate, Offloaded):
                result = call_model(candidate, example_for(candidate, example, reference))
                given = example_for(candidate, example, reference)
                tape, pairs = offloaded.record(candidate, given, result, base, theirs)
                precision = offloaded.lower_precision(candidate)
                checker = ForwardChecker(base, tape, self.selector, self.tolerance, False, precision)
                return self._judge(reference, checker, pairs, dict(named_outputs(result)), label)
            tape, untapped = run_twice(candidate, example, reference, self.options, theirs, self.bars.advance)
            checker = ForwardChecker(
                base, tape, self.selector, self.tolerance, bool(self.options.config.entries)
            )
            whole = self._judge(reference, checker, align(base, tape), untapped, label)
            for call, original, part, given in offloaded.parts_of(reference, candidate, tape):
                driver = attrs.evolve(self, options=RunOptions(load_config(None)), selector=Selector())
                inside = driver.run(original, part, example_for(original, given, part))
                whole = offloaded.spliced(whole, call, inside, self.selector.matches)
            return whole

    def _with_saved(
        self, reference: nn.Module, run: RunFolder, example: Example, store: TensorStore
    ) -> Comparison:
        tape, untapped = saved.load(run)
        if self.options.gradients and not tape.has_gradients:
            raise optap.ConfigError(f"{run.path} was saved without gradients. Save it again with them.")
        base = self._record(reference, example, load_config({"rules": run.manifest.get("rules", [])}), store)
        _check_example(base, tape, run.path)
        details = run.manifest.get("details", {})
        checker = ForwardChecker(base, tape, self.selector, self.tolerance, bool(details.get("configured")))
        label = f"{details.get('model')}, saved in {run.path}"
        return self._judge(reference, checker, align(base, tape), untapped, label)

    def _record(self, reference: nn.Module, example: Example, config: Config, store: TensorStore) -> Tape:
        """The reference gets the rules of the candidate's config, or their addresses would differ."""
        options = attrs.evolve(self.options, config=attrs.evolve(config, entries=()), autocast=None)
        self.bars.stage("Running the reference", None)
        return record(reference, example_for(reference, example), options, store, self.bars.advance)[0]

    def _judge(
        self,
        reference: nn.Module,
        checker: ForwardChecker,
        pairs: list[Pair],
        untapped: dict[str, torch.Tensor] | None,
        label: str,
    ) -> Comparison:
        _check_selection(self.selector, [*checker.reference.calls, *checker.candidate.calls])
        self.bars.stage("Checking operators", len(pairs) * (1 + self.options.gradients))
        names = label_of(reference, RunOptions(load_config(None))), label
        # Running a scripted module again would update its buffers.
        with preserve_model(reference, copy_mb=0):
            return conclude(checker, pairs, untapped, names, self.bars.advance)


def run_twice(
    model: nn.Module,
    example: Example,
    made_for: nn.Module | None,
    options: RunOptions,
    store: TensorStore,
    tick: Callable[[], None],
) -> tuple[Tape, dict[str, torch.Tensor] | None]:
    """Tapped, and then as users run it, if a second run can give the same."""
    tape, repeats = record(model, example_for(model, example, made_for), options, store, tick)
    return tape, run_untapped(model, example_for(model, example, made_for), options) if repeats else None


def _check_selection(selector: Selector, calls: list[TapeCall]) -> None:
    for pattern in (*selector.select, *selector.exclude):
        alone = Selector(pattern)
        if not any(alone.matches(call.address, call.visit) for call in calls):
            hint = optap.suggest(pattern, {it for call in calls for it in (call.address, call.module) if it})
            raise optap.ConfigError(f"{pattern!r} matches no operator that ran.{hint}")
    if not any(selector.matches(call.address, call.visit) for call in calls):
        raise optap.ConfigError(f"{selector} selects no operator that ran.")


def _check_example(reference: Tape, candidate: Tape, folder: Path) -> None:
    same = len(reference.example) == len(candidate.example)
    for a, b in zip(reference.example, candidate.example, strict=False):
        if reference.store.has_plain(a) and candidate.store.has_plain(b):
            error = distance(candidate.store.get(b), reference.store.get(a))
            rounding = unit(reference.values[a].dtype) + unit(candidate.values[b].dtype)
            same &= error is not None and error.rel_l2 <= 2 * rounding
    if not same:
        raise optap.ConfigError(
            f"The run in {folder} was saved with another example. Use the same one, with its keywords in the "
            "same order; if it is random, seed it."
        )


def label_of(model: nn.Module, options: RunOptions) -> str:
    if isinstance(model, Offloaded):
        return f"{type(model.original).__name__} on {model.backend}"
    floats = [it for it in model.parameters() if it.is_floating_point()]
    label = type(model).__name__
    if floats:
        label += (
            f" in {' and '.join(dict.fromkeys(dtype_name(it.dtype) for it in floats))} on {floats[0].device}"
        )
    if options.autocast:
        label += f", under autocast to {dtype_name(options.autocast)}"
    if options.config.entries:
        label += f", under {', '.join(dict.fromkeys(entry.use for entry in options.config.entries))}"
    return label
