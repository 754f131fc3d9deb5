"""Score every operator: by the estimate where there is a gradient, and by a real run elsewhere."""

import math
from collections.abc import Sequence

import attrs

import optap
from optap.provisional import warn
from optap_plugins.analysis.tuning.estimate import Estimator
from optap_plugins.analysis.tuning.metrics import Metric, RowMetric
from optap_plugins.analysis.tuning.reasons import Reason
from optap_plugins.analysis.tuning.references import Reference
from optap_plugins.analysis.tuning.runner import Evaluator
from optap_plugins.progress import Bars


@attrs.frozen
class OperatorScore:
    """What rounding one operator alone does. `score_operators` makes it, and `FormatChooser` reads it."""

    raw_losses: list[float]
    """For each format, in a unit that adds up over operators."""
    measured: bool
    """Whether the raw loss of the first format comes from a real run."""
    reason: Reason


def default_draws(references: Sequence[Reference]) -> int:
    """Every sample and every token is a draw of its own, so only a handful of them needs more than 4."""
    shapes = [reference.shape or (1,) for reference in references]
    rows = sum(shape[0] * shape[1] if len(shape) == 3 else shape[0] for shape in shapes)
    return min(16, max(4, math.ceil(64 / max(rows, 1))))


def score_operators(
    evaluator: Evaluator,
    references: Sequence[Reference],
    metric: Metric,
    bars: Bars,
    *,
    formats: int,
    draws: int,
    seed: int,
) -> dict[str, OperatorScore]:
    """The most harmed first. `draws` needs a metric with a probe; with 0, every operator is measured."""
    estimator = None
    if draws and isinstance(metric, RowMetric):
        bars.stage("Ranking", len(references) * (1 + draws))
        estimator = Estimator(evaluator, formats)
        try:
            estimator.run(references, metric, draws, seed)
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception as error:  # the same forward has just worked without autograd
            estimator = None
            warn(
                f"tune cannot take gradients through this model, so it runs it once for each of the "
                f"{len(evaluator.operators)} operators. {type(error).__name__}: {str(error)[:300]}"
            )
    if estimator is None:
        bars.stage("Inspecting", len(references))
        estimator = Estimator(evaluator, formats)
        estimator.run(references, None, 0, seed)

    estimates = {address: estimator.raw_losses(address) for address in evaluator.operators}
    missing = sum(raw_losses.count(None) for raw_losses in estimates.values())
    if missing:
        bars.stage("Measuring one operator at a time", missing * len(references))
    # A metric without a probe need not be zero where nothing is rounded.
    baseline = evaluator.raw_loss({}, metric, references, unlisted=None) if not metric.has_probe else 0.0

    def measure(address: str, level: int) -> float:
        raw_loss = evaluator.raw_loss({address: level}, metric, references, unlisted=None) - baseline
        return math.inf if math.isnan(raw_loss) else max(raw_loss, 0.0)

    scored = {
        address: OperatorScore(
            [
                measure(address, level) if raw_loss is None else raw_loss
                for level, raw_loss in enumerate(raw_losses)
            ],
            raw_losses[0] is None,
            estimator.reason(address, 0),
        )
        for address, raw_losses in estimates.items()
    }
    return dict(sorted(scored.items(), key=lambda item: -item[1].raw_losses[0]))
