"""The conformance suite for batch strategies."""

from collections.abc import Iterator, Sequence

import pytest

from optap._errors import OptapError
from optap.testing._suite import Suite


class BatchStrategySuite(Suite):
    """Checks a strategy's runs for many batch sizes. It may refuse a batch above ``max_batch``."""

    kind = "batch_strategy"

    def _splits(self) -> Iterator[tuple[str, int, int, Sequence[tuple[int, int]]]]:
        strategy = self.create()
        for bound in (1, 5, 16):
            for batch in range(1, 2 * bound + 2):
                try:
                    yield f"split({batch}, {bound})", batch, bound, strategy.split(batch, bound)
                except OptapError:
                    assert batch > bound, f"It refuses a batch of {batch}, within max_batch={bound}."

    def test_it_says_whether_it_needs_dynamic_shapes(self) -> None:
        assert isinstance(getattr(self.create(), "needs_dynamic_shapes", None), bool), "Set it to a bool."

    def test_every_row_runs_once(self) -> None:
        for call, batch, _, runs in self._splits():
            rows = [taken for taken, _ in runs]
            assert sum(rows) == batch and min(rows) > 0, f"{call} takes the rows {rows}."

    def test_each_run_holds_its_rows_and_keeps_to_max_batch(self) -> None:
        for call, _, bound, runs in self._splits():
            assert all(taken <= size <= bound for taken, size in runs), f"{call} gives {runs}."

    def test_a_size_always_gives_the_same_runs(self) -> None:
        strategy = self.create()
        first, again = ([list(strategy.split(batch, 16)) for batch in range(1, 17)] for _ in range(2))
        assert first == again, "The runtime keeps the answer for each size, so it must not change."

    def test_a_padded_sequence_holds_the_real_one_and_keeps_to_max_seq(self) -> None:
        strategy = self.create()
        if not hasattr(strategy, "length"):
            pytest.skip("it does not pad sequences")
        for length in range(1, 101):
            assert length <= (padded := strategy.length(length, 100)) <= 100, (
                f"length({length}, 100) is {padded}."
            )
