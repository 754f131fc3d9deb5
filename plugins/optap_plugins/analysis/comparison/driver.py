"""One comparison, stage by stage: run both sides, check their calls, and conclude."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs
from torch import nn

import optap
from optap.features import Config, RunFolder, load_config
from optap.runtime import Offloaded
from optap.tracing import Selector
from optap_plugins._torch import is_compile_wrapper
from optap_plugins.analysis.comparison import parts
from optap_plugins.analysis.comparison.assemble import assemble
from optap_plugins.analysis.comparison.case import Settings, Side, examine
from optap_plugins.analysis.comparison.checks.pairing import Pair, pair_calls
from optap_plugins.analysis.comparison.compiled import Regions, check_compiled, run_eagerly
from optap_plugins.analysis.comparison.conclusions.main import conclude
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.onnx_file.candidate import OnnxFile
from optap_plugins.analysis.comparison.repro.runtime import runtime_program
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.runs import offloaded, saved
from optap_plugins.analysis.comparison.runs.inputs_outputs import example_for
from optap_plugins.analysis.comparison.runs.recording import record, run_untapped
from optap_plugins.analysis.comparison.runs.runner import ModelRunner, RunFunction, RunOptions
from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, unit
from optap_plugins.analysis.comparison.two_ways.outside import with_outside
from optap_plugins.analysis.comparison.two_ways.row_assemble import compare_rows
from optap_plugins.analysis.comparison.two_ways.splitting import splits_otherwise
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import dtype_name
from optap_plugins.examples import Example

_ZEROS = (
    "a file of its tensors ends in zeros that the reference does not have. The release that saved it wrote "
    "no checksums, so these cannot be told from a fault of the model"
)


@attrs.frozen
class ComparisonDriver:
    """Runs one comparison, for whatever kind of candidate. `compare` makes it."""

    options: RunOptions
    """The candidate's."""
    settings: Settings
    run_reference: RunFunction | None = None

    def run(
        self, reference: nn.Module, candidate: nn.Module | RunFolder | OnnxFile, example: Example
    ) -> Comparison:
        with contextlib.ExitStack() as stack:
            if isinstance(candidate, OnnxFile):
                return self._with_file(stack, reference, candidate, example)
            if isinstance(candidate, RunFolder):
                return self._with_saved(stack, reference, candidate, example)
            if isinstance(candidate, Offloaded):
                return self._with_offloaded(stack, reference, candidate, example)
            return self._with_model(stack, reference, candidate, example)

    def _with_model(
        self, stack: contextlib.ExitStack, reference: nn.Module, candidate: nn.Module, example: Example
    ) -> Comparison:
        ours = self._open_reference(stack, reference, example, self.options.config)
        given = example_for(candidate, example, reference)
        theirs = stack.enter_context(ModelRunner.open(candidate, given, self.options))
        # A config's features make a compiled model run eagerly in real use too.
        regions = Regions() if self.options.config.entries else stack.enter_context(run_eagerly())
        regions.owner = ours
        base, roots = self._record(stack, "reference", ours)
        theirs.roots, regions.owner = roots, theirs
        tape, other_roots = self._record(stack, "candidate", theirs)
        regions.owner = None
        if set(other_roots) < set(roots):  # what only one side returns must not go into the gradients
            ours.roots = other_roots
            base, _ = self._record(stack, "reference", ours)
        side = Side(tape, theirs, label_of(candidate, self.options), bool(self.options.config.entries))
        if splits_otherwise(first := Side(base, ours, label_of(reference)), side):
            left, right = (with_outside(stack, it, self.settings) for it in (first, side))
            _check_selection(self.settings.selector, left.tape.calls + right.tape.calls)
            whole = compare_rows(stack, left, right, self.settings)
            return check_compiled(whole, first, side, regions, self.settings)
        whole = self._conclude(first, side)
        for call, original, part, inputs in parts.offloaded_parts(reference, candidate, tape):
            settings = attrs.evolve(self.settings, selector=Selector())
            driver = ComparisonDriver(RunOptions(load_config(None)), settings)
            inside = driver.run(original, part, example_for(original, inputs, part))
            whole = parts.spliced(whole, call, inside, self.settings.selector.matches)
        return check_compiled(whole, first, side, regions, self.settings)

    def _with_saved(
        self, stack: contextlib.ExitStack, reference: nn.Module, run: RunFolder, example: Example
    ) -> Comparison:
        tape = saved.load(run)
        if self.options.gradients and not tape.has_gradients:
            raise optap.ConfigError(f"{run.path} was saved without gradients. Save it again with them.")
        has_loss = run.manifest.get("details", {}).get("has_loss")
        if self.options.gradients and has_loss is not None and has_loss != (self.options.loss is not None):
            how = "with a loss. Pass the same one" if has_loss else "without a loss. Pass none"
            raise optap.ConfigError(f"{run.path} was saved {how}, or save it again.")
        config = load_config({"rules": run.manifest.get("rules", [])})
        ours, regions = self._lone_reference(stack, reference, example, config)
        base, doubt = ours.tape, None
        if saved.unexplained_zeros(tape, base):
            doubt = saved.damaged(run.path, _ZEROS)
        try:
            _check_example(base, tape, run.path)
        except optap.ConfigError as error:
            raise doubt or error from None
        details = run.manifest.get("details", {})
        side = Side(
            tape, None, f"{details.get('model')}, saved in {run.path}", bool(details.get("configured"))
        )
        result = self._conclude(ours, side)
        if doubt is not None and not result.ok:
            raise doubt
        return check_compiled(result, ours, side, regions, self.settings)

    def _with_offloaded(
        self, stack: contextlib.ExitStack, reference: nn.Module, candidate: Offloaded, example: Example
    ) -> Comparison:
        ours, regions = self._lone_reference(stack, reference, example, self.options.config)
        self.settings.bars.stage("Running the candidate", None)
        tape = Tape(stack.enter_context(TensorStore(memory_mb=self.settings.memory_mb)), knows_inputs=False)
        offloaded.record(candidate, given := example_for(candidate, example, reference), ours.tape, tape)
        offloaded.note_tf32(candidate, tape)
        side = Side(tape, None, label_of(candidate), precision=offloaded.lower_precision(candidate))
        side = attrs.evolve(side, program=partial(runtime_program, candidate, given))

        def by_address(base: Tape, _: object) -> list[Pair]:
            shown = {call.key: call for call in tape.calls}
            return [Pair(call, shown[call.key], None) for call in base.calls if call.key in shown]

        return check_compiled(self._conclude(ours, side, by_address), ours, side, regions, self.settings)

    def _with_file(
        self, stack: contextlib.ExitStack, reference: nn.Module, file: OnnxFile, example: Example
    ) -> Comparison:
        from optap_plugins.analysis.comparison.onnx_file.assemble import compare_file  # it imports onnx

        ours, regions = self._lone_reference(stack, reference, example, self.options.config)
        _check_selection(self.settings.selector, ours.tape.calls)
        return check_compiled(
            compare_file(stack, ours, file, self.settings), ours, None, regions, self.settings
        )

    def _lone_reference(
        self, stack: contextlib.ExitStack, reference: nn.Module, example: Example, config: Config
    ) -> tuple[Side, Regions]:
        """The reference of a candidate that does not run here. Its compiled code is off from now on."""
        runner = self._open_reference(stack, reference, example, config)
        regions = stack.enter_context(run_eagerly())
        regions.owner = runner
        tape, _ = self._record(stack, "reference", runner)
        regions.owner = None
        return Side(tape, runner, label_of(reference)), regions

    def _open_reference(
        self, stack: contextlib.ExitStack, reference: nn.Module, example: Example, config: Config
    ) -> ModelRunner:
        """The reference gets the rules of the candidate's config, or their addresses would differ."""
        config = attrs.evolve(config, entries=())
        options = attrs.evolve(self.options, config=config, autocast=None, function=self.run_reference)
        return stack.enter_context(ModelRunner.open(reference, example, options))

    def _record(self, stack: contextlib.ExitStack, role: str, runner: ModelRunner) -> tuple[Tape, list[str]]:
        """The tapped run comes first, as it learns what else has to be put back after a run."""
        self.settings.bars.stage(f"Running the {role}", None)
        tape = Tape(stack.enter_context(TensorStore(memory_mb=self.settings.memory_mb)))
        roots = record(runner, tape, self.settings.bars.advance)
        run_untapped(runner, tape)
        return tape, roots

    def _conclude(
        self,
        ours: Side,
        theirs: Side,
        pair: Callable[[Tape, list[tuple[int, int]]], list[Pair]] | None = None,
    ) -> Comparison:
        calls = [it for side in (ours, theirs) for it in (*side.tape.calls, *side.tape.functions)]
        _check_selection(self.settings.selector, calls)
        pair = pair or (lambda tape, results: pair_calls(tape, theirs.tape, results))
        return assemble(conclude(examine(ours, theirs, self.settings, pair)))


