"""Clipping by the norm can hide a factor in the gradients, or be what makes one."""

import math

import attrs

from optap_plugins.analysis.diffing.gaps import limit_of
from optap_plugins.analysis.diffing.parameters import GradientCheck
from optap_plugins.analysis.diffing.parting import times
from optap_plugins.analysis.diffing.update_pair import UpdatePair
from optap_plugins.features.record.stored import Update
from optap_plugins.wording import figure

_SPREAD = 1e-3  # ranks that take the norm of the same gradients get factors that are closer than this


def is_clipped(update: Update) -> bool:
    return update.clipping is not None and update.clipping[0] < 1


def _factor(update: Update) -> float | None:
    """None if no clipping was seen, or the ranks disagree on it."""
    least, most = update.clipping or (0.0, 0.0)
    return least if 0 < most <= least * (1 + _SPREAD) else None


def before_clipping(both: UpdatePair, check: GradientCheck, limit: float) -> GradientCheck:
    """`check` with the factor that the gradients had before clipping, if that is beyond `limit`.

    Such runs train alike only for as long as both clip. A factor that is the norm's rounding is dropped.
    """
    ours, theirs = _factor(both.a), _factor(both.b)
    compared = [pair for pair in both.pairs if "grad" in pair.gaps]
    if not (ours and theirs and compared) or ours == theirs or (check.parting and check.factor is None):
        return check
    factor = (check.factor or 1.0) * ours / theirs
    if (excess := abs(math.log(factor)) / limit) <= 1:
        # On a CPU, torch's float32 norm of 4e7 elements is 0.3% off, and that of their shards less.
        rounding = min(0.05, 1e-9 * max(pair.theirs.tensors["grad"].mean.count for pair in compared))
        is_rounding = check.factor is not None and abs(math.log(check.factor)) < rounding
        return GradientCheck([], None, None, excess) if is_rounding else check
    cause = f"Before clipping, every gradient is {times(factor)} times as large."
    parting = attrs.evolve(
        compared[0].parting("gradients", cause, "", limit), distance=1 - min(factor, 1 / factor)
    )
    return GradientCheck(compared, parting, factor, max(excess, check.excess))


@attrs.define
class UnseenClipping:
    """Follows losses that differ by a factor while the gradients agree, where no clipping was recorded."""

    _ratio: float = 1.0
    _norms: list[float] = attrs.Factory(list)
    _slack: float = _SPREAD

    def add(self, both: UpdatePair, noise: float) -> None:
        if (
            both.loss_ratio
            and both.loss_differs(max(limit_of(noise), 0.01))
            and not (both.a.clipping and both.b.clipping)
        ):
            gradients = (one.tensors["grad"].mean for one in both.b.parameters if "grad" in one.tensors)
            self._norms.append(math.hypot(*(one.norm for one in gradients)))
            self._ratio, self._slack = (
                both.loss_ratio,
                _SPREAD + 2 * max((one.unit for one in both.pairs), default=0),
            )

    def doubt(self) -> str:
        if len(self._norms) < 2 or max(self._norms) > min(self._norms) * (1 + self._slack):
            return ""
        return (
            f"The gradients agree, but the loss is {times(self._ratio)} times as large, and their norm is "
            f"{figure(self._norms[0])} in each step. Clipping would hide a loss that is not divided, until "
            "the norm falls below its threshold. Record both without clipping."
        )


def _is_split(update: Update) -> bool:
    return update.clipping is not None and update.clipping[1] > update.clipping[0] * (1 + _SPREAD)


def clipping_words(both: UpdatePair, factor: float | None) -> str:
    """A sentence, if clipping explains gradients that differ. `factor` is theirs, if they have one."""
    for run, one, other in (("candidate", both.b, both.a), ("reference", both.a, both.b)):
        if one.clipping and _is_split(one) and not _is_split(other):
            return (
                f"The {run}'s ranks clip by factors from {figure(one.clipping[0])} to "
                f"{figure(one.clipping[1])}: each takes the norm of its own gradients, and not that of all."
            )
    ours, theirs = _factor(both.a) or 1.0, _factor(both.b) or 1.0
    if factor is not None and abs(math.log(factor * ours / theirs)) < abs(math.log(factor)) / 10:
        words = f"clip_grad_norm_ scales them by {figure(theirs)}, and by {figure(ours)} in the reference."
        run, scale = ("candidate", both.b.loss_scale) if factor < 1 else ("reference", both.a.loss_scale)
        # The factor is 1 / scale if the other run clips too, and somewhat larger if that has no need to.
        if scale is not None and 0.9 < min(factor, 1 / factor) * scale < math.sqrt(scale):
            words += f" The {run} seems to clip before unscale_ has removed its loss scale of {scale:.10g}."
        return words
    return ""
