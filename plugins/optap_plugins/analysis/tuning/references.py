"""The model's unrounded output for each batch, and the rows of an output that a metric judges."""

from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap.provisional import warn
from optap_plugins.analysis.tuning.outputs import (
    MaskChoice,
    OutputChoice,
    choose_output,
    float_outputs,
    real_positions,
)
from optap_plugins.examples import Example


@attrs.define(eq=False)
class Reference:
    """One batch and the model's unrounded output for it. `OutputReader` makes it, for the metrics."""

    batch: Example
    reader: "OutputReader"
    output: Any = None
    """The whole output. It is kept only for a `FunctionMetric`."""
    shape: torch.Size | None = None
    mask: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    """The judged tensor as (positions, last axis), without padding. It is kept on the host."""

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

    def reference(self, batch: Example, output: Any) -> Reference:
        reference = Reference(batch, self)
        if (tensor := self.tensor(output)) is not None:
            reference.shape, reference.mask = tensor.shape, self._mask(batch, tensor)
            reference.rows = _rows(tensor, reference.mask).to("cpu", copy=True)
        return reference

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
