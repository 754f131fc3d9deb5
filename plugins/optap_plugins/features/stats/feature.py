"""The ``stats`` feature."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
import torch

import optap
from optap.provisional import warn
from optap_plugins.features.stats.builtin import MaxBlockwiseDynamicRange, is_built_in
from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.operators import may_hold_integers, may_hold_mask
from optap_plugins.features.stats.partials import CombinedPartial, partial_of
from optap_plugins.kernels import Kernels
from optap_plugins.plugin_specs import RegisteredName, label_of, split_spec

if TYPE_CHECKING:
    from optap.features import Site

    StatisticName: TypeAlias = str
else:
    StatisticName = RegisteredName("statistic")

_DEFAULT = ("min", "max", "mean", "std")


class _Selection:
    """Statistics by their labels, divided for `Stats` into those of the shared pass and the others."""

    def __init__(self, statistics: dict[str, Any]) -> None:
        self.statistics = statistics
        self.built_in = tuple(one.name for one in statistics.values() if is_built_in(one))
        self.plugins = {label: one for label, one in statistics.items() if not is_built_in(one)}
        blockwise = (one for one in statistics.values() if type(one) is MaxBlockwiseDynamicRange)
        self.blocks = next(blockwise, MaxBlockwiseDynamicRange())


@attrs.define(kw_only=True)
class Stats:
    """Statistics of a tensor, over all its visits, micro-batches and ranks in a step.

    Options:
        stats: the statistics to record, each a name or a mapping with ``name`` and its options.
        block_size: the edge of a block, for max_blockwise_dynamic_range.
        dims: 1 for blocks that are runs along the last axis, 2 for square tiles.
        both_orientations: also take the runs down the columns, with all axes but the last as rows.
    """

    stats: tuple[StatisticName | dict[str, Any], ...] = _DEFAULT
    block_size: int = attrs.field(default=32, validator=attrs.validators.ge(1))
    dims: Literal[1, 2] = attrs.field(default=1, validator=attrs.validators.in_((1, 2)))
    both_orientations: bool = False
    _all: _Selection = attrs.field(init=False, repr=False, eq=False)
    _kernels: Kernels = attrs.field(init=False, factory=Kernels, repr=False, eq=False)
    _warned: set[str] = attrs.field(init=False, factory=set, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        if not self.stats:
            known = ", ".join(optap.plugins.names("statistic"))
            raise optap.ConfigError(f"stats is empty. Choose from: {known}.")
        # The default means optap's own, whatever another plugin has registered under these names.
        specs = [f"optap:{name}" for name in _DEFAULT] if self.stats is _DEFAULT else self.stats
        statistics: dict[str, Any] = {}
        for label, statistic in map(self._create, specs):
            if statistics.setdefault(label, statistic) != statistic and is_built_in(statistic):
                raise optap.ConfigError(f"stats has {label!r} with two sets of options. Use two entries.")
        self._all = _Selection(statistics)

    def _create(self, spec: str | dict[str, Any]) -> tuple[str, Any]:
        """A statistic, and the label under which it is merged and named in messages."""
        name, options = split_spec(spec, "statistic")
        if optap.plugins.get("statistic", name) is MaxBlockwiseDynamicRange:
            options = {
                "block_size": self.block_size,
                "dims": self.dims,
                "both_orientations": self.both_orientations,
                **options,
            }
        statistic = optap.plugins.create("statistic", name, **options)
        if not callable(getattr(statistic, "partial", None)):
            raise optap.PluginError(f"The statistic {name!r} has no method partial(tensor).")
        return statistic.name if is_built_in(statistic) else label_of(name, options), statistic

    def inspect_tensor_enabled(self, site: "Site", step: int) -> tuple[bool, None]:
        return True, None

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        if site.repeated:
            return
        chosen = self._all if site.shard is None else self._for_shard(site)
        summary = None
        if chosen.built_in:
            blocks = chosen.blocks
            summary = summarize(
                tensor,
                chosen.built_in,
                block_size=blocks.block_size,
                dims=blocks.dims,
                both_orientations=blocks.both_orientations,
                may_hold_mask=may_hold_mask(site.op, site.tensor),
                kernels=self._kernels,
            )
            summary.may_hold_integers = may_hold_integers(site.op, site.tensor)
        if self._all.plugins:
            parts = {label: partial_of(label, one, tensor) for label, one in chosen.plugins.items()}
            site.accumulate(CombinedPartial(dict.fromkeys(chosen.statistics) | parts, summary))
        elif summary is not None:
            site.accumulate(summary)

    def _for_shard(self, site: "Site") -> _Selection:
        """The statistics that can be computed from this rank's part of a DTensor."""
        usable = {}
        for label, statistic in self._all.statistics.items():
            obstacle = statistic.shard_obstacle(site.shard) if hasattr(statistic, "shard_obstacle") else None
            if not obstacle:
                usable[label] = statistic
            elif label not in self._warned:
                self._warned.add(label)
                where = f"the {site.tensor} of {site.address}"
                warn(f"stats leaves out {label} for {where}, and its like: {obstacle}")
        return self._all if len(usable) == len(self._all.statistics) else _Selection(usable)
