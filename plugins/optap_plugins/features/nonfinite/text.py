"""A finding in words: what happened, and what to do next."""

from collections.abc import Mapping
from typing import Any

import torch

from optap_plugins.features.nonfinite import operators
from optap_plugins.terminal import printable

_PLACES = {"output": "the model's output", "loss": "the loss", "gradient": "a gradient"}
_ORIGINS = {
    "mask": "a mask",
    "pole": "an exact infinity",
    "constant": "a constant",
    "ignored": "a fault that is ignored",
    "uninitialized": "uninitialised memory",
    "input": "an input",
    "weight": "a weight",
}
_DOMAINS = {
    "sqrt rsqrt": "Keep its input above zero: clamp it, or add an epsilon that this type can hold.",
    "log log2 log10 log1p xlogy": "Keep its input above zero: clamp it, or use log_softmax or logsigmoid.",
    "div reciprocal addcdiv _foreach_addcdiv _foreach_div normalize": (
        "Keep the divisor away from zero, with an epsilon that this type can hold."
    ),
    "pow": "Keep the base above zero where the exponent is negative or a fraction.",
    "acos asin atanh logit": "Clamp its input to just inside its domain.",
    "mean nanmean std var": "Check that what it reduces is not empty, or constant, or a single element.",
    "cross_entropy nll_loss": "Check that the batch has a target that is neither ignored nor masked.",
}
# For values that no operator computed, by their kind and whether they have a name.
_RECEIVED = {
    ("weight", True): (
        "The weight {name!r} is not finite when {op} reads it{end}",
        "Check the checkpoint and any cast of it, or the optimizer step that last wrote it.",
    ),
    ("input", True): (
        "The input {name!r} is not finite when {op} reads it{end}",
        "Check the data and its preprocessing.",
    ),
    ("input", False): (
        "An input of {op} is not finite, and no tapped operator made it{end}",
        "It comes from data, from an operator that is not selected, or from a kernel outside torch.",
    ),
    ("output", True): (
        "The model's {name} is not finite, and no tapped operator made it so.",
        "It comes from an operator that is not selected, or from a kernel outside torch.",
    ),
    ("uninitialized", False): (
        "The memory from {op} is read before it is written{end}",
        "Fill all of it, or allocate it with zeros. If a custom kernel fills it, look there.",
    ),
    ("read gradient", True): (
        "The gradient {name!r} is not finite when {op} reads it{end}",
        "Look at gradient hooks, or at a sum that overflows.",
    ),
    ("gradient", True): (
        "The gradient of {name!r} is not finite, and no tapped operator made it so.",
        "Look at its gradient hooks, or at the sum of its gradients.",
    ),
    ("gradient", False): (
        "The gradient that comes back to {op} is not finite already.",
        "Look at what uses its result: the loss (tap.outside() and optap nan cover that), operators that "
        "are not selected, or a sum of gradients that overflows.",
    ),
}
_WHERE = " A torch.where on the result does not protect the gradient: make the input safe."


def _domain(op: str) -> str:
    hints = (hint for ops, hint in _DOMAINS.items() if op.removesuffix("_") in ops.split())
    return next(hints, "Check the ranges of its inputs against what it is defined for.")


def _widen(values: Mapping[str, Any], like: str) -> str:
    if like in operators.CASTS:
        return "Keep this tensor in a wider type, or scale it down before the cast."
    if values["dtype"] == "float16":
        return "Run this operator in float32 or bfloat16, or scale down its weight or input."
    return "Look for what made its inputs this large, or use a stable form such as logsumexp."


