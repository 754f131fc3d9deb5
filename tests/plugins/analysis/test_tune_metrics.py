"""A third party's metric gets all that KL and the relative error have."""

import math

import attrs
import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import tune
from tune_oracle import Planted, bits_of, figure, inputs, kl, path_of


@attrs.frozen
class Rms:
    """The RMS error of the first `columns` columns."""

    columns: int = 10

    def of_rows(self, rows, reference):
        return reference.sub_(rows)[:, : self.columns].square().sum()  # it may overwrite its arguments

    def weight(self, reference):
        return len(reference) * self.columns

    def probe(self, rows, generator):
        return torch.randn(rows.shape, generator=generator) * (torch.arange(rows.shape[1]) < self.columns)

    def reported_value(self, raw_loss):
        return math.sqrt(raw_loss)


class L1:
    def of_rows(self, rows, reference):
        return (rows - reference).abs().sum()


def rms_of_three(output, reference):
    return float((output - reference)[..., :3].double().square().mean().sqrt())


def l1(output, reference):
    return float((output - reference).double().abs().sum(-1).mean())


@pytest.fixture(autouse=True)
def _installed(register):
    torch.manual_seed(0)
    register("metrics", rms=Rms, l1=L1)


@pytest.mark.parametrize("spec", ["rms(columns=3)", {"name": "RMS", "columns": 3}])
def test_with_a_probe_it_ranks_searches_and_confirms(spec):
    model, batches, held = Planted(), inputs(2), inputs(1)
    plan = tune(model, batches, format="int8", metric=spec, max_metric=0.02, holdout=held, draws=16)
    assert (plan.metric, plan.score_metric) == ("rms(columns=3)", "rms(columns=3)")
    assert plan.met and sorted(map(path_of, plan.keep)) == ["blocks.1.down", "blocks.3.down"]
    assert plan.value == pytest.approx(figure(model, batches, bits_of(plan), rms_of_three), rel=0.02)
    assert plan.holdout == pytest.approx(figure(model, held, bits_of(plan), rms_of_three), rel=0.02)
    for operator in plan.operators:
        alone = figure(model, batches, {path_of(operator.address): 8}, rms_of_three)
        assert (operator.method, operator.score) == ("estimated", pytest.approx(alone, rel=0.2))
    assert all(point.estimate is not None for point in plan.curve)


def test_without_a_probe_a_built_in_one_ranks_unless_all_are_measured():
    model, batches = Planted(), [*inputs(1), *inputs(1, (1, 5, 16))]
    flat = [batch.flatten(0, 1) for batch in batches]
    plan = tune(model, flat, format="int8", metric="l1", max_metric=0.2)
    assert (plan.metric, plan.score_metric, plan.met) == ("l1", "relative_error", True)
    assert plan.value == pytest.approx(figure(model, flat, bits_of(plan), l1), rel=0.02)
    assert all(point.estimate is None for point in plan.curve)
    measured = tune(model, flat, format="int8", metric="l1", method="measure")
    assert measured.score_metric == "l1"
    for address, score in measured.ranking:
        assert score == pytest.approx(figure(model, flat, {path_of(address): 8}, l1), rel=0.02)


def test_it_sees_no_padding_and_cannot_spoil_a_float64_reference():
    model, batches = nn.Linear(16, 10).double(), [x.double() for x in inputs(2)]

    def mask(batch):  # nothing of the second batch counts
        return (torch.arange(12) < (5 if batch is batches[0] else 0)).expand(4, 12)

    plan = tune(model, batches, format="int8", metric="rms(columns=3)", mask=mask)
    expected = figure(model, batches[:1], {"": 8}, lambda new, old: rms_of_three(new[:, :5], old[:, :5]))
    assert plan.value == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("name", "budget"), [("kl", "max_kl"), ("optap:relative_error", "max_error")])
def test_a_built_in_one_by_name_is_its_own_budget(name, budget):
    model, batches = Planted(blocks=2, spoiled=[1]), inputs(1)
    by_name = tune(model, batches, format="int8", metric=name, max_metric=0.01)
    assert by_name.to_dict() == tune(model, batches, format="int8", **{budget: 0.01}).to_dict()


def test_kl_by_name_refuses_probabilities():
    with pytest.raises(optap.ConfigError, match="holds probabilities"):
        tune(nn.Sequential(nn.Linear(16, 4), nn.Softmax(-1)), inputs(1), format="int8", metric="kl")


def test_a_rival_named_kl_changes_nothing_until_it_is_named(register):
    rival, model, batches = register("metrics", kl=L1), nn.Sequential(nn.Linear(16, 10)), inputs(1)
    ours = tune(model, batches, format="int8", max_kl=1)
    theirs = tune(model, batches, format="int8", metric=f"{rival}:kl")
    assert ours.value == pytest.approx(figure(model, batches, {"0": 8}, kl), rel=0.02)
    assert theirs.value == pytest.approx(figure(model, batches, {"0": 8}, l1), rel=0.02)
    with pytest.raises(optap.PluginError, match="claimed by"):
        tune(model, batches, format="int8", metric="kl")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"of_rows": None}, "'odd' has no method of_rows"),
        ({"of_rows": lambda _, a, b: a - b}, r"of_rows\(\) must return one number, not shape \(48, 10\)"),
        ({"weight": lambda _, b: None}, r"weight\(\) must return one number, not None"),
        ({"weight": lambda _, b: -1}, r"weight\(\) must be 0 or more"),
        ({"weight": lambda _, b: 0}, "odd has no value here"),
        ({"probe": lambda _, a, g: a[0]}, r"probe\(\) must return a tensor of the rows' shape"),
        ({"probe": lambda _, a, g: 1 / 0}, r"'odd' fails in probe\(\): ZeroDivisionError"),
    ],
)
def test_a_metric_that_breaks_the_protocol_is_named(register, methods, message):
    register("metrics", odd=type("Odd", (Rms,), methods))
    with pytest.raises(optap.OptapError, match=message):
        tune(nn.Linear(16, 10), inputs(1), format="int8", metric="odd")


@pytest.mark.parametrize("method", ["of_rows", "reported_value"])
def test_nan_never_meets_a_budget(register, method):
    register("metrics", odd=type("Odd", (Rms,), {method: lambda *_: math.nan}))
    plan = tune(nn.Linear(16, 10), inputs(1), format="int8", metric="odd", max_metric=1)
    assert (plan.met, plan.value) == (False, math.inf)


@pytest.mark.parametrize(("spec", "message"), [("rmz", "mean 'rms'"), ("rms(colums=1)", "mean 'columns'")])
def test_a_misspelling_is_refused_with_the_nearest_word(spec, message):
    with pytest.raises(optap.OptapError, match=message):
        tune(nn.Linear(16, 10), inputs(1), format="int8", metric=spec)
