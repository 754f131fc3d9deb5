"""One comparison: record both sides, whatever kind the candidate is, and judge them."""

import tempfile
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
from optap_plugins.analysis.comparison.arguments import named_tensors
from optap_plugins.analysis.comparison.distance import distance
from optap_plugins.analysis.comparison.forward import Walk
from optap_plugins.analysis.comparison.isolation import example_for
from optap_plugins.analysis.comparison.recording import Setting, record, run_untapped
from optap_plugins.analysis.comparison.result import Comparison
from optap_plugins.analysis.comparison.store import Store
from optap_plugins.analysis.comparison.tape import Step, Tape, dtype_name, unit
from optap_plugins.analysis.comparison.verdict import conclude
from optap_plugins.capture import preserve_model
from optap_plugins.examples import Example, call_model
from optap_plugins.progress import Bars


@attrs.frozen
class Job:
    setting: Setting
    """The candidate's."""
    selector: Selector
    tolerance: float
    budget: float
    bars: Bars

    def run(self, reference: nn.Module, candidate: nn.Module | RunFolder, example: Example) -> Comparison:
        with tempfile.TemporaryDirectory(prefix="optap-compare-") as spill:
            stores = [Store(Path(spill, side), self.budget / 2) for side in ("reference", "candidate")]
            if isinstance(candidate, RunFolder):
                return self._with_saved(reference, candidate, example, stores[0])
            base = self._record(reference, example, self.setting.config, stores[0])
            self.bars.stage("Running the candidate", None)
            label = label_of(candidate, self.setting)
            if isinstance(candidate, Offloaded):
                result = call_model(candidate, example_for(candidate, example, reference))
                given = example_for(candidate, example, reference)
                tape, pairs = offloaded.record(candidate, given, result, base, stores[1])
                precision = offloaded.lower_precision(candidate)
                walk = Walk(base, tape, self.selector, self.tolerance, False, precision)
                return self._judge(reference, walk, pairs, dict(named_tensors(result)), label)
            tape, untapped = run_twice(
                candidate, example, reference, self.setting, stores[1], self.bars.advance
            )
            walk = Walk(base, tape, self.selector, self.tolerance, bool(self.setting.config.entries))
            whole = self._judge(reference, walk, align(base, tape), untapped, label)
            for step, original, part, given in offloaded.parts_of(reference, candidate, tape):
                job = attrs.evolve(self, setting=Setting(load_config(None)), selector=Selector())
                inside = job.run(original, part, example_for(original, given, part))
                whole = offloaded.spliced(whole, step, inside, self.selector.matches)
            return whole

    def _with_saved(self, reference: nn.Module, run: RunFolder, example: Example, store: Store) -> Comparison:
        tape, untapped = saved.load(run)
        if self.setting.gradients and not tape.has_gradients:
            raise optap.ConfigError(f"{run.path} was saved without gradients. Save it again with them.")
        base = self._record(reference, example, load_config({"rules": run.manifest.get("rules", [])}), store)
        _check_example(base, tape, run.path)
        details = run.manifest.get("details", {})
        walk = Walk(base, tape, self.selector, self.tolerance, bool(details.get("configured")))
        label = f"{details.get('model')}, saved in {run.path}"
        return self._judge(reference, walk, align(base, tape), untapped, label)

    def _record(self, reference: nn.Module, example: Example, config: Config, store: Store) -> Tape:
        """The reference gets the rules of the candidate's config, or their addresses would differ."""
        setting = attrs.evolve(self.setting, config=attrs.evolve(config, entries=()), autocast=None)
        self.bars.stage("Running the reference", None)
        return record(reference, example_for(reference, example), setting, store, self.bars.advance)[0]

    def _judge(
        self,
        reference: nn.Module,
        walk: Walk,
        pairs: list[Pair],
        untapped: dict[str, torch.Tensor] | None,
        label: str,
    ) -> Comparison:
        _check_selection(self.selector, [*walk.reference.steps, *walk.candidate.steps])
        self.bars.stage("Checking operators", len(pairs) * (1 + self.setting.gradients))
        names = label_of(reference, Setting(load_config(None))), label
        # Running a scripted module again would update its buffers.
        with preserve_model(reference, copy_mb=0):
            return conclude(walk, pairs, untapped, names, self.bars.advance)


def run_twice(
    model: nn.Module,
    example: Example,
    made_for: nn.Module | None,
    setting: Setting,
    store: Store,
    tick: Callable[[], None],
) -> tuple[Tape, dict[str, torch.Tensor] | None]:
    """Tapped, and then as users run it, if a second run can give the same."""
    tape, repeats = record(model, example_for(model, example, made_for), setting, store, tick)
    return tape, run_untapped(model, example_for(model, example, made_for), setting) if repeats else None


def _check_selection(selector: Selector, steps: list[Step]) -> None:
    for pattern in (*selector.select, *selector.exclude):
        alone = Selector(pattern)
        if not any(alone.matches(step.address, step.visit) for step in steps):
            hint = optap.suggest(pattern, {it for step in steps for it in (step.address, step.module) if it})
            raise optap.ConfigError(f"{pattern!r} matches no operator that ran.{hint}")
    if not any(selector.matches(step.address, step.visit) for step in steps):
        raise optap.ConfigError(f"{selector} selects no operator that ran.")


def _check_example(reference: Tape, candidate: Tape, folder: Path) -> None:
    same = len(reference.example) == len(candidate.example)
    for a, b in zip(reference.example, candidate.example, strict=False):
        if reference.store.is_comparable(a) and candidate.store.is_comparable(b):
            error = distance(candidate.store.get(b), reference.store.get(a))
            rounding = unit(reference.values[a].dtype) + unit(candidate.values[b].dtype)
            same &= error is not None and error.rel_l2 <= 2 * rounding
    if not same:
        raise optap.ConfigError(
            f"The run in {folder} was saved with another example. Use the same one, with its keywords in the "
            "same order; if it is random, seed it."
        )


def label_of(model: nn.Module, setting: Setting) -> str:
    if isinstance(model, Offloaded):
        return f"{type(model.original).__name__} on {model.backend}"
    floats = [it for it in model.parameters() if it.is_floating_point()]
    label = type(model).__name__
    if floats:
        label += (
            f" in {' and '.join(dict.fromkeys(dtype_name(it.dtype) for it in floats))} on {floats[0].device}"
        )
    if setting.autocast:
        label += f", under autocast to {dtype_name(setting.autocast)}"
    if setting.config.entries:
        label += f", under {', '.join(dict.fromkeys(entry.use for entry in setting.config.entries))}"
    return label
