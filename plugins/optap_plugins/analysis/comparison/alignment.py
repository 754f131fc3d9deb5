"""Pair the calls of two runs, within each visit of each module."""

import difflib
from collections import defaultdict

import attrs

from optap_plugins.analysis.comparison.arguments import differing_options
from optap_plugins.analysis.comparison.tape import Tape, TapeCall

_MOST_CELLS = 250_000


@attrs.frozen
class Pair:
    reference: TapeCall
    candidate: TapeCall
    exact_match: bool
    """Both modules ran the same operators, casts aside. Any other pair is a guess that must prove itself."""


def align(reference: Tape, candidate: Tape) -> list[Pair]:
    """In the reference's order."""
    theirs = _by_module(candidate)
    pairs = []
    for key, ours in _by_module(reference).items():
        pairs += _align_module(reference, ours, candidate, theirs.get(key, []))
    return sorted(pairs, key=lambda pair: pair.reference.number)


def _by_module(tape: Tape) -> dict[tuple[str, int], list[TapeCall]]:
    groups = defaultdict(list)
    for call in tape.calls:
        groups[call.module, call.visit].append(call)
    return groups


def _kind(tape: Tape, call: TapeCall) -> tuple[str, bool]:
    return call.op.removesuffix("_"), tape.values[call.outputs[0]].dtype.is_floating_point


def _align_module(
    reference: Tape, ours: list[TapeCall], candidate: Tape, theirs: list[TapeCall]
) -> list[Pair]:
    for skip_casts in (False, True):
        left = [call for call in ours if not (skip_casts and call.is_cast)]
        right = [call for call in theirs if not (skip_casts and call.is_cast)]
        if [_kind(reference, call) for call in left] == [_kind(candidate, call) for call in right]:
            pairs = [Pair(a, b, True) for a, b in zip(left, right, strict=True)]
            if skip_casts:
                casts = [[call for call in side if call.is_cast] for side in (ours, theirs)]
                pairs += _guess(reference, casts[0], candidate, casts[1])
            return pairs
    return _guess(reference, ours, candidate, theirs)


def is_same_line(a: TapeCall, b: TapeCall) -> bool:
    """Only the file's name counts: a saved run may come from another machine."""
    ends = [(call.source or "").replace("\\", "/").rpartition("/")[2] for call in (a, b)]
    return bool(ends[0]) and ends[0] == ends[1]


def _guess(reference: Tape, ours: list[TapeCall], candidate: Tape, theirs: list[TapeCall]) -> list[Pair]:
    """The pairing in order that agrees best in source lines, shapes and options."""
    left, right = [_kind(reference, call) for call in ours], [_kind(candidate, call) for call in theirs]
    if len(ours) * len(theirs) > _MOST_CELLS:  # a long loop in one module
        blocks = difflib.SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
        return [Pair(ours[i + k], theirs[j + k], False) for i, j, size in blocks for k in range(size)]

    def score(i: int, j: int) -> int:
        if left[i] != right[j]:
            return 0
        a, b = ours[i], theirs[j]
        line, shapes = is_same_line(a, b), reference.shapes(a.outputs) == candidate.shapes(b.outputs)
        options = (not differing_options(a.options, b.options)) + (a.options == b.options)
        return 6 * line + 3 * shapes + options if line or shapes else 0

    best = [[0] * (len(theirs) + 1) for _ in range(len(ours) + 1)]
    for i in reversed(range(len(ours))):
        for j in reversed(range(len(theirs))):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + score(i, j))
    pairs, i, j = [], 0, 0
    while i < len(ours) and j < len(theirs):
        if (gain := score(i, j)) and best[i][j] == best[i + 1][j + 1] + gain:
            pairs.append(Pair(ours[i], theirs[j], False))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return pairs
