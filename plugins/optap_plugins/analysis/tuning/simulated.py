"""The plan of `tune` without a target: search by simulation, and confirm with its own config."""

import bisect
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from optap_plugins.analysis.tuning.choosing import FormatChooser, count_kept
from optap_plugins.analysis.tuning.formats import CandidateFormat, RoundingScope, with_finer_scales
from optap_plugins.analysis.tuning.plan import TunePlan
from optap_plugins.analysis.tuning.plan_data import RankedOperator
from optap_plugins.analysis.tuning.search import Choice
from optap_plugins.analysis.tuning.study import Study
from optap_plugins.analysis.tuning.switchable_quant import RoundedOperator

_ConfigMaker: TypeAlias = Callable[[Sequence[str], CandidateFormat], dict[str, Any]]
"""Gives the config that keeps these addresses, and has all others in this format."""


def simulated_plan(study: Study, formats: Sequence[CandidateFormat], scope: RoundingScope) -> TunePlan:
    """Rank, search, prune and confirm."""
    evaluator, metric, settings = study.evaluator, study.metric, study.settings
    smoothing = study.smooth()
    scored, operators = study.score(len(formats)), evaluator.operators

    def raw_loss_of(choice: Choice) -> float:
        # As in the config, an operator that only now gets to run has the narrowest format in use.
        unlisted = min((level for level in choice.values() if level is not None), default=None)
        return evaluator.raw_loss(dict.fromkeys(scored) | choice, metric, study.references, unlisted=unlisted)

    search = study.search(raw_loss_of)
    chooser = FormatChooser(
        {address: one.raw_losses for address, one in scored.items()},
        {address: _sizes(operator, formats) for address, operator in operators.items()},
        None if formats[0].bits is None else sum(operator.elements for operator in operators.values()),
        len(formats) > 1 or settings.smooth,
        search,
    )
    choice = chooser.untuned if settings.goal.budget is None else chooser.choose(settings.max_keep)
    untuned = smoothing.untuned
    if untuned is None and choice != chooser.untuned:
        untuned = search.reported_value(chooser.untuned)
    visits = {address: operator.visits for address, operator in operators.items()}
    config = smoothing.added_to(scope.config_for(choice, formats, visits))
    study.detach()

    study.bars.stage("Confirming", len(study.references) + len(study.held))
    value = study.runner.value_under(config, metric, study.references)
    held_value = study.runner.value_under(config, metric, study.held) if study.held else None
    outcome = study.outcome(value, held_value, rounds_any=count_kept(choice) < len(choice))
    kept = [address for address in scored if choice[address] is None]
    remedy = None
    if len(formats) == 1 and (kept or outcome["met"] is False):

        def config_keeping(addresses: Sequence[str], format: CandidateFormat) -> dict[str, Any]:
            levels = dict.fromkeys(scored, 0) | dict.fromkeys(addresses)
            return smoothing.added_to(scope.config_for(levels, [format], visits))

        remedy = _remedy(study, formats[0], config_keeping, kept)
    labels, reported = [one.label for one in formats], study.score_metric.reported_value
    ranked = [
        RankedOperator(
            address=address,
            source=operators[address].source,
            score=reported(one.raw_losses[0]),
            scores=dict(zip(labels, map(reported, one.raw_losses), strict=True)),
            method="measured" if one.measured else "estimated",
            format=None if (level := choice[address]) is None else labels[level],
            elements=operators[address].elements,
            smoothed=address in smoothing.operators,
            **attrs.asdict(one.reason),
        )
        for address, one in scored.items()
    ]
    return TunePlan(
        **outcome,
        operators=ranked,
        config=config,
        formats=labels,
        score_metric=study.score_metric.name,
        max_keep=settings.max_keep,
        untuned=value if untuned is None else untuned,
        bits=chooser.bits(choice),
        runs=evaluator.count + 1,
        curve=chooser.curve(choice, value),
        kept_share=_share(operators, kept),
        remedy=remedy,
    )


def _sizes(operator: RoundedOperator, formats: Sequence[CandidateFormat]) -> dict[int | None, float]:
    bits: dict[int | None, float] = {level: one.bits or 0 for level, one in enumerate(formats)}
    return {level: operator.elements * each for level, each in (bits | {None: operator.bits}).items()}


def _share(operators: Mapping[str, RoundedOperator], kept: Collection[str]) -> float | None:
    """The share of the operators' weights that `kept` read. A weight that several read counts once."""

    def elements(addresses: Collection[str]) -> int:
        weights = {id(it): it for address in addresses for it in operators[address].weights.values()}
        return sum(weight.numel() for weight in weights.values())

    return elements(kept) / total if (total := elements(operators)) else None


def _remedy(
    study: Study, format: CandidateFormat, config_keeping: _ConfigMaker, kept: Sequence[str]
) -> dict[str, Any] | None:
    """The finer scales with which the budget needs the fewest of `kept`; None if the format has no such."""
    tried = []
    for finer in with_finer_scales(format):
        tried.append(result := _fewest_kept(study, finer, config_keeping, kept))
        if result["met"] and not result["kept"]:
            break
    return min(tried, key=lambda it: (0, it["kept"]) if it["met"] else (1, it["value"]), default=None)


def _fewest_kept(
    study: Study, finer: CandidateFormat, config_keeping: _ConfigMaker, kept: Sequence[str]
) -> dict[str, Any]:
    budget = study.settings.goal.budget or 0.0
    operators = study.evaluator.operators
    study.bars.stage(f"Trying {finer.label}", None)

    @functools.cache
    def value_with(count: int) -> float:
        config = config_keeping(kept[:count], finer)
        study.evaluator.count += 1
        return study.runner.value_under(config, study.metric, study.references)

    # Keeping none is tried first, since that is often enough. Keeping as many as before would save nothing.
    count = 0
    if value_with(0) > budget and len(kept) > 1:
        most = len(kept) - 1
        count = bisect.bisect_left(range(most), True, lo=1, key=lambda n: value_with(n) <= budget)
    return {
        "format": finer.label,
        "met": value_with(count) <= budget,
        "kept": count,
        "kept_share": _share(operators, kept[:count]),
        "value": value_with(count),
    }
