"""The conformance suite for the metrics of ``tune``."""

import itertools
import math

import pytest
import torch

from optap.testing import Suite
from optap_plugins.analysis.tuning.metrics import RowMetric

_DRAWS = 2000  # the mean of so many squared normal values is within 3% of its expectation


def _noise(like: torch.Tensor, seed: int = 1) -> torch.Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), dtype=like.dtype)


class MetricSuite(Suite):
    """Checks what ``tune`` assumes of a metric: that it is a sum over rows, and that its probe matches it."""

    kind = "metric"

    def reference(self) -> torch.Tensor:
        """Float64 rows of a model's output, at least 16. Override it if the metric needs another kind."""
        values = _noise(torch.empty(96, 12, dtype=torch.float64), seed=0)
        return values * torch.linspace(0.5, 3, 96).unsqueeze(1)

    def _metric(self) -> RowMetric:
        return RowMetric(self.name, self.create())

    def test_it_is_zero_for_equal_rows_and_grows_with_the_error(self) -> None:
        metric, old = self._metric(), self.reference()
        same, near, far = (metric.of_rows(old + size * _noise(old), old) for size in (0, 0.1, 3))
        assert near >= 0 and far > near, f"It gives {near} for a small error and {far} for a large one."
        assert abs(same) <= 1e-9 * far, f"It gives {same} for equal rows, and must give 0."
        assert 0 < metric.weight_of_rows(old) < math.inf, "weight() must be positive and finite."

    def test_pieces_add_up_to_the_whole(self) -> None:
        metric, old = self._metric(), self.reference()
        new, edges = old + _noise(old), [1, 7]
        total = sum(map(metric.of_rows, new.tensor_split(edges), old.tensor_split(edges)))
        assert total == pytest.approx(metric.of_rows(new, old)), "of_rows() must be a sum over the rows."
        weight = sum(map(metric.weight_of_rows, old.tensor_split(edges)))
        assert weight == pytest.approx(metric.weight_of_rows(old)), "weight() must be a sum over the rows."

    def test_an_output_that_is_not_finite_does_not_pass_for_a_good_one(self) -> None:
        metric, old = self._metric(), self.reference()
        near = metric.of_rows(old + 1e-3 * _noise(old), old)
        for value in (math.nan, math.inf):
            got = metric.of_rows(torch.full_like(old, value), old)
            assert math.isnan(got) or got > near, f"It gives {got} for an output that is all {value}."

    def test_the_reported_value_rises_with_the_raw_loss(self) -> None:
        metric, old = self._metric(), self.reference()
        large = metric.of_rows(old + 3 * _noise(old), old) / metric.weight_of_rows(old)
        # The estimates of many operators add up to more than any real run gives.
        values = [metric.reported_value(large * factor) for factor in (0, 1e-6, 0.1, 1, 1000)]
        rises = all(a <= b for a, b in itertools.pairwise(values)) and values[0] < values[3] < math.inf
        assert rises, f"Lower must be better, but for growing raw losses reported_value() gives {values}."

    def test_it_keeps_no_state_and_leaves_the_global_generator_alone(self) -> None:
        metric, old, before = self._metric(), self.reference(), torch.get_rng_state()
        first, second = (metric.of_rows(old + _noise(old), old) for _ in range(2))
        assert first == second, "It gives another value for the same rows."
        if metric.has_probe:
            rows = old.float()
            one, other = (metric.probe(rows, torch.Generator().manual_seed(0)) for _ in range(2))
            assert torch.equal(rows, old.float()), "probe() writes to the model's output."
            assert torch.equal(one, other), "probe() must draw from the generator that it is given."
        assert torch.equal(torch.get_rng_state(), before), "It draws from torch's global generator."

    def test_its_probe_predicts_it_for_small_changes(self) -> None:
        metric, old = self._metric(), self.reference()[:16]
        if not metric.has_probe:
            return
        generator = torch.Generator().manual_seed(0)
        probes = torch.stack([metric.probe(old.float(), generator) for _ in range(_DRAWS)]).double()
        # A metric may ignore a shift or a scale of the rows, and then its probe must do so too.
        directions = {"noise": _noise(old), "a shift": torch.ones_like(old), "a scale": old}
        changes = {name: 1e-3 * way * old.norm() / way.norm() for name, way in directions.items()}
        real = {name: metric.of_rows(old + change, old) for name, change in changes.items()}
        negligible = 0.01 * max(map(abs, real.values()))
        for name, change in changes.items():
            predicted = float((probes * change).sum((1, 2)).square().mean())
            assert predicted == pytest.approx(real[name], rel=0.15, abs=negligible), (
                f"For {name} d, the mean of (probe * d).sum() ** 2 is {predicted:.3g}, but "
                f"of_rows(rows + d, rows) is {real[name]:.3g}. If it is not quadratic in d, define no probe."
            )
