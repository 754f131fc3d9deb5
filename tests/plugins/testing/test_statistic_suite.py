"""The built-in statistics conform, and each kind of fault fails the test that is there for it."""

from typing import get_args

import attrs
import pytest
import torch

import optap_plugins.testing
from optap_plugins.features.stats.summary import Stat


class TestBuiltIn(optap_plugins.testing.StatisticSuite):
    @pytest.fixture(autouse=True, params=get_args(Stat))
    def _each(self, request):
        self.name = request.param


@attrs.frozen
class Sums:
    total: object
    count: int

    def merge(self, other):
        return Sums(self.total + other.total, self.count + other.count)

    def result(self):
        return {"average": self.total.sum() / self.count}


class MeanOfMeans(Sums):
    def merge(self, other):
        return MeanOfMeans((self.total / self.count + other.total / other.count) / 2, 1)


class Silent(Sums):
    def result(self):
        return {}


def healthy(self, x):
    return Sums(x.double().sum(), x.numel())


def remembering(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return Sums(x.double().sum() * self.calls, x.numel())


def local_class(self, x):
    return type("Local", (Sums,), {})(x.double().sum(), x.numel())


FAULTS = {
    "a mean of means": (lambda _, x: MeanOfMeans(x.double().sum(), x.numel()), "merged_pieces"),
    "no values": (lambda _, x: Silent(x.double().sum(), x.numel()), "gives_values"),
    "sums in float16": (lambda _, x: Sums(x.sum().double(), x.numel()), "the_dtype"),
    "fails on integers": (lambda _, x: Sums(x.mean().double() * x.numel(), x.numel()), "the_dtype"),
    "needs contiguous": (lambda _, x: healthy(_, x.view(-1)), "every_shape"),
    "writes": (lambda _, x: healthy(_, x.double().abs_()), "neither_changes"),
    "keeps a view": (lambda _, x: Sums(x.double(), x.numel()), "neither_changes"),
    "remembers": (remembering, "no_state"),
    "draws": (lambda _, x: healthy(torch.rand(1), x), "no_state"),
    "cannot be pickled": (local_class, "travel"),
    "reads a value": (lambda _, x: Sums(torch.tensor(x.double().sum().item()), x.numel()), "wait"),
    "indexes by a mask": (lambda _, x: Sums(x[x != 0].double().sum(), x.numel()), "wait"),
}


def failures(register, partial):
    register("statistics", mine=type("Mine", (), {"__doc__": "An average.", "partial": partial}))
    suite = type("Suite", (optap_plugins.testing.StatisticSuite,), {"name": "mine"})()
    failed = []
    for name in (name for name in dir(suite) if name.startswith("test_")):
        try:
            getattr(suite, name)()
        except (AssertionError, RuntimeError):
            failed.append(name)
    return failed


def test_the_healthy_twin_passes(register):
    assert failures(register, healthy) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(register, fault):
    partial, test = FAULTS[fault]
    assert any(test in name for name in failures(register, partial))
