"""Every private torch name that optap uses, and what it assumes of torch's internals."""

import torch


def is_transformed() -> bool:
    """Whether a transform of torch.func, such as vmap or grad, is running."""
    return torch._C._are_functorch_transforms_active()
