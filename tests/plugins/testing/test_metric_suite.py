"""The built-in metrics conform, and each kind of fault fails the test that is there for it."""

import math

import pytest
import torch

import optap
import optap_plugins.testing


class TestKl(optap_plugins.testing.MetricSuite):
    name = "kl"


class TestRelativeError(optap_plugins.testing.MetricSuite):
    name = "relative_error"


class SquaredError:
    """The mean squared error."""

    def of_rows(self, rows, reference):
        return (rows - reference).square().sum()

    def weight(self, reference):
        return reference.numel()

    def probe(self, rows, generator):
        return torch.randn(rows.shape, generator=generator)


class ChangedAnswers:
    """The share of rows whose largest element has moved."""

    def of_rows(self, rows, reference):
        return (rows.argmax(-1) != reference.argmax(-1)).sum()


def squares(a, b):
    return (a - b).square()


FAULTS = {
    "a mean": ("of_rows", lambda _, a, b: squares(a, b).mean(), "add_up"),
    "a maximum": ("of_rows", lambda _, a, b: squares(a, b).max(), "add_up"),
    "one weight for any rows": ("weight", lambda _, b: 1, "add_up"),
    "no weight": ("weight", lambda _, b: 0.0, "zero_for_equal"),
    "an offset": ("of_rows", lambda _, a, b: (squares(a, b) + 1).sum(), "zero_for_equal"),
    "higher is better": ("of_rows", lambda _, a, b: -squares(a, b).sum(), "zero_for_equal"),
    "hides NaN": ("of_rows", lambda _, a, b: squares(a, b).nansum(), "not_finite"),
    "reports a falling value": ("reported_value", lambda _, loss: -loss, "reported_value"),
    "cannot report zero": ("reported_value", lambda _, loss: math.log10(loss), "reported_value"),
    "draws globally": ("probe", lambda _, a, g: torch.randn(a.shape), "global_generator"),
    "writes": ("probe", lambda _, a, g: a.normal_(generator=g), "global_generator"),
    "a probe's scale": ("probe", lambda _, a, g: torch.randn(a.shape, generator=g) * 1.2, "predicts"),
    "rows share a draw": ("probe", lambda _, a, g: torch.randn(12, generator=g).expand_as(a), "predicts"),
    "not quadratic": ("of_rows", lambda _, a, b: (a - b).abs().sum(), "predicts"),
}


def failures(register, factory):
    register("metrics", mine=factory)
    suite = type("Suite", (optap_plugins.testing.MetricSuite,), {"name": "mine"})()
    failed = []
    for name in (name for name in dir(suite) if name.startswith("test_")):
        try:
            getattr(suite, name)()
        except (AssertionError, ZeroDivisionError, optap.PluginError):
            failed.append(name)
    return failed


@pytest.mark.parametrize("factory", [SquaredError, ChangedAnswers])
def test_the_healthy_twins_pass(register, factory):
    assert failures(register, factory) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(register, fault):
    method, function, test = FAULTS[fault]
    assert any(test in name for name in failures(register, type("Mine", (SquaredError,), {method: function})))
