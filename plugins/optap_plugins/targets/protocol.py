"""What a target plugin is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import torch
from torch import nn


@attrs.frozen(eq=False)
class Weight:
    """A parameter that ``tune`` may have a target quantize. All operators that read it get one format."""

    names: tuple[str, ...]
    """Its names in the model. A tied weight has several."""
    tensor: torch.Tensor = attrs.field(repr=False)
    ops: frozenset[str]
    """The operators that read it, such as ``linear``, ``addmm``, ``conv2d`` and ``embedding``."""

    @property
    def name(self) -> str:
        """The name by which plans and `Quantizer.build` know it."""
        return self.names[0]


@attrs.frozen
class Offer:
    """One format that a target has for one weight, with its size and the simulation that is nearest to it.

    The simulation only puts the choices in order. Each figure in a verdict comes from the real model.
    """

    format: str
    """One of `Target.formats`."""
    nbytes: int
    """What the weight then takes, with its scales."""
    weight: str
    """The number format that rounds the weight alike, such as ``int8(scaling=row)``."""
    activation: str | None = None
    """The same for the operator's input; None if that is not quantized."""
    default: bool = True
    """Whether ``tune`` considers it if the user names no format."""
    fallback: bool = False
    """Whether it then does so only for a weight that it would otherwise keep, as suits a slow format."""


@attrs.frozen(eq=False)
class QuantizedModel:
    """What `Quantizer.build` returns."""

    module: nn.Module
    """It takes the original's arguments, and returns a result of the same structure."""
    nbytes: int
    """The size of what `save` stores."""
    save: Callable[[Path], None]
    """Writes the runtime's own format, which loads without optap. The folder exists."""
    config: dict[str, Any] | None = None
    """The choice of formats as the runtime's own config, if it has such a thing. It must be JSON data."""


class Quantizer(Protocol):
    """Quantizes one model. `Target.prepare` makes it, and ``tune`` calls `build` for each choice it tries."""

    def offers(self, weight: Weight) -> Sequence[Offer]:
        """The formats that really work for this weight, on its device. There may be none."""

    def build(self, formats: Mapping[str, str]) -> QuantizedModel:
        """A new model with these formats, by `Weight.name`. Other weights stay, and so does the original."""


class Target(Protocol):
    """What the factory of a ``target`` plugin gives."""

    @property
    def formats(self) -> Sequence[str]:
        """The names of all formats that it may offer, the narrowest first."""

    def prepare(self, model: nn.Module, weights: Sequence[Weight], batches: Sequence[Any]) -> Quantizer:
        """Do the work that all builds share, such as an export. `model` is in evaluation mode.

        `batches` are its inputs, for an export or a calibration. They are empty if a saved plan is applied
        without any: a target that needs them raises a `ConfigError`.
        """
