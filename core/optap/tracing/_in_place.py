"""In-place operators under hooks.

Callers often ignore what such an operator returns, so a replacement must land in the tensor itself.
Writing over the result would spoil what autograd saved of it. So the operator runs on a copy, the
hooks see that, and the outcome is written back once.
"""

from typing import Any

import torch

from optap import _torch
from optap._errors import OptapError
from optap.tracing._call import Call
from optap.tracing._names import reshapes_in_place


def first_argument(call: Call) -> Any:
    return call.args[0] if call.args else next(iter(call.kwargs.values()), None)


def destination(call: Call) -> Any:
    """The tensor, or the tuple of tensors, that the call writes to; None if there is none."""
    if call.in_place:
        target = first_argument(call)
        return target if isinstance(target, torch.Tensor) else None
    return None if call._op.is_module else call.kwargs.get("out")


def on_copy(call: Call) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """The call's arguments with a copy in the place of the tensor that it changes, and that tensor."""
    target = first_argument(call)
    if not (isinstance(target, torch.Tensor) and _can_run_on_copy(call._op.name, target)) or _writes_nothing(
        call
    ):
        return call.args, call.kwargs, target
    copy = _copy(target)
    if call.args:
        return (copy, *call.args[1:]), call.kwargs, copy
    return call.args, {**call.kwargs, next(iter(call.kwargs)): copy}, copy


def _writes_nothing(call: Call) -> bool:
    """Whether this is dropout that is off. Copying back would spoil an input that autograd has saved."""
    if "dropout" not in call._op.name:
        return False
    given = dict(zip(("input", "p", "train"), call.args, strict=False)) | call.kwargs
    return given.get("p") == 0 or not given.get("training", given.get("train", True))


def _can_run_on_copy(name: str, target: torch.Tensor) -> bool:
    """Whether copying the result back into `target` would equal running the operator on it."""
    if reshapes_in_place(name):
        return False
    if target.layout is not torch.strided or target.is_nested:
        return True
    # Nothing can be copied back into an expanded tensor.
    return not any(
        stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)
    )


def is_plain_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether `view` differs from its base only in shape, strides and offset."""
    return (view.dtype, view.is_conj(), view.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `tensor` with the same strides, on which the operator gives the same bits."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or _torch.is_transformed():
        return tensor.clone()
    base = _torch.base_of(tensor)
    if base is not None and tensor.requires_grad and is_plain_view_of(tensor, base):
        # A view made now, so that gradients reach the base in the order they would without the copy.
        tensor = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    copy = tensor.clone()
    if copy.stride() == tensor.stride() or 0 in tensor.stride():
        return copy
    # Kernels round, and draw random numbers, differently for another layout.
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def write_back(call: Call, target: Any, result: Any, kind: type) -> Any:
    """Put `result` where the caller expects it, and return what the operator itself would have."""
    if isinstance(target, torch.Tensor):
        _write(call, target, result)
        return None if call._op.name == "setitem" else target
    if result is None:  # a custom operator may fill its ``out`` and return nothing
        return None
    for tensor, value in zip(target, result, strict=True):
        _write(call, tensor, value)
    return kind(target)


def _write(call: Call, target: torch.Tensor, value: Any) -> None:
    if value is target:
        return
    if not isinstance(value, torch.Tensor) or value.shape != target.shape:
        got = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise OptapError(
            f"{call.address} works in place, so its replacement must be a tensor of shape "
            f"{list(target.shape)}, not of {got}."
        )
    target.copy_(value)
