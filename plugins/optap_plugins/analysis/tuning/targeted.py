"""The plan of `tune` for a target. A simulation ranks the weights, and the search runs real models."""

import bisect
import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import Selector
from optap_plugins.analysis.tuning.building import Builder, NamedTarget, op_of, smoothed
from optap_plugins.analysis.tuning.choosing import FormatChooser
from optap_plugins.analysis.tuning.formats import RoundingScope
from optap_plugins.analysis.tuning.offered_quant import OfferedQuant, simulating_entries
from optap_plugins.analysis.tuning.plan import Origin, TunePlan
from optap_plugins.analysis.tuning.plan_data import RankedOperator, metric_words
from optap_plugins.analysis.tuning.ranking import OperatorScore
from optap_plugins.analysis.tuning.references import Reference
from optap_plugins.analysis.tuning.search import Choice, Search
from optap_plugins.analysis.tuning.study import Settings, Study, open_study
from optap_plugins.offload.flattening.flat_module import scratch_copy
from optap_plugins.targets import Offer, QuantizedModel
from optap_plugins.wording import listed

_TIMED_SECONDS, _FEWEST_TIMINGS, _MOST_TIMINGS = 2.0, 5, 50
_STEADY = 1.15  # the most that the third shortest time may be of the shortest


@contextlib.contextmanager
def _study_of_weights(
    model: nn.Module, batches: Any, holdout: Any, wanted: RoundingScope, settings: Settings
) -> Iterator[tuple[Study, OfferedQuant]]:
    """It sees every reader of each weight, whatever the user selects: a tied weight has one format."""
    scope, quant = RoundingScope(Selector(["*", "*/embedding"]), None, wanted.rules), OfferedQuant()
    with warnings.catch_warnings():
        # The user did not write this selector, and the model need not look anything up.
        warnings.filterwarnings("ignore", r".*matched '\*/embedding'", optap.OptapWarning)
        with open_study(model, batches, holdout, quant, scope, settings, selected=wanted.selector) as study:
            yield study, quant


def targeted_plan(
    model: nn.Module,
    batches: Any,
    holdout: Any,
    target: NamedTarget,
    formats: Sequence[str],
    scope: RoundingScope,
    settings: Settings,
) -> TunePlan:
    """The fewest bytes found within the budget. `formats` is empty if the choice is the target's."""
    with _study_of_weights(model, batches, holdout, scope, settings) as (study, quant):
        operators = study.evaluator.operators
        readers, unselected = _selected_weights(study, scope.selector)
        ops = {name: list(map(op_of, addresses)) for name, addresses in readers.items()}
        inputs = [it.batch for it in study.references]
        study.bars.stage(f"Preparing for {target.label}", None)
        # The copy shares the parameters, and has no tap.
        builder = Builder(target, scratch_copy(model), ops, inputs)
        offers = _wanted_offers(builder, formats)
        weight_of = {address: name for name in offers for address in readers[name]}
        for address in operators.keys() - weight_of.keys():
            del operators[address]
        quant.use({address: offers[name] for address, name in weight_of.items()})
        smoothing = study.smooth()
        scored = study.score(max(map(len, offers.values())))
        study.detach()
        untuned = None
        if smoothing.scales is not None:
            untuned = _value_of(study, builder, {name: each[0].format for name, each in offers.items()})
            builder = Builder(target, smoothed(model, smoothing.added_to(scope.config([]))), ops, inputs)

        offered = {offer.format for each in offers.values() for offer in each}
        labels = [name for name in target.plugin.formats if name in offered]

        def formats_of(choice: Choice) -> dict[str, str]:
            return {name: labels[level] for name, level in choice.items() if level is not None}

        search = study.search(
            lambda it: _raw_loss(study, builder, builder.build(formats_of(it)), study.references)
        )
        tensors = {weight.name: weight.tensor for weight in builder.weights if weight.name in offers}
        scores = {name: [scored[address] for address in readers[name]] for name in offers}
        chooser = _chooser(tensors, offers, scores, labels, search)
        fallbacks = {
            name: {labels.index(it.format) for it in each[1:] if it.fallback and not formats}
            for name, each in offers.items()
        }
        choice = chooser.untuned
        if settings.goal.budget is not None:
            choice = chooser.choose_with_fallbacks(settings.max_keep, fallbacks)
        untuned = search.reported_value(chooser.untuned) if untuned is None else untuned
        fields = _confirmed(study, builder, chosen := formats_of(choice))

    reported = study.score_metric.reported_value
    ranked = [
        RankedOperator(
            address=address,
            source=operators[address].source,
            score=reported(one.raw_losses[0]),
            scores={
                it.format: reported(one.raw_losses[n]) for n, it in enumerate(offers[weight_of[address]])
            },
            method="measured" if one.measured else "estimated",
            format=chosen.get(weight_of[address]),
            elements=tensors[weight_of[address]].numel(),
            smoothed=address in smoothing.operators,
            weight=weight_of[address],
            **attrs.asdict(one.reason),
        )
        for address, one in scored.items()
    ]
    simulated = {a: builder.offers[name][chosen[name]] for a, name in weight_of.items() if name in chosen}
    # Vectors, such as biases and the gains of norms, are no weights that anyone quantizes.
    matrices = {name: it.numel() for name, it in model.named_parameters() if it.dim() > 1 or name in offers}
    left_out = [name for name in matrices if name not in offers and name not in unselected]
    return TunePlan(
        **fields,
        operators=ranked,
        config=smoothing.added_to(scope.config(simulating_entries(simulated))),
        formats=labels,
        score_metric=study.score_metric.name,
        max_keep=settings.max_keep,
        untuned=untuned,
        bits=chooser.bits(choice),
        runs=study.evaluator.count,
        curve=chooser.curve(choice, fields["value"]),
        kept_share=1 - sum(matrices[name] for name in chosen) / sum(matrices.values()),
        target=target.label,
        left_out=sorted(left_out, key=lambda name: -matrices[name]),
    )


