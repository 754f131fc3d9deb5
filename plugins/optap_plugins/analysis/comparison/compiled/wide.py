"""Run operators without rounding, as the limit of what fusing them can give."""

from collections.abc import Sequence
from typing import Any

import torch

from optap.provisional import supports_dtype
from optap.tracing import Call, Run, map_tensors, tensors_in
from optap_plugins.analysis.comparison.runs.runner import Hook, zero_uninitialised
from optap_plugins.analysis.comparison.runs.tape import is_narrow, unit
from optap_plugins.capture.tensors import is_plain, written_tensors


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """For a whole model in `dtype`. Fused kernels for 16 bits compute in 32."""
    return torch.float32 if is_narrow(dtype) else torch.float64


def is_rounding_cast(op: str, args: Sequence[Any]) -> bool:
    """Whether it is a cast of floats whose dtype is in its name, where `widen` cannot change it."""
    return op in ("half", "bfloat16", "float") and args[0].is_floating_point()


def widen(value: Any, wide: torch.dtype, keep: Sequence[Any] = ()) -> Any:
    """`value` with `wide` for each coarser float dtype, also in its tensors, but for those to `keep`."""
    kept = set(map(id, tensors_in(list(keep))))

    def tensor(it: torch.Tensor) -> torch.Tensor:
        is_coarse = it.is_floating_point() and unit(it.dtype) > unit(wide) and id(it) not in kept
        return it.to(wide) if is_coarse and is_plain(it) and supports_dtype(it.device, wide) else it

    def dtype(it: Any) -> Any:
        return wide if isinstance(it, torch.dtype) and it.is_floating_point and unit(it) > unit(wide) else it

    value = map_tensors(value, tensor)
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):  # args and kwargs
        return tuple(map(dtype, value[0])), {key: dtype(it) for key, it in value[1].items()}
    return value


def widening(wide: torch.dtype) -> Hook:
    """A hook under which a model computes in `wide`, and never rounds to its own dtypes."""

    def hook(call: Call, run: Run) -> Any:
        if is_rounding_cast(call.op, call.args):
            return call.args[0].to(wide)
        call.args, call.kwargs = widen((call.args, call.kwargs), wide, keep=written_tensors(call))
        kinds = {it.device.type for it in call.tensors if torch.amp.is_autocast_available(it.device.type)}
        with torch.autocast(next(iter(kinds - {"cpu"}), "cpu"), enabled=False):
            return widen(zero_uninitialised(call, run), wide, keep=written_tensors(call))

    return hook
