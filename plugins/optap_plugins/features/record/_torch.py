"""The private names of torch that the ``record`` feature uses."""

from typing import Any

import torch


def modes_off() -> Any:
    """A block whose operators pass no TorchFunctionMode, which would double the cost of small ones."""
    return torch._C.DisableTorchFunction()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def gradient_reduction(module: Any) -> str | None:
    """The name of DDP's communication hook, or the dtype in which FSDP2 is told to reduce gradients."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        hooks = [getattr(hook, "__name__", type(hook).__name__) for hook, _ in module._comm_hooks]
        return ", ".join(hooks) or None
    if hasattr(type(module), "_get_fsdp_state") and (
        dtype := module._get_fsdp_state()._mp_policy.reduce_dtype
    ):
        return str(dtype).removeprefix("torch.")
    return None


def strided_offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins, if both FSDP and tensor parallelism divide one axis."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
