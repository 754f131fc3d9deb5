"""Cut the tensors of a fault down, axis by axis, for as long as the same fault shows.

A smaller input can show a false fault: ``x.sum() / 32`` and ``x.mean()`` part as soon as the axis has 16
elements. So a cut counts only if each side still computes a part of what it computed before.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import torch

from optap_plugins.repro.program import Repro, Resize
from optap_plugins.repro.trials import Trial, error_between, run

_SECONDS = 120.0
_MOST_CUTS = 2000
_SLOW_SIZES = (4, 32, 128)  # what a slow program is tried at
_FEWEST = 4  # elements of the results, where there were more
_LARGE = 1024  # elements of the inputs, beyond which even fewer results will do
_CLEARLY = 100.0  # times the noise: an error that may fall to this, however large it was
_MOST_SHAPES = 6  # with axes of one size, up to which each subset of them is tried

Axis: TypeAlias = tuple[tuple[int, ...], int]
"""A shape and one of its axes. Tensors of one shape are cut alike, as both sides' weights must be."""


@attrs.frozen
class _Cut:
    """One attempt to make some axes shorter."""

    axes: frozenset[Axis]
    resize: Resize
    follows: bool
    """The sizes in the programs, and the indices in the tensors, change with the axes."""

    def window(self, tensor: torch.Tensor) -> tuple[slice, ...]:
        kept = slice(self.resize.start, self.resize.start + self.resize.new)
        shape = tuple(tensor.shape)
        return tuple(kept if (shape, axis) in self.axes else slice(None) for axis in range(len(shape)))

    def applied(
        self, repro: Repro, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[Repro, dict[str, torch.Tensor]]:
        cut = {key: it[self.window(it)].clone() for key, it in tensors.items()}
        if not self.follows:
            return repro, cut
        start, stop = self.resize.start, self.resize.start + self.resize.new
        for key, it in cut.items():
            if it.dtype in (torch.int32, torch.int64) and bool(((it >= start) & (it < stop)).all()):
                cut[key] = it - start
        return repro.resized(self.resize), cut

    def zeroed(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """At the old sizes, with zeros for what is cut off."""
        found = {key: torch.zeros_like(it) for key, it in tensors.items()}
        for key, it in tensors.items():
            found[key][self.window(it)] = it[self.window(it)]
        return found

    def part(self, whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """What is left of an old result, in the shape of the new one."""
        if whole.dim() == like.dim():
            for axis, (old, new) in enumerate(zip(whole.shape, like.shape, strict=True)):
                start = self.resize.start * old // self.resize.old
                whole = whole.narrow(axis, start, new) if new < old and start + new <= old else whole
        return whole


def shrink(trial: Trial) -> list[Trial]:
    """Trials that show the fault of `trial`, from the smallest up. The last is `trial` itself."""
    if any(it.source().keeps_sizes for it in trial.repro.programs):
        return [trial]
    if trial.repro.got.is_slow:
        return [*itertools.islice(_all_at_once(trial), 1), trial]
    small = _Shrinker(trial).run()
    return [trial] if small is trial else [small, trial]


class _Shrinker:
    """Halves the longest axis that can be halved, until none can or the time is up."""

    def __init__(self, first: Trial) -> None:
        self._first = self._best = first
        self._deadline = time.monotonic() + _SECONDS
        self._left = _MOST_CUTS

    def run(self) -> Trial:
        failed: set[int] = set()
        is_smaller = False
        while self._left > 0 and time.monotonic() < self._deadline:
            sizes = {
                size: it
                for size, it in _axes_by_size(self._best.tensors, self._first.repro.batch_only).items()
                if size not in failed
            }
            if not sizes and not is_smaller:
                break
            if not sizes:  # a table can be cut only once few of its rows are looked up
                failed, is_smaller = set(), False
            elif any(map(self._take, _cuts(size := max(sizes), sizes[size], -(-size // 2)))):
                is_smaller = True
            else:
                failed.add(size)
        return self._best

    def _take(self, cut: _Cut) -> bool:
        if self._left <= 0 or time.monotonic() > self._deadline:
            return False
        self._left -= 1
        old = self._best
        repro, tensors = cut.applied(old.repro, old.tensors)
        if cut.follows and not cut.resize.start and repro == old.repro:
            return False  # the same as without `follows`
        try:
            new = Trial.of(repro, tensors)
            counts = [sum(it.numel() for it in trial.got) for trial in (new, old)]
            is_too_few = counts[0] < min(_FEWEST, counts[1]) and _size(tensors) <= _LARGE
            if is_too_few or not _is_same_fault(new, self._first):
                return False
            if not (repro.any_size or _is_part(new, old, cut)):
                return False
        except Exception:  # most guesses give shapes that do not fit, and each runtime has its own error
            return False
        self._best = new
        return True


def _axes_by_size(tensors: Mapping[str, torch.Tensor], batch_only: bool = False) -> dict[int, list[Axis]]:
    found: dict[int, list[Axis]] = defaultdict(list)
    for shape in dict.fromkeys(tuple(it.shape) for it in tensors.values()):
        for axis, size in enumerate(shape[:1] if batch_only else shape):
            if size > 1:
                found[size].append((shape, axis))
    return found


def _cuts(size: int, axes: Sequence[Axis], new: int) -> Iterator[_Cut]:
    """Axes of one size may be one axis, or have that size by chance, as those of a square weight."""
    counts = range(len(axes), 0, -1) if len(axes) <= _MOST_SHAPES else (len(axes), len(axes) - 1, 1)
    for chosen in (it for count in counts for it in itertools.combinations(axes, count)):
        for follows, multiples in ((False, False), (True, False), (True, True)):
            for start in (0, size - new):
                yield _Cut(frozenset(chosen), Resize(size, new, start, multiples), follows)


def _is_same_fault(new: Trial, first: Trial) -> bool:
    if not new.shows_fault or new.kind != first.kind:
        return False
    if not first.noise:
        return True
    return new.error / new.noise >= min(first.error / first.noise / 2, _CLEARLY)


def _is_part(new: Trial, old: Trial, cut: _Cut) -> bool:
    """Whether the new results are a part of the old ones, or of those with zeros for what is cut off.

    The first holds for an axis like the batch, and the second for one that is summed over.
    """
    limit = max(new.noise, min(new.error / 10, 0.02))

    def agree(results: list[torch.Tensor], whole: list[torch.Tensor]) -> bool:
        return error_between(results, list(map(cut.part, whole, results))) <= limit

    if agree(new.got, old.got) and agree(new.expected, old.expected):
        return True
    zeroed, expected = cut.zeroed(old.tensors), old.repro.expected
    if expected is not None and not agree(new.expected, run(expected, zeroed)):
        return False
    if not agree(new.got, run(old.repro.got, zeroed)):
        return False
    # Zeros can make a NaN of their own, as in a division.
    pairs = zip(old.got, new.got, strict=True)
    return not math.isinf(new.error) or all(
        bool(b[cut.part(a, b).isfinite()].isfinite().all()) for a, b in pairs
    )


def _all_at_once(first: Trial) -> Iterator[Trial]:
    """For a slow program. The expected side finds sizes that fit, and the slow one runs once for each."""
    if first.repro.expected is None or not first.repro.any_size:
        return
    tried = {_size(first.tensors)}
    for most in _SLOW_SIZES:
        repro, tensors = first.repro, dict(first.tensors)
        failed: set[int] = set()
        while sizes := {a: b for a, b in _axes_by_size(tensors).items() if a > most and a not in failed}:
            size = max(sizes)
            for cut in _cuts(size, sizes[size], most):
                if not cut.resize.start and _fits(*(smaller := cut.applied(repro, tensors))):
                    repro, tensors = smaller
                    break
            else:
                failed.add(size)
        if _size(tensors) not in tried:
            tried.add(_size(tensors))
            try:
                new = Trial.of(repro, tensors)
            except Exception:  # the compiler may fail at this size
                continue
            if _is_same_fault(new, first):
                yield new


def _size(tensors: Mapping[str, torch.Tensor]) -> int:
    return sum(it.numel() for it in tensors.values())


def _fits(repro: Repro, tensors: Mapping[str, torch.Tensor]) -> bool:
    assert repro.expected is not None
    try:
        return all(it.numel() for it in run(repro.expected, tensors))
    except Exception:  # shapes that do not fit
        return False
