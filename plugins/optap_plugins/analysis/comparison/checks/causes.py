"""Why a check failed, and what to do about it."""

import attrs

from optap_plugins.analysis.comparison.checks.forward import Check
from optap_plugins.analysis.comparison.checks.judging import Judgement
from optap_plugins.analysis.comparison.checks.pairing import Pair
from optap_plugins.analysis.comparison.checks.weights import difference
from optap_plugins.analysis.comparison.runs.options import differing_options
from optap_plugins.analysis.comparison.runs.tape import Tape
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
    "gradient": "Check for a gradient hook, a detach or a no_grad at or right after this call.",
    "backward": "Check the backward of this autograd.Function, as with torch.autograd.gradcheck.",
    "kernel": "Check the kernel, its settings (such as TF32), and any hook on this operator.",
    "runtime": "Check the exported graph at this node, then the runtime's optimisations and its version.",
    "compiler": "Keep this operator from the compiler with torch.compiler.disable, and report the fault.",
    "fusion": "Put torch._dynamo.graph_break() between these operators, and report the fault.",
    "dynamo": "Look here for code that asks whether it is being compiled, or that Dynamo traces wrongly.",
    "bits": "Use a kernel that does not depend on the batch, the length or the run here, or drop strict.",
    "random": "Look for code that seeds or resets the generator before this call.",
    "uninitialised": "Fill all of this tensor before it is read, or make it with zeros.",
}
MORE_PRECISION = (
    "It needs more precision: compute it in float32, with autocast off, and cast only what follows."
)


@attrs.frozen
class Cause:
    """The reason, the sentence and the advice that a suspect's row gets."""

    reason: str
    """A key of `ADVICE`."""
    detail: str
    advice: str = attrs.field()

    @advice.default
    def _usual_advice(self) -> str:
        return ADVICE[self.reason]


def evidence(reference: Tape, candidate: Tape, pair: Pair, *, sure: bool) -> Cause | None:
    """A weight or an option that differs. With `sure`, only what neither rounding nor the data explains."""
    if not candidate.knows_inputs:
        return None
    ours, theirs = pair.reference, pair.candidate
    for a, place in zip(ours.inputs, pair.operands or (), strict=False):
        root = reference.root(a)
        if place is None:
            return Cause("weight", f"The reference's call has {root.name}, and the candidate's lacks it.")
        other = candidate.root(theirs.inputs[place])
        # One without a name is computed in a hook, as by weight_norm, and has been rounded several times.
        if root.is_state and other.is_state and (other.name or not sure):
            name = other.name or "A weight"
            if reference.store.has_plain(root.root) and candidate.store.has_plain(other.root):
                if how := difference(candidate.store.get(other.root), reference.store.get(root.root)):
                    return Cause("weight", f"{name} {how}.")
            elif root.shape != other.shape:
                return Cause("weight", f"{name} has another shape.")
            elif not sure and reference.store.has_plain(root.root) and other.root in candidate.store:
                kind = type(candidate.store.get(other.root)).__name__
                return Cause("weight", f"{name} is no plain tensor in the candidate: its type is {kind}.")
    if pair.operands is not None and (extra := set(range(len(theirs.inputs))).difference(pair.operands)):
        name = candidate.root(theirs.inputs[min(extra)]).name or "a weight"
        return Cause("weight", f"The candidate's call has {name}, and the reference's lacks it.")
    for path, (right, got) in differing_options(ours, theirs).items():
        if not sure or _is_clear(right, got):
            name = f"Argument {path}" if path[0].isdigit() else path
            said = [
                repr(it) if path in call.options else "not given" if it is None else f"left at {it!r}"
                for it, call in ((got, theirs), (right, ours))
            ]
            detail = f"{name} is {said[0]} in the candidate and {said[1]} in the reference."
            is_mode = path == "training"
            return Cause(
                "option", detail, "Call eval() or train() on both models." if is_mode else ADVICE["option"]
            )
    return None


def _is_clear(right: object, got: object) -> bool:
    """A number that the model took from a tensor differs a little by rounding, and masks differ freely."""
    if isinstance(right, str) and isinstance(got, str):
        return not right.startswith(("torch.", "cpu", "cuda", "mps", "xpu"))
    if not (isinstance(right, float) and isinstance(got, float)):
        return False
    is_mask = min(abs(right), abs(got)) > 9900
    return not is_mask and abs(got - right) > 0.1 * max(abs(got), abs(right))


def cause_of(check: Check, pair: Pair, judgement: Judgement, *, configured: bool) -> Cause:
    """The likeliest cause of a failed check of a pair's results, or of their gradients."""
    reference, candidate = check.replay.reference, check.replay.candidate
    if found := evidence(reference, candidate, pair, sure=judgement.failure == "overflow"):
        return found
    name = dtype_name(candidate.values[check.got[0]].dtype)
    if judgement.failure == "shape":
        got, right = (
            list(map(list, it))
            for it in (candidate.shapes(check.got), reference.shapes(check.replay.outputs))
        )
        return Cause("shape", f"Its results have the shapes {got}, and the reference's {right}.")
    if judgement.failure == "overflow":
        return overflow(judgement, name)
    if configured:
        return Cause("config", "The config changes what it computes.")
    if not candidate.knows_inputs:
        return Cause("runtime", "The runtime computes something else here than the module does.")
    return Cause("kernel", f"It gives another result than rounding to {name} does, from the same inputs.")


def overflow(judgement: Judgement, dtype: str) -> Cause:
    count = judgement.own.mismatches if judgement.own else 0
    return Cause("overflow", f"It gives NaN or infinity in {dtype} ({count:,} elements), and not in float64.")
