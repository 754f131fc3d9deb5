"""``fake_quant`` with a switch at each operator.

A tap for each trial would round all weights anew, which costs as much as the forward. So one tap
lasts for the whole search, and its one feature hands each tensor to the ``fake_quant`` of the moment.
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
from optap.hookspecs import Register
from optap_plugins.analysis.tuning.formats import Candidate, Levels, Target
from optap_plugins.features.quantization.fake_quant import FakeQuant
from optap_plugins.features.quantization.site_format import INPUTS, is_quantized_by_default

Observer: TypeAlias = Callable[[str, torch.Tensor, torch.Tensor], None]
"""Gets a tensor's name, the tensor, and what the format made of it."""

_NAME = "tune_trial"
_registering = threading.Lock()


@attrs.define
class Operator:
    """An address at which ``fake_quant`` would round something."""

    sizes: dict[str, int] = attrs.Factory(dict)
    """The most elements that each rounded tensor had."""
    bits: int = 0
    visits: set[int] = attrs.Factory(set)
    source: str | None = None

    @property
    def elements(self) -> int:
        """What its bits are counted over."""
        return self.sizes.get("weight") or sum(self.sizes.values())


class _Override(threading.local):
    value: tuple[int, Collection[str], Observer | None] | None = None


class Switch:
    default_tensors: ClassVar[tuple[str, ...]] = INPUTS

    def __init__(self, formats: Sequence[Candidate]) -> None:
        self.levels: Levels = {}
        self.unlisted: int | None = None
        """The level of an operator that is not in `levels`."""
        self.found: dict[str, Operator] | None = None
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
            operator = self.found.setdefault(site.address, Operator())
            operator.sizes[site.tensor] = max(operator.sizes.get(site.tensor, 0), tensor.numel())
            operator.visits.add(site.visit)
            if site.tensor == "weight" or not operator.bits:
                operator.bits = 8 * tensor.itemsize
        usual = self.levels.get(site.address, self.unlisted), (site.tensor,), None
        level, tensors, observer = self._override.value or usual
        if level is None or site.tensor not in tensors:
            return tensor
        rounded = self._formats[level].modify_tensor(site, tensor)
        if observer is not None:
            observer(site.tensor, tensor, rounded)
        return rounded

    def detach(self) -> None:
        for format in self._formats:
            format.detach()


@attrs.frozen(eq=False)
class _Offer:
    switch: Switch

    @optap.hookimpl
    def optap_register_features(self, register: Register) -> None:
        register(_NAME, lambda: self.switch)


def attach_switch(model: nn.Module, switch: Switch, target: Target) -> optap.Tap:
    """A config names its features, so `switch` has a name for as long as it takes to attach."""
    with _registering:
        name = optap.plugins.register(_Offer(switch), _NAME)
        try:
            return optap.attach(model, target.config([target.entry(_NAME)]), group=False)
        except optap.ConfigError as error:
            # The user has written no config for that place to be in.
            raise optap.ConfigError(str(error).replace("features[0]: ", "")) from None
        finally:
            optap.plugins.unregister(name)
