"""Decide whether rounding explains the candidate's results, beside a replay of the reference.

docs/internals/compare.md gives the reasons for the floors and the margins.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import attrs
import torch

from optap_plugins.analysis.comparison.checks.replay import Mode, Replay
from optap_plugins.analysis.comparison.distance import (
    Distance,
    agreed,
    is_mask,
    is_out_of_memory,
    is_real,
    is_same,
    pieces,
    sums_of,
    widened,
    worst,
)
from optap_plugins.analysis.comparison.runs.tape import is_narrow, unit

_PERTURBATIONS = (1, -1, 2, -2)
_BEYOND_NOISE = 1000  # times the limit: an error that no further sample of the noise would explain


@attrs.frozen
class Judgement:
    """What `judge` says of one replay."""

    own: Distance | None = None
    explained: float | None = None
    """The largest relative L2 error that would have passed."""
    failure: Literal["shape", "overflow", "error"] | None = None
    is_control: bool = False
    """The results are, bit for bit, those of the reference's operators in the candidate's dtypes."""
    unchecked: str | None = None
    """Why there is no judgement."""
    effect: float = 0.0
    """The own error times the sensitivity: to first order, what it adds to the model's squared error."""
    no_wide_run: str | None = None
    """Why it could not be run in a wider dtype, so that `own` is unknown or is measured from the control."""

    @property
    def passed(self) -> bool:
        return self.failure is None and self.unchecked is None


def floor_of(dtype: torch.dtype) -> float:
    """The relative error that any good kernel may have.

    Kernels for 16 bits compute in 32 and round once. Wider ones round at each step, and approximate.
    """
    return unit(dtype) * (1.25 if is_narrow(dtype) else 32)


def attempt(replay: Replay, mode: Mode, perturbation: int = 0) -> list[torch.Tensor] | Exception:
    try:
        return replay.run(mode, perturbation=perturbation)
    except Exception as error:  # an operator may have no float64 kernel, or depend on its memory layout
        return error


