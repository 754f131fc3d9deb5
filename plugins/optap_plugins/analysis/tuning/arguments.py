"""Check the arguments of `tune` that say what to run and what to reach."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import nn

import optap
from optap_plugins.analysis.tuning.metrics import FunctionMetric, Metric, RowMetric
from optap_plugins.examples import Example


@attrs.frozen
class Goal:
    """The budget and the metric that `tune` was asked for. `goal_of` makes it from the arguments."""

    budget: float | None
    built_in: str | None
    """``kl`` or ``relative_error``, if the user asked for one of them."""
    own: Metric | None
    """Any other metric that the user gave."""


def goal_of(max_kl: float | None, max_error: float | None, metric: object, max_metric: float | None) -> Goal:
    budgets = {"max_kl": max_kl, "max_error": max_error, "max_metric": max_metric}
    given = {name: value for name, value in budgets.items() if value is not None}
    if len(given) > 1:
        raise optap.ConfigError(f"Give one budget, not {' and '.join(given)}.")
    name, budget = next(iter(given.items()), (None, None))
    if name is not None:
        if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not math.isfinite(budget):
            raise optap.ConfigError(f"{name} must be a finite number, not {budget!r}.")
        if budget < 0 and name != "max_metric":
            raise optap.ConfigError(f"{name} cannot be negative, and is {budget!r}.")
    if metric is None and name == "max_metric":
        raise optap.ConfigError("max_metric is the budget of your own metric. Give that too.")
    limit = None if budget is None else float(budget)
    if metric is None:
        return Goal(limit, {"max_kl": "kl", "max_error": "relative_error"}.get(name or ""), None)
    if name in ("max_kl", "max_error"):
        raise optap.ConfigError(f"The budget of your own metric is max_metric, not {name}.")
    if isinstance(metric, str | Mapping):
        named = RowMetric.create(metric)
        # A built-in one gets the checks of max_kl and max_error, such as that the output holds logits.
        return Goal(limit, named.built_in_name, None if named.built_in_name else named)
    if not callable(metric) or _takes(metric, 3) is False:
        raise optap.ConfigError(
            "A metric is the name of a registered one, or a function (output, reference, batch) that "
            f"returns a number, not {metric!r}."
        )
    return Goal(limit, None, FunctionMetric(metric))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise optap.OptapError(f"tune takes a torch.nn.Module, and this is a {type(model).__name__}.")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise optap.OptapError("The model has lazy modules that have no weights yet. Run it once first.")
    if tensors and all(tensor.is_meta for tensor in tensors):
        raise optap.OptapError(
            "The model is on the meta device, and tune needs its values. Load its weights."
        )


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise optap.ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def several(value: str | Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _takes(function: Callable[..., Any], count: int) -> bool | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def list_batches(model: nn.Module, batches: Any, name: str) -> list[Example]:
    """One batch, or an iterable of them, as a list."""
    if isinstance(batches, torch.Tensor | Mapping) or hasattr(batches, "_fields"):
        return [batches]
    if isinstance(batches, str) or not isinstance(batches, Iterable):
        raise optap.ConfigError(
            f"{name} must be a list of the model's inputs, not a {type(batches).__name__}."
        )
    found = list(batches)
    if not found:
        raise optap.ConfigError(f"{name} is empty. An iterator can be read only once.")
    # A tuple may hold the arguments of one call, or the batches that Tensor.split() made.
    is_flat = isinstance(batches, tuple) and not all(isinstance(item, tuple | Mapping) for item in found)
    if is_flat and len(found) > 1 and _takes(model.forward, len(found)) is not False:
        if _takes(model.forward, 1) is False:
            return [tuple(found)]
        raise optap.ConfigError(
            f"{name} is a tuple, which could be one batch of {len(found)} arguments or {len(found)} "
            f"batches. Write [{name}] for the first, or list({name}) for the second."
        )
    return found
