"""Why an operator's own error is too large, and what to do about it."""

import attrs
import torch

from optap_plugins.analysis.comparison.arguments import differing_options
from optap_plugins.analysis.comparison.distance import agreed, widened
from optap_plugins.analysis.comparison.judging import Verdict
from optap_plugins.analysis.comparison.tape import Tape, TapeCall, unit
from optap_plugins.capture.tensors import dtype_name

ADVICE = {
    "option": "Give the candidate the reference's value, in its config or at the source line.",
    "weight": "Check how the candidate's checkpoint was converted and loaded.",
    "overflow": "Run this operator in float32 or bfloat16, or scale its inputs down.",
    "nonfinite": "Run this operator, and those that make its inputs, in float32 or bfloat16.",
    "shape": "Check the sizes of the candidate's weights, and the options of this call.",
    "config": "Exempt it with a keep_precision entry, or let `optap tune` choose the operators to keep.",
    "precision": "Ask the runtime for the module's precision, or accept the error at the output.",
    "structure": "Compare the two implementations at the source line: they are not the same function.",
    "input": "Check which tensor this call is given, and any hook or custom kernel that runs before it.",
    "gradient": "Check the backward of any autograd.Function, gradient hook or detach right after this call.",
    "kernel": "Check the kernel, its settings (such as TF32), and any hook on this operator.",
    "runtime": "Check the exported graph at this node, then the runtime's optimisations and its version.",
}


@attrs.frozen
class Cause:
    reason: str
    """A key of `ADVICE`."""
    detail: str


def evidence(
    reference: Tape, ours: TapeCall, candidate: Tape, theirs: TapeCall, *, sure: bool
) -> Cause | None:
    """A weight or an option that differs. With `sure`, only what neither rounding nor the data explains."""
    if not candidate.knows_inputs:
        return None
    for a, b in zip(ours.inputs, theirs.inputs, strict=False):
        root, other = reference.values[a].root, candidate.values[b].root
        if reference.values[root].is_state and candidate.values[other].is_state:
            name = candidate.values[other].name or "A weight"
            if reference.store.has_plain(root) and candidate.store.has_plain(other):
                if how := _difference(candidate.store.get(other), reference.store.get(root)):
                    return Cause("weight", f"{name} {how}.")
            elif reference.values[root].shape != candidate.values[other].shape:
                return Cause("weight", f"{name} has another shape.")
            elif not sure and reference.store.has_plain(root) and other in candidate.store:
                kind = type(candidate.store.get(other)).__name__
                return Cause("weight", f"{name} is no plain tensor in the candidate: its type is {kind}.")
    for path in differing_options(ours.options, theirs.options):
        right, got = ours.options.get(path), theirs.options.get(path)
        if not sure or _is_clear(right, got):
            name = f"Argument {path}" if path[0].isdigit() else path
            said = [
                repr(call.options[path]) if path in call.options else "not given" for call in (theirs, ours)
            ]
            return Cause("option", f"{name} is {said[0]} in the candidate and {said[1]} in the reference.")
    return None


def _is_clear(right: object, got: object) -> bool:
    """A number that the model took from a tensor differs a little by rounding, and masks differ freely."""
    if isinstance(right, str) and isinstance(got, str):
        return not right.startswith(("torch.", "cpu", "cuda", "mps", "xpu"))
    if not (isinstance(right, float) and isinstance(got, float)):
        return False
    return max(right, got) > -9900 and abs(got - right) > 0.1 * max(abs(got), abs(right))


def _difference(got: torch.Tensor, right: torch.Tensor) -> str | None:
    if got.shape != right.shape:
        return f"has the shape {list(got.shape)}, and the reference's {list(right.shape)}"
    right = right.to(got.device)
    if torch.equal(got, right.to(got.dtype)):
        return None
    dtypes = [it.dtype for it in (got, right) if it.is_floating_point()]
    a, b = widened(got), widened(right)
    slack = sum(2 * unit(it) for it in dtypes) + 1e-6 * bool(dtypes)
    least = sum(2 * unit(it) * torch.finfo(it).tiny for it in dtypes)
    error = (a - b).abs()
    wrong = ~((error <= slack * b.abs() + least) | agreed(a, b))
    if not (count := int(wrong.sum())):
        return None
    for narrow in (torch.bfloat16, torch.float16):
        if got.is_floating_point() and torch.equal(got, right.to(narrow).to(got.dtype)):
            return f"is the reference's rounded to {dtype_name(narrow)}, and widened again"
    at = error.masked_fill(~wrong, -1).nan_to_num(torch.inf).argmax()
    place = [int(it) for it in torch.unravel_index(at, a.shape)] if a.dim() else []
    return (
        f"differs in {count:,} of {a.numel():,} elements, most at {place}: "
        f"{float(a.flatten()[at]):.6g} in the candidate and {float(b.flatten()[at]):.6g} in the reference"
    )


def cause_of(
    verdict: Verdict, reference: Tape, ours: TapeCall, candidate: Tape, theirs: TapeCall, *, configured: bool
) -> Cause:
    """The likeliest cause of a failed replay of one call."""
    if found := evidence(reference, ours, candidate, theirs, sure=verdict.failure == "overflow"):
        return found
    value = candidate.values[theirs.outputs[0]]
    name = dtype_name(value.dtype)
    if verdict.failure == "shape":
        shapes = [
            list(map(list, it)) for it in (candidate.shapes(theirs.outputs), reference.shapes(ours.outputs))
        ]
        return Cause("shape", f"Its results have the shapes {shapes[0]}, and the reference's {shapes[1]}.")
    if verdict.failure == "overflow":
        count = verdict.own.mismatches if verdict.own else 0
        return Cause(
            "overflow", f"It gives NaN or infinity in {name} ({count:,} elements), and not in float64."
        )
    if configured:
        return Cause("config", "The config changes what it computes.")
    if not candidate.knows_inputs:
        return Cause("runtime", "The runtime computes something else here than the module does.")
    return Cause("kernel", f"It gives another result than rounding to {name} does, from the same inputs.")
