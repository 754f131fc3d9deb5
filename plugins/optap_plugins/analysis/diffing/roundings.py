"""How much one rounding is worth in a recorded call."""

from optap_plugins.analysis.comparison.runs.shortcuts import is_product
from optap_plugins.analysis.diffing.gaps import unit_of
from optap_plugins.analysis.diffing.pairing import Side


def unit_at(side: Side, place: int) -> float:
    """The relative size of one rounding in a node. A call that only moves elements has none."""
    node, call = side.nodes[place], side.calls.get(place)
    if call is None:
        return unit_of(node.dtype)
    if not call.computes and all(side.nodes[at].dtype == node.dtype for at in side.sources(place)):
        return 0.0 if side.sources(place) else unit_of(node.dtype)
    if node.dtype == "float32" and is_product(call):
        kind = "conv" if "conv" in call.op else "rnn" if call.op in ("lstm", "gru") else "matmul"
        return max(unit_of(node.dtype), shortcut_unit(side.update.settings, kind))
    return unit_of(node.dtype)


def reduction_unit(settings: dict[str, object]) -> float:
    """That of the 16 bits in which the ranks exchange their gradients, if they do."""
    name = str(settings.get("gradient reduction"))
    if "bf16" in name or "bfloat16" in name:
        return unit_of("bfloat16")
    return unit_of("float16") if "fp16" in name or "float16" in name else 0.0


def shortcut_unit(settings: dict[str, object], kind: str) -> float:
    """That of TF32 or bfloat16, if torch's switches let float32 operators of this kind use them."""
    is_cpu = str(settings.get("devices")).startswith(("cpu", "xpu"))
    backend = "mkldnn" if is_cpu else "cuda" if kind == "matmul" else "cudnn"
    precision = str(settings.get(f"{backend}.{kind}.fp32_precision"))
    return unit_of({"tf32": "float16", "bf16": "bfloat16"}.get(precision))
