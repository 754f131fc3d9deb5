"""`Sketch`: what is kept of a tensor. `sketching` makes the numbers."""

import base64
import math
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

BUCKETS = 16
MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)
_LENGTH = 2 * BUCKETS + 3


def mixed(value: int) -> int:
    """A 64-bit hash of one integer."""
    bits = (value + 1) * MIXERS[0] % 2**64
    signed = bits - (bits >> 63 << 64)
    return (signed ^ (signed >> 29)) * MIXERS[1] % 2**64


def common_shape(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """None stands for an axis whose length varies."""
    if len(a) != len(b):
        return (None, a[-1] if a[-1:] == b[-1:] else None)
    return tuple(ours if ours == theirs else None for ours, theirs in zip(a, b, strict=True))


@attrs.frozen(kw_only=True, eq=False)
class Sketch:
    """The sum of the sketches of one tensor in all micro-batches and on all ranks."""

    numbers: NDArray[np.float64]
    """`sums`, then the sum of squares, then that with each rank's share times the rank, and its square."""
    checksum: int
    """A weighted sum of the elements' bits, modulo 2**32."""
    shape: tuple[int | None, ...]
    dtype: str
    count: int
    """Of the elements."""
    is_term: bool = False
    """The ranks held terms of a sum. So `sums` are those of that sum, and the sum of squares is not."""
    bag: tuple[int, int] | None = None
    """For integer data: the sum of the elements' hashes, and that of the elements. Order changes neither."""

    @property
    def sums(self) -> NDArray[np.float64]:
        return self.numbers[: 2 * BUCKETS].reshape(2, BUCKETS)

    @property
    def norm(self) -> float:
        return math.sqrt(abs(self.numbers[2 * BUCKETS]))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.numbers).all())

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def plus(self, other: Self | None) -> Self:
        if other is None:
            return self
        bag = self.bag and other.bag and ((self.bag[0] + other.bag[0]) % 2**64, self.bag[1] + other.bag[1])
        with np.errstate(invalid="ignore"):
            numbers = self.numbers + other.numbers
        return attrs.evolve(
            self,
            numbers=numbers,
            checksum=(self.checksum + other.checksum) % 2**32,
            shape=common_shape(self.shape, other.shape),
            count=self.count + other.count,
            bag=bag,
        )

    def to_dict(self) -> dict[str, Any]:
        with np.errstate(over="ignore"):
            numbers = base64.b64encode(self.numbers.astype("<f4").tobytes()).decode()
        fields = {"shape": self.shape, "dtype": self.dtype, "count": self.count, "checksum": self.checksum}
        rare = {"is_term": self.is_term, "bag": self.bag}
        return {**fields, "numbers": numbers, **{name: value for name, value in rare.items() if value}}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        numbers = np.frombuffer(base64.b64decode(stored["numbers"], validate=True), "<f4")
        if len(numbers) != _LENGTH or int(stored["count"]) < 1:
            raise ValueError(f"a sketch has {len(numbers)} numbers for {stored['count']} elements")
        bag = stored.get("bag")
        with np.errstate(invalid="ignore"):
            wide = numbers.astype(np.float64)
        return cls(
            numbers=wide,
            checksum=int(stored["checksum"]),
            shape=tuple(None if length is None else int(length) for length in stored["shape"]),
            dtype=str(stored["dtype"]),
            count=int(stored["count"]),
            is_term=bool(stored.get("is_term")),
            bag=None if bag is None else (int(bag[0]), int(bag[1])),
        )
