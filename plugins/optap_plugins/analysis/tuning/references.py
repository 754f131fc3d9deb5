"""The model's unrounded output for each batch, and the rows of an output that a metric judges."""

from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.provisional import warn
from optap.tracing import map_tensors
from optap_plugins.analysis.tuning.outputs import (
    MaskChoice,
    OutputChoice,
    choose_output,
    float_outputs,
    real_positions,
)
from optap_plugins.analysis.tuning.ranks import Ranks
from optap_plugins.capture import TensorStore
from optap_plugins.capture.tensors import is_plain
from optap_plugins.examples import Example

MEMORY_MB = 256.0
"""How much of the references stays in memory. The rest waits in a temporary folder."""
_SAMPLE = 64  # rows


@attrs.define(eq=False)
class Reference:
    """One batch and the model's unrounded output for it. `OutputReader` makes it, for the metrics.

    Each rank has one for every batch, but the output only of the batches that it runs.
    """

    batch: Example
    reader: "OutputReader"
    key: str
    shape: torch.Size | None = None
    """Of the judged tensor. None if there is no such tensor."""
    holds_probabilities: bool = False
    mask: torch.Tensor | None = None
    is_here: bool = False
    """Whether this rank has the output."""
    _outline: Any = None  # the whole output, with a meta tensor in the place of each tensor
    _devices: list[torch.device] = attrs.Factory(list)

    def load_rows(self) -> torch.Tensor | None:
        """The judged tensor as (positions, last axis), without padding, on the host."""
        return self.reader.store.get(self.key) if self.is_here and self.shape is not None else None

    def keep_output(self, output: Any) -> None:
        """Keep the whole output, which only a `FunctionMetric` needs."""

        def put(tensor: torch.Tensor) -> torch.Tensor:
            copy = tensor.cpu() if is_plain(tensor) else tensor.clone()  # the store copies a plain one
            self.reader.store.put(f"{self.key}.{len(self._devices)}", copy)
            self._devices.append(tensor.device)
            return torch.empty(0, device="meta")

        self._outline = map_tensors(output, put)

    def load_output(self) -> Any:
        store = self.reader.store
        tensors = (store.get(f"{self.key}.{at}").to(device) for at, device in enumerate(self._devices))
        return map_tensors(self._outline, lambda _: next(tensors))

    def rows_of(self, output: Any) -> torch.Tensor | None:
        """The same rows of another output for this batch, or None if that has another shape."""
        tensor = self.reader.tensor(output)
        return None if tensor is None or tensor.shape != self.shape else _rows(tensor, self.mask)


@attrs.define(eq=False)
class OutputReader:
    """Takes the tensor to judge out of the model's output, as rows without padding, for `RowMetric`."""

    model: nn.Module
    choice: OutputChoice
    mask: MaskChoice
    ranks: Ranks = attrs.Factory(Ranks)
    store: TensorStore = attrs.field(init=False, factory=lambda: TensorStore(memory_mb=MEMORY_MB))
    references: list[Reference] = attrs.field(init=False, factory=list)
    """All that it has made, those of held-out batches too."""
    name: str | None = attrs.field(init=False, default=None)
    """None if the output has no floating-point tensor, or the user's function picks it."""
    _chosen: bool = attrs.field(init=False, default=False)
    _warned: bool = attrs.field(init=False, default=False)

    def tensor(self, output: Any) -> torch.Tensor | None:
        if callable(self.choice):
            picked = self.choice(output)
            if not (isinstance(picked, torch.Tensor) and picked.is_floating_point()):
                found = picked.dtype if isinstance(picked, torch.Tensor) else type(picked).__name__
                raise optap.ConfigError(f"output= must return a floating-point tensor, not {found}.")
            return picked
        if not self._chosen:
            self.name, self._chosen = choose_output(output, self.choice), True
        return None if self.name is None else float_outputs(output).get(self.name)

    def new_reference(self, batch: Example) -> Reference:
        self.references.append(Reference(batch, self, str(len(self.references))))
        return self.references[-1]

    def fill(self, reference: Reference, output: Any, *, keep: bool) -> torch.Tensor | None:
        """Note the shape and the padding of the batch's output, and give its rows. `keep` stores them."""
        reference.is_here |= keep
        if (tensor := self.tensor(output)) is None:
            return None
        reference.shape, reference.mask = tensor.shape, self._mask(reference.batch, tensor)
        rows = _rows(tensor, reference.mask)
        sample = rows[:_SAMPLE].float()
        sums_to_one = len(sample) and (sample >= 0).all() and ((sample.sum(-1) - 1).abs() < 1e-2).all()
        reference.holds_probabilities = bool(sums_to_one)
        if keep:
            self.store.put(reference.key, rows.cpu())
        return rows

    def agree(self) -> None:
        """Tell each rank what it must know of the others' references."""
        here = {one.key: (one.shape, one.holds_probabilities) for one in self.references if one.is_here}
        every = self.ranks.gather((self.name, here))
        self.name = every[0][0]
        known = {key: facts for _, theirs in every for key, facts in theirs.items()}
        for reference in self.references:
            reference.shape, reference.holds_probabilities = known[reference.key]

    def _mask(self, batch: Example, tensor: torch.Tensor) -> torch.Tensor | None:
        mask = real_positions(self.model, batch) if self.mask is None else self.mask(batch)
        if mask is None:
            return None
        mask = torch.as_tensor(mask, device=tensor.device).bool()
        if mask.dim() < tensor.dim() and mask.shape == tensor.shape[: mask.dim()]:
            return None if mask.all() else mask
        problem = f"The mask has the shape {tuple(mask.shape)}, and the output {tuple(tensor.shape)}."
        if self.mask is not None:
            raise optap.ConfigError(f"{problem} mask= must match the output's first axes.")
        if tensor.dim() > 2 and not mask.all() and not self._warned:
            self._warned = True
            warn(f"{problem} So padded positions count too. To leave them out, give tune a mask=.")
        return None


def _rows(tensor: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    width = tensor.shape[-1] if tensor.dim() else 1
    return (tensor if mask is None else tensor[mask]).reshape(-1, max(width, 1))
