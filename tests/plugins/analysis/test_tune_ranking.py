"""The scores of tune against one real run for each operator, done in plain PyTorch."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap_plugins.analysis import tune
from tapping import Lambda
from tune_oracle import Planted, figure, inputs, kl, path_of, relative_error, to_int

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")
NO_LIMIT = 1e9


def methods(plan):
    return {path_of(operator.address): operator.method for operator in plan.operators}


def assert_scores(plan, model, batches, metric, rel, **options):
    expected = {a: figure(model, batches, {path_of(a): 8}, metric, **options) for a, _ in plan.ranking}
    assert dict(plan.ranking) == pytest.approx(expected, rel=rel, abs=1e-12)


@pytest.mark.parametrize(("budget", "metric"), [("max_kl", kl), ("max_error", relative_error)])
def test_estimates_are_close_to_a_sweep(budget, metric):
    model, batches = Planted(), inputs(4)
    plan = tune(model, batches, format="int8", draws=16, **{budget: NO_LIMIT})
    assert set(methods(plan).values()) == {"estimated"} and len(plan.ranking) == 9
    assert_scores(plan, model, batches, metric, 0.2)
    assert [score for _, score in plan.ranking] == sorted(dict(plan.ranking).values(), reverse=True)


def test_measuring_equals_a_sweep():
    model, batches = Planted(), inputs(2)
    plan = tune(model, batches, format="int8", max_kl=NO_LIMIT, method="measure")
    assert set(methods(plan).values()) == {"measured"}
    assert_scores(plan, model, batches, kl, 1e-3)


def test_weights_alone_can_be_ranked():
    model, batches = Planted(), inputs(4)
    plan = tune(model, batches, format="int8", tensors="weight", draws=16)
    assert_scores(plan, model, batches, relative_error, 0.2, activations=False)
    assert all(list(operator.tensors) == ["weight"] for operator in plan.operators)


def test_errors_that_pooling_adds_up_are_not_taken_for_independent():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3), nn.ReLU(inplace=True)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    batches = [torch.rand(16, 3, 16, 16) for _ in range(2)]
    assert_scores(tune(model, batches, format="int8", max_kl=NO_LIMIT, draws=16), model, batches, kl, 0.3)


def test_the_visits_of_a_shared_module_add_up_before_they_are_squared():
    model = Lambda(lambda m, x: sum(m.fc(x) for _ in range(4)), fc=nn.Linear(16, 16))
    batches = inputs(4)
    plan = tune(model, batches, format="int8", max_kl=NO_LIMIT, draws=16)
    assert [address for address, _ in plan.ranking] == ["fc/linear/0"]
    assert_scores(plan, model, batches, kl, 0.2)  # squared one by one, they would give a quarter


def test_a_frozen_model_with_integer_inputs_is_estimated():
    model = nn.Sequential(nn.Embedding(20, 16), Planted()).requires_grad_(False)
    batches = [torch.randint(20, (8, 12)) for _ in range(2)]
    plan = tune(model, batches, format="int8", max_kl=NO_LIMIT, draws=16)
    assert set(methods(plan).values()) == {"estimated"}
    assert_scores(plan, model, batches, kl, 0.35)


def test_a_call_in_inference_mode_with_its_tensors_is_estimated():
    model = Planted()
    batches = inputs(1)
    expected = tune(model, batches, format="int8")
    with torch.inference_mode():
        plan = tune(model, [batch.clone() for batch in batches], format="int8")
        assert torch.is_inference_mode_enabled()
    assert plan.ranking == expected.ranking


def _without_grad(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.b(x)


def _in_inference_mode(m, x):
    with torch.inference_mode():
        x = m.a(x)
    return m.b(x.clone())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).detach()),
        lambda m, x: m.b((m.a(x) * 20).round()),
        lambda m, x: m.b(nn.functional.one_hot(m.a(x).argmax(-1), 16).float()),
        lambda m, x: m.b(m.a(x) + m.a(x).detach()),
        _without_grad,
        _in_inference_mode,
    ],
    ids=["detach", "round", "argmax", "one visit detached", "no_grad", "inference_mode"],
)
def test_an_operator_without_a_useful_gradient_is_measured(forward):
    model, batches = Lambda(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 5)), inputs(8)
    plan = tune(model, batches, format="int8", max_kl=NO_LIMIT)
    assert methods(plan) == {"a": "measured", "b": "estimated"}
    expected = figure(model, batches, {"a": 8})
    assert expected > 0 and dict(plan.ranking)["a/linear/0"] == pytest.approx(expected, rel=1e-3)


def test_weights_made_in_inference_mode_are_measured_with_a_notice():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    batches = inputs(1)
    with pytest.warns(optap.OptapWarning, match="once for each of the 2 operators"):
        plan = tune(model, batches, format="int8", max_kl=NO_LIMIT)
    assert all(parameter.requires_grad for parameter in model.parameters())
    with torch.inference_mode():
        assert_scores(plan, model, batches, kl, 1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_score_beyond_the_estimate(reentrant):
    inner = Planted()
    model = Lambda(lambda m, x: checkpoint(m.inner, m.first(x), use_reentrant=reentrant), inner=inner)
    model.first, batches = nn.Linear(16, 16), inputs(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # reentrant checkpointing rules out autograd.grad
        plan = tune(model, batches, format="int8", max_kl=NO_LIMIT, draws=16)
        assert_scores(plan, model, batches, kl, 0.25)
    assert set(methods(plan).values()) == {"measured" if reentrant else "estimated"}


def test_an_operator_that_does_not_reach_the_output_has_no_harm():
    model = Lambda(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(16, 4), b=nn.Linear(16, 4))
    assert tune(model, inputs(1), format="int8").ranking[-1] == ("b/linear/0", 0)
    assert tune(model, inputs(1), format="int8", output=1).ranking[-1] == ("a/linear/0", 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_named_operators_without_a_weight_are_ranked(in_place):
    def forward(m, x):
        scores = x @ x.mT
        return scores.mul_(0.5) if in_place else scores.mul(0.5)

    batch = inputs(1, (16, 12, 16))[0]
    plan = tune(Lambda(forward), batch, format="int8", select=["*/matmul", "*/mul*"], draws=16)
    exact = batch @ batch.mT
    expected = {
        "/matmul/0": relative_error(to_int(batch) @ to_int(batch).mT, exact),
        f"/mul{'_' * in_place}/0": relative_error(to_int(exact), exact),
    }
    assert dict(plan.ranking) == pytest.approx(expected, rel=0.1)


def test_the_linears_inside_multihead_attention_are_ranked_and_padding_is_known():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padded = torch.arange(12) >= torch.tensor([[12], [5], [3], [9]])
    batch = {"src": inputs(1)[0], "src_key_padding_mask": padded}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the notice on the fused path
        plan = tune(layer, batch, format="int8")
        with torch.no_grad():
            reference = layer.eval()(**batch)
            with optap.attach(layer, plan.config):
                output = layer(**batch)
    assert len(plan.ranking) == 4 and set(methods(plan).values()) == {"estimated"}
    assert plan.value == pytest.approx(relative_error(output[~padded], reference[~padded]), rel=1e-3)


def test_outliers_are_named_with_their_tensor_and_line():
    model, batches = Planted(spoiled=[2]), inputs(1)
    seen = []
    with model.blocks[2].down.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach())):
        model(batches[0])
    first, *others = tune(model, batches, format="int8").operators
    assert (first.address, first.tensor, first.cause) == ("blocks.2.down/linear/0", "activation", "outliers")
    assert "tune_oracle.py:" in first.source and {other.cause for other in others} == {"rounding"}
    (x,) = seen
    expected = {
        "share": 1,
        "amax": float(x.abs().max()),
        "outlier_ratio": float(x.abs().max() / x.abs().median()),
        "underflows%": 100 * float((to_int(x) == 0).float().mean()),
    }
    assert first.tensors["activation"] == pytest.approx(expected, rel=0.01)


def test_a_weight_with_outliers_is_blamed_and_not_its_input():
    model = nn.Linear(16, 16)
    batch = inputs(1)[0].index_fill(-1, torch.tensor([0]), 0)
    with torch.no_grad():
        model.weight[0, 0] = 100
    (operator,) = tune(model, batch, format="int8").operators
    assert (operator.tensor, operator.cause) == ("weight", "outliers")


@pytest.mark.parametrize(("scale", "cause"), [(1e6, "overflow"), (2e-8, "underflow")])
def test_a_range_that_is_too_small_is_named_and_kept(scale, cause):
    model = Lambda(lambda m, x: m.b(m.a(x * scale) / scale), a=nn.Linear(16, 16, False), b=nn.Linear(16, 4))
    plan = tune(model, inputs(1), format="fp16", max_kl=1e-5)
    first = plan.operators[0]
    assert (first.address, first.tensor, first.cause) == ("a/linear/0", "activation", cause)
    assert plan.met and plan.keep == ["a/linear/0"]
    assert math.isinf(first.score) == math.isinf(plan.untuned) == (cause == "overflow")


def test_classes_ruled_out_with_minus_infinity_do_no_harm():
    banned = torch.arange(10) < 3
    model = Lambda(lambda m, x: m.inner(x).masked_fill(banned, -math.inf), inner=Planted())
    batches = inputs(4)
    plan = tune(model, batches, format="int8", max_kl=NO_LIMIT, draws=16)
    assert set(methods(plan).values()) == {"estimated"}
    assert_scores(plan, model, batches, lambda new, old: kl(new[..., 3:], old[..., 3:]), 0.25)


@pytest.mark.parametrize("how", ["bfloat16", "float16", "float64", "autocast"])
def test_other_precisions_find_the_same_operators(how):
    model, batches = Planted(), inputs(2)
    if how != "autocast":
        model, batches = model.to(getattr(torch, how)), [batch.to(getattr(torch, how)) for batch in batches]
    with torch.autocast("cpu", enabled=how == "autocast"):
        plan = tune(model, batches, format="int8", max_kl=5e-4)
    assert sorted(plan.keep) == ["blocks.1.down/linear/0", "blocks.3.down/linear/0"]
    assert set(methods(plan).values()) == {"estimated"}
