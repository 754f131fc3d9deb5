"""The conformance suite for dtype plugins: number formats, value types, or both."""

from collections.abc import Iterable
from typing import Any

import pytest
import torch

from optap.runtime import describe
from optap.testing._models import awkward_tensors
from optap.testing._suite import Suite, assert_same


class DtypeSuite(Suite):
    """Checks a number format on awkward tensors, and a value type on its `values`."""

    kind = "dtype"

    def values(self) -> Iterable[Any]:
        """For a value type: some values of it."""
        return ()

    def _format(self) -> Any:
        made = self.create()
        if not hasattr(made, "round_trip"):
            pytest.skip("it is no number format")
        return made.seeded(1) if hasattr(made, "seeded") else made

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._format().round_trip(tensor)
        return result

    def test_it_is_a_number_format_or_a_value_type(self) -> None:
        made = self.create()
        describes = hasattr(made, "describe_value") and hasattr(made, "restore_value")
        assert describes or hasattr(made, "round_trip"), (
            "It needs round_trip, or describe_ and restore_value."
        )

    def test_rounding_keeps_shape_and_dtype(self) -> None:
        for tensor in awkward_tensors():
            result = self._round(tensor)
            given, got = (f"{t.dtype}{list(t.shape)}" for t in (tensor, result))
            assert got == given, f"round_trip made {got} of {given}."

    def test_rounding_leaves_its_input_alone(self) -> None:
        for tensor in awkward_tensors():
            given = tensor.clone()
            self._round(given).zero_()
            assert_same(given, tensor, "round_trip writes to its input, or returns it.")

    def test_rounding_depends_on_the_values_alone(self) -> None:
        for tensor in awkward_tensors():
            complaint = "round_trip depends on strides, or draws numbers that seeded() does not fix."
            assert_same(self._round(tensor), self._round(tensor.contiguous()), complaint)

    def test_zeros_stay_zeros(self) -> None:
        tensor = torch.ones(2, 256)
        for rows in (1, 2):
            tensor[:rows] = 0
            assert_same(self._round(tensor)[:rows], tensor[:rows], "A zero row or tensor must give zeros.")

    def test_a_nan_stays_visible(self) -> None:
        tensor = torch.ones(2, 40)
        tensor[0, 3] = torch.nan
        assert self._round(tensor)[0, 3].isnan(), "A NaN came back as a number."

    def test_the_encoding_agrees_with_the_round_trip(self) -> None:
        if not hasattr(self._format(), "encode"):
            pytest.skip("it has no encode")
        for tensor in awkward_tensors():
            decoded = self._format().encode(tensor).decode()
            assert_same(decoded, self._round(tensor), "encode(x).decode() differs from round_trip(x).")

    def _value_type(self) -> Any:
        made = self.create()
        if not hasattr(made, "describe_value"):
            pytest.skip("it is no value type")
        return made

    def test_it_declines_values_of_other_types(self) -> None:
        for value in (object(), None, "text", 3, [1.0]):
            assert self._value_type().describe_value(value, "x") is None, f"It describes {value!r}."

    def test_values_come_back_on_the_same_memory(self) -> None:
        made, values = self._value_type(), list(self.values())
        assert values, "Give the suite some values of this type: override values()."
        for value in values:
            first = made.describe_value(value, "x")
            assert first is not None and first.name == "x", f"It does not describe {value!r} under its name."
            restored = made.restore_value(first)
            second = made.describe_value(restored, "x") or describe(restored)
            for field in ("dtype", "shape", "strides", "pointer"):
                assert getattr(second, field) == getattr(first, field), f"The {field} changed on the way."
