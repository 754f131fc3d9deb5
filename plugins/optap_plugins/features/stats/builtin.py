"""The built-in statistics, as ``optap_register_statistics`` offers them.

Each works alone, as a third party's does. ``stats`` computes all that an entry names in one shared pass.
"""

from typing import TYPE_CHECKING, ClassVar, Literal

import attrs
import torch

from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.summary import Stat, Summary

if TYPE_CHECKING:
    from optap.features import Shard


@attrs.frozen
class BuiltIn:
    """The base of the statistics that follow from a `Summary`, which `summarize` makes in one pass."""

    name: ClassVar[Stat]

    def partial(self, tensor: torch.Tensor) -> Summary:
        return summarize(tensor, (self.name,))


class Min(BuiltIn):
    """The smallest element."""

    name = "min"


class Max(BuiltIn):
    """The largest element."""

    name = "max"


class Mean(BuiltIn):
    """The mean of the elements."""

    name = "mean"


class Std(BuiltIn):
    """The standard deviation, with n - 1 as the divisor."""

    name = "std"


class L1Norm(BuiltIn):
    """The sum of the magnitudes."""

    name = "l1_norm"


class L2Norm(BuiltIn):
    """The root of the sum of the squares."""

    name = "l2_norm"


class Amax(BuiltIn):
    """The largest magnitude."""

    name = "amax"


class DynamicRange(BuiltIn):
    """log2 of the largest magnitude, minus log2 of the smallest above zero."""

    name = "dynamic_range"


@attrs.frozen(kw_only=True)
class MaxBlockwiseDynamicRange(BuiltIn):
    """The largest dynamic range within any block.

    Options:
        block_size: the edge of a block. In a ``stats`` entry, the entry's own is the default.
        dims: 1 for blocks that are runs along the last axis, 2 for square tiles. Likewise.
        both_orientations: also take the runs down the columns, with all axes but the last as rows. Likewise.
    """

    name: ClassVar[Stat] = "max_blockwise_dynamic_range"

    block_size: int = attrs.field(default=32, validator=attrs.validators.ge(1))
    dims: Literal[1, 2] = 1
    both_orientations: bool = False

    def partial(self, tensor: torch.Tensor) -> Summary:
        return summarize(
            tensor,
            (self.name,),
            block_size=self.block_size,
            dims=self.dims,
            both_orientations=self.both_orientations,
        )

    def shard_obstacle(self, shard: "Shard") -> str | None:
        axes = range(len(shard.shape))
        edges = [axes[-1:], axes[:-1]][: 2 if self.both_orientations else self.dims]
        if any(shard.splits(edge, self.block_size) for edge in edges):
            size = self.block_size
            return f"blocks of {size} lie across its shards. Choose a block_size that divides them."
        return None


class NanCount(BuiltIn):
    """How many elements are NaN."""

    name = "nan_count"


class InfCount(BuiltIn):
    """How many elements are inf or -inf."""

    name = "inf_count"


class ZeroFraction(BuiltIn):
    """The share of the elements that are zero, from 0 to 1."""

    name = "zero_fraction"


class Histogram(BuiltIn):
    """How many magnitudes lie between each power of two and the next."""

    name = "histogram"


def is_built_in(statistic: object) -> bool:
    """Whether the shared pass gives what `statistic` would. A third party's subclass may compute more."""
    return isinstance(statistic, BuiltIn) and type(statistic).__module__ == __name__
