"""The conformance suite for the targets of ``tune``."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

import optap
from optap.testing import Suite
from optap.tracing import tensors_in
from optap_plugins.analysis import tune
from optap_plugins.analysis.tuning.building import Builder, NamedTarget
from optap_plugins.analysis.tuning.offered_quant import simulating_entries
from optap_plugins.examples import call_model

_FILE_BYTES = 8000  # what a file may take beside its tensors
_NEAR = 2.0  # a simulation's error may be so many times the real one, or so much smaller


def _flat(model: nn.Module, batch: Any) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([it.double().flatten() for it in tensors_in(call_model(model, batch))])


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


class TargetSuite(Suite):
    """Checks what ``tune`` assumes of a target: that each offer is of its size, and like its simulation."""

    kind = "target"

    def example(self) -> tuple[nn.Module, list[Any]]:
        """A model in evaluation mode, and batches. Override it if the target needs another dtype or device.

        The suite quantizes the weights of its ``nn.Linear`` layers, each of which must run once.
        """
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128))
            return model.eval(), [torch.randn(rows, 256) for rows in (32, 16)]

    def _builder(self, model: nn.Module, batches: list[Any]) -> Builder:
        ops = {
            f"{path}.weight": ["linear"] for path, it in model.named_modules() if isinstance(it, nn.Linear)
        }
        builder = Builder(NamedTarget(self._spec()), model, ops, batches)
        assert any(builder.offers.values()), "It has no format that makes a weight of example() smaller."
        return builder

    def _spec(self) -> dict[str, Any]:
        return {"name": self.name, **self.options}

    def _choices(self, builder: Builder) -> Iterator[dict[str, str]]:
        """Each format at the first weight that has it, and then at all."""
        for format in builder.target.plugin.formats:
            if names := [name for name, offers in builder.offers.items() if format in offers]:
                yield {names[0]: format}
                yield dict.fromkeys(names, format)

    def test_with_no_format_it_computes_what_the_model_does(self) -> None:
        model, batches = self.example()
        module = self._builder(model, batches).build({}).module
        for batch in batches:
            error = _error(_flat(module, batch), _flat(model, batch))
            limit = 100 * torch.finfo(next(model.parameters()).dtype).eps
            assert error <= limit, f"With nothing quantized, the result is off by {error:.2g}."

    def test_each_offer_is_like_its_simulation(self) -> None:
        model, batches = self.example()
        builder, expected = self._builder(model, batches), _flat(model, batches[0])
        for formats in self._choices(builder):
            real = _error(_flat(builder.build(formats).module, batches[0]), expected)
            offers = {
                f"{name.rpartition('.')[0]}/linear/0": builder.offers[name][it]
                for name, it in formats.items()
            }
            with optap.attach(model, {"features": simulating_entries(offers)}):
                simulated = _error(_flat(model, batches[0]), expected)
            assert simulated / _NEAR < real < simulated * _NEAR, (
                f"With {formats}, the real model's error is {real:.2g}, and the simulation's {simulated:.2g}."
            )

    def test_the_sizes_are_those_of_the_files(self, tmp_path: Path) -> None:
        model, batches = self.example()
        builder = self._builder(model, batches)
        whole = builder.build({}).nbytes
        for number, formats in enumerate(self._choices(builder)):
            built, folder = builder.build(formats), tmp_path / str(number)
            folder.mkdir()
            built.save(folder / "model")
            stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            size = pytest.approx(built.nbytes, rel=0.02, abs=_FILE_BYTES)
            assert stored == size, (
                f"With {formats}, save() writes {stored} bytes, and nbytes is {built.nbytes}."
            )
            saved = sum(
                model.get_parameter(n).nbytes - builder.offers[n][f].nbytes for n, f in formats.items()
            )
            assert whole - saved == size, f"The offers for {formats} save {saved} of {whole} bytes: not so."
            json.dumps(built.config)

    def test_builds_leave_the_model_and_each_other_alone(self) -> None:
        model, batches = self.example()
        before, builder = copy.deepcopy(model), self._builder(model, batches)
        first, *others = self._choices(builder)
        module = builder.build(first).module
        result = _flat(module, batches[0])
        for formats in others:
            builder.build(formats)
        for again in (module, builder.build(first).module):
            assert torch.equal(_flat(again, batches[0]), result), "One build changes another's result."
        assert torch.equal(_flat(model, batches[0]), _flat(before, batches[0])), "It changes the original."

    def test_a_plan_applies_as_it_was_measured(self) -> None:
        model, batches = self.example()
        plan = tune(model, batches[:1], target=self._spec(), metric="relative_error", progress=False)
        error = _error(_flat(plan.apply(model), batches[0]), _flat(model, batches[0]))
        assert error == pytest.approx(plan.value, rel=1e-3), "Two quantizers for one model give two results."
