"""The ``smooth`` feature and ``fold_scales``."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from optap_plugins.analysis import fold_scales
from optap_plugins.capture import save_tensors
from tune_oracle import rounded

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")
SCALES = {"0.weight:0": "2x1 0.125 3x1", "0.bias:0": "2x1 0.125 3x1", "2.weight:1": "2x1 8 3x1"}
SMOOTH = {"use": "smooth", "scales": SCALES}
INT8 = {"use": "fake_quant", "format": "int8"}


def make():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))


@torch.no_grad()
def by_hand(model):
    twin = copy.deepcopy(model)
    twin[0].weight[2] /= 8
    twin[0].bias[2] /= 8
    twin[2].weight[:, 2] *= 8
    return twin


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(
    "configs", [[[SMOOTH, INT8]], [[INT8, SMOOTH]], [[INT8], [SMOOTH]], [[SMOOTH], [INT8]]]
)
def test_fake_quant_rounds_the_smoothed_tensors_in_any_order(configs):
    model, x = make(), torch.randn(20, 4)
    with rounded(twin := by_hand(model), {"0": 8, "2": 8}):
        expected = twin(x)
    for entries in configs:
        optap.attach(model, {"features": entries})
    with torch.no_grad():
        torch.testing.assert_close([model(x), model(x)], [expected, expected])
    optap.detach(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)])
def test_alone_it_changes_no_result_and_no_gradient(dtype, run):
    model, x = make().to(dtype), torch.randn(20, 4, dtype=dtype)

    def results():
        output = run(model, x)
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    expected = results()
    with optap.attach(model, {"features": [SMOOTH]}):
        with torch.inference_mode():
            model(x)
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "config", [{"features": [SMOOTH, INT8]}, Path(__file__).parents[3] / "data/v1/smoothed/optap.yaml"]
)
def test_folding_gives_the_weights_that_it_simulates(config):
    model = make()
    expected = by_hand(model).state_dict()
    assert sorted(fold_scales(model, config)) == ["0.bias", "0.weight", "2.weight"]
    assert fold_scales(model, {"features": [INT8]}) == []
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({**SCALES, "3.weight:1": "6x2"}, "another model: this one has no parameter '3.weight'"),
        ({**SCALES, "2.weight:1": "7x2"}, r"7 channels along axis 1 of 2.weight, whose shape is \(3, 6\)"),
        ({**SCALES, "2.bias:1": "3x2"}, "along axis 1 of 2.bias"),
        ({"2.weight": "6x2"}, "is not PARAMETER:AXIS"),
        ({"2.weight:1": "6x0"}, "positive, finite"),
        ({"2.weight:1": "6xnan"}, "positive, finite"),
        ({"2.weight:1": "six"}, "must be factors such as"),
        ({"2.weight:1": "99999999999x2"}, "must be factors such as"),
        ({}, "names no parameter"),
        ("absent.safetensors", "absent.safetensors is missing or damaged"),
    ],
)
def test_scales_that_do_not_fit_are_an_error_and_change_nothing(scales, message):
    model, config = make(), {"features": [{"use": "smooth", "scales": scales}]}
    before = copy.deepcopy(model.state_dict())
    for use in (optap.attach, fold_scales):
        with pytest.raises(optap.OptapError, match=message):
            use(model, config)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "holds no scales"), ({"optap.smoothing": "2"}, "version '2'.*Upgrade")]
)
def test_a_file_of_another_kind_is_refused(tmp_path, metadata, message):
    save_tensors(path := tmp_path / "other.safetensors", {"2.weight:1": torch.ones(6)}, metadata)
    with pytest.raises(optap.ConfigError, match=message):
        optap.attach(make(), {"features": [{"use": "smooth", "scales": path}]})


def test_among_several_models_it_takes_the_one_that_it_fits():
    model, loss, seen = make(), nn.MSELoss(), []
    x = torch.randn(5, 4)
    expected = by_hand(model)[0](x)
    model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    with optap.Tap({"features": [SMOOTH]}) as tap:
        tap.add(model, "net")
        tap.add(loss, "loss")
        loss(model(x), torch.zeros(5, 3))
    assert torch.equal(seen[0], expected)
    with (
        pytest.warns(optap.OptapWarning, match="smooth never fired"),
        optap.Tap({"features": [SMOOTH]}) as tap,
    ):
        tap.add(loss, "loss")
        loss(x, x)


@pytest.mark.parametrize("selector", [{"select": "2"}, {"exclude": "0"}, {"exclude": "0/linear"}])
def test_a_part_of_the_scales_cannot_be_selected(selector):
    with pytest.raises(optap.ConfigError, match="no 'select' and no 'exclude'"):
        optap.attach(make(), {"features": [{**SMOOTH, **selector}]})
