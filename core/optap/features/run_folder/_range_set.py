"""`RangeSet`: a set of steps or ranks, held as ranges."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import Self

_MOST_NAMED = 6


class RangeSet:
    """A set of whole numbers that takes little room if they are consecutive. A `Coverage` holds these.

    It has ``in``, ``len``, ordered iteration, ``|``, ``&`` and ``-``. ``str`` gives ``0 to 19 and 25``.
    """

    ranges: tuple[range, ...]
    """In order, with a number missing between any two."""

    def __init__(self, parts: Iterable[int | range] = ()) -> None:
        merged: list[range] = []
        for start, stop in sorted((p.start, p.stop) if isinstance(p, range) else (p, p + 1) for p in parts):
            if merged and start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
            elif start < stop:
                merged.append(range(start, stop))
        self.ranges = tuple(merged)

    @classmethod
    def from_pairs(cls, pairs: Iterable[Iterable[int]]) -> Self:
        """Undo `to_pairs`."""
        return cls(range(first, last + 1) for first, last in pairs)

    def to_pairs(self) -> list[list[int]]:
        """The first and the last number of each range, for JSON."""
        return [[part.start, part.stop - 1] for part in self.ranges]

    def named(self, noun: str) -> str:
        """Such as ``step 3`` or ``steps 0 to 19 and 25``."""
        return f"{noun}{'s' * (len(self) > 1)} {self}" if self else f"no {noun}"

    def __contains__(self, number: object) -> bool:
        if not isinstance(number, int):
            return False
        place = bisect.bisect_right(self.ranges, number, key=lambda part: part.start)
        return place > 0 and number in self.ranges[place - 1]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.ranges)

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __or__(self, other: "RangeSet") -> "RangeSet":
        return RangeSet([*self.ranges, *other.ranges])

    def __sub__(self, other: "RangeSet") -> "RangeSet":
        left = []
        for part in self.ranges:
            start = part.start
            place = bisect.bisect_right(other.ranges, start, key=lambda hole: hole.stop)
            while place < len(other.ranges) and (hole := other.ranges[place]).start < part.stop:
                left.append(range(start, hole.start))
                start, place = hole.stop, place + 1
            left.append(range(start, part.stop))
        return RangeSet(left)

    def __and__(self, other: "RangeSet") -> "RangeSet":
        return self - (self - other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RangeSet) and self.ranges == other.ranges

    def __hash__(self) -> int:
        return hash(self.ranges)

    def __str__(self) -> str:
        words: list[str] = []
        for part in self.ranges[:_MOST_NAMED]:
            words += [f"{part[0]} to {part[-1]}"] if len(part) > 2 else map(str, part)
        if rest := sum(map(len, self.ranges[_MOST_NAMED:])):
            words.append(f"{rest:,} more")
        return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:]))) or "none"

    def __repr__(self) -> str:
        return f"RangeSet({list(self.ranges)})"
