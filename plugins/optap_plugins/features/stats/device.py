"""The default statistics on an accelerator, where each operator is a kernel launch."""

import math
from collections.abc import Sequence

import torch

PIECE = 1 << 25
"""The most elements that are widened at once. Their float64 copy takes 256 MiB."""


def moments(pieces: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum, and the sum of squared distances from the mean, of pieces that have one size.

    It takes three operators for each piece, and three more. The results are float64, on the device.
    """
    count, wide = (
        pieces[0].numel(),
        pieces[0].to(torch.float64, memory_format=torch.contiguous_format, copy=True),
    )
    # `var` divides by the number of elements less its correction, which is chosen to leave the plain sum.
    if len(pieces) == 1:
        return wide.sum(), wide.var(correction=count - 1)
    table = wide.new_zeros(2, len(pieces) + 1)
    for index, piece in enumerate(pieces):
        if index:
            wide.view(piece.shape).copy_(piece)
        torch.sum(wide.view(-1), 0, out=table[0, index])
        torch.var(wide.view(-1), 0, correction=count - 1, out=table[1, index])
    # The spread between the pieces is count * sum((mean_i - mean)^2), or sum((total_i - total)^2) / count.
    torch.var(table[0, :-1], 0, correction=len(pieces) - count, out=table[1, -1])
    total, deviations = table.sum(1)
    return total, deviations


def piece_size(count: int, itemsize: int = 8) -> int:
    """The size that cuts `count` elements into the fewest equal pieces that take at most about 256 MiB."""
    return count // math.ceil(count * itemsize / (8 * PIECE))