def shaped_like(results: list[torch.Tensor], got: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of a segment in the candidate's shapes, which may have axes merged or split."""
    if len(results) != len(got):
        return results
    return [a.reshape(b.shape) if a.numel() == b.numel() else a for a, b in zip(results, got, strict=True)]


def judge(
    replay: Replay,
    got: list[torch.Tensor],
    recorded: Sequence[int] = (),
    sensitivities: Sequence[torch.Tensor | None] = (),
    *,
    is_equal: bool = False,
) -> Judgement:
    """`got` are the candidate's results, and `recorded` the reference's values on its own inputs.

    `is_equal` says that both sides have had the same inputs and results, which spares the control.
    """
    for where in (None, "cpu"):  # the candidate's device, and then the host
        try:
            return _judge(replay, [it.to(where) for it in got], recorded, sensitivities, is_equal)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            reason = _first_line(error)
        replay = attrs.evolve(replay, on_host=not replay.is_random)
    return Judgement(unchecked=f"there is not enough memory to check it: {reason}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _judge(
    replay: Replay,
    got: list[torch.Tensor],
    recorded: Sequence[int],
    sensitivities: Sequence[torch.Tensor | None],
    is_equal: bool,
) -> Judgement:
    no_room: list[Exception] = []  # of the runs that ran out of memory

    def run(mode: Mode, perturbation: int = 0) -> list[torch.Tensor] | Exception:
        results = attempt(replay, mode, perturbation)
        if isinstance(results, Exception) and is_out_of_memory(results):
            no_room.append(results.with_traceback(None))
        return results if isinstance(results, Exception) or replay.counterpart else shaped_like(results, got)

    control, dtype = got if is_equal else run("control"), replay.dtype
    is_control = (
        not isinstance(control, Exception)
        and len(control) == len(got)
        and (is_equal or all(map(is_same, got, control)))
    )
    if is_control:
        control = got  # which frees its memory
    # In another dtype, the same generator draws other numbers.
    exact = control if replay.is_random or (replay.only_moves and not replay.rounds) else run("exact")
    is_wide = not (replay.is_random or isinstance(exact, Exception))
    no_wide_run = _first_line(exact) if isinstance(exact, Exception) else None
    if isinstance(exact, Exception):
        exact = control
    if isinstance(exact, Exception):
        return Judgement(unchecked=f"it cannot be run again: {_first_line(exact)}")
    if (own := worst(got, exact)) is None:
        return Judgement(failure="shape")
    if own.mismatches:
        if _overflows(got, exact, replay.reference.tensors(recorded)):
            return Judgement(own, failure="overflow")
        # The sum of two masks is minus infinity, and rightly so.
        exact = [_with_infinities(right, ours) for right, ours in zip(exact, got, strict=True)]
        own = worst(got, exact) or own
    effect = sum(map(_effect, got, exact, sensitivities)) if own.max_abs else 0.0
    if is_control:
        # Without a wider run, the own error is not 0 but unknown.
        is_measured = (
            replay.is_random
            or replay.only_moves
            or (is_wide and (replay.wide != dtype or dtype == torch.float64))
        )
        return Judgement(
            own if is_measured else None,
            max(own.rel_l2, floor_of(dtype)),
            None,
            True,
            None,
            effect,
            no_wide_run,
        )

    centre = run("rounded") if replay.narrows and is_wide else exact
    centre = exact if isinstance(centre, Exception) else centre
    weights = worst(centre, exact) if centre is not exact else None
    del exact
    margin: float = (4 if replay.working else 3) if is_narrow(dtype) else 8
    if any(it.is_noisy for it in replay.formats):
        # The samples are the format's own error then, and no other kernel makes that larger.
        margin = 2 + 8 / math.sqrt(max(min(it.numel() for it in got), 1))
    limits = [Limit(ours, right, dtype, margin) for ours, right in zip(got, centre, strict=True)]

    # One control can be lucky. Perturbing the inputs shows how much the operator amplifies rounding.
    passed, sample = False, control
    del control
    for seed in (0, *(_PERTURBATIONS if is_wide else ())):
        if seed:
            sample = run("rounded" if replay.narrows else "exact", seed)
        if not isinstance(sample, Exception) and len(sample) == len(got):
            for at, limit in enumerate(limits):
                limit.widen(sample[at])
        sample = []  # so that no two are held at once
        if (passed := all(it.is_met() for it in limits)) or any(it.is_hopeless() for it in limits):
            break
    explained = math.hypot(max(limit.relative for limit in limits), weights.rel_l2 if weights else 0.0)
    if no_room and not passed and not own.rel_l2 > _BEYOND_NOISE * explained:
        # The runs that are missing might have shown that rounding explains it.
        return Judgement(unchecked=f"there is not enough memory to check it: {_first_line(no_room[0])}")
    return Judgement(own, explained, None if passed else "error", effect=effect, no_wide_run=no_wide_run)


def _effect(got: torch.Tensor, exact: torch.Tensor, sensitivity: torch.Tensor | None) -> float:
    if sensitivity is None or sensitivity.numel() != got.numel() or not got.is_floating_point():
        return 0.0
    total = 0.0
    for ours, right, weight in pieces(got, exact, sensitivity.reshape(got.shape)):
        dtype = torch.promote_types(right.dtype, torch.float32)
        terms = (ours.to(right.device, dtype) - right).mul_(weight.to(right.device))
        found = float(terms.sum())
        total += found if math.isfinite(found) else float(terms.nan_to_num(0, 0, 0).sum())
    return total


def _overflows(got: list[torch.Tensor], exact: list[torch.Tensor], recorded: Sequence[torch.Tensor]) -> bool:
    for at, (result, wide) in enumerate(zip(got, exact, strict=True)):
        has_own = at < len(recorded) and recorded[at].shape == result.shape
        for parts in pieces(result, wide, recorded[at] if has_own else wide) if is_real(result) else ():
            ours, right, theirs = (widened(it, result) for it in parts)
            lost = ~ours.isfinite() & right.isfinite()
            lost &= (
                theirs.isfinite() & ~(ours.isneginf() & is_mask(theirs)) if has_own else ~agreed(ours, right)
            )
            if lost.any():
                return True
    return False


def _with_infinities(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    if not (exact.is_floating_point() and got.is_floating_point()):
        return exact
    return exact.masked_fill(got.isneginf().to(exact.device), -math.inf)


class Limit:
    """How far one result may be from the centre. Each sample of rounding noise can only widen it."""

    def __init__(self, got: torch.Tensor, centre: torch.Tensor, dtype: torch.dtype, margin: float) -> None:
        self._got, self._centre, self._dtype, self._margin = got, centre, dtype, margin
        self._samples = 0
        self._noise = 0.0  # the largest norm of a sample's error, or the most integers that one has changed
        self._excess = 0.0  # the most by which an element of a sample exceeds one rounding
        self._error, self._norm = self._measure(got)

    def _measure(self, tensor: torch.Tensor) -> tuple[float, float]:
        if not is_real(tensor):
            return float((tensor.to(self._centre.device) != self._centre).sum()), 0.0
        sums = sums_of(tensor, self._centre)
        return math.inf if sums.lost and tensor is self._got else math.sqrt(sums.errors), math.sqrt(
            sums.expected
        )

    def widen(self, sample: torch.Tensor) -> None:
        if sample.shape != self._got.shape:
            return
        self._samples += 1
        self._noise = max(self._noise, self._measure(sample)[0])
        if not is_real(self._got):
            return
        if math.isinf(self._error):
            same = agreed(widened(self._got), widened(sample, self._got))
            same = same.any(-1) if self._got.is_complex() else same
            self._got = torch.where(same.to(self._got.device), self._centre.to(self._got), self._got)
            self._error = self._measure(self._got)[0]
        for error, size in self._elements(sample):
            self._excess = max(self._excess, float(error.sub_(size, alpha=unit(self._dtype)).max()))

    def _elements(self, tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """In pieces, the size of each element's error and its own size, with masks and NaNs as 0."""
        for part, centre in pieces(tensor, self._centre) if tensor.numel() else ():
            is_plain = centre.dtype in (torch.float32, torch.float64) and part.is_floating_point()
            centre = centre if is_plain else widened(centre)
            part = part.to(centre) if is_plain else widened(part, centre)
            error, size = (part - centre).abs_(), centre.abs()
            if not float(error.max() + size.max()) < 9900:
                aside = agreed(part, centre) | ~error.isfinite()
                error, size = error.masked_fill_(aside, 0), size.masked_fill_(aside, 0)
            yield error, size

    @property
    def _tiny(self) -> float:
        """A kernel may flush subnormal numbers to zero, unless they are float16's, which are not small."""
        return torch.finfo(self._dtype).tiny * (2 * unit(self._dtype) if self._dtype == torch.float16 else 1)

    @property
    def _absolute(self) -> float:
        if not is_real(self._got):  # where values tie or nearly do, an index may fall either way
            return 4 * self._noise
        floor = floor_of(self._dtype) * self._norm
        return max(floor, self._margin * self._noise) + self._tiny * math.sqrt(self._got.numel())

    @property
    def relative(self) -> float:
        return self._absolute / self._norm if self._norm else 0.0

    def is_hopeless(self) -> bool:
        """Whether the error is so far beyond two samples that no further one would explain it."""
        return (
            self._samples >= 2
            and self._got.numel() >= 256
            and self._norm > 0
            and self._error > 10 * self._absolute
        )

    def is_met(self) -> bool:
        if not self._error <= self._absolute:
            return False
        if not is_real(self._got):
            return True
        # A few wrong elements hardly move the norm, so each is also held to a limit of its own:
        # 4 * floor * (its size + the RMS of its row) + 2 * margin * excess.
        least = self._norm / math.sqrt(max(self._got.numel(), 1))
        rest = 2 * self._margin * self._excess + self._tiny
        for error, size in self._elements(self._got):
            row = (
                (size.square().mean(-1, keepdim=True) if size.dim() else size.square())
                .sqrt_()
                .clamp_(min=least)
            )
            if not bool((error <= size.add_(row).mul_(4 * floor_of(self._dtype)).add_(rest)).all()):
                return False
        return True