def _chooser(
    tensors: Mapping[str, torch.Tensor],
    offers: Mapping[str, Sequence[Offer]],
    scores: Mapping[str, Sequence[OperatorScore]],
    labels: Sequence[str],
    search: Search,
) -> FormatChooser:
    """A weight's level is its format's place in `labels`. Its readers' `scores` are in its offers' order."""
    raw_losses = {name: [0.0] * len(labels) for name in offers}
    sizes: dict[str, dict[int | None, float]] = {name: {} for name in offers}
    for name, each in offers.items():
        for place, offer in enumerate(each):
            level = labels.index(offer.format)
            raw_losses[name][level] = sum(score.raw_losses[place] for score in scores[name])
            sizes[name][level] = 8 * offer.nbytes
        sizes[name][None] = 8 * tensors[name].nbytes
    return FormatChooser(raw_losses, sizes, sum(it.numel() for it in tensors.values()), True, search)


def remeasured(plan: TunePlan, model: nn.Module, batches: Any, holdout: Any, settings: Settings) -> TunePlan:
    """`plan` with the figures of its formats on this model and these batches. Its ranking stays."""
    addresses = Selector([it.address for it in plan.operators])
    scope = RoundingScope(addresses, None, tuple(plan.config.get("rules", ())))
    with _study_of_weights(model, batches, holdout, scope, settings) as (study, _):
        study.detach()
        study.bars.stage(f"Preparing for {plan.target}", None)
        inputs = [it.batch for it in study.references]
        fields = _confirmed(study, builder := plan._builder(model, inputs), plan.weights)
        if any(it.smoothed for it in plan.operators):
            builder = plan._builder(model, inputs, smooth=False)
        narrowest = {it.weight: next(iter(it.scores)) for it in plan.operators if it.weight}
        untuned = _value_of(study, builder, narrowest)
    return attrs.evolve(plan, **fields, untuned=untuned, runs=study.evaluator.count)


def _selected_weights(study: Study, selector: Selector) -> tuple[dict[str, list[str]], set[str]]:
    """The addresses that read each weight whose readers are all selected, and the names of the others."""
    model, readers = study.runner.model, dict[str, list[str]]()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for address, operator in study.evaluator.operators.items():
        # An operator that is handed another weight on each call has no format of its own.
        if len(operator.weights) == 1 and (name := names.get(next(iter(operator.weights)))):
            readers.setdefault(name, []).append(address)
    unselected = {name for name, each in readers.items() if not all(map(selector.matches, each))}
    if len(unselected) == len(readers):
        raise optap.ConfigError(
            f"{', '.join(map(repr, selector.select))} selects no weight to quantize in this "
            f"{type(model).__name__}. A target takes a parameter if every GEMM and embedding that reads it "
            "is selected. `optap ops` lists them."
        )
    if partly := [name for name in sorted(unselected) if any(map(selector.matches, readers[name]))]:
        others = [address for name in partly for address in readers[name] if not selector.matches(address)]
        warn(f"tune keeps {listed(partly, 3)}: also read by {listed(others, 3)}, which is not selected.")
    return {name: each for name, each in readers.items() if name not in unselected}, unselected


