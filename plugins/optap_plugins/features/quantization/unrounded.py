"""Results as they were before ``fake_quant``. Inspectors get them after it, when they show no error."""

import threading
from typing import TYPE_CHECKING

import torch

from optap.features import local_part

if TYPE_CHECKING:
    from optap.features import Site

RESULTS = ("output", "dgrad", "wgrad", "other_grad")
_NOTE = "unrounded"


class Unrounded(threading.local):
    """An inspector's slot, in which ``fake_quant`` leaves its input."""

    def __init__(self) -> None:
        self._left: dict[tuple[str, str, int], torch.Tensor] = {}

    def ask(self, site: "Site") -> None:
        """Call this from ``annotate``."""
        if site.tensor in RESULTS:
            site.notes.setdefault(_NOTE, []).append(self)

    def take(self, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        """What `tensor` was rounded from, or itself if it is not rounded."""
        return self._left.pop((site.address, site.tensor, site.index), tensor)

    def clear(self) -> None:
        self._left.clear()

    @staticmethod
    def leave(site: "Site", tensor: torch.Tensor) -> None:
        for slot in site.notes.get(_NOTE, ()):
            slot._left[site.address, site.tensor, site.index] = local_part(tensor)[0]
