"""How far an output is from the reference: KL, relative error, or the user's own metric."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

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

_CHUNK = 1 << 18  # elements at a time, so that the float64 copies stay in the cache


@attrs.define(eq=False)
class Reference:
    """One batch, and what the model made of it in its own precision."""

    batch: Example
    output: Any = None
    """Whole, for the user's metric alone."""
    shape: torch.Size | None = None
    mask: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    """The judged tensor as (positions, last axis), without padding. It waits on the host."""


@attrs.define(eq=False)
class OutputReader:
    """Takes the judged tensor out of an output."""

    model: nn.Module
    choice: OutputChoice
    mask: MaskChoice
    name: str | None = attrs.field(init=False, default=None)
    """None if the output has no floating-point tensor, or the user's function picks it."""
    _chosen: bool = attrs.field(init=False, default=False)
    _told: bool = attrs.field(init=False, default=False)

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
        reference = Reference(batch)
        if (tensor := self.tensor(output)) is not None:
            reference.shape, reference.mask = tensor.shape, self._mask(batch, tensor)
            reference.rows = _rows(tensor, reference.mask).to("cpu", copy=True)
        return reference

    def rows(self, output: Any, reference: Reference) -> torch.Tensor | None:
        """None if the output no longer has the reference's shape."""
        tensor = self.tensor(output)
        return None if tensor is None or tensor.shape != reference.shape else _rows(tensor, reference.mask)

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
        if tensor.dim() > 2 and not mask.all() and not self._told:
            self._told = True
            warn(f"{problem} So padded positions count too. To leave them out, give tune a mask=.")
        return None


def _rows(tensor: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    width = tensor.shape[-1] if tensor.dim() else 1
    return (tensor if mask is None else tensor[mask]).reshape(-1, max(width, 1))


def _wide(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return tensor.to(like.device, torch.float32 if like.is_mps else torch.float64)


def _signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    # Four signs from each random number: bernoulli_ takes ten times as long.
    size, bound = (like.numel() + 3) // 4, 2**31
    words = torch.randint(-bound, bound, (size,), generator=generator, dtype=torch.int32, device=like.device)
    return words.view(torch.int8)[: like.numel()].bitwise_or_(1).sign_().float().view(like.shape)


@attrs.frozen
class RowMetric:
    """A built-in metric. Its raw loss is a sum over rows divided by a weight, and adds up over operators."""

    name: ClassVar[str]
    reader: OutputReader

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def weight(self, reference: Reference) -> float:
        raise NotImplementedError

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """A random v such that the mean of (v . change)^2 is the sum that a small change of `rows` gives."""
        raise NotImplementedError

    def reported_value(self, raw_loss: float) -> float:
        return raw_loss

    def total(self, output: Any, reference: Reference) -> float:
        rows = self.reader.rows(output, reference)
        if rows is None or reference.rows is None:
            return math.inf
        size = max(1, _CHUNK // rows.shape[1]) if rows.is_cpu else max(1, 64 * _CHUNK // rows.shape[1])
        pairs = zip(rows.split(size), reference.rows.split(size), strict=True)
        return float(sum(self.of_rows(_wide(new, new), _wide(old, new)) for new, old in pairs))


class Kl(RowMetric):
    """The mean over positions of KL(reference || output), in nats."""

    name = "kl"

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        new, old = rows.log_softmax(-1), reference.log_softmax(-1)
        # A class that the reference rules out with -inf adds nothing.
        terms = (old - new).mul_(old.exp()).masked_fill_(old.isneginf(), 0)
        return terms.sum().clamp_min(0)

    def weight(self, reference: Reference) -> float:
        return 0 if reference.rows is None else len(reference.rows)

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        # This has the covariance of the gradient of a sampled label's log-probability, diag(p) - p p^T.
        # A label shows one class in a draw, and this shows all, so far fewer draws are wasted.
        chances = rows.float().softmax(-1)
        spread = _signs(rows, generator).mul_(chances.sqrt())
        return spread.addcmul_(chances, spread.sum(-1, keepdim=True), value=-1).mul_(math.sqrt(0.5))


class RelativeError(RowMetric):
    """The L2 norm of the change, over that of the reference."""

    name = "relative_error"

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        return (rows - reference).masked_fill_(rows == reference, 0).square_().sum()

    def weight(self, reference: Reference) -> float:
        if reference.rows is None:
            return 0
        pieces = reference.rows.flatten().split(_CHUNK)
        return float(sum(piece.double().nan_to_num(0, 0, 0).square().sum() for piece in pieces))

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return _signs(rows, generator)

    def reported_value(self, raw_loss: float) -> float:
        return math.sqrt(raw_loss)


@attrs.frozen
class FunctionMetric:
    """The mean over batches of the user's ``function(output, reference, batch)``."""

    function: Callable[[Any, Any, Any], Any]

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return name if name.isidentifier() and name not in (Kl.name, RelativeError.name) else "metric"

    def total(self, output: Any, reference: Reference) -> float:
        value = self.function(output, reference.output, reference.batch)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            found = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            raise optap.ConfigError(f"The metric must return one number for a batch, not {found}.") from None

    def weight(self, reference: Reference) -> float:
        return 1

    def reported_value(self, raw_loss: float) -> float:
        return raw_loss


def distance_for(
    reader: OutputReader, first: Reference, *, wanted: type[RowMetric] | None
) -> RowMetric | None:
    """The `wanted` metric where the output allows it; else KL for logits, and relative error for the rest."""
    if first.rows is None or first.shape is None:
        return None
    has_classes = first.rows.shape[1] > 1
    if wanted is not Kl:
        named_logits = (reader.name or "").endswith("logits") and has_classes and len(first.shape) <= 3
        return Kl(reader) if wanted is None and named_logits else RelativeError(reader)
    if not has_classes or (reader.choice is None and "hidden_state" in (reader.name or "")):
        what = f"{reader.name or 'The output'}, of shape {tuple(first.shape)},"
        warn(f"{what} holds no logits, so max_kl bounds its relative error. Say so with max_error.")
        return RelativeError(reader)
    sample = first.rows[:64].float()
    if len(sample) and (sample >= 0).all() and ((sample.sum(-1) - 1).abs() < 1e-2).all():
        raise optap.ConfigError(
            "The output holds probabilities, and KL needs logits. Give tune an output= that takes "
            "their log, or use max_error."
        )
    if len(first.shape) > 3 and not callable(reader.choice):
        warn(
            f"KL takes the last axis of {tuple(first.shape)} for the classes. If they lie along "
            "another, give tune an output= that moves them there."
        )
    return Kl(reader)
