"""The options that an offloaded module keeps. Pickles name this module, so it cannot be renamed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import attrs

from optap._pickles import loads_old_fields
from optap.runtime._protocols import Backend, BatchStrategy

BatchAxes = int | Mapping[str, int | None] | None
SeqAxes = int | Mapping[str, int | Sequence[int] | None] | Literal["auto"] | None


@loads_old_fields()
@attrs.frozen(kw_only=True, eq=False)
class Options:
    """The arguments of `offload`, once the engine has checked them and created the backend and strategy.

    A pickled `Offloaded` holds one, which makes the names of this class and its fields a stored format.
    """

    backend: Backend
    backend_name: str
    strategy: BatchStrategy
    strategy_name: str
    max_batch: int | None
    max_seq: int | None
    batch_from: str | int | None
    batch_axes: BatchAxes
    seq_axes: SeqAxes
    output_shapes: Mapping[str | int, Sequence[int]]
    offline: tuple[str, ...]
    adjust_offset: bool
    probe: bool
    cache: Path | None
    trim: bool = True

    @property
    def translates(self) -> bool:
        """Whether the backend takes an exported program, and not a function that runs in PyTorch."""
        return hasattr(self.backend, "translate")
