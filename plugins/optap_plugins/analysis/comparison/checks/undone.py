"""Find the differences that later calls undo, as with permuted rows, another layout or a moved scale.

After a check fails, the replays go on from the reference's result in place of the candidate's. Where they
then arrive at the candidate's values again, the difference has ended.
"""

import math
from collections.abc import Iterator

import attrs
import torch

from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.judging import floor_of, shaped_like
from optap_plugins.analysis.comparison.checks.replay import Link, Mode
from optap_plugins.analysis.comparison.checks.suspects import Suspect
from optap_plugins.analysis.comparison.distance import is_real, worst

_MARGIN = 2.0
_VISIBLE = 3.0
_LARGE = 10.0


@attrs.define(eq=False)
class _Group:
    """Differences whose consequences have met, and the checks that those have reached."""

    checks: list[Check]
    suspects: dict[Suspect, None]
    ends: dict[Check, float] = attrs.Factory(dict)
    """The checks at which the candidate is right again, each with the relative error that was allowed."""
    reaches_results: bool = False
    merged_into: "_Group | None" = None

    def resolved(self) -> "_Group":
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


class _Values:
    """Tensors that replace the candidate's in later replays. Each is dropped after its last use."""

    def __init__(self, checks: list[Check], mode: Mode) -> None:
        self._mode = mode
        self._tensors: dict[Link, torch.Tensor] = {}
        self._last_use = {link: check for check in checks for link in check.replay.links}

    def replay(self, check: Check) -> list[torch.Tensor] | None:
        """None if it cannot be run, or if an input has been lost that way."""
        replay = check.replay.as_segment()
        try:
            return replay.run(
                self._mode, substitute=lambda it: self._tensors.get(replay.link(it) or (-1, -1))
            )
        except Exception:  # what cannot be shown to be undone is not
            return None

    def advance(self, check: Check, results: list[torch.Tensor] | None) -> None:
        for link in (*(it for it in check.replay.links if self._last_use[it] is check), *check.links):
            self._tensors.pop(link, None)
        pairs = zip(check.links, results or (), strict=False)
        self._tensors.update((link, tensor) for link, tensor in pairs if link in self._last_use)


def mark_undone(checks: list[Check], suspects: list[Suspect], results: set[Link], known: set[Check]) -> None:
    """Set `is_undone` and `is_unused` of the suspects.

    `results` are the links of the model's results, and `known` the failed checks that count as passed.
    """
    blamed = {check: it for it in suspects for check in it.checks if check.judgement.failure}
    order = {check: at for at, check in enumerate(checks)}
    for group in _follow(checks, blamed, results, known):
        if group.reaches_results:
            continue
        group.checks.sort(key=order.__getitem__)
        is_undone = bool(group.ends) and _would_have_shown(group)
        for suspect in group.suspects:
            suspect.is_undone, suspect.is_unused = is_undone, not group.ends


def _follow(
    checks: list[Check], blamed: dict[Check, Suspect], results: set[Link], known: set[Check]
) -> Iterator[_Group]:
    exact, control = _Values(checks, "exact"), _Values(checks, "control")
    affected: dict[Link, _Group] = {}
    lost: set[Link] = set()  # whose replay could not be run
    groups: dict[Suspect | Check, _Group] = {}
    for check in checks:
        met = [affected[link].resolved() for link in check.replay.links if link in affected]
        has_failed = check.judgement.failure and check not in known
        if not met and not has_failed:
            continue
        is_new = not met
        if has_failed:
            suspect = blamed.get(check)
            met.append(
                groups.setdefault(suspect or check, _Group([], {suspect: None} if suspect else {})).resolved()
            )
        group = _merge(met)
        group.checks.append(check)
        is_lost = not lost.isdisjoint(check.replay.links)
        right, noisy = (None, None) if is_lost else (exact.replay(check), control.replay(check))
        limit = None if is_new or right is None else _agreement(check, right, noisy)
        exact.advance(check, right if limit is None else None)
        control.advance(check, (noisy or right) if limit is None else None)
        if limit is not None:
            group.ends[check] = limit
            for link in check.links:
                affected.pop(link, None)
            continue
        affected.update(dict.fromkeys(check.links, group))
        lost.update(check.links if right is None else ())
    for link in results & affected.keys():
        affected[link].resolved().reaches_results = True
    return iter({group.resolved(): None for group in groups.values()})


