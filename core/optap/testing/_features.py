"""The conformance suite for features."""

import contextlib
import copy
import io
import pickle
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from optap._errors import OptapWarning
from optap.features import TENSORS, Partial, Site
from optap.features._attach import attach
from optap.features._tap import Tap
from optap.features.results._to_host import plain
from optap.features.run_folder._run_folder import read_records
from optap.testing._models import Sample, awkward_tensors, example, train
from optap.testing._suite import Suite, alike, assert_close, assert_same


class _Clone(nn.Module):
    """A model that takes a tensor of any shape and dtype, for `FeatureSuite` to show it to a feature."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


class FeatureSuite(Suite):
    """Checks a feature on every tensor of a small model, forward and backward."""

    kind = "feature"
    alongside: Sequence[Mapping[str, Any]] = ()
    """Further config entries, for a feature that only works with another."""

    def _changes_tensors(self) -> bool:
        return bool(self.alongside) or hasattr(self.create(), "modify_tensor")

    @contextlib.contextmanager
    def _tapped(self, model: nn.Module, *, must_fire: bool = False) -> Iterator[Tap]:
        feature = self.create()
        by_tensor = hasattr(feature, "inspect_tensor") or hasattr(feature, "modify_tensor")
        entry = {"use": self.name, **({"tensors": list(TENSORS)} if by_tensor else {}), **self.options}
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always", OptapWarning)
            with attach(model, {"features": [entry, *self.alongside]}, out=folder) as tap:
                yield tap
            stored = list(read_records(folder))
        assert alike(stored, tap.records), "Its records do not survive the run folder: record plain data."
        for notice in notices if must_fire else ():
            assert f"{self.name} never fired" not in str(notice.message), str(notice.message)

    def _run(self, model: nn.Module, steps: int = 2) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
        with self._tapped(model) as tap:
            for step in range(steps):
                found = train(model, example(seed=step))
                tap.step()
        return found, tap.records

    def test_it_fires_and_its_records_can_be_stored(self) -> None:
        model = Sample()
        with self._tapped(model, must_fire=True):
            train(model, example())

    def test_an_observer_changes_no_bit(self) -> None:
        if self._changes_tensors():
            pytest.skip("it modifies tensors")
        complaint = "Results changed: it writes to a tensor, or draws from torch's global generator."
        assert_same(self._run(Sample(), 1)[0], train(Sample(), example()), complaint)

    def test_parameters_and_inputs_stay_as_they_are(self) -> None:
        model, x = Sample(), example()
        with self._tapped(model), torch.no_grad():
            model(x)
        complaint = "It writes to the tensor that it is given."
        assert_same([x, *model.parameters()], [example(), *Sample().parameters()], complaint)

    def test_it_takes_every_shape_layout_dtype_and_value(self) -> None:
        extremes = [torch.zeros(4, 40), torch.tensor([torch.nan, torch.inf, -torch.inf, 1]), torch.arange(5)]
        model = _Clone()
        for tensor in (*awkward_tensors(), *extremes):
            with self._tapped(model):
                train(model, tensor.detach().requires_grad_(tensor.is_floating_point()))

    def test_two_taps_share_no_state(self) -> None:
        (first, records), (second, again) = self._run(Sample()), self._run(Sample())
        complaint = "A second tap got other results: keep state in the instance, and seed from site.seed."
        assert_same(second, first, complaint)
        assert alike(again, records), complaint

    def test_checkpointing_changes_nothing(self) -> None:
        expected, records = self._run(Sample())
        for reentrant in (False, True):
            got, found = self._run(Sample(reentrant))
            complaint = "Gradients differ under checkpointing: give the same result when site.recomputing."
            assert_close(got, expected, complaint)
            assert len(found) == len(records), "Under checkpointing it records more or less."

    def test_no_activation_outlives_its_step(self) -> None:
        model, storages = Sample(), []
        with self._tapped(model) as tap:
            tap.after("*/linear", lambda call, out: storages.append(StorageWeakRef(out.untyped_storage())))
            train(model, example())
            tap.step()
            assert all(storage.expired() for storage in storages), "It keeps activations after their step."

    def test_partials_merge_in_any_order_and_travel_between_ranks(self) -> None:
        found: dict[tuple[object, ...], list[Partial]] = {}

        def keep(site: Site, partial: Partial) -> None:
            key = (site.address, site.tensor, site.gemm, type(partial))
            found.setdefault(key, []).append(copy.deepcopy(partial))

        model = Sample()
        with mock.patch.object(Site, "accumulate", keep), self._tapped(model):
            for batch in (1, 3):
                train(model, example(batch, seed=batch))
        if not found:
            pytest.skip("it accumulates nothing")

        def merged(first: Partial, second: Partial) -> Any:
            first, second = pickle.loads(pickle.dumps((first, second)))
            result = first.merge(second)
            return plain(dict((first if result is None else result).result()))

        for key, (first, *_, last) in ((key, parts) for key, parts in found.items() if len(parts) > 1):
            assert alike(merged(first, last), merged(last, first)), (
                f"merge() depends on the order at {key[0]}."
            )

    def test_it_goes_on_from_its_saved_state(self) -> None:
        if not hasattr(self.create(), "state_dict"):
            pytest.skip("it has no state_dict")
        expected, records = self._run(Sample(), 3)
        model, file = Sample(), io.BytesIO()
        with self._tapped(model) as tap:
            for step in range(2):
                train(model, example(seed=step))
                tap.step()
            torch.save(tap.state_dict(), file)
        with self._tapped(model) as tap:
            tap.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            got = train(model, example(seed=2))
        complaint = "After load_state_dict it differs from a run without a break."
        assert_same(got, expected, complaint)
        assert alike(tap.records, [record for record in records if record["step"] == 2]), complaint
