"""From one record of ``stats`` to what it says of the model's own numbers, for `StatsSection`.

The recorded extremes include masks and token ids. A record's ``context`` has what it takes to leave those
aside. For a run from before there was one, the values and the operator's name must do.
"""

import math
from collections.abc import Mapping
from typing import Any

from optap_plugins.features.stats import masks
from optap_plugins.features.stats.operators import may_hold_mask

# The numbers that `derive` gives. The first is there for most records, and the others for few.
MAGNITUDE = "amax without masks"
LOWER_BOUND = "lower bound"  # MAGNITUDE again, where the true one may be larger
FINITE_END = "finite end"  # the magnitude of the other extreme, where MAGNITUDE is infinite
HIDDEN = "hidden by a mask"  # 1 where a mask leaves no MAGNITUDE
MASK = "mask"  # the magnitude of the filling
INFINITY = "infinity"  # 1 for one that is no mask's
INTEGER = "integer"  # the magnitude of a tensor of integers
WHOLE = "whole"  # MAGNITUDE again, where the dtype is unknown and the values allow for integers

_SMALL = -masks.HIGHEST_MASK
_IGNORE_INDEX = -100  # the lowest number among labels
_NO_CONTEXT: Mapping[str, Any] = {}
_NUMBERS = (float, int)
_SUMS = ("mean", "l1_norm", "l2_norm")


def op_of(record: Mapping[str, Any]) -> str:
    """``add`` for the address ``attn/add/0``."""
    parts = str(record.get("address")).rsplit("/", 2)
    return parts[1] if len(parts) == 3 else ""


def derive(record: Mapping[str, Any]) -> dict[str, float]:
    """The numbers above, as far as they apply to `record`. It is called for each of millions."""
    values, context = record["values"], record.get("context")
    low, high, size = values.get("min"), values.get("max"), values.get("amax")
    if context is None:  # the short way, for the usual tensor: small, and not of whole numbers
        plain = size
        if type(low) is type(high) is float:
            plain = max(size if type(size) is float else 0.0, abs(low), abs(high))
        elif low is not None or high is not None:
            plain = None
        if type(plain) is float and plain < _SMALL and plain % 1:
            return {MAGNITUDE: plain}
    if type(context) is not dict:
        context = _NO_CONTEXT
    if type(low) not in _NUMBERS:
        low = None
    if type(high) not in _NUMBERS:
        high = None
    is_exact = type(size) in _NUMBERS or (low is not None and high is not None)
    size = max((abs(end) for end in (size, low, high) if type(end) in _NUMBERS), default=None)
    dtype = context.get("dtype")
    if type(dtype) is str and "float" not in dtype:
        return {} if size is None else {INTEGER: size}
    if is_exact and size is not None and size < _SMALL:
        found = {MAGNITUDE: size}
    else:
        found = _unusual(record, context, size, low, high)
        if (magnitude := found.get(MAGNITUDE, math.inf)) < math.inf and not is_exact:
            # Without any extreme, the context's few numbers would pass for the run's largest.
            if size is None:
                del found[MAGNITUDE]
            else:
                found[LOWER_BOUND] = magnitude
    if dtype is None and size is not None and size % 1 == 0 and _allows_integers(values, low, high):
        found[WHOLE] = size
    return found


def _number(values: Mapping[str, Any], name: str) -> float | None:
    value = values.get(name)
    return value if type(value) in _NUMBERS else None


def _unusual(
    record: Mapping[str, Any],
    context: Mapping[str, Any],
    size: float | None,
    low: float | None,
    high: float | None,
) -> dict[str, float]:
    """For a record that may have a mask, an infinity or a NaN, or that lacks an extreme."""
    values = record["values"]
    if "min" in context and "max" in context:
        low, high = _number(context, "min"), _number(context, "max")
        size = max(abs(low or 0), abs(high or 0))
    if size != size or _number(context, "nan_count"):
        return {MAGNITUDE: math.nan}
    mean = _number(values, "mean")
    has_infinity = size == math.inf or (_number(values, "inf_count") or 0) > 0
    has_infinity = has_infinity or any(values.get(name) in (math.inf, -math.inf) for name in _SUMS)
    if not has_infinity and (size is None or size < _SMALL):
        return {} if size is None else {MAGNITUDE: size}
    filling = math.inf if has_infinity or size is None else size
    # The mean of both infinities is NaN.
    is_positive = high == filling or (has_infinity and (mean == math.inf or mean != mean))
    is_positive = is_positive or (low is not None and -low < filling)
    may_hold = may_hold_mask(op_of(record), str(record.get("tensor")))
    rest = _number(context, "unmasked_min")
    if is_positive:
        # As in `scores - 1e9 * padding`. The other extreme is then no score either.
        is_mask, high = may_hold and masks.is_type_limit(filling) and low == 0, 0.0
    elif rest is not None and rest < masks.mask_threshold(context.get("dtype") == "float16") / 2:
        is_mask = False  # its values reach down to the filling without a gap
    elif has_infinity:
        is_mask = may_hold
    else:
        is_mask = masks.is_type_limit(filling) or (may_hold and masks.is_mask_value(filling, high))
    if is_mask:
        return {MASK: filling, **_under_mask(values, filling, rest, high)}
    if not has_infinity:
        return {MAGNITUDE: filling}
    ends = [abs(end) for end in (low, _number(values, "max")) if end is not None and abs(end) < math.inf]
    return {MAGNITUDE: math.inf, INFINITY: 1, **({FINITE_END: max(ends)} if ends else {})}


def _under_mask(
    values: Mapping[str, Any], filling: float, rest: float | None, high: float | None
) -> dict[str, float]:
    """The largest magnitude among the elements that are not the mask's, as well as the record tells it."""
    limit = min(filling / 4, -masks.mask_threshold(is_fp16=False) / 2)
    if rest == math.inf or (high is not None and high <= -limit):
        return {MAGNITUDE: 0.0}  # all of it is masked
    if rest is not None and high is not None and not masks.is_mask_value(-rest, high):
        return {MAGNITUDE: max(abs(rest), abs(high))}
    if rest is not None and rest < 0:
        limit = min(limit, -rest / 4)  # there is a second, milder mask
    bounds = [abs(high)] if high is not None else []
    if (exponents := _exponents(values)) is not None:
        bounds.append(max((2.0**one for one in exponents if one < math.log2(limit)), default=0.0))
    return {MAGNITUDE: max(bounds), LOWER_BOUND: max(bounds)} if bounds else {HIDDEN: 1}


def _exponents(values: Mapping[str, Any]) -> list[int] | None:
    """Those of the record's histogram, if it has one."""
    try:
        return [int(exponent) for exponent in values["histogram"].keys()]  # noqa: SIM118
    except (KeyError, AttributeError, ValueError):
        return None


def _allows_integers(values: Mapping[str, Any], low: float | None, high: float | None) -> bool:
    if any(end is not None and (end % 1 != 0 or end < _IGNORE_INDEX) for end in (low, high)):
        return False
    return min(_exponents(values) or [0]) >= 0
