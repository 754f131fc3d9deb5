"""The partial result of a ``stats`` entry that names a plugin's statistic, and the checks on such plugins."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

import attrs
import torch

import optap
from optap.features import Partial
from optap_plugins.features.stats.summary import Summary


@attrs.define(eq=False)
class CombinedPartial:
    """The partials of all statistics of one entry at one site, which the core merges into one record."""

    parts: dict[str, Partial | None]
    """By each statistic's label, in the config's order. None for a built-in one, which is in `summary`."""
    summary: Summary | None

    def merge(self, other: Self) -> Self:
        # A statistic that one side had to leave out, on a shard, would describe only some of the data.
        parts = {
            label: None if part is None else merge_partials(label, part, other.parts[label])
            for label, part in self.parts.items()
            if label in other.parts
        }
        return type(self)(parts, self.summary and other.summary and self.summary.merge(other.summary))

    def on_host(self) -> Self:
        parts = {
            label: part.on_host() if part is not None and hasattr(part, "on_host") else part
            for label, part in self.parts.items()
        }
        return type(self)(parts, self.summary and self.summary.on_host())

    def result(self) -> dict[str, Any]:
        built_in = self.summary.result() if self.summary else {}
        values: dict[str, Any] = {}
        owners: dict[str, str] = {}
        for label, part in self.parts.items():
            found = {label: built_in[label]} if part is None else result_of(label, part)
            for key, value in found.items():
                if owners.setdefault(key, label) != label:
                    raise optap.PluginError(
                        f"The statistics {owners[key]!r} and {label!r} both give a value named {key!r}. "
                        "Put them into two entries."
                    )
                values[key] = value
        return values

    def record_context(self) -> dict[str, Any]:
        return self.summary.record_context() if self.summary else {}


def partial_of(label: str, statistic: Any, tensor: torch.Tensor) -> Partial:
    """``statistic.partial(tensor)``, checked."""
    with _naming(label):
        partial = statistic.partial(tensor)
    return _checked(label, "partial()", partial)


def merge_partials(label: str, first: Partial, second: Any) -> Partial:
    """``first.merge(second)``, checked. A merge that works in place may return None."""
    with _naming(label):
        merged = first.merge(second)
    return first if merged is None else _checked(label, "merge()", merged)


def result_of(label: str, partial: Partial) -> dict[str, Any]:
    """``partial.result()``, checked, as plain data."""
    with _naming(label):
        result = partial.result()
    if not (isinstance(result, Mapping) and all(isinstance(key, str) for key in result)):
        raise optap.PluginError(
            f"The statistic {label!r}: result() must return a mapping from names to values, such as "
            f"{{{label!r}: 0.5}}, not {reprlib.repr(result)}."
        )
    return {key: _plain(value, label, key) for key, value in result.items()}


def _checked(label: str, method: str, partial: Any) -> Partial:
    if not all(callable(getattr(partial, name, None)) for name in ("merge", "result")):
        raise optap.PluginError(
            f"The statistic {label!r}: {method} must return an object with merge(other) and result(), "
            f"not a {type(partial).__name__}."
        )
    checked: Partial = partial
    return checked


def _plain(value: Any, label: str, key: str) -> Any:
    """Anything else would reach the run folder as its `str`, and look like a result."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item, label, key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, label, key) for item in value]
    raise optap.PluginError(
        f"The statistic {label!r}: the value {key!r} holds a {type(value).__name__}. A record takes real "
        "numbers, strings, None, tensors, and lists and mappings of them."
    )


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Say in the traceback of an error raised inside which statistic it comes from."""
    try:
        yield
    except Exception as error:
        error.add_note(f"optap: in the statistic {label!r}")
        raise
