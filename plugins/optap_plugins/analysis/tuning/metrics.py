"""How far an output is from the reference, by a metric plugin or by the user's function.

A metric gives each batch a *total* and a *weight*. The sum of the totals over the sum of the weights is the
*raw loss*, which for small errors adds up over operators. Budgets and plans are in the *reported value*,
which follows from the raw loss: for the relative error, it is its square root.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import attrs
import torch

import optap
from optap.provisional import supports_dtype, warn
from optap_plugins.analysis.tuning.references import Reference
from optap_plugins.metrics.builtin import Kl, RelativeError
from optap_plugins.plugin_specs import label_of, split_spec

_BUILT_IN: dict[type, str] = {Kl: "kl", RelativeError: "relative_error"}
_CHUNK = 1 << 18  # elements at a time, so that the float64 copies stay in the cache


def _wide_copy(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    # Always a copy, so that a plugin that works in place cannot spoil the reference.
    wide = torch.float64 if supports_dtype(like.device, torch.float64) else torch.float32
    return tensor.to(like.device, wide, copy=True)


def _piece_length(rows: torch.Tensor) -> int:
    return max(1, (_CHUNK if rows.is_cpu else 64 * _CHUNK) // rows.shape[1])


def _describe(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


class RowMetric:
    """A metric plugin as `tune` and `MetricSuite` call it: on pieces of a batch, with its answers checked."""

    def __init__(self, name: str, plugin: Any) -> None:
        if not callable(getattr(plugin, "of_rows", None)):
            raise optap.PluginError(f"The metric {name!r} has no method of_rows(rows, reference).")
        self.name = name
        self.has_probe = hasattr(plugin, "probe")
        self._plugin = plugin
        self._weights: dict[Reference, float] = {}

    @classmethod
    def create(cls, spec: Any) -> "RowMetric":
        """The registered metric that `spec` names, as in ``"cosine"`` or ``"top_k(k=5)"``."""
        name, options = split_spec(spec, "metric")
        return cls(label_of(name, options), optap.plugins.create("metric", name, **options))

    @property
    def built_in_name(self) -> str | None:
        """``kl`` or ``relative_error`` if this is optap's own metric of that name."""
        return _BUILT_IN.get(type(self._plugin))

    def total(self, output: Any, reference: Reference) -> float:
        rows, expected = reference.rows_of(output), reference.load_rows()
        return math.inf if rows is None or expected is None else self.of_rows(rows, expected)

    def weight(self, reference: Reference) -> float:
        """All ranks must call this at the same point, since the first call exchanges the weights."""
        if reference not in self._weights:
            reader = reference.reader
            here = {one.key: self._own_weight(one) for one in reader.references if one.is_here}
            weights = {key: weight for theirs in reader.ranks.gather(here) for key, weight in theirs.items()}
            self._weights |= {one: weights[one.key] for one in reader.references}
        return self._weights[reference]

    def _own_weight(self, reference: Reference) -> float:
        return 0 if (rows := reference.load_rows()) is None else self.weight_of_rows(rows)

    def of_rows(self, rows: torch.Tensor, reference: torch.Tensor) -> float:
        size = _piece_length(rows)
        pairs = zip(rows.split(size), reference.split(size), strict=True)
        copies = ((_wide_copy(new, new), _wide_copy(old, new)) for new, old in pairs if len(new))
        return float(sum(self._number("of_rows", new, old) for new, old in copies))

    def weight_of_rows(self, reference: torch.Tensor) -> float:
        if not hasattr(self._plugin, "weight"):
            return len(reference)
        pieces = reference.split(_piece_length(reference))
        weight = float(sum(self._number("weight", _wide_copy(old, old)) for old in pieces if len(old)))
        if not 0 <= weight < math.inf:  # an infinite weight would let every output meet every budget
            raise optap.PluginError(
                f"The metric {self.name!r}: weight() must be 0 or more, and finite, not {weight}."
            )
        return weight

    def probe(self, rows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """A random v such that the mean of (v . d)^2 is ``of_rows(rows + d, rows)``, for a small d."""
        probe = self._call("probe", rows.to(torch.promote_types(rows.dtype, torch.float32)), generator)
        if not (isinstance(probe, torch.Tensor) and probe.shape == rows.shape):
            raise optap.PluginError(
                f"The metric {self.name!r}: probe() must return a tensor of the rows' shape, "
                f"{tuple(rows.shape)}, not {_describe(probe)}."
            )
        return probe

    def reported_value(self, raw_loss: float) -> float:
        if raw_loss == math.inf or not hasattr(self._plugin, "reported_value"):
            return raw_loss
        value = float(self._number("reported_value", raw_loss))
        return math.inf if math.isnan(value) else value

    def _number(self, method: str, *arguments: Any) -> Any:
        """The method's result. A tensor stays one, so that the pieces of a batch add up on the device."""
        value = self._call(method, *arguments)
        if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            return value
        raise optap.PluginError(
            f"The metric {self.name!r}: {method}() must return one number, not {_describe(value)}."
        )

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._plugin, method)(*arguments)
        except optap.OptapError:
            raise
        except Exception as error:  # the ranking would take any other error for the model's
            raise optap.PluginError(
                f"The metric {self.name!r} fails in {method}(): {type(error).__name__}: {error}"
            ) from error


@attrs.frozen
class FunctionMetric:
    """The user's ``function(output, reference, batch)`` as a metric of `tune`: its mean over the batches."""

    has_probe: ClassVar[bool] = False

    function: Callable[[Any, Any, Any], Any]

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return name if name.isidentifier() and name not in _BUILT_IN.values() else "metric"

    def total(self, output: Any, reference: Reference) -> float:
        value = self.function(output, reference.load_output(), reference.batch)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            found = _describe(value)
            raise optap.ConfigError(f"The metric must return one number for a batch, not {found}.") from None

    def weight(self, reference: Reference) -> float:
        return 1

    def reported_value(self, raw_loss: float) -> float:
        return raw_loss


Metric: TypeAlias = RowMetric | FunctionMetric


def _built_in(name: str) -> RowMetric:
    # By its full name, so that installing another metric of that name changes nothing.
    return RowMetric(name, optap.plugins.create("metric", f"optap:{name}"))


def built_in_for(first: Reference, *, wanted: str | None) -> RowMetric | None:
    """The `wanted` metric where the output allows it; else KL for logits, and relative error for the rest."""
    if first.shape is None:
        return None
    reader = first.reader
    has_classes = first.shape[-1:] > (1,)
    if wanted != "kl":
        named_logits = (reader.name or "").endswith("logits") and has_classes and len(first.shape) <= 3
        return _built_in("kl" if wanted is None and named_logits else "relative_error")
    if not has_classes or (reader.choice is None and "hidden_state" in (reader.name or "")):
        what = f"{reader.name or 'The output'}, of shape {tuple(first.shape)},"
        warn(f"{what} holds no logits, so max_kl bounds its relative error. Say so with max_error.")
        return _built_in("relative_error")
    if first.holds_probabilities:
        raise optap.ConfigError(
            "The output holds probabilities, and KL needs logits. Give tune an output= that takes "
            "their log, or use max_error."
        )
    if len(first.shape) > 3 and not callable(reader.choice):
        warn(
            f"KL takes the last axis of {tuple(first.shape)} for the classes. If they lie along "
            "another, give tune an output= that moves them there."
        )
    return _built_in("kl")
