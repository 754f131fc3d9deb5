"""What a device can do, and what it is doing, asked in the same way for every kind of accelerator."""

import torch

_COMPLETE = ("cpu", "cuda", "meta")
_captures = 0


def supports_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `device` can hold tensors of `dtype`. Asking launches no kernel and allocates nothing."""
    if device.type in _COMPLETE:
        return True
    if device.type == "mps" and dtype.is_floating_point and dtype.itemsize == 1:
        return False  # some versions refuse float8 only when a kernel meets it
    try:
        torch.empty(0, dtype=dtype, device=device)
    except TypeError:
        return False
    return True


def is_capturing_graph() -> bool:
    """Whether this thread's kernels are going into a graph, as under ``torch.cuda.graph``, and do not run.

    Meanwhile new tensors hold no values, and a host sync is an error.
    """
    global _captures
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return False
    backend = getattr(torch, accelerator.type, None)
    is_capturing = getattr(backend, "is_current_stream_capturing", None)
    # A build for CUDA may run on a machine without a driver, where the second question would raise.
    if is_capturing is None or not (backend.is_initialized() and is_capturing()):  # type: ignore[union-attr]
        return False
    _captures += 1
    return True


def captures_noticed() -> int:
    """How often `is_capturing_graph` has been true. Once this grows, steps may run that no hook sees."""
    return _captures
