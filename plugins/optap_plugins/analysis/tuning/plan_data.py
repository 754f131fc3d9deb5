"""The data of a plan: the ranked operators, the curve of quality against cost, and the verdict in words."""

from typing import Any

import attrs

from optap.provisional import loads_old_fields

_METRIC_WORDS = {"kl": "KL", "relative_error": "relative error"}


@loads_old_fields()
@attrs.frozen(kw_only=True)
class RankedOperator:
    """One row of a plan's `operators`. All but `scores` and `format` describe the narrowest format."""

    address: str
    source: str | None
    score: float
    """The harm of rounding this operator alone, in the plan's `score_metric`."""
    scores: dict[str, float]
    method: str
    """``estimated`` or ``measured``."""
    format: str | None
    """What the plan gives it; None if it stays as it is."""
    elements: int
    tensor: str | None
    cause: str
    why: str
    tensors: dict[str, dict[str, float]]
    smoothed: bool = False
    """Whether the plan smooths its activation. Its scores and its reason are then those after smoothing."""


@attrs.frozen(kw_only=True)
class CurvePoint:
    """One point of a plan's `curve`: a choice of formats, its cost, and its estimated and measured value."""

    kept: int
    bits: float | None
    estimate: float | None
    measured: float | None
    chosen: bool


@attrs.frozen(kw_only=True, repr=False)
class PlanData:
    """The fields of a `TunePlan`, and what follows from them. `display` turns them into a table."""

    operators: list[RankedOperator]
    """The most harmed first."""
    config: dict[str, Any]
    formats: list[str]
    metric: str
    score_metric: str
    output: str | None
    budget: float | None
    max_keep: int | None
    met: bool | None
    """Whether `value` is within the budget with something rounded; None without a budget."""
    value: float
    """The metric on the batches, with `config` attached."""
    untuned: float
    """The metric with every operator in the narrowest format."""
    holdout: float | None
    bits: float | None
    runs: int
    curve: list[CurvePoint]

    @property
    def ranking(self) -> list[tuple[str, float]]:
        """Every address with its score, the most harmed first."""
        return [(operator.address, operator.score) for operator in self.operators]

    @property
    def keep(self) -> list[str]:
        """The addresses that stay in the model's own precision."""
        return [operator.address for operator in self.operators if operator.format is None]

    @property
    def holdout_met(self) -> bool | None:
        """Whether the held-out figure is within the budget; None if either is missing."""
        return None if self.holdout is None or self.budget is None else self.holdout <= self.budget

    @property
    def verdict(self) -> str:
        """The result in a few sentences, with what to do if it falls short."""
        metric, total, kept = metric_words(self.metric), len(self.operators), len(self.keep)
        if self.output and self.output != "logits" and self.metric in _METRIC_WORDS:
            metric += f" of output {self.output}"
        everything = f"all {total} operators" if total > 1 else "the one operator"
        start = f"With {everything} in {self.formats[0]}, the {metric} is {self.untuned:.3g}."
        held = "" if self.holdout is None else f" On held-out batches it is {self.holdout:.3g}."
        if smoothed := sum(operator.smoothed for operator in self.operators):
            start += f" Smoothing changes the inputs of {smoothed}."
        if self.budget is None:
            start += f" With that, it is {self.value:.3g}." if smoothed else ""
            return f"{start}{held} Give a budget to find the operators to keep."
        if not self.met:
            limit = "" if self.max_keep is None else f" with at most {self.max_keep} kept"
            best = f"With {self._mix()}, it is {self.value:.3g}.{held}"
            if kept == total and self.value <= self.budget:
                best = "No run that rounded an operator was within it."
            return (
                f"The budget of {self.budget:g} cannot be met{limit}. {start} {best} "
                "Try a wider format, scales for each row or block, or a larger budget."
            )
        if self.holdout_met is False:
            held += " That is over the budget: tune on more batches, or to a tighter budget."
        if self.value == self.untuned and all(one.format == self.formats[0] for one in self.operators):
            return f"{start} That meets the budget of {self.budget:g}, so nothing needs to be kept.{held}"
        return (
            f"{start} With {self._mix()}, it is {self.value:.3g}: within the budget of {self.budget:g}.{held}"
        )

    def _mix(self) -> str:
        kept = f"{len(self.keep)} kept in high precision"
        if len(self.formats) == 1:
            return kept
        used = [operator.format for operator in self.operators]
        parts = [f"{used.count(label)} in {label}" for label in self.formats if label in used]
        return ", ".join([*parts, kept] if self.keep else parts) + f" ({self.bits:.2f} bits on average)"


def metric_words(metric: str) -> str:
    return _METRIC_WORDS.get(metric, metric)
