"""What every plan starts from: the tapped model, its unrounded outputs, and the metric that judges them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import Selector
from optap_plugins.analysis.tuning.arguments import Goal, list_batches
from optap_plugins.analysis.tuning.choosing import count_kept
from optap_plugins.analysis.tuning.formats import RoundingScope
from optap_plugins.analysis.tuning.guard import evaluating
from optap_plugins.analysis.tuning.metrics import FunctionMetric, Metric, RowMetric, built_in_for
from optap_plugins.analysis.tuning.outputs import MaskChoice, OutputChoice
from optap_plugins.analysis.tuning.ranking import OperatorScore, default_draws, score_operators
from optap_plugins.analysis.tuning.ranks import Ranks
from optap_plugins.analysis.tuning.references import OutputReader, Reference
from optap_plugins.analysis.tuning.runner import Evaluator, Runner
from optap_plugins.analysis.tuning.search import Choice, Search
from optap_plugins.analysis.tuning.smoothing import Smoothing, smooth_outliers
from optap_plugins.analysis.tuning.switchable_quant import SwitchableQuant, attach_quant
from optap_plugins.progress import Bars, progress_bars


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `tune` that say how to measure and search, once they are checked."""

    goal: Goal
    output: OutputChoice = None
    mask: MaskChoice = None
    max_keep: int | None = None
    smooth: bool = False
    method: str = "estimate"
    draws: int | None = None
    prune_runs: int = 24
    seed: int = 0
    progress: bool = True
    ranks: Ranks = attrs.Factory(Ranks)


@attrs.define(eq=False, kw_only=True)
class Study:
    """One model and its batches, ready to be ranked and searched. `open_study` makes it."""

    settings: Settings
    evaluator: Evaluator
    references: list[Reference]
    held: list[Reference]
    """The references of the held-out batches."""
    metric: Metric
    """The one that the budget bounds."""
    default_metric: RowMetric | None
    bars: Bars
    detach: Callable[[], None]
    """Takes the evaluator's tap off the model."""
    noise: float = 0.0

    @property
    def runner(self) -> Runner:
        return self.evaluator.runner

    @property
    def _estimated_metric(self) -> RowMetric | None:
        """The first metric that has a probe, and a value on these batches."""
        metrics = [self.metric, self.default_metric] if self.settings.method == "estimate" else []
        probed = (it for it in metrics if isinstance(it, RowMetric) and it.has_probe)
        return next((it for it in probed if any(map(it.weight, self.references))), None)

    @property
    def score_metric(self) -> Metric:
        return self._estimated_metric or self.metric

    @property
    def _draws(self) -> int:
        return (self.settings.draws or default_draws(self.references)) if self._estimated_metric else 0

    def smooth(self) -> Smoothing:
        """Smooth where that helps, if it is asked for. All later runs of the evaluator are smoothed."""
        if not self.settings.smooth:
            return Smoothing()
        measures = self.references, self.metric, self._estimated_metric
        return smooth_outliers(
            self.evaluator, *measures, self.bars, draws=self._draws, seed=self.settings.seed
        )

    def score(self, formats: int) -> dict[str, OperatorScore]:
        """Score each operator in so many formats. The most harmed comes first."""
        evaluator, references, seed = self.evaluator, self.references, self.settings.seed
        scored = score_operators(
            evaluator, references, self.score_metric, self.bars, formats=formats, draws=self._draws, seed=seed
        )
        if self.default_metric is not None:
            self.noise = evaluator.noise(self.default_metric, references[0])
        return scored

    def search(self, raw_loss_of: Callable[[Choice], float]) -> Search:
        """A search for the budget, which runs a choice by calling `raw_loss_of`."""
        metric, budget = self.metric, self.settings.goal.budget

        def measure(choice: Choice) -> float:
            value = metric.reported_value(raw_loss := raw_loss_of(choice))
            self.bars.describe(f"Searching: {metric.name} {value:.3g} with {count_kept(choice)} kept")
            return raw_loss

        self.bars.stage("Searching", None)
        return Search(
            measure,
            metric.reported_value,
            math.inf if budget is None else budget,
            predicts=metric.has_probe,
            prune_runs=self.settings.prune_runs,
        )

    def outcome(self, value: float, holdout: float | None, *, rounds_any: bool) -> dict[str, Any]:
        """The fields of a plan that say what was measured, and whether it meets the budget."""
        budget, default = self.settings.goal.budget, self.default_metric
        # Kernels that sum in any order always add a little noise, so only noise near the result is reported.
        if default and self.noise > (value / 10 if self.metric is default else default.reported_value(1e-6)):
            warn(
                f"Two runs of the first batch with nothing rounded differ by a {default.name} of "
                f"{self.noise:.3g}, and tune's figures include that. The model keeps state outside its "
                "buffers, draws from a generator of its own, or has kernels that are not deterministic."
            )
        return {
            "metric": self.metric.name,
            "output": self.references[0].reader.name or None,
            "budget": budget,
            "met": None if budget is None else value <= budget and rounds_any,
            "value": value,
            "holdout": holdout,
            "matrix_work": self.evaluator.matrix_work.share(self.evaluator.operators),
        }


