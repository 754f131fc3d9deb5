"""Decide whether rounding explains the results of a replay. docs/internals/compare.md says why."""

import math
from collections.abc import Sequence
from typing import Literal

import attrs
import torch

from optap_plugins.analysis.comparison.distance import (
    Distance,
    agreed,
    is_mask,
    is_real,
    is_same,
    widened,
    worst,
)
from optap_plugins.analysis.comparison.replay import Mode, Replay
from optap_plugins.analysis.comparison.tape import unit

_PERTURBATIONS = (1, -1, 2, -2)


@attrs.frozen
class Verdict:
    own: Distance | None = None
    explained: float | None = None
    """The largest relative L2 error that would have passed."""
    failure: Literal["shape", "overflow", "error"] | None = None
    is_control: bool = False
    """The results are, bit for bit, those of the reference's operator in the candidate's dtypes."""
    unchecked: str | None = None
    """Why there is no verdict."""

    @property
    def passed(self) -> bool:
        return self.failure is None and self.unchecked is None


def floor_of(dtype: torch.dtype) -> float:
    """The relative error that any good kernel may have.

    Kernels for 16 bits compute in 32 and round once. Wider ones round at each operation, and approximate.
    """
    return unit(dtype) * (1.25 if unit(dtype) > unit(torch.float32) else 32)


def _margin(dtype: torch.dtype, is_segment: bool) -> float:
    if unit(dtype) > unit(torch.float32):
        return 4 if is_segment else 3
    return 8


def _attempt(replay: Replay, mode: Mode, perturb: int = 0) -> list[torch.Tensor] | Exception:
    try:
        return replay.run(mode, perturb)
    except Exception as error:  # an operator may have no float64 kernel, or depend on its memory layout
        return error


def judge(replay: Replay, got: list[torch.Tensor], recorded: Sequence[torch.Tensor] = ()) -> Verdict:
    """`got` are the candidate's results, and `recorded` the reference's on its own inputs."""
    control = _attempt(replay, "control")
    # In float64, the same seed draws other numbers.
    exact = control if replay.is_random or replay.is_exact else _attempt(replay, "exact")
    is_wide = not (replay.is_random or isinstance(exact, Exception))
    if isinstance(exact, Exception):
        exact = control
    if isinstance(exact, Exception):
        return Verdict(unchecked=f"it cannot be run again: {str(exact).partition(chr(10))[0]}")
    if (own := worst(got, exact)) is None:
        return Verdict(failure="shape")
    if own.mismatches:
        if _overflows(got, exact, recorded):
            return Verdict(own, failure="overflow")
        # The sum of two masks is minus infinity, and rightly so.
        exact = [_with_infinities(right, ours) for right, ours in zip(exact, got, strict=True)]
        own = worst(got, exact) or own
    dtype = max([*replay.dtypes, *([replay.working] if replay.working else [])], key=unit)
    if not isinstance(control, Exception) and all(map(is_same, got, control)):
        return Verdict(own, max(own.rel_l2, floor_of(dtype)), is_control=True)

    centre = _attempt(replay, "rounded") if replay.narrows and is_wide else exact
    centre = exact if isinstance(centre, Exception) else centre
    samples = [] if isinstance(control, Exception) else [control]
    margin = _margin(dtype, replay.working is not None)
    passed, limit = _within(got, centre, samples, dtype, margin)
    if not passed and is_wide:
        # One control can be lucky. Perturbing the inputs shows how much the operator amplifies rounding.
        tries = (
            _attempt(replay, "rounded" if replay.narrows else "exact", perturb) for perturb in _PERTURBATIONS
        )
        samples += [it for it in tries if not isinstance(it, Exception)]
        passed, limit = _within(got, centre, samples, dtype, margin)
    if centre is not exact and (weights := worst(centre, exact)) is not None:
        limit = math.hypot(limit, weights.rel_l2)
    return Verdict(own, limit, None if passed else "error")


def _overflows(got: list[torch.Tensor], exact: list[torch.Tensor], recorded: Sequence[torch.Tensor]) -> bool:
    for at, (ours, right) in enumerate(zip(got, exact, strict=True)):
        if is_real(ours):
            ours, right = widened(ours), widened(right, ours)
            lost = ~ours.isfinite() & right.isfinite()
            if at < len(recorded) and (theirs := widened(recorded[at], ours)).shape == ours.shape:
                lost &= theirs.isfinite() & ~(ours.isneginf() & is_mask(theirs))
            else:
                lost &= ~agreed(ours, right)
            if lost.any():
                return True
    return False


def _with_infinities(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    if not (exact.is_floating_point() and got.is_floating_point()):
        return exact
    return exact.masked_fill(got.isneginf().to(exact.device), -math.inf)


def _within(
    got: list[torch.Tensor],
    centre: list[torch.Tensor],
    samples: list[list[torch.Tensor]],
    dtype: torch.dtype,
    margin: float,
) -> tuple[bool, float]:
    """Whether each result is no further from the centre than the samples suggest, and the relative limit."""
    passed, limit = True, 0.0
    for at, (ours, right) in enumerate(zip(got, centre, strict=True)):
        others = [it[at] for it in samples if len(it) == len(got) and it[at].shape == ours.shape]
        if ours.shape != right.shape:
            passed = False
        elif not is_real(ours):
            # Where values tie or nearly do, an index or a comparison may fall either way.
            flips = [int((it.to(right.device) != right).sum()) for it in (ours, *others)]
            passed &= flips[0] <= 4 * max(flips[1:], default=0)
        elif ours.numel():
            fits, bound = _fits(widened(ours), widened(right, ours), others, dtype, margin)
            passed, limit = passed and fits, max(limit, bound)
    return passed, limit


def _fits(
    got: torch.Tensor, centre: torch.Tensor, others: list[torch.Tensor], dtype: torch.dtype, margin: float
) -> tuple[bool, float]:
    others = [widened(it, got) for it in others]
    aside = agreed(got, centre)
    for other in others:
        aside |= agreed(got, other)
    got, centre = got.masked_fill(aside, 0), centre.masked_fill(aside, 0)
    error, size = (got - centre).abs(), centre.abs().nan_to_num(0, 0)
    noises = [(it - centre).abs().masked_fill(aside, 0).nan_to_num(0, 0) for it in others]
    floor, norm = floor_of(dtype), float(size.norm())
    # A kernel may flush subnormal numbers to zero, unless they are float16's, which are not small.
    tiny = torch.finfo(dtype).tiny * (2 * unit(dtype) if dtype == torch.float16 else 1)
    limit = max([floor * norm, *(margin * float(it.norm()) for it in noises)]) + tiny * math.sqrt(got.numel())

    # A few wrong elements hardly move the norm, so each is also held to a limit of its own.
    typical = (size.square().mean(-1, keepdim=True) if size.dim() else size.square()).sqrt()
    typical = typical.clamp(min=norm / math.sqrt(got.numel()))
    excess = max((float((it - unit(dtype) * size).max()) for it in noises), default=0.0)
    each = 4 * floor * (size + typical) + 2 * margin * max(excess, 0.0) + tiny
    return bool(error.norm() <= limit) and bool((error <= each).all()), limit / norm if norm else 0.0
