"""What operators mean for non-finite values: which only move them, and how an infinity comes about."""

import math
from typing import Literal

import torch
from torch.nn import functional

from optap.tracing import Call
from optap_plugins.features.nonfinite import replay
from optap_plugins.features.nonfinite.calls import Operation
from optap_plugins.features.nonfinite.values import TensorSnapshot


def _names(text: str) -> frozenset[str]:
    return frozenset(f"{name}{ending}" for name in text.split() for ending in ("", "_"))


# Their results share their input's memory, and their backward adds nothing up.
VIEWS = _names(
    """view view_as transpose t T mT permute movedim squeeze unsqueeze unflatten select narrow detach data
    split chunk unbind"""
)
CASTS = _names("to type type_as float double half bfloat16 copy as_tensor asarray tensor new_tensor")
MOVES = CASTS | _names(
    """getitem setitem reshape reshape_as flatten ravel contiguous clone cpu cuda pin_memory expand expand_as
    broadcast_to broadcast_tensors repeat repeat_interleave tile cat stack hstack vstack pad roll flip triu
    tril gather scatter index_select index_copy index_put index_fill masked_fill masked_select masked_scatter
    where unfold diagonal as_strided sort topk"""
)
# These take -inf as a mask.
SOFTMAXES = _names("softmax log_softmax softmin gumbel_softmax scaled_dot_product_attention")
MASK_USES = SOFTMAXES | _names(
    "add sub baddbmm logsumexp logaddexp max min amax amin maximum minimum clamp clamp_min clamp_max"
)
ALLOCATORS = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize")
FILLS = _names(
    """full full_like new_full fill fill_diagonal masked_fill index_fill scatter setitem where pad threshold
    nan_to_num scalar_tensor"""
)
# They never read the elements of their first tensor.
IGNORE_FIRST = ALLOCATORS | {
    "copy_",
    "fill_",
    "zero_",
    "normal_",
    "uniform_",
    "full_like",
    "new_full",
    "new_tensor",
}
SHAPED_BY_SECOND = _names("to type_as expand_as reshape_as")
# They may write to running statistics, which are not among their results.
NORMS = _names("batch_norm instance_norm")

FUNCTION = "autograd.Function"
"""What a call of one is treated as."""

# They never overflow: an infinity is their true value.
_POLES = _names(
    """log log2 log10 log1p xlogy atanh logit erfinv special_ndtri special_entr special_xlog1py lgamma digamma
    logdet slogdet ctc_loss kl_div"""
)
# An infinity is their true value where an operand is zero, and an overflow elsewhere.
_DIVISIONS = _names("div reciprocal rsqrt pow float_power floor_divide addcdiv _foreach_div _foreach_addcdiv")
_ELEMENTWISE = CASTS | _DIVISIONS | _names("add sub mul exp exp2 expm1 square addcmul log_softmax")
_PARTLY_DEFINED = _names("sqrt log log2 log10 log1p xlogy acos asin acosh atanh logit erfinv fmod remainder")
_ADDS_TO_FIRST = _names("baddbmm addmm")
# Where an operand is infinite, their result is not finite. For a division, that holds of the first operand.
_KEEP_INFINITIES = CASTS | _ADDS_TO_FIRST | _names("add sub mul div log_softmax")
_ACCUMULATORS = _names("sum nansum cumsum index_add scatter_add")
_REDUCTIONS = _names("sum mean nansum nanmean cross_entropy binary_cross_entropy_with_logits kl_div")
# Their gradient does not exist at some ordinary inputs, such as a vector of zeros.
_NOT_SMOOTH = _names("std var_mean std_mean norm linalg_norm linalg_vector_norm atan2 hypot angle cdist")


# An operator with a category is treated as one of torch's that has just the properties of that category.
_LIKE: dict[str | None, str] = {
    "view": "view",
    "move": "gather",
    "cast": "to",
    "empty": "empty_like",
    "fill": "threshold",
    "elementwise": "exp",
    "division": "reciprocal",
    "logarithm": "logdet",
    "softmax": "softmax",
    "loss": "mse_loss",
}


def treated_as(call: Call) -> str:
    """The name to look up in the sets of this module."""
    return _LIKE.get(call.category) or call.op


