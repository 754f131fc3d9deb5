"""Score every operator: by the estimate where there is a gradient, and by a real run elsewhere."""

import math
from collections.abc import Sequence

import attrs

import optap
from optap_plugins.analysis.tuning.estimate import Estimator
from optap_plugins.analysis.tuning.metrics import Distance, OwnMetric, Reference, notify
from optap_plugins.analysis.tuning.reasons import Reason
from optap_plugins.analysis.tuning.runner import Metric, Trials
from optap_plugins.progress import Bars


@attrs.frozen
class Scored:
    harms: list[float]
    """For each format, in a unit that adds up over operators."""
    measured: bool
    """Whether the harm of the first format comes from a real run."""
    reason: Reason


def default_draws(references: Sequence[Reference]) -> int:
    """Every sample and every token is a draw of its own, so only a handful of them needs more than 4."""
    shapes = [reference.shape or (1,) for reference in references]
    rows = sum(shape[0] * shape[1] if len(shape) == 3 else shape[0] for shape in shapes)
    return min(16, max(4, math.ceil(64 / max(rows, 1))))


def score_operators(
    trials: Trials,
    references: Sequence[Reference],
    metric: Metric,
    bars: Bars,
    *,
    formats: int,
    draws: int,
    seed: int,
) -> dict[str, Scored]:
    """The most harmed first. With no `draws`, or with the user's own `metric`, all are measured."""
    estimator = None
    if draws and isinstance(metric, Distance):
        bars.stage("Ranking", len(references) * (1 + draws))
        estimator = Estimator(trials, formats)
        try:
            estimator.run(references, metric, draws, seed)
        except (optap.OptapError, optap.OptapWarning):
            raise
        except Exception as error:  # the same forward has just worked without autograd
            estimator = None
            notify(
                f"tune cannot take gradients through this model, so it runs it once for each of the "
                f"{len(trials.operators)} operators. {type(error).__name__}: {str(error)[:300]}"
            )
    if estimator is None:
        bars.stage("Inspecting", len(references))
        estimator = Estimator(trials, formats)
        estimator.run(references, None, 0, seed)

    estimates = {address: estimator.harms(address) for address in trials.operators}
    missing = sum(harms.count(None) for harms in estimates.values())
    if missing:
        bars.stage("Measuring one operator at a time", missing * len(references))
    # The user's metric need not be zero where nothing is rounded.
    floor = trials.harm({}, metric, references, unlisted=None) if isinstance(metric, OwnMetric) else 0.0

    def measure(address: str, level: int) -> float:
        harm = trials.harm({address: level}, metric, references, unlisted=None) - floor
        return math.inf if math.isnan(harm) else max(harm, 0.0)

    scored = {
        address: Scored(
            [measure(address, level) if harm is None else harm for level, harm in enumerate(harms)],
            harms[0] is None,
            estimator.reason(address, 0),
        )
        for address, harms in estimates.items()
    }
    return dict(sorted(scored.items(), key=lambda item: -item[1].harms[0]))