def _check_selection(selector: Selector, calls: list[TapeCall]) -> None:
    for pattern in (*selector.select, *selector.exclude):
        alone = Selector(pattern)
        if not any(alone.matches(call.address, call.visit) for call in calls):
            hint = optap.suggest(pattern, {it for call in calls for it in (call.address, call.module) if it})
            raise optap.ConfigError(f"{pattern!r} matches no operator that ran.{hint}")
    if not any(selector.matches(call.address, call.visit) for call in calls):
        raise optap.ConfigError(f"{selector} selects no operator that ran.")


def _check_example(reference: Tape, candidate: Tape, folder: Path) -> None:
    # The first release did not look for tensors inside objects, and gave the example's no names.
    is_old = all(candidate.values[number].name is None for number in candidate.example)
    same = len(reference.example) == len(candidate.example) or (
        is_old and len(reference.example) > len(candidate.example)
    )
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


def label_of(model: nn.Module, options: RunOptions | None = None) -> str:
    if isinstance(model, Offloaded):
        return f"{type(model.original).__name__} on {model.backend}"
    floats = [it for it in model.parameters() if it.is_floating_point()]
    label = type(next(model.children()) if is_compile_wrapper(model) else model).__name__
    if floats:
        label += (
            f" in {' and '.join(dict.fromkeys(dtype_name(it.dtype) for it in floats))} on {floats[0].device}"
        )
    if options and options.autocast:
        label += f", under autocast to {dtype_name(options.autocast)}"
    if options and options.config.entries:
        label += f", under {', '.join(dict.fromkeys(entry.use for entry in options.config.entries))}"
    return label
