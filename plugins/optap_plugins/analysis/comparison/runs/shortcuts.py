"""The ways in which torch lets a kernel be less exact than its dtype, such as TF32, and when they are on.

`record` notes the one that holds for each call, so that its error counts as rounding and not as a fault.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch.nn import functional

from optap_plugins.analysis.comparison.runs.tape import Tape, TapeCall, unit


def _names(text: str) -> list[str]:
    return [f"{name}{ending}" for name in text.split() for ending in ("", "_")]


# For each operator that multiplies and sums, the name of the switch in ``torch.backends`` that governs it.
_KINDS = {
    **dict.fromkeys(
        _names(
            """linear bilinear matmul mm bmm addmm addbmm baddbmm einsum tensordot inner linalg_multi_dot
            cdist scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell"""
        ),
        "matmul",
    ),
    **dict.fromkeys(
        _names("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"), "conv"
    ),
    **dict.fromkeys(_names("lstm gru rnn_tanh rnn_relu"), "rnn"),
}


@attrs.frozen
class _Shortcut:
    """What one value of `TapeCall.shortcut` means for the checks and the notes."""

    roundings: float
    """Its error is about that of moving each factor by this many roundings to `dtype`."""
    dtype: torch.dtype | None
    """None for the call's own."""
    effect: str
    remedy: str


_FULL_FLOAT32 = 'torch.backends.cudnn.allow_tf32 = False and torch.set_float32_matmul_precision("highest")'
_SHORTCUTS = {
    # TF32 has the mantissa of float16.
    "tf32": _Shortcut(1, torch.float16, "use TF32, which keeps 10 bits of a factor's 23", _FULL_FLOAT32),
    "bf16": _Shortcut(1, torch.bfloat16, "round float32 factors to bfloat16", _FULL_FLOAT32),
    "reduced_precision_reduction": _Shortcut(
        1,
        None,
        "use reduced-precision reductions, which keep partial sums in 16 bits",
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False, and the same for bf16",
    ),
    "fp16_accumulation": _Shortcut(
        4, None, "accumulate in float16", "torch.backends.cuda.matmul.allow_fp16_accumulation = False"
    ),
}


def is_product(call: TapeCall) -> bool:
    return call.op in _KINDS


def shortcut_of(call: TapeCall, result: torch.Tensor) -> str | None:
    """The shortcut that torch's switches allow at this moment for the call that has given `result`."""
    kind, device = _KINDS.get(call.op), result.device
    if kind is None or device.type in ("meta", "mps"):
        return None
    backends: Any = torch.backends
    if result.dtype in (torch.float32, torch.complex64):
        if device.type in ("cpu", "xpu"):
            setting = getattr(backends.mkldnn, kind).fp32_precision
            is_on = setting in _SHORTCUTS and (device.type == "xpu" or _cpu_follows(kind, setting))
        else:
            setting = (
                backends.cuda.matmul if kind == "matmul" else getattr(backends.cudnn, kind)
            ).fp32_precision
            is_on = setting == "tf32" and (device.type != "cuda" or torch.cuda.is_tf32_supported())
        return str(setting) if is_on else None
    if kind != "matmul" or device.type in ("cpu", "xpu"):
        return None
    matmul = backends.cuda.matmul
    if result.dtype is torch.float16 and matmul.allow_fp16_accumulation:
        return "fp16_accumulation"
    is_allowed = {
        torch.float16: matmul.allow_fp16_reduced_precision_reduction,
        torch.bfloat16: matmul.allow_bf16_reduced_precision_reduction,
    }
    return "reduced_precision_reduction" if is_allowed.get(result.dtype) else None


def switch_of(call: TapeCall, device: str) -> str | None:
    """The name of the object whose ``fp32_precision`` has allowed the call's shortcut, if that has."""
    if call.shortcut not in ("tf32", "bf16") or (kind := _KINDS.get(call.op)) is None:
        return None
    if device.startswith(("cpu", "xpu")):
        return f"torch.backends.mkldnn.{kind}"
    return "torch.backends.cuda.matmul" if kind == "matmul" else f"torch.backends.cudnn.{kind}"


@functools.cache
def _cpu_follows(kind: str, setting: str) -> bool:
    """Whether the present `setting` has any effect. Many scripts make it, and most processors ignore it."""
    exact = 1 + 2.0**-12
    factors = torch.full((64, 64, 8), exact, dtype=torch.float32, device="cpu")
    identity = torch.eye(64, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        if kind == "conv":
            return bool((functional.conv1d(factors, identity[..., None]) != exact).any())
        return bool((identity @ factors.view(64, -1) != exact).any())


def slack_of(tape: Tape, calls: Iterable[TapeCall]) -> float:
    """The relative change of their factors that would explain the error of these calls' shortcuts."""
    slack = 0.0
    for call in calls:
        if known := _SHORTCUTS.get(call.shortcut or ""):
            slack = max(slack, known.roundings * unit(known.dtype or tape.values[call.outputs[0]].dtype))
    return slack


def notes_on_shortcuts(reference: Tape, candidate: Tape) -> Iterator[str]:
    for name, known in _SHORTCUTS.items():
        sides = {
            side: found
            for side, tape in (("the candidate", candidate), ("the reference", reference))
            if (found := [call for call in tape.calls if call.shortcut == name])
        }
        if sides:
            first, *others = next(iter(sides.values()))
            more = f" and {len(others):,} more" if others else ""
            yield (
                f"In {' and '.join(sides)}, {first.address}{more} may {known.effect}. That error counts as "
                f"rounding. For a closer check, set {known.remedy}."
            )
