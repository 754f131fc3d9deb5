"""What all suites share."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from optap import plugins


class Suite:
    """The base of every conformance suite. A plugin that declares a kind subclasses it for that kind."""

    kind: str
    name: str
    """The name under which the plugin is registered."""
    options: Mapping[str, Any] = {}
    """Keyword arguments for its factory."""

    def create(self) -> Any:
        """A new instance of the plugin."""
        return plugins.create(self.kind, self.name, **self.options)

    def test_it_and_its_options_are_described(self) -> None:
        """``optap plugins NAME`` and editors show the factory's docstring."""
        description = plugins.describe(plugins.get(self.kind, self.name))
        assert description.text, "The factory has no docstring."
        silent = [option.name for option in description.options if not option.meaning]
        assert not silent, f"The docstring's 'Options:' section lacks {', '.join(silent)}."


def assert_same(got: Any, expected: Any, complaint: str) -> None:
    """Bit for bit, and NaN for NaN."""
    assert_close(got, expected, complaint, tolerance=0)


def assert_close(got: Any, expected: Any, complaint: str, tolerance: float = 1e-4) -> None:
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda why: f"{complaint}\n{why}"
    )


def alike(a: Any, b: Any) -> bool:
    """Whether two pieces of plain data are equal, up to the rounding of their floats."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(alike(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-8) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)
