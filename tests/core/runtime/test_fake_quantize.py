import attrs
import pytest
import torch
from torch.autograd import forward_ad

import optap
from format_oracle import reference


@attrs.define
class Step:
    size: float = 1.0

    def round_trip(self, tensor):
        return (tensor.float() / self.size).round().mul(self.size).view(tensor.shape)


def test_the_gradient_passes_straight_through_also_past_an_in_place_op():
    tensor, weights = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    for format in ("mxfp4", "bf16", Step()):
        result = optap.fake_quantize(tensor, format).mul_(weights)
        assert torch.equal(torch.autograd.grad(result.sum(), tensor)[0], weights)


def test_forward_mode_and_second_derivatives_pass_straight_through():
    tensor, tangent = torch.randn(8), torch.randn(8)
    with forward_ad.dual_level():
        result = optap.fake_quantize(forward_ad.make_dual(tensor, tangent), "int4")
        assert torch.equal(forward_ad.unpack_dual(result).tangent, tangent)
    hessian = torch.func.hessian(lambda x: optap.fake_quantize(x, "int4").square().sum())(tensor)
    assert torch.equal(hessian, 2 * torch.eye(8))


def test_under_vmap_each_sample_has_its_own_scale():
    batch = torch.randn(8, 3) * torch.tensor([1.0, 10.0, 100.0])
    result = torch.vmap(lambda sample: optap.fake_quantize(sample, "int4"), in_dims=1)(batch)
    assert torch.equal(result, reference(batch.T, "int4", scaling="row"))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_torchs_modes_change_nothing(context):
    tensor = torch.randn(2, 32)
    expected = reference(tensor, "nvfp4")
    with context():
        result = optap.fake_quantize(tensor, "nvfp4")
    assert torch.equal(result, expected)


def test_a_torch_function_mode_sees_one_operator():
    seen, tensor = [], torch.randn(32)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    with Watch():
        optap.fake_quantize(tensor, "mxfp4", scaling="rceil")
    assert seen == ["fake_quantize"]


def test_the_result_never_shares_the_inputs_memory():
    tensor = torch.ones(3, dtype=torch.bfloat16)
    same = type("Same", (), {"round_trip": lambda self, tensor: tensor})()
    for format in ("bf16", same):
        optap.fake_quantize(tensor, format).zero_()
    assert tensor.tolist() == [1, 1, 1]


def test_a_third_partys_format_works_by_name_with_options(register):
    register("dtypes", step=Step)
    result = optap.fake_quantize(torch.tensor([0.3, 0.8], dtype=torch.float16), "STEP", size=0.5)
    assert (result.tolist(), result.dtype) == ([0.5, 1.0], torch.float16)


def test_a_name_follows_the_plugins_as_they_change(register, monkeypatch):
    tensor = torch.tensor([5.0])
    plugin = register("dtypes", step=lambda: Step(2))
    assert optap.fake_quantize(tensor, "step").item() == 4
    optap.plugins.block(plugin)
    try:
        with pytest.raises(optap.PluginError, match="blocked"):
            optap.fake_quantize(tensor, "step")
        register("dtypes", step=lambda: Step(3))
        assert optap.fake_quantize(tensor, "step").item() == 6
    finally:
        optap.plugins.unblock(plugin)
    optap.fake_quantize(tensor, "mxfp4")
    monkeypatch.setenv("OPTAP_BLOCK", "mxfp4")
    with pytest.raises(optap.PluginError, match="blocked"):
        optap.fake_quantize(tensor, "mxfp4")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1.0], "int8"), {}, "not list"),
        ((torch.ones(2, dtype=torch.int32), "int8"), {}, "torch.int32"),
        ((torch.ones(2).to_sparse(), "int8"), {}, "sparse"),
        ((torch.ones(2), "mxfp44"), {}, "Did you mean 'mxfp4'"),
        ((torch.ones(2), "dense"), {}, "no number format"),
        ((torch.ones(2), Step), {}, "no number format"),
        ((torch.ones(2), Step()), {"size": 2}, "go with a format's name"),
        ((torch.ones(2), type("Sum", (), {"round_trip": lambda _, x: x.sum()})()), {}, r"Sum.* shape \(2,\)"),
    ],
)
def test_bad_input_is_an_error_that_says_why(arguments, options, message):
    with pytest.raises(optap.OptapError, match=message):
        optap.fake_quantize(*arguments, **options)