def _wanted_offers(builder: Builder, formats: Sequence[str]) -> dict[str, list[Offer]]:
    """For each weight that has any, the offers to choose from, the narrowest first."""
    label, weights, device = builder.target.label, builder.weights, builder.weights[0].tensor.device
    offered = {format for offers in builder.offers.values() for format in offers}
    if not offered:
        ops = listed(sorted({op for weight in weights for op in weight.ops}), 4)
        dtypes = listed(sorted({str(weight.tensor.dtype).removeprefix("torch.") for weight in weights}), 3)
        raise optap.ConfigError(
            f"The target {label} has no format for any weight of this model: they are {dtypes}, on {device}, "
            f"and read by {ops}. Try another target or another dtype."
        )
    wanted = {
        name: [it for it in offers.values() if (it.format in formats if formats else it.default)]
        for name, offers in builder.offers.items()
    }
    lacking = [name for name in formats if name not in offered]
    if lacking or not any(wanted.values()):
        raise optap.ConfigError(
            f"The target {label} has no {listed(lacking, 4) or 'default format'} for any weight of this "
            f"model on {device}. It has: {', '.join(sorted(offered))}."
        )
    return {name: offers for name, offers in wanted.items() if offers}


def _raw_loss(
    study: Study, builder: Builder, built: QuantizedModel, references: Sequence[Reference]
) -> float:
    study.evaluator.count += references is study.references
    with builder.target.blamed("run the model that it has made"):
        return attrs.evolve(study.runner, model=built.module).raw_loss(study.metric, references)


def _value_of(study: Study, builder: Builder, formats: Mapping[str, str]) -> float:
    return study.metric.reported_value(_raw_loss(study, builder, builder.build(formats), study.references))


def _confirmed(study: Study, builder: Builder, formats: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a plan that come from building it, beside the same model with nothing quantized."""
    metric, references, budget = study.metric, study.references, study.settings.goal.budget
    study.bars.stage("Confirming", None)
    before, after = builder.build({}), builder.build(formats)

    def value_of(built: QuantizedModel, batches: Sequence[Reference]) -> float:
        return metric.reported_value(_raw_loss(study, builder, built, batches))

    value, held_value = value_of(after, references), value_of(after, study.held) if study.held else None
    if budget is not None and value > budget and (floor := value_of(before, references)) > budget:
        warn(
            f"With nothing quantized, {builder.target.label}'s model has a {metric_words(metric.name)} of "
            f"{floor:.3g} already, which is over the budget. `optap compare` finds where it differs."
        )
    (latency_before, latency_after), is_steady = _latencies(study, [before.module, after.module])
    return {
        **study.outcome(value, held_value, rounds_any=bool(formats)),
        "bytes_before": before.nbytes,
        "bytes_after": after.nbytes,
        "latency_before": latency_before,
        "latency_after": latency_after,
        "latency_steady": is_steady,
        "target_config": after.config,
        "origin": Origin([it.batch for it in references], after),
    }


def _latencies(study: Study, modules: Sequence[nn.Module]) -> tuple[list[float], bool]:
    """Each module's shortest time for the first batch in seconds, and whether other calls came near it."""
    devices = {it.device for it in study.runner.model.parameters() if not it.is_cpu}
    runners = [attrs.evolve(study.runner, model=module) for module in modules]
    times: list[list[float]] = [[] for _ in modules]
    end = time.perf_counter() + _TIMED_SECONDS
    for turn in range(1, _MOST_TIMINGS + 1):
        # They take turns, so that all meet the same load.
        for runner, taken in zip(runners, times, strict=True):
            start = time.perf_counter()
            runner.call(study.references[0].batch)
            for device in devices:
                torch.accelerator.synchronize(device)
            bisect.insort(taken, time.perf_counter() - start)
        if turn >= _FEWEST_TIMINGS and time.perf_counter() > end:
            break
    return [taken[0] for taken in times], all(taken[2] <= _STEADY * taken[0] for taken in times)
