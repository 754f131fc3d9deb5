"""Simulate the formats that a target offers, for the ranking and for a plan's config."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optap.features import Site
from optap_plugins.analysis.tuning.building import op_of
from optap_plugins.analysis.tuning.switchable_quant import SwitchableQuant
from optap_plugins.features.quantization.fake_quant import FakeQuant
from optap_plugins.plugin_specs import parse_spec
from optap_plugins.targets import Offer


def _format_of(offer: Offer, tensor: str) -> str | None:
    return offer.weight if tensor == "weight" else offer.activation


class OfferedQuant(SwitchableQuant):
    """A `SwitchableQuant` in which each operator has formats of its own: level n is its n-th offer."""

    def __init__(self) -> None:
        super().__init__([])
        self._offers: Mapping[str, Sequence[Offer]] = {}
        self._features: dict[str, FakeQuant] = {}

    def use(self, offers: Mapping[str, Sequence[Offer]]) -> None:
        """Give each address its offers. They are known only once the first run has found the weights."""
        self._offers = offers
        specs = {spec for each in offers.values() for it in each for spec in (it.weight, it.activation)}
        self._features = {spec: FakeQuant(format=spec) for spec in specs if spec}

    def rounded(self, level: int, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        offers = self._offers.get(site.address, ())
        spec = _format_of(offers[level], site.tensor) if level < len(offers) else None
        return tensor if spec is None else self._features[spec].modify_tensor(site, tensor)

    def detach(self) -> None:
        for feature in self._features.values():
            feature.detach()


def simulating_entries(chosen: Mapping[str, Offer]) -> list[dict[str, Any]]:
    """The ``fake_quant`` entries that come nearest to giving each address this offer."""
    groups: dict[tuple[str, str], list[str]] = {}
    for address, offer in chosen.items():
        for tensor in ("weight", "activation"):
            is_lookup = tensor == "activation" and op_of(address) == "embedding"
            if (spec := _format_of(offer, tensor)) and not is_lookup:
                groups.setdefault((tensor, spec), []).append(address)
    return [
        {"use": "fake_quant", "format": parse_spec(spec, "format"), "select": addresses, "tensors": [tensor]}
        for (tensor, spec), addresses in groups.items()
    ]
