"""The `Site`: what a feature is told about each tensor that it is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch

from optap.features.results._replicas import ReplicaKey
from optap.features.results._shards import Shard
from optap.features.results._step_results import Partial
from optap.tracing._call import seed_of

TENSORS = ("activation", "weight", "other", "output", "gradient", "dgrad", "wgrad", "other_grad")
PARAMETER_TENSORS = ("value", "grad", "update", "state")
GEMMS = ("fprop", "dgrad", "wgrad")


class SiteOwner(Protocol):
    """What a `Site` needs of the `ActiveFeature` that it is made for."""

    index: int
    model: str | None
    folder: Path | None

    @property
    def rank(self) -> int | None: ...

    def record(self, site: "Site", values: Mapping[str, Any]) -> None: ...

    def accumulate(self, site: "Site", partial: Partial) -> None: ...


@attrs.define(eq=False)
class Site:
    """One tensor of one operator call or parameter, as one config entry sees it. The core passes it to the
    entry's feature. A parameter's `address` is its name, and its `op` is ``parameter``.
    """

    address: str
    module: str
    op: str
    visit: int
    step: int
    tensor: str
    """One of `TENSORS` or `PARAMETER_TENSORS`. A state has its key after a dot: ``state.exp_avg``."""
    gemm: str | None
    """One of `GEMMS` for a modifier on a GEMM, and for an inspector whose entry has ``gemms:``."""
    index: int
    """Which of the call's outputs, for ``output`` and ``gradient``."""
    inputs: tuple[str, ...]
    """Which of ``activation``, ``weight`` and ``other`` the call has."""
    is_gemm: bool
    summed_axes: tuple[int, ...] | None
    """For an input of a GEMM, the axes that it sums over; without `gemm`, those of its first GEMM."""
    op_named: bool
    """Whether the entry's selector names this operator, as ``*/matmul`` does and ``*`` does not."""
    notes: dict[str, Any]
    """Shared by all entries for this tensor, GEMM and step; without `gemm`, those of its first GEMM."""
    parameter: torch.Tensor | None
    """For ``weight``, the parameter that the tensor is, or is a cast or view of. At a parameter, that one."""
    repeated: bool
    """A weight that this site has accumulated in this step already. A second partial is dropped."""
    recomputing: bool
    """Activation checkpointing is running the call again: a modifier must give the same result."""
    _owner: SiteOwner = attrs.field(repr=False)
    _forward: int = attrs.field(repr=False)
    _weight: object = attrs.field(repr=False)  # tells weights apart, so that each counts once
    shard: Shard | None = None
    """For a DTensor of which this rank holds only a part. None until there is a tensor to look at."""
    _replicas: ReplicaKey | None = attrs.field(default=None, repr=False)
    mapped_axes: int = 0
    """How many leading axes of an inspector's tensor are those of ``vmap``. `summed_axes` counts them."""
    _device: torch.device | None = attrs.field(default=None, repr=False)  # of the tensor

    @property
    def entry(self) -> int:
        """The entry's place in the config, from 0."""
        return self._owner.index

    @property
    def model(self) -> str | None:
        """The model's name, where a tap has named models."""
        return self._owner.model

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._owner.folder

    @property
    def rank(self) -> int | None:
        """This process's global rank, in a job that has several."""
        return self._owner.rank

    @property
    def seed(self) -> int:
        """A seed that differs by step, micro-batch, address, visit and tensor, and survives recomputation.

        It is the same on all ranks, so that replicas stay alike, but for the shards of a DTensor.
        """
        parts = (self.step, self._forward, self.address, self.visit, self.tensor, self.gemm, self.index)
        return seed_of(*parts) if self.shard is None else seed_of(*parts, self.shard.offset)

    def record(self, **values: Any) -> None:
        """Write one record. Tensors among the values are read back when the step ends."""
        self._owner.record(self, values)

    def accumulate(self, partial: Partial) -> None:
        """Merge `partial` into this site's one record for the step."""
        self._owner.accumulate(self, partial)