def _merge(groups: list[_Group]) -> _Group:
    first = max(groups, key=lambda group: len(group.checks))
    for other in dict.fromkeys(groups):
        if other is not first:
            first.checks += other.checks
            first.suspects |= other.suspects
            first.ends |= other.ends
            other.merged_into = first
    return first


def _agreement(check: Check, right: list[torch.Tensor], noisy: list[torch.Tensor] | None) -> float | None:
    """If the candidate's values are the right ones but for rounding, the relative error that is allowed."""
    candidate = check.replay.candidate
    if not candidate.has_plain(check.got):
        return None
    got = candidate.tensors(check.got)
    right = shaped_like(right, got)
    if (error := worst(got, right)) is None or error.mismatches:
        return None
    noise = worst(shaped_like(noisy, got), right) if noisy else None
    margin = _MARGIN + 8 / math.sqrt(max(min(it.numel() for it in got), 1))
    limit = floor_of(check.replay.dtype) + margin * (noise.rel_l2 if noise and not noise.mismatches else 0.0)
    return limit if error.rel_l2 <= min(limit, 0.5) else None


def _would_have_shown(group: _Group) -> bool:
    """Whether the differences were undone, and not merely too small to be seen among larger values."""
    first = group.checks[0]
    judgement, candidate = first.judgement, first.replay.candidate
    if (
        judgement.failure != "error"
        or judgement.own is None
        or not all(map(is_real, candidate.tensors(first.got)))
    ):
        return True
    if len(group.suspects) == 1 and first.replay.formats:
        return False  # a norm takes out most of a wrong scale, and the rest would drown in the formats' error
    is_large = judgement.own.rel_l2 > _LARGE * (judgement.explained or 0.0)
    # What is large beside rounding may still drown in the error of a quantized layer.
    if len(group.suspects) > 1 and is_large and not any(it.replay.formats for it in group.checks):
        return True
    # Put an error of the same size in other places, and see whether that arrives.
    plain, shuffled = _Values(group.checks, "exact"), _Values(group.checks, "exact")
    generator = torch.Generator().manual_seed(0)
    for check in group.checks:
        right, other = plain.replay(check), shuffled.replay(check)
        if right is None or other is None:
            return False
        if check is first:
            got = shaped_like(candidate.tensors(check.got), right)
            other = [
                it + _shuffled(theirs.to(it) - it, generator) for it, theirs in zip(right, got, strict=True)
            ]
        if check in group.ends:
            if check.replay.formats and _is_nearer(check, right):
                return True
            error = worst(other, right)
            if error is not None and error.rel_l2 > _VISIBLE * group.ends[check]:
                return True
            right = other = None
        plain.advance(check, right)
        shuffled.advance(check, other)
    return False


def _is_nearer(check: Check, right: list[torch.Tensor]) -> bool:
    """Whether the candidate's result is nearer to that from the right inputs than to that from its own.

    Then a quantized weight makes up for its input, as with AWQ, however large the format's error is.
    """
    got, own = check.replay.candidate.tensors(check.got), check.judgement.own
    error = worst(got, shaped_like(right, got))
    chance = 2 / math.sqrt(max(got[0].numel(), 1))
    return error is not None and own is not None and error.rel_l2 < (1 - chance) * own.rel_l2


def _shuffled(error: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    order = torch.randperm(error.numel(), generator=generator, device="cpu").to(error.device)
    signs = order % 2 * 2 - 1
    return (error.nan_to_num(0, 0, 0).reshape(-1)[order] * signs).view(error.shape)
