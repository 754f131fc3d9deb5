"""An example input, or a batch: a tensor, a tuple of arguments or a mapping of keyword arguments."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

Example: TypeAlias = torch.Tensor | tuple[Any, ...] | Mapping[str, Any]


def split_example(example: Example) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that `example` stands for. Anything else is one argument."""
    if isinstance(example, Mapping):
        return (), dict(example)
    # A named tuple, such as a PackedSequence, is one value and no list of arguments.
    if isinstance(example, tuple) and not hasattr(example, "_fields"):
        return example, {}
    return (example,), {}


def call_model(model: Callable[..., Any], example: Example) -> Any:
    """Call `model` on `example`."""
    args, kwargs = split_example(example)
    return model(*args, **kwargs)


def move_example(
    example: Any, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Any:
    """`example` with its tensors on `device`, and the floating-point ones in `dtype`."""
    if isinstance(example, torch.Tensor):
        return example.to(device=device, dtype=dtype if example.is_floating_point() else None)
    if isinstance(example, torch.nn.utils.rnn.PackedSequence):
        moved = [move_example(part, dtype=dtype, device=device) for part in example]
        return type(example)(moved[0], example.batch_sizes, *moved[2:])  # the sizes stay on the host
    if isinstance(example, Mapping):
        return {key: move_example(value, dtype=dtype, device=device) for key, value in example.items()}
    if isinstance(example, tuple | list):
        items = [move_example(item, dtype=dtype, device=device) for item in example]
        return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
    return example
