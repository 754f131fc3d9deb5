"""``fake_quant`` whose format can be changed for each operator between runs.

A tap for each run would round all weights anew, which costs as much as the forward. So one tap
lasts for the whole search, and its one feature hands each tensor to the ``fake_quant`` of its level.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import ClassVar, TypeAlias

import attrs
import torch
from torch import nn

import optap
from optap.features import Site
from optap_plugins.analysis.tuning.formats import CandidateFormat, Levels, RoundingScope
from optap_plugins.features.quantization.fake_quant import FakeQuant
from optap_plugins.features.quantization.site_format import INPUTS, is_quantized_by_default

Observer: TypeAlias = Callable[[str, torch.Tensor, torch.Tensor], None]
"""Gets a tensor's name, the tensor, and what the format made of it."""


@attrs.define
class RoundedOperator:
    """An operator that `tune` can round. `SwitchableQuant` collects them in the reference run."""

    sizes: dict[str, int] = attrs.Factory(dict)
    """The most elements that each rounded tensor had."""
    bits: int = 0
    """The size of an element in the model's own precision."""
    visits: set[int] = attrs.Factory(set)
    source: str | None = None
    weights: dict[int, torch.Tensor] = attrs.Factory(dict)
    """The parameters that its weight came from, by `id`."""

    def merge(self, other: "RoundedOperator") -> None:
        """Count in what another rank has seen of it."""
        self.sizes |= {name: max(size, self.sizes.get(name, 0)) for name, size in other.sizes.items()}
        self.visits |= other.visits
        self.weights |= other.weights

    @property
    def elements(self) -> int:
        """The elements that count for its size: its weight's, or else those of all its rounded tensors."""
        return self.sizes.get("weight") or sum(self.sizes.values())


class _Override(threading.local):
    """The arguments of `SwitchableQuant.only`, for the thread that is inside it."""

    value: tuple[int, Collection[str], Observer | None] | None = None


class SwitchableQuant:
    """The feature that `tune` attaches for its search. `Evaluator` sets its `levels` before each run.

    A level is the index of a format in `formats`. None leaves the operator in its own precision.
    """

    default_tensors: ClassVar[tuple[str, ...]] = INPUTS

    def __init__(self, formats: Sequence[CandidateFormat]) -> None:
        self.levels: Levels = {}
        self.unlisted: int | None = None
        """The level of an operator that is not in `levels`."""
        self.found: dict[str, RoundedOperator] | None = None
        """If set, it collects the operators that run."""
        self._formats = [FakeQuant(format=format.spec) for format in formats]
        self._override = _Override()

    @contextlib.contextmanager
    def only(self, level: int, tensors: Collection[str], observer: Observer | None) -> Iterator[None]:
        """Round these tensors of whatever operator this thread runs inside."""
        self._override.value = level, tensors, observer
        try:
            yield
        finally:
            self._override.value = None

    def modify_tensor_enabled(self, site: Site, step: int) -> bool:
        return is_quantized_by_default(site)

    def modify_tensor(self, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        if self.found is not None:
            operator = self.found.setdefault(site.address, RoundedOperator())
            operator.sizes[site.tensor] = max(operator.sizes.get(site.tensor, 0), tensor.numel())
            operator.visits.add(site.visit)
            # A weight that a hook computes is a new tensor on each call, and the first stands for all.
            if site.parameter is not None and (
                isinstance(site.parameter, nn.Parameter) or not operator.weights
            ):
                operator.weights[id(site.parameter)] = site.parameter
            if site.tensor == "weight" or not operator.bits:
                operator.bits = 8 * tensor.itemsize
        usual = self.levels.get(site.address, self.unlisted), (site.tensor,), None
        level, tensors, observer = self._override.value or usual
        if level is None or site.tensor not in tensors:
            return tensor
        rounded = self.rounded(level, site, tensor)
        if observer is not None:
            observer(site.tensor, tensor, rounded)
        return rounded

    def rounded(self, level: int, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        return self._formats[level].modify_tensor(site, tensor)

    def detach(self) -> None:
        for format in self._formats:
            format.detach()


def attach_quant(model: nn.Module, quant: SwitchableQuant, scope: RoundingScope) -> optap.Tap:
    """Tap the operators of `scope` with `quant`, on this rank alone."""
    try:
        return optap.attach(model, scope.config([scope.entry(quant)]), group=False)
    except optap.ConfigError as error:
        # The user wrote no config, so a position in this one would only confuse.
        raise optap.ConfigError(str(error).replace("features[0]: ", "")) from None
