"""The conformance suite for the checks of ``doctor``."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap.testing import Suite
from optap_plugins.doctor.verdict import Verdict


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(12, 8, sparse=True)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 12)

    def forward(self, ids: torch.Tensor) -> Any:
        return self.head(checkpoint(self.block, self.embed(ids), use_reentrant=False))


class CheckSuite(Suite):
    """Checks a check on a healthy run with a sparse gradient, a checkpoint, dropout and an evaluation."""

    kind = "check"

    def _train(self, *, is_checked: bool) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = _Model()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            entry = {"use": "doctor", "checks": [self.name], "action": "record"}
            tap = optap.attach(model, {"features": [entry]}) if is_checked else None
            with tap or contextlib.nullcontext():
                for _ in range(10):
                    ids = torch.randint(12, (32,))
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(ids), ids).backward()
                    optimizer.step()
                    if tap is not None:
                        tap.step()
                with torch.no_grad():
                    results = [model.eval()(ids), *model.parameters(), torch.get_rng_state()]
        return results, [] if tap is None else tap.records

    def test_it_runs_and_finds_nothing_in_a_healthy_run(self) -> None:
        verdict = Verdict.of(filter(None, map(optap.Finding.from_record, self._train(is_checked=True)[1])))
        assert not verdict.doubts, verdict.doubts[0]
        assert not verdict.findings, f"It finds: {verdict.findings[0]}"

    def test_it_changes_no_bit(self) -> None:
        pairs = zip(self._train(is_checked=True)[0], self._train(is_checked=False)[0], strict=True)
        assert all(torch.equal(*pair) for pair in pairs), "It writes to a tensor, or draws a random number."

    def test_it_says_what_it_needs(self) -> None:
        needs = getattr(self.create(), "needs", None)
        assert isinstance(needs, str), "Give it `needs`: a verdict shows that where it had nothing to judge."
