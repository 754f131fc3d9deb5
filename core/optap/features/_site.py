"""What a feature is given, and what it may define."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import attrs
import torch

from optap.features._copies import Copies
from optap.features._shards import Shard
from optap.tracing._call import seed_of

if TYPE_CHECKING:
    from optap.features._entry import Running
    from optap.features._feature_tap import FeatureTap

TENSORS = ("activation", "weight", "other", "output", "gradient", "dgrad", "wgrad", "other_grad")
GEMMS = ("fprop", "dgrad", "wgrad")

Answer: TypeAlias = bool | tuple[bool, int | None]


class Partial(Protocol):
    """A result in the making. The core merges these over visits, micro-batches and ranks.

    Tensors in its attributes stay on their device until the step ends. The core then moves all of
    them to the host at once, and calls `result`. Between ranks, partials travel pickled.
    """

    def merge(self, other: Self) -> Self:
        """The partial for the data of both."""

    def result(self) -> Mapping[str, Any]:
        """The values of the record."""


class Feature(Protocol):
    """The methods and attributes of a feature. Each is optional, but it needs one that does something."""

    default_tensors: tuple[str, ...]
    """For an entry without ``tensors:`` and ``gemms:``. Else: activation, weight and output."""

    gemms_only: bool
    """It takes only GEMMs and operators that the selector names, so the core may pass the others by."""

    def annotate(self, site: "Site") -> None:
        """Write to ``site.notes``. All due entries do so, once a step, before any is asked or called."""

    def accepts(self, tensor: torch.Tensor) -> bool:
        """Else: dense floating-point tensors with elements and, for inspectors, integer ones too."""

    def inspect_tensor_enabled(self, site: "Site", step: int) -> Answer:
        """A bool holds for this step, ``(answer, n)`` until step n, ``(answer, None)`` for good."""

    def inspect_tensor(self, site: "Site", tensor: torch.Tensor) -> None:
        """Look at a detached tensor. It may change later: clone what you keep.

        Of a DTensor it is this rank's part, as a plain tensor; ``site.shard`` tells which.
        """

    def modify_tensor_enabled(self, site: "Site", step: int) -> Answer:
        """As `inspect_tensor_enabled`."""

    def modify_tensor(self, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor to use instead, of the same shape and dtype. Leave `tensor` as it is.

        A DTensor comes as it is, so that its operators mean what they do on the whole tensor.
        """

    def attach(self, tap: "FeatureTap") -> None:
        """Add hooks on whole calls."""

    def end_step(self, step: int) -> None:
        """Called as each step ends, due or not, before its records are written."""

    def detach(self) -> None:
        """Release what the feature holds."""

    def state_dict(self) -> Mapping[str, Any]:
        """State to save with a checkpoint."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""


@attrs.define(eq=False)
class Site:
    """One tensor of one operator call, as one config entry sees it."""

    address: str
    module: str
    op: str
    visit: int
    step: int
    tensor: str
    """One of `TENSORS`."""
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
    """For ``weight``, the parameter that the tensor is, or is a cast or view of."""
    repeated: bool
    """A weight that this site has accumulated in this step already. A second partial is dropped."""
    recomputing: bool
    """Activation checkpointing is running the call again: a modifier must give the same result."""
    _entry: "Running" = attrs.field(repr=False)
    _forward: int = attrs.field(repr=False)
    _weight: object = attrs.field(repr=False)  # tells weights apart, so that each counts once
    shard: Shard | None = None
    """For a DTensor of which this rank holds only a part. None until there is a tensor to look at."""
    _copies: Copies | None = attrs.field(default=None, repr=False)
    mapped_axes: int = 0
    """How many leading axes of an inspector's tensor are those of ``vmap``. `summed_axes` counts them."""

    @property
    def entry(self) -> int:
        """The entry's place in the config, from 0."""
        return self._entry.index

    @property
    def model(self) -> str | None:
        """The model's name, where a tap has named models."""
        return self._entry.model

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._entry.folder

    @property
    def rank(self) -> int | None:
        """This process's global rank, in a job that has several."""
        return self._entry.ledger.rank

    @property
    def seed(self) -> int:
        """A seed that differs by step, micro-batch, address, visit and tensor, and survives recomputation.

        It is the same on all ranks, so that replicas stay alike, but for the shards of a DTensor.
        """
        parts = (self.step, self._forward, self.address, self.visit, self.tensor, self.gemm, self.index)
        return seed_of(*parts) if self.shard is None else seed_of(*parts, self.shard.offset)

    def record(self, **values: Any) -> None:
        """Write one record. Tensors among the values are read back when the step ends."""
        self._entry.record(self, values)

    def accumulate(self, partial: Partial) -> None:
        """Merge `partial` into this site's one record for the step."""
        self._entry.accumulate(self, partial)
