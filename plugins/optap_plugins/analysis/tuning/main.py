"""`tune`: rank, search, prune, and confirm with the config that the user gets."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import Selector
from optap_plugins.analysis.tuning.arguments import check_count, check_model, goal_of, list_batches, several
from optap_plugins.analysis.tuning.choosing import FormatChooser, count_kept
from optap_plugins.analysis.tuning.formats import RoundingScope, candidates
from optap_plugins.analysis.tuning.guard import evaluating
from optap_plugins.analysis.tuning.metrics import FunctionMetric, Metric, built_in_for
from optap_plugins.analysis.tuning.outputs import MaskChoice, OutputChoice
from optap_plugins.analysis.tuning.plan import RankedOperator, TunePlan, check_folder
from optap_plugins.analysis.tuning.ranking import default_draws, score_operators
from optap_plugins.analysis.tuning.references import OutputReader, Reference
from optap_plugins.analysis.tuning.runner import Evaluator, Runner
from optap_plugins.analysis.tuning.search import Choice, Search
from optap_plugins.analysis.tuning.smoothing import Smoothing, smooth_outliers
from optap_plugins.analysis.tuning.switchable_quant import SwitchableQuant, attach_quant
from optap_plugins.examples import Example
from optap_plugins.features.quantization.site_format import FormatSpec
from optap_plugins.progress import progress_bars

_METHODS = ("estimate", "measure")


def tune(
    model: nn.Module,
    batches: Example | Iterable[Example],
    *,
    format: FormatSpec | Sequence[FormatSpec],
    max_kl: float | None = None,
    max_error: float | None = None,
    metric: str | Mapping[str, Any] | Callable[[Any, Any, Any], Any] | None = None,
    max_metric: float | None = None,
    holdout: Example | Iterable[Example] | None = None,
    select: str | Iterable[str] = "*",
    exclude: str | Iterable[str] = (),
    tensors: str | Iterable[str] | None = None,
    rules: str | Iterable[str] = (),
    max_keep: int | None = None,
    smooth: bool = False,
    output: OutputChoice = None,
    mask: MaskChoice = None,
    method: Literal["estimate", "measure"] = "estimate",
    draws: int | None = None,
    prune_runs: int = 24,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> TunePlan:
    """Rank operators by the harm that a number format does there, and find few to keep out of it.

    The model runs in evaluation mode, and is left exactly as it was. Without a budget, this only ranks.

    Args:
        model: Any module, in the precision that is the reference.
        batches: Its inputs: each a tensor, a tuple of arguments or a mapping of keyword arguments.
        format: As for ``fake_quant``. With a list, each operator gets one of them, for the fewest bits.
        max_kl: The budget for the mean KL per position, for a model that gives logits.
        max_error: The budget for the relative L2 error of the output.
        metric: A registered metric, named as a format is. Or a function ``(output, reference, batch)``
            that gives a number for one batch, of which the mean counts. Lower is better.
        max_metric: The budget for `metric`.
        holdout: Batches that play no part in the choice, and on which the result is reported.
        select: The operators to round, as in a config. By default, the GEMMs that have a weight.
        exclude: Operators that are left as they are, and not ranked.
        tensors: What to round, such as ``"weight"``. By default, both inputs.
        rules: Operator rules of plugins, as in a config.
        max_keep: The most operators that may be kept.
        smooth: Where outliers in an activation are the cause, move their scale into the weights.
        output: The tensor to judge: a key, a place in a tuple, or a function of the output.
        mask: ``mask(batch)``: True at the output's positions that count. By default, ``attention_mask``.
        method: ``"measure"`` scores every operator by a run of its own.
        draws: Backward passes for each batch. By default 4, and up to 16 for very few samples.
        prune_runs: The most runs to spend on pruning.
        seed: Fixes the estimate's draws, and any that the model makes.
        out: A run folder to write, with the config as ``optap.yaml``.
        progress: Show bars, if stderr is a terminal.
    """
    check_model(model)
    goal, formats = goal_of(max_kl, max_error, metric, max_metric), candidates(format)
    scope = RoundingScope(
        Selector(select, exclude), None if tensors is None else several(tensors), several(rules)
    )
    if method not in _METHODS:
        raise optap.ConfigError(f"tune has no method {method!r}.{optap.suggest(str(method), _METHODS)}")
    if mask is not None and not callable(mask):
        raise optap.ConfigError(f"mask= is a function of a batch, not a {type(mask).__name__}.")
    check_count("draws", 1 if draws is None else draws, 1)
    check_count("max_keep", 0 if max_keep is None else max_keep, 0)
    check_count("prune_runs", prune_runs, 0)
    check_count("seed", seed, 0)
    if out is not None:
        check_folder(out)

    with (
        evaluating(model, seed % 2**63) as start,
        progress_bars(progress) as bars,
        contextlib.ExitStack() as tap,
    ):
        inputs = list_batches(model, batches, "batches")
        held_inputs = [] if holdout is None else list_batches(model, holdout, "holdout")
        runner, quant = Runner(model, start, bars.advance), SwitchableQuant(formats)
        evaluator = Evaluator(
            runner, tap.enter_context(attach_quant(model, quant, scope)), quant, scope.selector
        )

        bars.stage("Running in full precision", len(inputs) + len(held_inputs))
        reader, whole = OutputReader(model, output, mask), isinstance(goal.own, FunctionMetric)
        references = evaluator.references(inputs, reader, whole=whole, held_out=False)
        if not evaluator.operators:
            raise optap.ConfigError(
                f"{', '.join(map(repr, scope.selector.select))} selects nothing to round in this "
                f"{type(model).__name__}. tune takes the GEMMs that have a weight, and any operator that "
                "the selector names, as '*/matmul' does. `optap ops` lists them."
            )
        held = evaluator.references(held_inputs, reader, whole=whole, held_out=True) if held_inputs else []
        default_metric = built_in_for(references[0], wanted=goal.built_in)
        budget_metric = _checked(goal.own or default_metric, references, held)

        estimated = _estimable([budget_metric, default_metric], references) if method == "estimate" else None
        score_metric = estimated or budget_metric
        draws = (draws or default_draws(references)) if estimated else 0
        smoothing = Smoothing()
        if smooth:
            smoothing = smooth_outliers(
                evaluator, references, budget_metric, estimated, bars, draws=draws, seed=seed
            )
        scored = score_operators(
            evaluator, references, score_metric, bars, formats=len(formats), draws=draws, seed=seed
        )

        def measure(choice: Choice) -> float:
            # As in the config, an operator that only now gets to run has the narrowest format in use.
            unlisted = min((level for level in choice.values() if level is not None), default=None)
            raw_loss = evaluator.raw_loss(
                dict.fromkeys(scored) | choice, budget_metric, references, unlisted=unlisted
            )
            value = budget_metric.reported_value(raw_loss)
            bars.describe(f"Searching: {budget_metric.name} {value:.3g} with {count_kept(choice)} kept")
            return raw_loss

        bars.stage("Searching", None)
        noise = 0.0 if default_metric is None else evaluator.noise(default_metric, references[0])
        budget = math.inf if goal.budget is None else goal.budget
        search = Search(
            measure,
            budget_metric.reported_value,
            budget,
            predicts=budget_metric.has_probe,
            prune_runs=prune_runs,
        )
        chooser = FormatChooser(scored, evaluator.operators, formats, search)
        choice = chooser.untuned if goal.budget is None else chooser.choose(max_keep)
        untuned = smoothing.untuned
        if untuned is None and choice != chooser.untuned:
            untuned = search.reported_value(chooser.untuned)
        config = scope.config_for(choice, formats, {a: op.visits for a, op in evaluator.operators.items()})
        config = smoothing.added_to(config)
        tap.close()

        bars.stage("Confirming", len(references) + len(held))
        value = runner.value_under(config, budget_metric, references)
        held_value = runner.value_under(config, budget_metric, held) if held else None

    # Kernels that sum in any order always add a little noise, so only noise near the result is reported.
    if default_metric is not None and noise > (
        value / 10 if budget_metric is default_metric else default_metric.reported_value(1e-6)
    ):
        warn(
            f"Two runs of the first batch with nothing rounded differ by a {default_metric.name} of "
            f"{noise:.3g}, and tune's figures include that. The model keeps state outside its buffers, draws "
            "from a generator of its own, or has kernels that are not deterministic."
        )
    plan = TunePlan(
        operators=_ranked(chooser, choice, score_metric, smoothing),
        config=config,
        formats=[one.label for one in formats],
        metric=budget_metric.name,
        score_metric=score_metric.name,
        output=reader.name or None,
        budget=goal.budget,
        max_keep=max_keep,
        met=None if goal.budget is None else value <= goal.budget and count_kept(choice) < len(choice),
        value=value,
        untuned=value if untuned is None else untuned,
        holdout=held_value,
        bits=chooser.bits(choice),
        runs=evaluator.count + 1,
        curve=chooser.curve(choice, value),
    )
    if out is not None:
        try:
            plan.save(out)
        except optap.OptapError as error:  # the plan may have taken hours
            warn(f"{error} The plan is returned all the same: call its save() to try again.")
    return plan


def _checked(metric: Metric | None, *sets: Sequence[Reference]) -> Metric:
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


def _estimable(metrics: Iterable[Metric | None], references: Sequence[Reference]) -> Metric | None:
    """The first of `metrics` that has a probe, and a value on these batches."""
    return next((one for one in metrics if one and one.has_probe and any(map(one.weight, references))), None)


def _ranked(
    chooser: FormatChooser, choice: Mapping[str, int | None], score_metric: Metric, smoothing: Smoothing
) -> list[RankedOperator]:
    labels = [format.label for format in chooser.formats]
    return [
        RankedOperator(
            address=address,
            source=chooser.operators[address].source,
            score=score_metric.reported_value(scored.raw_losses[0]),
            scores=dict(zip(labels, map(score_metric.reported_value, scored.raw_losses), strict=True)),
            method="measured" if scored.measured else "estimated",
            format=None if (level := choice[address]) is None else labels[level],
            elements=chooser.operators[address].elements,
            smoothed=address in smoothing.operators,
            **attrs.asdict(scored.reason),
        )
        for address, scored in chooser.scored.items()
    ]
