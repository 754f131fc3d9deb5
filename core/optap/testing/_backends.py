"""The conformance suite for execution backends."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from optap.runtime import Offloaded, offload
from optap.testing._models import WIDTH, Block, example, seeded
from optap.testing._suite import Suite, assert_close, assert_same

_MAX_BATCH = 4


class _Model(nn.Module):
    """The model that `BackendSuite` offloads: float and integer inputs, and a mapping as its result."""

    def __init__(self) -> None:
        super().__init__()
        with seeded():
            self.block = Block()
            self.table = nn.Embedding(5, WIDTH)
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.block(x) + self.table(ids)
        return {"hidden": hidden, "next": ids + 1, "pooled": hidden.mean(1)}


def _inputs(batch: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    return example(batch, seed), (torch.arange(batch * 3).view(batch, 3) + seed) % 5


class BackendSuite(Suite):
    """Checks a backend against PyTorch, on a small model with float and integer inputs and outputs."""

    kind = "backend"
    tolerance = 1e-4
    _shared: Offloaded | None = None

    def _offload(self, model: nn.Module) -> Offloaded:
        options: dict[str, Any] = {"backend": self.name, "backend_options": self.options}
        # Without the probe, a wrong result reaches the check that explains it.
        return offload(model, _inputs(2), max_batch=_MAX_BATCH, cache=False, probe=False, **options)

    def _fast(self) -> Offloaded:
        """One compilation for all the checks that only run it."""
        if (shared := vars(type(self)).get("_shared")) is None:
            shared = type(self)._shared = self._offload(_Model())
        return shared

    def _check(self, inputs: tuple[torch.Tensor, torch.Tensor], complaint: str) -> None:
        assert_close(self._fast()(*inputs), _Model()(*inputs), complaint, self.tolerance)

    def test_it_computes_in_the_modules_precision(self) -> None:
        self._check(_inputs(2, seed=1), "Results differ from PyTorch's.")

    def test_every_batch_size_works(self) -> None:
        for batch in (0, 1, _MAX_BATCH, _MAX_BATCH + 1):
            self._check(_inputs(batch), f"Results differ from PyTorch's at batch size {batch}.")

    def test_strided_inputs_are_read_rightly(self) -> None:
        x, ids = _inputs(_MAX_BATCH)
        for strided in (x.mT.contiguous().mT, x[:1].expand_as(x), torch.cat([x, -x], -1)[..., WIDTH:]):
            self._check((strided, ids), "It misreads an input that is not contiguous.")

    def test_inputs_stay_as_they_are(self) -> None:
        inputs = _inputs(_MAX_BATCH)
        self._fast()(*inputs)
        assert_same(inputs, _inputs(_MAX_BATCH), "It writes to its inputs.")

    def test_a_result_never_changes_afterwards(self) -> None:
        first = self._fast()(*_inputs(_MAX_BATCH))
        kept = {name: tensor.clone() for name, tensor in first.items()}
        self._fast()(*_inputs(_MAX_BATCH, seed=1))
        assert_same(first, kept, "It reuses an output's memory for the next run.")

    def test_it_runs_in_several_threads_at_once(self) -> None:
        fast, model, calls = self._fast(), _Model(), [_inputs(1 + n % _MAX_BATCH, n) for n in range(48)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda inputs: fast(*inputs), calls))
        expected = [model(*inputs) for inputs in calls]
        assert_close(results, expected, "Runs in different threads disturb each other.", self.tolerance)

    def test_it_uses_the_weights_that_it_is_given(self) -> None:
        self._fast()(*_inputs(2))
        model = _Model()
        model.table.weight.mul_(2)
        complaint = "A second compilation runs the weights of the first."
        assert_close(self._offload(model)(*_inputs(2)), model(*_inputs(2)), complaint, self.tolerance)
