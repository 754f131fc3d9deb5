"""A translated config gives the values of Transformer Engine's own formulas."""

import pytest
import torch
from torch import nn

import optap
from format_oracle import hadamard_matrix, reference

TENSORS = ["activation", "weight", "gradient"]


def logged(feature, stats):
    """For each tensor: its values as a matrix, and the one number that the feature logs for it."""
    torch.manual_seed(0)
    layer = nn.Linear(64, 64)
    # Rows differ in size, as tokens do, so the two orientations are far apart.
    x, weight, gradient = (torch.randn(3, 64, 64).mul(2).exp() * torch.logspace(0, -6, 64)[:, None]).unbind()
    layer.weight.data.copy_(weight)
    options = {"enabled": True, "tensors": TENSORS, "stats": stats}
    config = {"s": {"enabled": True, "layers": {"layer_types": "all"}, feature: options}}
    with optap.attach(layer, config) as tap:
        layer(x.view(2, 32, 64)).backward(gradient.view(2, 32, 64))
    found = {r["tensor"]: [v for k, v in r["values"].items() if k != "format"] for r in tap.records}
    return {name: (t, *found[name]) for name, t in zip(TENSORS, (x, weight, gradient), strict=True)}


def widest_run(matrix, size):
    runs = matrix.double().abs().reshape(-1, size)
    return (runs.amax(1) / runs.amin(1)).log2().max().item()


@pytest.mark.parametrize(
    ("stat", "size"),
    [("max_blockwise_dynamic_range", 32), ({"max_blockwise_dynamic_range": {"block_size": 64}}, 64)],
)
def test_the_blockwise_range_takes_both_orientations_except_for_gradients(stat, size):
    for name, (tensor, value) in logged("LogTensorStats", [stat]).items():
        rows, columns = widest_run(tensor, size), widest_run(tensor.T, size)
        assert columns > rows + 1
        assert value == pytest.approx(rows if name == "gradient" else columns)


@pytest.mark.parametrize("recipe", ["", "fp8_current_scaling_", "fp8_delayed_scaling_"])
def test_the_per_tensor_recipes_hold_gradients_in_e5m2(recipe):
    for name, (tensor, value) in logged("LogFp8TensorStats", [f"{recipe}underflows%"]).items():
        dtype = torch.float8_e5m2 if name == "gradient" else torch.float8_e4m3fn
        codes = (tensor / (tensor.abs().max() / torch.finfo(dtype).max)).to(dtype)
        assert value == pytest.approx(100 * (codes.float() == 0).double().mean().item())


def mse(tensor, name, **options):
    return (reference(tensor, name, **options) - tensor).double().square().mean().item()


def test_mxfp8_holds_gradients_in_e4m3():
    tensor, value = logged("LogFp8TensorStats", ["mxfp8_mse"])["gradient"]
    assert value == pytest.approx(mse(tensor, "mxfp8_e4m3", scaling="rceil"))


def test_nvfp4_has_tiles_for_weights_and_no_transform_along_rows():
    for name, (tensor, value) in logged("LogNvfp4TensorStats", ["mse"]).items():
        assert value == pytest.approx(mse(tensor, "nvfp4", block_size=(16, 16) if name == "weight" else 16))


def test_nvfp4_transforms_the_inputs_of_wgrad():
    for name, (tensor, value) in logged("LogNvfp4TensorStats", ["mse_columnwise"]).items():
        if name == "weight":
            expected = mse(tensor.T, "nvfp4", block_size=(16, 16))
        else:
            expected = mse((tensor.T.reshape(-1, 16).double() @ hadamard_matrix(16)).float(), "nvfp4")
        assert value == pytest.approx(expected, rel=1e-4)
