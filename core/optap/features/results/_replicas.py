"""Tell which ranks saw the same values at a site, so that those count once."""

import hashlib
from collections.abc import Sequence

import attrs
import torch

from optap import _torch
from optap.features.results._shards import Peers

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLE = 8


@attrs.define(eq=False)
class ReplicaKey:
    """Identifies the tensor that a feature is looking at among ranks, so that replicas of it count once.

    `StepBuffer` makes one for each such tensor, and labels the feature's partial with it.
    """

    peers: Peers | None
    """The ranks that may hold a replica. None for any rank."""
    part: tuple[int, ...] = ()
    """Equal values in different parts of a DTensor are no copies."""
    tensor: torch.Tensor | None = None
    """If only equal values make a copy: the tensor, for as long as the feature is looking."""
    _checksum: torch.Tensor | None = None

    def checksum(self) -> torch.Tensor | None:
        """A checksum on the tensor's device. Integer sums are exact in any order, so all ranks agree."""
        tensor, self.tensor = self.tensor, None
        if tensor is not None and _has_bits(tensor):
            bits = torch.atleast_1d(tensor).view(_INTEGERS[tensor.itemsize])
            total = bits.sum(dtype=torch.int64 if tensor.itemsize == 8 else torch.int32)
            # The sum alone would not notice another order of the elements, or other signs.
            row = bits[tuple(size // 2 for size in bits.shape[:-1])]
            self._checksum = torch.cat([total.view(1), row[:: -(-len(row) // _SAMPLE)]])
        return self._checksum

    def release(self) -> None:
        self.tensor = None


def _has_bits(tensor: torch.Tensor) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not dense or tensor.is_quantized or tensor.is_complex() or tensor.is_neg() or _torch.is_transformed():
        return False
    return tensor.numel() > 0 and _torch.has_data(tensor)


def digest(checksums: Sequence[torch.Tensor]) -> bytes:
    return hashlib.blake2b(
        repr([checksum.tolist() for checksum in checksums]).encode(), digest_size=8
    ).digest()