def reads(op: str, inputs: list[TensorSnapshot], kwargs: dict[str, object]) -> list[TensorSnapshot]:
    """The inputs whose values can show in the result."""
    if op in SHAPED_BY_SECOND:
        return inputs[:1]
    return inputs[1:] if op in IGNORE_FIRST or (op in _ADDS_TO_FIRST and kwargs.get("beta") == 0) else inputs


def running_statistics(call: Call) -> tuple[list[torch.Tensor], bool]:
    """Those of a normalisation, and whether it updates them, in which case its result does not use them."""
    if call.func not in (functional.batch_norm, functional.instance_norm):
        return [], False
    given = dict(zip(("input", "running_mean", "running_var"), call.args, strict=False)) | call.kwargs
    found = [given[name] for name in ("running_mean", "running_var") if given.get(name) is not None]
    return found, bool(given.get("training", given.get("use_input_stats")))


def is_loss(call: Operation, output: TensorSnapshot) -> bool:
    """Whether `output` is a reduction to one number, from which no later mask can remove a bad element."""
    return not output.shape and (call.like in _REDUCTIONS or call.like.endswith("_loss"))


def averages_nothing(call: Operation) -> Literal["labels", "count"] | None:
    """Whether the call is a mean over no label, or one spelled out as a sum of 0 over a count of 0."""
    if any(snapshot.shape for snapshot in call.outputs):
        return None
    if call.like in ("cross_entropy", "nll_loss") and len(call.inputs) > 1:
        labels, ignored = call.inputs[1], call.captured.kwargs.get("ignore_index", -100)
        if labels.tensor is None or labels.dtype.is_floating_point:
            return "labels" if not labels.shape else None
        return "labels" if labels.is_intact and bool((labels.tensor == ignored).all()) else None
    if call.like in ("div", "div_"):
        tensors = [snapshot.tensor for snapshot in call.inputs if snapshot.is_intact]
        is_zero = [one is not None and not one.any() for one in tensors] + [not one for one in call.scalars]
        return "count" if is_zero == [True, True] else None
    return None


def is_literal(call: Operation, output: TensorSnapshot) -> bool:
    """Whether the code itself spells out the non-finite value, as in ``masked_fill(mask, -inf)``."""
    if call.like in CASTS:
        return not call.operands and (
            output.has_nan or _lists_infinity((call.captured.args, call.captured.kwargs))
        )
    written = [value for value in call.scalars if not math.isfinite(value)]
    if output.has_nan:
        return call.like in FILLS and any(map(math.isnan, written))
    return bool(written) and (call.like in FILLS or call.like in _ELEMENTWISE)


def discards_the_rest(call: Operation) -> bool:
    """Whether the literal replaces all non-finite inputs, as in ``where(x > 0, x.log(), -inf)``."""
    if call.like not in _names("where masked_fill") or (tensors := call.intact_arguments()) is None:
        return False
    result = call.captured.map_options(lambda _, it: 0.0 if isinstance(it, float) else it).replay(tensors)
    return bool(result.isfinite().all())


def _lists_infinity(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_lists_infinity, value))
    if hasattr(value, "__array__"):
        return bool(torch.as_tensor(value).isinf().any())
    return isinstance(value, float) and math.isinf(value)


def has_new_nan(call: Operation, output: TensorSnapshot) -> bool:
    """Whether `output` has a NaN at a place where no operand has one, as far as that is known."""
    values, aligned = output.values, None if call.like in SOFTMAXES else _aligned(call, output)
    if values is None or aligned is None:
        return False
    fresh = values.isnan()
    for operand in aligned:
        fresh &= ~operand.isnan()
    return bool(fresh.any())


def fails_without_its_mask(call: Operation) -> bool:
    """Whether the scores overflow inside fused attention, so that its mask is not to blame for a NaN."""
    return call.like == "scaled_dot_product_attention" and replay.fails_without_infinities(call)


def new_infinity(call: Operation, output: TensorSnapshot) -> Literal["overflow", "pole", "mask"] | None:
    """How the infinities in `output` came about; None if the inputs' own account for them."""
    inherits = not all(snapshot.is_finite for snapshot in call.operands)
    if call.like in _POLES:
        return None if inherits else "pole"
    values, aligned = output.values, _aligned(call, output)
    if values is None or aligned is None:
        if inherits:
            adds_up = call.like in _ACCUMULATORS
            return "overflow" if adds_up and replay.fails_without_infinities(call) else None
        return "pole" if call.like in _DIVISIONS and _may_be_zero(call) else "overflow"
    if _counts_show_only_the_mask(call, output):
        return None
    fresh = values.isinf()
    for operand in aligned:
        fresh &= operand.isfinite()
    if not fresh.any():
        return None
    if call.like in _DIVISIONS:
        for operand in aligned:
            fresh &= operand != 0
        if 0 in call.scalars or not fresh.any():
            return "pole"
    if output.only_minus_inf:
        for operand in aligned:
            fresh &= ~_is_mask_value(operand, output.dtype)
        if not fresh.any() or output.is_pure_mask:
            return "mask"
    return "overflow"


