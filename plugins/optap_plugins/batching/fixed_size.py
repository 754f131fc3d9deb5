"""Strategies that pad a batch to one of a few fixed sizes."""

from collections.abc import Iterable

import attrs

_SHORTEST_LENGTH = 16


def _split(batch: int, sizes: list[int]) -> list[tuple[int, int]]:
    full, rest = divmod(batch, sizes[-1])
    last = [(rest, next(size for size in sizes if size >= rest))] if rest else []
    return [(sizes[-1], sizes[-1])] * full + last


def _bucket_sizes(given: tuple[int, ...] | None, first: int, bound: int) -> list[int]:
    """The `given` sizes, or else doublings of `first`, that are below `bound`; and then `bound` itself."""
    doubling = (first << power for power in range(bound.bit_length()))
    return [*(size for size in given or doubling if size < bound), bound]


def _sizes(given: Iterable[int] | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"sizes and lengths are lists of positive integers, not {given!r}.")
    return tuple(sorted(set(sizes)))


@attrs.frozen
class Pad:
    """Pad every batch to ``max_batch``, and every sequence to ``max_seq`` if that is given."""

    needs_dynamic_shapes = False

    def split(self, batch: int, max_batch: int | None) -> list[tuple[int, int]]:
        return _split(batch, [max_batch or batch])

    def length(self, length: int, max_seq: int) -> int:
        return max_seq


@attrs.frozen(kw_only=True)
class Bucket:
    """Pad a batch to the next of a few sizes, and a sequence likewise if ``max_seq`` is given.

    Options:
        sizes: The batch sizes, beside ``max_batch``. Default: the powers of two.
        lengths: The sequence lengths, beside ``max_seq``. Default: the powers of two from 16.
    """

    sizes: tuple[int, ...] | None = attrs.field(default=None, converter=_sizes)
    lengths: tuple[int, ...] | None = attrs.field(default=None, converter=_sizes)

    needs_dynamic_shapes = False

    @property
    def max_batch(self) -> int | None:
        return self.sizes[-1] if self.sizes else None

    def split(self, batch: int, max_batch: int | None) -> list[tuple[int, int]]:
        return _split(batch, _bucket_sizes(self.sizes, 1, max_batch or batch))

    def length(self, length: int, max_seq: int) -> int:
        return next(size for size in _bucket_sizes(self.lengths, _SHORTEST_LENGTH, max_seq) if size >= length)
