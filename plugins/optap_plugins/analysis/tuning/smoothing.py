"""Choose how much of each outlier channel's scale to move from the activation into the weight.

A channel whose activations reach `a` and whose weights reach `w` gets the scale ``a^p / w^q``, relative to
the median channel. ``p = q = 0.5`` is SmoothQuant's. The weights pay for what the activation gains, so each
source gets the exponents that the estimate finds best, or none.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import optap
from optap.provisional import warn
from optap_plugins.analysis.tuning.channel_map import Source
from optap_plugins.analysis.tuning.channels import ChannelTracer
from optap_plugins.analysis.tuning.estimate import Estimator
from optap_plugins.analysis.tuning.metrics import Metric, RowMetric
from optap_plugins.analysis.tuning.references import Reference
from optap_plugins.analysis.tuning.runner import Evaluator
from optap_plugins.features.quantization.parameter_names import ParameterNames
from optap_plugins.features.quantization.scales import Scales
from optap_plugins.progress import Bars
from optap_plugins.wording import listed

SCALES_FILE = "smoothing.safetensors"
_EXPONENTS = ((0.25, 0.0), (0.5, 0.0), (0.5, 0.5))
_LEAST_GAIN = 0.1  # of a source's raw loss. Less may be the estimate's noise.
_UNCHANGED = 1e-3  # of the raw loss with everything rounded
_MOST_CHANGE = 1e-5


@attrs.frozen(eq=False)
class _Move:
    """The scales of the channels of one source."""

    source: Source
    scales: torch.Tensor


@attrs.frozen
class Smoothing:
    """What `smooth_outliers` has chosen. The default is no smoothing."""

    scales: Scales | None = None
    operators: frozenset[str] = frozenset()
    """The addresses of the GEMMs whose activations are smoothed."""
    untuned: float | None = None
    """The budget's metric with everything in the narrowest format, and nothing smoothed."""

    def added_to(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """`config` with an entry that holds the scales."""
        entries = [] if self.scales is None else [{"use": "smooth", "scales": self.scales.to_dict()}]
        return {**config, "features": [*entries, *config["features"]]}


def with_scales_saved(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Write the scales of a plan's config to a file in `folder`, and give the config that names that file."""
    saved = copy.deepcopy(dict(config))
    for entry in saved["features"]:
        if entry["use"] == "smooth":
            Scales.read(entry["scales"]).save(folder / SCALES_FILE)
            entry["scales"] = SCALES_FILE
    return saved


def smooth_outliers(
    evaluator: Evaluator,
    references: Sequence[Reference],
    metric: Metric,
    estimated: RowMetric | None,
    bars: Bars,
    *,
    draws: int,
    seed: int,
) -> Smoothing:
    """Smooth where outliers harm the narrowest format. The `evaluator` is smoothed for all its later runs.

    `metric` is the budget's, and `estimated` the one whose gradient tells the harm, if there is one.
    """
    draws = min(draws, max(2, draws // 2))
    bars.stage("Smoothing", len(references) * (3 + (1 + len(_EXPONENTS)) * (1 + draws)))

    def estimate(addresses: Iterable[str]) -> Estimator:
        nonlocal estimated
        estimator = Estimator(evaluator, 1, addresses)
        try:
            estimator.run(references, estimated, draws, seed)
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception:
            if estimated is None:
                raise
            estimated = None  # the ranking meets the same failure of backward, and reports it
            return estimate(addresses)
        return estimator

    plain = estimate(evaluator.operators)
    reasons = {address: plain.reason(address, 0) for address in evaluator.operators}
    harmed = [
        a for a, reason in reasons.items() if (reason.tensor, reason.cause) == ("activation", "outliers")
    ]
    if not harmed:
        warn("Nothing is smoothed: outliers in an activation are not what harms any operator.")
        return Smoothing()
    sources = [one for one in _sources(evaluator, references) if not one.readers.keys().isdisjoint(harmed)]
    if not sources:
        warn(
            f"Nothing is smoothed: the outliers in {listed(harmed, 3)} cannot be folded into weights. "
            "They must come from a norm or a GEMM, through nothing like GELU or a residual sum, and the "
            "weights must not be tied."
        )
        return Smoothing()

    touched = {address for source in sources for address in (source.address, *source.readers)}
    best: dict[int, tuple[float, _Move]] = {}
    for exponents in _EXPONENTS:
        moves = [_Move(source, _channel_scales(source, *exponents)) for source in sources]
        evaluator.smooth(_scales(moves))
        smoothed = estimate([address for address in evaluator.operators if address in touched])
        for place, move in enumerate(moves):
            share = _share_left(move.source, plain, smoothed)
            if share < (best[place][0] if place in best else 1 - _LEAST_GAIN):
                best[place] = share, move

    evaluator.smooth(None)
    untuned = evaluator.raw_loss({}, metric, references, unlisted=0)
    moves = _harmless([best[place][1] for place in sorted(best)], evaluator, references, estimated or metric)
    evaluator.smooth(scales := _scales(moves))
    if scales is None:
        warn(f"Nothing is smoothed: it would not lower the error of {listed(harmed, 3)}.")
        return Smoothing()
    readers = frozenset(address for move in moves for address in move.source.readers)
    return Smoothing(scales, readers, metric.reported_value(untuned))


def _sources(evaluator: Evaluator, references: Sequence[Reference]) -> list[Source]:
    runner = evaluator.runner
    tracer = ChannelTracer(runner.model)
    with evaluator.unrounded(tracer, everywhere=True):
        for number, _ in runner.ranks.share(len(references)):  # a repeated batch changes no maximum
            tracer.pin_output(runner.call(references[number].batch))
            runner.advance()
    found, *others = runner.ranks.gather(tracer.found)
    for other in others:
        found.merge(other)
    return list(found.foldable(ParameterNames(runner.model).first_names()))


def _channel_scales(source: Source, p: float, q: float) -> torch.Tensor:
    """Powers of two, which every floating-point type multiplies by exactly. The last is for the label -1."""
    activation, weight = (torch.zeros(len(source.pinned), device="cpu") for _ in range(2))
    for reader in source.readers.values():
        channels = reader.channels % len(source.pinned)
        activation.scatter_reduce_(0, channels, reader.activation_amax, "amax")
        weight.scatter_reduce_(0, channels, reader.weight_amax / reader.weight_amax.max(), "amax")
    free = ~source.pinned & (activation > 0) & activation.isfinite() & weight.isfinite()
    free[-1] = False
    a, w = activation[free].log2(), weight[free].clamp_min(2.0**-100).log2()
    wanted = p * a - q * w
    # No channel is made larger, which would coarsen the weight that makes it, or smaller than the median.
    exponents = torch.minimum(wanted - wanted.median(), a - a.median()).clamp_min(0).round()
    return torch.ones_like(activation).masked_scatter_(free, exponents.exp2())


def _scales(moves: Iterable[_Move]) -> Scales | None:
    factors: dict[str, dict[int, torch.Tensor]] = {}
    for move in moves:
        divided = [(axis, 1 / move.scales[:-1]) for axis in sorted(move.source.parameters)]
        multiplied = {one.weight: move.scales[one.channels] for one in move.source.readers.values()}
        for (name, axis), vector in (*divided, *multiplied.items()):
            if (vector != 1).any():
                axes = factors.setdefault(name, {})
                axes[axis] = vector * axes.get(axis, 1)
    return Scales(factors) if factors else None


def _share_left(source: Source, before: Estimator, after: Estimator) -> float:
    """The harm to the source's readers and to its own weight after smoothing, over that before."""
    rounded = [address for address in (source.address, *source.readers) if address in after]
    by_gradient = all(
        one.raw_losses(address)[0] is not None for one in (before, after) for address in rounded
    )

    def harm(estimator: Estimator) -> float:
        return sum(
            value
            for address in rounded
            for name, value in estimator.by_tensor(address, 0, by_gradient=by_gradient).items()
            if address in source.readers or name == "weight"
        )

    return harm(after) / harm(before) if harm(before) else 1.0


def _harmless(
    moves: list[_Move], evaluator: Evaluator, references: Sequence[Reference], metric: Metric
) -> list[_Move]:
    """The moves under which the unrounded model really gives its old results.

    One fails where a channel is used out of the tracer's sight, or a weight leaves float16's range.
    """
    evaluator.smooth(None)
    baseline = evaluator.raw_loss({}, metric, references, unlisted=None)
    harm = abs(evaluator.raw_loss({}, metric, references, unlisted=0) - baseline)
    # Where the metric is zero for equal outputs, the baseline is the noise of kernels that sum in any order.
    tolerance = min(_UNCHANGED * harm, _MOST_CHANGE) + (baseline if metric.has_probe else 0.0)

    def passing(group: list[_Move]) -> list[_Move]:
        evaluator.smooth(_scales(group))
        if (
            not group
            or abs(evaluator.raw_loss({}, metric, references, unlisted=None) - baseline) <= tolerance
        ):
            return group
        half = len(group) // 2
        return passing(group[:half]) + passing(group[half:]) if half else []

    return passing(moves)
