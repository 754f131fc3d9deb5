"""Small facts about tensors, and about which of them a call writes to."""

import torch
from torch import nn

from optap.tracing import Call, tensors_in
from optap_plugins.capture import _torch

_OPERATORS_ON_LISTS = ("_foreach_", "_fused_", "_amp_")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor, whose elements can be copied, compared and saved."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def overwrites_first(call: Call) -> bool:
    """Whether the call writes to its first argument. That of an optimizer's operator is a list."""
    return call.in_place or (call.op.endswith("_") and call.op.startswith(_OPERATORS_ON_LISTS))


def written_tensors(call: Call) -> list[torch.Tensor]:
    """The tensors among its arguments that the call is known to write to."""
    written = _torch.written_arguments(call.func, call.args, call.kwargs)
    if overwrites_first(call):
        written.append(call.args[0] if call.args else next(iter(call.kwargs.values()), None))
    if call.kwargs:
        written.append(call.kwargs.get("out"))
        if call.kwargs.get("max_norm") is not None:  # an embedding renormalises the rows that it looks up
            written.append(call.tensors)
    return tensors_in(written) if written else []