def _counts_show_only_the_mask(call: Operation, output: TensorSnapshot) -> bool:
    """Whether one operand's -inf account for all those of `output`. It spares a host sync in each layer."""
    masks = [snapshot for snapshot in call.operands if not snapshot.is_finite]
    if call.like not in _KEEP_INFINITIES or len(masks) != 1:
        return False
    given, found = masks[0].known_minus_infs, output.known_minus_infs
    if given is None or found is None or (call.like in _DIVISIONS and masks[0] is not call.operands[0]):
        return False
    # Broadcasting repeats each element of the mask equally often.
    return found * math.prod(masks[0].shape) == given * math.prod(output.shape)


def _aligned(call: Operation, output: TensorSnapshot) -> list[torch.Tensor] | None:
    """The operands of which each element bears on the same element of the result, if that is known."""
    if call.like in _ADDS_TO_FIRST and all(snapshot.is_finite for snapshot in call.operands[-2:]):
        operands = call.operands[:-2]
    elif (call.like in _ELEMENTWISE or call.like in _PARTLY_DEFINED) and not output.dtype.is_complex:
        operands = call.operands
    else:
        return None
    aligned = []
    for snapshot in operands:
        if snapshot.tensor is None or not snapshot.is_intact or output.tensor is None:
            return None
        try:
            values = snapshot.tensor if snapshot.values is None else snapshot.values
            aligned.append(values.to(output.tensor.device).expand(output.shape))
        except RuntimeError:  # shards, or the mapped axes of vmap
            return None
    return aligned


def _may_be_zero(call: Operation) -> bool:
    return any(low <= 0 <= high for low, high in (snapshot.range or (0, 0) for snapshot in call.operands))


def _is_mask_value(operand: torch.Tensor, result: torch.dtype) -> torch.Tensor:
    """Where `operand` holds a stand-in for -inf: its type's lowest number give or take a score, or -1e9."""
    if not operand.is_floating_point():
        return torch.zeros_like(operand, dtype=torch.bool)
    found = operand <= 0.99 * torch.finfo(operand.dtype).min
    if result is torch.float16 and operand.dtype is not torch.float16:
        found |= operand <= -0.99e9
    return found


def masks_spare_backward(call: Operation) -> bool:
    """Whether all that is not finite in the call is -inf, and its derivatives are finite all the same."""
    if not all(snapshot.is_finite or snapshot.only_minus_inf for snapshot in (*call.operands, *call.outputs)):
        return False
    if call.like in _ADDS_TO_FIRST:
        return all(snapshot.is_finite for snapshot in call.operands[-2:])
    is_scaled = call.like in _names("mul div") and len(call.operands) == 1 and call.scalars
    is_linear = call.like in MOVES or call.like in _names("add sub log_softmax")
    if is_scaled:  # by a temperature
        is_linear = not call.operands[0].is_finite and all(0 < abs(s) < math.inf for s in call.scalars)
    return is_linear or all(snapshot.is_finite for snapshot in call.outputs)


def is_singular(call: Operation, gradient: TensorSnapshot) -> bool:
    """Whether the operator has no finite derivative at its input, so that no loss scale can help."""
    op = call.like.removesuffix("_")
    if op in _NOT_SMOOTH:
        return gradient.has_nan
    low, high = (call.operands[0].range if call.operands else None) or (math.nan, math.nan)
    # With a negative exponent, a zero has given an infinity in forward already.
    if op == "sqrt" or (op == "pow" and call.scalars and 0 < call.scalars[0] < 1):
        return low == 0
    if op == "pow" and not call.scalars:
        return low <= 0 <= high and (call.operands[-1].range or (0, 0))[0] < 1
    if op in ("acos", "asin", "acosh"):
        return low == 1 if op == "acosh" else max(-low, high) == 1
    return False
