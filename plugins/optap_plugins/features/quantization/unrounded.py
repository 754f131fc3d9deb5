"""The note ``unrounded``: how an inspector gets a result as it was before ``fake_quant`` rounded it.

Inspectors of a result run after the modifiers, so the tensor that they are given shows no rounding error.
"""

import threading
from typing import TYPE_CHECKING

import torch

from optap.features import local_part

if TYPE_CHECKING:
    from optap.features import Site

RESULTS = ("output", "dgrad", "wgrad", "other_grad")
UNROUNDED = "unrounded"
"""The note that holds a list of functions ``(site, tensor)``, which ``fake_quant`` calls before it rounds."""


def send_unrounded(site: "Site", tensor: torch.Tensor) -> None:
    """Give `tensor`, which is about to be rounded, to every feature that asked for it."""
    for receive in site.notes.get(UNROUNDED, ()):
        receive(site, local_part(tensor)[0])


class Unrounded(threading.local):
    """Holds unrounded results from ``fake_quant`` until ``quant_stats`` or ``dump`` inspects them."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, str, int], torch.Tensor] = {}

    def ask(self, site: "Site") -> None:
        """Have ``fake_quant`` send this site's results here. Call it from ``annotate``."""
        if site.tensor in RESULTS:
            site.notes.setdefault(UNROUNDED, []).append(self._receive)

    def take(self, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        """What `tensor` was rounded from, or itself if it is not rounded."""
        return self._tensors.pop((site.address, site.tensor, site.index), tensor)

    def clear(self) -> None:
        self._tensors.clear()

    def _receive(self, site: "Site", tensor: torch.Tensor) -> None:
        self._tensors[site.address, site.tensor, site.index] = tensor
