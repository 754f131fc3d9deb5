"""The data of a plan: the ranked operators, the curve of quality against cost, and the verdict in words."""

from collections.abc import Sequence
from typing import Any

import attrs

from optap.provisional import loads_old_fields
from optap_plugins.wording import count, figure, listed

_METRIC_WORDS = {"kl": "KL", "relative_error": "relative error"}
_SAME_SPEED = 1.05  # timings that differ by less are within their noise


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
    weight: str | None = None
    """With a target, the name of the parameter that it reads."""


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
    """The metric on the batches, with `config` attached; or with a target, of the really quantized model."""
    untuned: float
    """The metric with every operator in the narrowest format."""
    holdout: float | None
    bits: float | None
    runs: int
    curve: list[CurvePoint]
    kept_share: float | None = None
    """The share of the weights that stays as it is: of the ranked operators', or with a target of all."""
    matrix_work: float | None = None
    """The share of the model's multiply-adds that the ranked operators do, kept ones included."""
    remedy: dict[str, Any] | None = None
    """What finer scales achieve: ``format``, ``met``, ``kept``, ``kept_share`` and ``value``."""
    target: str | None = None
    bytes_before: int | None = None
    """The size of the target's model with nothing quantized."""
    bytes_after: int | None = None
    latency_before: float | None = None
    """The seconds that the target's model takes for the first batch with nothing quantized."""
    latency_after: float | None = None
    latency_steady: bool | None = None
    """Whether repeated calls took about the same time. If not, the latencies say little."""
    left_out: list[str] = attrs.Factory(list)
    """The weights for which the target has no format, the largest first."""
    target_config: dict[str, Any] | None = None
    """The plan as the runtime's own config, if it has such a thing."""

    @property
    def weights(self) -> dict[str, str]:
        """With a target, the format of each parameter that is quantized."""
        return {it.weight: it.format for it in self.operators if it.weight and it.format}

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
        return " ".join(verdict_parts(self))

    def _quality(self) -> str:
        metric, total, kept = metric_words(self.metric), len(self.operators), len(self.keep)
        if self.output and self.output != "logits" and self.metric in _METRIC_WORDS:
            metric += f" of output {self.output}"
        everything = f"all {total} operators" if total > 1 else "the one operator"
        narrowest = narrowest_words(self.formats, self.target)
        where = f" on {self.target}" if self.target else ""
        start = f"With {everything} in {narrowest}, the {metric}{where} is {self.untuned:.3g}."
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
            finer = "" if self.target or self.remedy else ", scales for each row or block,"
            return (
                f"The budget of {self.budget:g} cannot be met{limit}. {start} {best} "
                f"Try a wider format{finer} or a larger budget."
            )
        if self.holdout_met is False:
            held += " That is over the budget: tune on more batches, or to a tighter budget."
        if self.value == self.untuned and all(one.format == next(iter(one.scores)) for one in self.operators):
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


def verdict_parts(plan: PlanData) -> list[str]:
    """The verdict by subject. The command begins a line for each."""
    parts = [plan._quality(), _size_words(plan), _speed_words(plan), _remedy_words(plan), _work_words(plan)]
    return list(filter(None, parts))


def _work_words(plan: PlanData) -> str:
    if (share := plan.matrix_work) is None or share == 1:
        return ""
    return f"The ranked operators do {_percent(share)} of the model's matrix work."


def _size_words(plan: PlanData) -> str:
    if plan.kept_share is None:
        return ""
    share = f"{_percent(plan.kept_share)} of the weights"
    if plan.bytes_before is None or plan.bytes_after is None:
        return f"The operators that are kept hold {share}." if plan.met and plan.keep else ""
    text = f"The model goes from {_size(plan.bytes_before)} to {_size(plan.bytes_after)}, with {share} kept."
    if plan.left_out:
        text += f" Of those, {count(len(plan.left_out), 'weight')} had no format to choose from: "
        text += f"{listed(plan.left_out, 3)}."
    return text


def _speed_words(plan: PlanData) -> str:
    before, after = plan.latency_before, plan.latency_after
    if not (before and after):
        return ""
    speed = "about as fast"
    if max(before, after) > _SAME_SPEED * min(before, after):
        speed = f"{before / after:.2f} times as fast" if after < before else "slower"
    times = f"{figure(1000 * before)} ms to {figure(1000 * after)} ms"
    doubt = " But the times vary widely, as on a busy machine." if plan.latency_steady is False else ""
    return f"A batch goes from {times}: the quantized model is {speed}.{doubt}"


def _remedy_words(plan: PlanData) -> str:
    if (remedy := plan.remedy) is None:
        return ""
    kept, share = remedy["kept"], remedy["kept_share"]
    result = f"in {remedy['format']} with {kept or 'none'} kept, it is {remedy['value']:.3g}."
    if not remedy["met"]:
        return f"Finer scales {'would keep no fewer' if plan.met else 'are not enough'}: {result}"
    weights = f" Those kept hold {_percent(share)} of the weights." if kept and share is not None else ""
    return f"Finer scales meet the budget{' too' if plan.met else ''}: {result}{weights}"


def _percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _size(nbytes: int) -> str:
    unit, name = next((it for it in ((1e9, "GB"), (1e6, "MB")) if nbytes >= it[0]), (1e3, "kB"))
    return f"{nbytes / unit:.{2 if nbytes < 10 * unit else 1}f} {name}"


def narrowest_words(formats: Sequence[str], target: str | None) -> str:
    """What the scores are for. A target need not have its first format for every operator."""
    return "the narrowest format" if target and len(formats) > 1 else formats[0]


def metric_words(metric: str) -> str:
    return _METRIC_WORDS.get(metric, metric)
