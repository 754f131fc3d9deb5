"""The conformance suite for statistics."""

import functools
import json
import math
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from optap.features import Partial, to_json
from optap.testing import Suite
from optap_plugins.features.stats.partials import merge_partials, partial_of, result_of


def _sample(rows: int = 192) -> torch.Tensor:
    """Rows that differ in scale and mean, with some zeros, so that a wrong merge shows."""
    values = torch.randn(rows, 64, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0.5, 4, rows).unsqueeze(1)
    return (values * ramp + ramp).masked_fill(values.abs() < 0.1, 0)


def _is_close(got: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(got, dict) and isinstance(expected, dict):
        same_keys = got.keys() == expected.keys()
        return same_keys and all(_is_close(got[key], expected[key], tolerance) for key in got)
    if isinstance(got, list) and isinstance(expected, list):
        same_length = len(got) == len(expected)
        return same_length and all(_is_close(a, b, tolerance) for a, b in zip(got, expected, strict=True))
    if isinstance(got, int | float) and isinstance(expected, int | float):
        both_nan = math.isnan(got) and math.isnan(expected)
        return both_nan or math.isclose(got, expected, rel_tol=tolerance, abs_tol=tolerance * 1e-3)
    return bool(got == expected)


class StatisticSuite(Suite):
    """Checks a statistic on the tensors that ``stats`` may give it, and on each way to merge its partials."""

    kind = "statistic"
    tolerance: float = 1e-4
    """The relative difference allowed between two ways to the same value. An approximate one needs more."""

    def _partial(self, tensor: torch.Tensor) -> Partial:
        return partial_of(self.name, self.create(), tensor)

    def _merged(self, partials: Iterable[Partial]) -> Partial:
        return functools.reduce(functools.partial(merge_partials, self.name), partials)

    def _result(self, *tensors: torch.Tensor) -> dict[str, Any]:
        return result_of(self.name, self._merged(map(self._partial, tensors)))

    def _assert_close(self, got: Any, expected: Any, complaint: str) -> None:
        assert _is_close(got, expected, self.tolerance), f"{complaint}\n{got} is not {expected}"

    def test_it_gives_values_that_a_record_can_hold(self) -> None:
        result = self._result(_sample())
        assert result, "result() gives no value."
        assert list(json.loads(to_json(result))) == list(result)

    def test_merged_pieces_give_what_the_whole_gives(self) -> None:
        whole = _sample()
        a, b, c = whole.split([32, 96, 64])
        expected = self._result(whole)
        complaint = "The merged pieces differ from the whole: keep sums and counts, and divide in result()."
        for pieces in ((a, b, c), (c, a, b)):
            self._assert_close(self._result(*pieces), expected, complaint)
        nested = self._merged([self._partial(a), self._merged(map(self._partial, (b, c)))])
        self._assert_close(result_of(self.name, nested), expected, complaint)

    def test_it_takes_every_shape_layout_and_value(self) -> None:
        x = _sample(8)
        extremes = torch.tensor([math.nan, math.inf, -math.inf, 1])
        for tensor in (x[0, 0], x[0, :1], x[0], x.view(2, 2, 2, 64), torch.zeros(4, 64), extremes):
            self._result(tensor)
            self._result(tensor, x)
        for view in (x.T, x[::2, 3::2], x[:1].expand(4, 64)):
            self._assert_close(self._result(view), self._result(view.contiguous()), "Strides change it.")

    def test_the_dtype_does_not_change_it(self) -> None:
        # Whole numbers that all these dtypes hold exactly. Their sum overflows float16.
        values = (_sample().abs() * 8).round().clamp(max=127)
        complaint = "It differs for the same values in {}: convert the tensor, as with .double(), first."
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.int64):
            self._assert_close(self._result(values.to(dtype)), self._result(values), complaint.format(dtype))

    def test_it_neither_changes_nor_keeps_the_tensor(self) -> None:
        for dtype in (torch.float32, torch.float64):  # .double() makes no copy of the second
            tensor = _sample().to(dtype)
            partial = self._partial(tensor)
            assert torch.equal(tensor, _sample().to(dtype)), "It writes to the tensor that it is given."
            tensor.fill_(-7)
            complaint = "It keeps the tensor, which the model may overwrite later: reduce or clone it."
            self._assert_close(result_of(self.name, partial), self._result(_sample().to(dtype)), complaint)

    def test_it_keeps_no_state_and_draws_no_random_number(self) -> None:
        statistic, before = self.create(), torch.get_rng_state()
        partial_of(self.name, statistic, _sample(8))
        second = result_of(self.name, partial_of(self.name, statistic, _sample()))
        assert torch.equal(torch.get_rng_state(), before), "It draws from torch's global generator."
        complaint = "An earlier tensor changes it. One instance serves all sites: keep state in the partial."
        self._assert_close(second, self._result(_sample()), complaint)

    def test_its_partials_travel_between_ranks(self) -> None:
        pieces = _sample().split([64, 128])
        try:
            sent = pickle.loads(pickle.dumps([self._partial(piece) for piece in pieces]))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            complaint = "Its partial cannot be pickled: define its class at the top level of a module."
            raise AssertionError(f"{complaint}\n{error}") from error
        got = result_of(self.name, self._merged(sent))
        self._assert_close(got, self._result(*pieces), "Pickling changes its partial.")

    def test_it_does_not_wait_for_the_device(self) -> None:
        self._result(_sample(8), _sample(8))  # so that an error below comes from the device alone
        try:  # A meta tensor has no values, so whatever would read one back fails.
            self._merged(self._partial(_sample(8).to("meta")) for _ in range(2))
        except (RuntimeError, TypeError) as error:
            complaint = "partial() or merge() reads values back from the device. Leave that to result()."
            raise AssertionError(f"{complaint}\n{error}") from error
