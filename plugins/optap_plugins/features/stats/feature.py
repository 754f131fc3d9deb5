"""The ``stats`` feature."""

import warnings
from typing import TYPE_CHECKING, Literal, get_args

import attrs
import torch

import optap
from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.summary import Stat

if TYPE_CHECKING:
    from optap.features import Site

_BLOCKWISE = "max_blockwise_dynamic_range"


@attrs.define(kw_only=True)
class Stats:
    """Statistics of a tensor, over all its visits, micro-batches and ranks in a step.

    Options:
        stats: the statistics to record.
        block_size: the edge of a block, for max_blockwise_dynamic_range.
        dims: 1 for blocks that are runs along the last axis, 2 for square tiles.
    """

    stats: tuple[Stat, ...] = attrs.field(default=("min", "max", "mean", "std"))
    block_size: int = attrs.field(default=32, validator=attrs.validators.ge(1))
    dims: Literal[1, 2] = attrs.field(default=1, validator=attrs.validators.in_((1, 2)))
    _warned: bool = attrs.field(init=False, default=False, repr=False)

    def __attrs_post_init__(self) -> None:
        self.stats = tuple(dict.fromkeys(self.stats))
        known = get_args(Stat)
        if not self.stats:
            raise optap.ConfigError(f"stats is empty. Choose from: {', '.join(known)}.")
        for stat in self.stats:
            if stat not in known:
                raise optap.ConfigError(f"There is no statistic {stat!r}.{optap.suggest(stat, known)}")

    def inspect_tensor_enabled(self, site: "Site", step: int) -> tuple[bool, None]:
        return True, None

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        if not site.repeated and (stats := self.stats if site.shard is None else self._on_shard(site)):
            site.accumulate(summarize(tensor, stats, block_size=self.block_size, dims=self.dims))

    def _on_shard(self, site: "Site") -> tuple[Stat, ...]:
        """A block's range takes all of the block."""
        assert site.shard is not None
        axes = range(len(site.shard.shape))
        edges = [axes[-1:], axes[:-1]][: self.dims]
        if _BLOCKWISE not in self.stats or not any(site.shard.splits(e, self.block_size) for e in edges):
            return self.stats
        if not self._warned:
            self._warned = True
            message = (
                f"stats leaves out {_BLOCKWISE} for the {site.tensor} of {site.address}, and its like: "
                f"blocks of {self.block_size} lie across its shards. Choose a block_size that divides them."
            )
            warnings.warn(message, optap.OptapWarning, stacklevel=2)
        return tuple(stat for stat in self.stats if stat != _BLOCKWISE)
