"""The private names of torch that the ``record`` feature uses."""

from typing import Any

import torch


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def strided_offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins, if both FSDP and tensor parallelism divide one axis."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