@contextlib.contextmanager
def open_study(
    model: nn.Module,
    batches: Any,
    holdout: Any,
    quant: SwitchableQuant,
    scope: RoundingScope,
    settings: Settings,
    *,
    selected: Selector | None = None,
) -> Iterator[Study]:
    """Tap `model` with `quant`, and run it unrounded. Afterwards it is exactly as it was.

    With a target, `scope` is fixed, and `selected` is the part of it that the user has asked for.
    """
    goal, ranks = settings.goal, settings.ranks
    with (
        evaluating(model, settings.seed % 2**63) as start,
        contextlib.ExitStack() as stack,
        contextlib.ExitStack() as tap,
    ):
        inputs = list_batches(model, batches, "batches")
        held_inputs = [] if holdout is None else list_batches(model, holdout, "holdout")
        stack.enter_context(ranks.joined(model, [inputs, held_inputs]))
        bars = stack.enter_context(progress_bars(settings.progress and ranks.index == 0))
        runner = Runner(model, start, bars.advance, ranks)
        evaluator = Evaluator(
            runner, tap.enter_context(attach_quant(model, quant, scope)), quant, scope.selector
        )

        bars.stage("Running in full precision", len(inputs) + len(held_inputs))
        reader = OutputReader(model, settings.output, settings.mask, ranks)
        stack.enter_context(reader.store)
        whole = isinstance(goal.own, FunctionMetric)
        references = evaluator.references(inputs, reader, whole=whole, held_out=False)
        work, taken, selector = evaluator.matrix_work, evaluator.operators, selected or scope.selector
        if skipped := work.skipped(taken, selector.matches):
            switch = "`--rules einsum`, or `rules='einsum'` in Python"
            warn(work.warning(skipped, taken, who="tune", switch=switch, takes_named=selected is None))
        if not taken:
            raise optap.ConfigError(
                f"{', '.join(map(repr, selector.select))} selects nothing to round in this "
                f"{type(model).__name__}. tune takes the GEMMs that have a weight, and any operator that "
                "the selector names, as '*/matmul' does. `optap ops` lists them."
            )
        held = evaluator.references(held_inputs, reader, whole=whole, held_out=True) if held_inputs else []
        default_metric = built_in_for(references[0], wanted=goal.built_in)
        yield Study(
            settings=settings,
            evaluator=evaluator,
            references=references,
            held=held,
            metric=_checked(goal.own or default_metric, [references, held]),
            default_metric=default_metric,
            bars=bars,
            detach=tap.close,
        )


def _checked(metric: Metric | None, sets: Iterable[Sequence[Reference]]) -> Metric:
    if metric is None:
        raise optap.ConfigError(
            "The model's output has no floating-point tensor to judge by. Give tune an output= that "
            "finds one, or a metric= of your own."
        )
    if any(references and not any(map(metric.weight, references)) for references in sets):
        raise optap.ConfigError(
            f"The {metric.name} has no value here: the output is empty, all padding or all zero. "
            "Use other batches, or a metric= of your own."
        )
    return metric