def explain(values: Mapping[str, Any], like: str) -> tuple[str, str]:
    """The ``message`` and the ``advice`` for a finding's other values. `like` is `Operation.like`."""
    kind, op, name, origin = values["kind"], values["op"], values.get("name"), values.get("origin")
    backward = values["phase"] == "backward"
    who = f"The backward of {op}" if backward else op
    end = f", and that reaches {_PLACES[values['reached']]}." if "reached" in values else "."
    case = "read gradient" if kind == "input" and name and name.endswith(".grad") else kind
    if texts := _RECEIVED.get((case, bool(name))):
        return texts[0].format(op=op, name=name, end=end), texts[1]
    if kind == "overflow":
        if backward:
            advice = (
                "Scale the loss down, use a wider type here, or look for what makes the gradient so large."
            )
            return f"{who} overflows {values['dtype']}.", advice
        if op in operators.NORMS and len(values["result"]["shape"]) == 1:
            advice = (
                "Keep this layer in float32, or scale down its input. In evaluation it gives only its bias."
            )
            return f"The running statistics of {op} overflow {values['dtype']}.", advice
        limit = torch.finfo(getattr(torch, values["dtype"])).max
        if values.get("wide_amax", limit) < limit:
            advice = (
                "A value inside it is too large: for a narrower type there, or for the format of fake_quant."
            )
            return f"{op} overflows, though its exact result fits in {values['dtype']}{end}", advice
        size = f": its result reaches {values['wide_amax']:.3g}" if "wide_amax" in values else ""
        return f"{op} overflows {values['dtype']} (largest {limit:.5g}){size}{end}", _widen(values, like)

    what = "a NaN" if kind == "nan" else "an infinite gradient" if backward else "an infinity"
    if like == operators.FUNCTION:
        advice = "Look at its backward, and at what its forward has saved. torch.autograd.gradcheck tests it."
        return f"The backward of the autograd.Function {op} makes {what} from finite gradients.", advice
    if empty := values.get("empty"):
        advice = (
            "Leave out the batches without a label, and look at the truncation and masking that made them."
        )
        if empty == "labels":
            return f"{op} is a mean over no valid label: every target is ignored, and 0 / 0 is NaN.", advice
        return f"{op} divides a sum of 0 by a count of 0, as a loss over no valid label does.", advice
    if origin is None:
        if "wide_amax" in values and values["dtype"] != "float64":
            advice = (
                f"Run it in a wider type than {values['dtype']}: a value inside overflows or rounds to zero."
            )
            return f"{op} makes a NaN from finite inputs, and would not in float64.", advice
        return f"{who} makes {what} from finite inputs{end}", _domain(like) + _WHERE * backward
    is_mask = origin["kind"] == "mask"
    if origin.get("is_here"):
        if origin["kind"] in ("pole", "ignored"):
            return f"{who} makes {what} from finite inputs{end}", _domain(like) + _WHERE * backward
        if not backward:
            advice = "Leave the masked elements out before you sum, or check that no target is masked."
            return f"{op} brings in {'a mask of -inf' if is_mask else what}{end}", advice
    if is_mask and like in operators.SOFTMAXES:
        advice = (
            "A row is masked entirely. Leave one position open in each row, or zero such rows afterwards."
        )
    elif origin["kind"] == "pole":
        advice = f"Mend the {origin['op']}. {_domain(origin['op'])}{_WHERE * backward}"
    else:
        advice = "0 * inf and inf - inf are NaN. Select with masked_fill or where, before any arithmetic."
    return f"{who} makes {what} from {_ORIGINS[origin['kind']]}.", advice


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _tensor(facts: Mapping[str, Any]) -> str:
    parts = [f"{facts['dtype']}{facts['shape']}"]
    if facts.get("min") is not None:
        parts.append(f"{_number(facts['min'])} to {_number(facts['max'])}")
    parts += [f"{facts[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "inf")) if facts.get(key)]
    return ", ".join(parts) + (f" ({facts['name']})" if "name" in facts else "")


def _place(where: Mapping[str, Any]) -> str:
    visit = f"@{where['visit']}" if where.get("visit") else ""
    return f"{where['address'] or 'an unknown operator'}{visit}" + (
        f" in {where['model']}" if where.get("model") else ""
    )


def render(record: Mapping[str, Any]) -> str:
    """A finding's record as lines for a terminal."""
    values = record["values"]
    rows = [("what", values["message"]), ("source", values["source"] or "unknown")]
    if (origin := values.get("origin")) and not origin.get("is_here"):
        what = origin.get("name") or _ORIGINS[origin["kind"]]
        rows.append(("origin", f"{what}: {_place(origin)}, {origin['source']}"))
    inputs = values["inputs"]
    rows += [(f"input {place}", _tensor(facts)) for place, facts in enumerate(inputs[:6])]
    if len(inputs) > 6:
        rows.append(("", f"and {len(inputs) - 6:,} more"))
    rows += [("gradient in", _tensor(facts)) for facts in values.get("gradients", ())]
    rows.append(("result" if values["phase"] == "forward" else "gradient out", _tensor(values["result"])))
    if "file" in values:
        rows.append(("saved", values["file"]))
    rows.append(("next", values["advice"]))
    rank = f", rank {record['rank']}" if "rank" in record else ""
    head = f"{values['kind']} at {_place(record)} ({values['phase']}, step {record['step']}{rank})"
    return "\n".join(map(printable, [head, *(f"  {label:<14}{text}" for label, text in rows)]))
