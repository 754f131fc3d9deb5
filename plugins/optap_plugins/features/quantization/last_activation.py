"""The activation that was rounded last, for the GEMMs that share it: query, key and value; gate and up."""

from typing import TYPE_CHECKING

import attrs
import torch

from optap_plugins.features.quantization.site_format import SiteFormat
from optap_plugins.features.quantization.weight_cache import storage_pointer

if TYPE_CHECKING:
    from optap.features import Site

# Beyond this, the copy's memory would cost more than the time is worth.
_MOST_BYTES = 1 << 22


@attrs.define(eq=False)
class LastActivation:
    """``fake_quant``'s cache of one rounded activation, for the next GEMM that gets the same input.

    It compares every byte, since a collective or a custom kernel can write to a tensor without raising its
    version counter. It is used on the CPU only: on a device, the comparison would be a host sync.
    """

    _last: tuple[object, torch.Tensor, torch.Tensor] | None = None

    def round_trip(self, format: SiteFormat, site: "Site", tensor: torch.Tensor) -> torch.Tensor:
        words = _words(tensor)
        if words is None:
            return format.round_trip(site, tensor)
        kind, last = (
            (tensor.shape, tensor.dtype, site.summed_axes, torch.is_inference_mode_enabled()),
            self._last,
        )
        if last is not None and last[0] == kind and torch.equal(last[1], words):
            return last[2]
        result = format.round_trip(site, tensor)
        self._last = (kind, words.clone(), result) if storage_pointer(result) else None
        return result

    def clear(self) -> None:
        self._last = None


def _words(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's bytes as int64, which compare quickly, or None if it is not to be cached."""
    if not (tensor.is_cpu and storage_pointer(tensor) and tensor.is_contiguous()):
        return None
    aligned = not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8)
    return tensor.view(-1).view(torch.int64) if aligned and 8 <= tensor.nbytes <= _MOST_BYTES else None
