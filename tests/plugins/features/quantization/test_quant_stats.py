import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import optap
from format_oracle import mx_exponent, reference

pytestmark = pytest.mark.usefixtures("on_device")


def run(model, batches, *entries, backward=False):
    with optap.attach(model, {"version": 1, "features": list(entries)}) as tap:
        for x in batches:
            output = model(x)
            if backward:
                output.square().sum().backward()
    return tap.records


def values_of(tensor, format, **keys):
    entry = {"use": "quant_stats", "default_format": format, "tensors": "activation", **keys}
    (record,) = run(nn.Linear(tensor.shape[-1], 2, dtype=tensor.dtype), [tensor], entry)
    return record["values"]


def errors(tensor, rounded):
    tensor, rounded = tensor.detach().double(), rounded.double()
    noise = (tensor - rounded).square()
    return {
        "underflows%": ((tensor != 0) & (rounded == 0)).double().mean().item() * 100,
        "mse": noise.mean().item(),
        "sqnr_db": 10 * math.log10(tensor.square().sum() / noise.sum()),
    }


@pytest.mark.parametrize("piece", [20, 10**6])
def test_mxfp4_statistics_over_micro_batches_equal_the_definitions(piece, monkeypatch):
    monkeypatch.setattr("optap_plugins.dtypes.formats.blocks._PIECE_PER_THREAD", piece)
    batches = [torch.randn(3, 40) * 50, torch.randn(5, 40) / 50]
    batches[0][1, :32] = 0
    entry = {"use": "quant_stats", "formats": "mxfp4", "tensors": "activation"}
    (record,) = run(nn.Linear(40, 2), batches, entry)
    whole = torch.cat(batches)
    blocks = [block.cpu().numpy() for row in whole for block in row.split(32) if block.any()]
    scales = [2.0 ** mx_exponent("mxfp4", abs(block).max()) for block in blocks]
    clipped = sum(np.sum(abs(block) > 6 * scale) for block, scale in zip(blocks, scales, strict=True))
    expected = errors(whole, reference(whole, "mxfp4"))
    expected |= {
        "overflows%": 100 * clipped / 320,
        "scale_inv_min": min(scales),
        "scale_inv_max": max(scales),
    }
    assert clipped
    assert record["values"] == pytest.approx({f"mxfp4.{name}": value for name, value in expected.items()})


def test_formats_are_tried_side_by_side_and_change_nothing():
    model, x = nn.Sequential(nn.Linear(32, 8), nn.LayerNorm(8)), torch.randn(4, 32)
    formats, expected = ["nvfp4", {"name": "int8", "scaling": "row"}], model(x)
    entry = {"use": "quant_stats", "formats": formats, "stats": "mse"}
    with optap.attach(model, {"version": 1, "features": [entry]}) as tap:
        assert torch.equal(model(x), expected)
        model(x)
    assert [(r["address"], r["tensor"]) for r in tap.records] == [
        ("0/linear/0", t) for t in ("activation", "weight")
    ]
    for record, tensor in zip(tap.records, (x, model[0].weight), strict=True):
        assert record["values"] == pytest.approx({
            "nvfp4.mse": errors(tensor, reference(tensor, "nvfp4"))["mse"],
            "int8(scaling=row).mse": errors(tensor, reference(tensor, "int8", "row"))["mse"],
        })  # fmt: skip


@pytest.mark.parametrize("order", [1, -1])
def test_the_format_in_use_is_measured_where_it_is_not_exempt(order):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    entries = [
        {"use": "keep_precision", "select": "1"},
        {"use": "quant_stats", "stats": ["mse", "sqnr_db", "underflows%"]},
        {"use": "fake_quant", "format": "int4", "tensors": ["weight", "output", "wgrad"]},
    ]
    records = run(model, [x], *entries[::order], backward=True)
    weight = model[0].weight
    output = nn.functional.linear(x, reference(weight, "int4"), model[0].bias)
    wgrad = (2 * model[1](reference(output, "int4")) @ model[1].weight).T @ x
    assert {record["address"] for record in records} == {"0/linear/0"}
    found = {record["tensor"]: record["values"] for record in records}
    # A result is measured as it was before the rounding, though inspectors run after it.
    for name, tensor in {"weight": weight, "output": output, "wgrad": wgrad}.items():
        assert found[name].pop("format") == "int4"
        assert found.pop(name) == pytest.approx(errors(tensor, reference(tensor, "int4")), 1e-4)
    assert not found


def test_the_default_format_stands_in_where_none_is_in_use():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    stats = {"use": "quant_stats", "default_format": "fp8_e4m3", "tensors": "weight"}
    records = run(model, [torch.randn(4, 8)], stats, {"use": "fake_quant", "format": "int4", "select": "0"})
    assert [record["values"]["format"] for record in records] == ["int4", "fp8_e4m3"]


def test_blocks_run_along_the_axis_that_each_gemm_sums_over():
    model, x = nn.Linear(40, 40), torch.randn(40, 40) * torch.logspace(-2, 2, 40)
    entry = {"use": "quant_stats", "formats": "mxfp4", "tensors": "activation", "gemms": ["fprop", "wgrad"]}
    found = {r["gemm"]: r["values"]["mxfp4.underflows%"] for r in run(model, [x], entry, backward=True)}
    expected = {
        gemm: errors(t, reference(t, "mxfp4"))["underflows%"] for gemm, t in [("fprop", x), ("wgrad", x.T)]
    }
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    "format",
    [
        {"name": "fp8_e4m3", "scaling": "row"},
        {"name": "int8", "scaling": "row"},
        {"name": "int4", "scaling": "row", "affine": True},
        {"name": "mxfp4", "scaling": "rceil"},
    ],
    ids=str,
)
def test_a_scale_that_is_made_to_fit_clips_nothing(format):
    assert values_of(torch.randn(500, 8), format)["overflows%"] == 0


def test_a_cast_counts_what_became_inf_and_what_became_zero():
    found = values_of(torch.tensor([[1e5, 1e-9, -1e-9, -0.0, 1.0]]), "fp16")
    assert found == {
        "format": "fp16",
        "underflows%": 40,
        "overflows%": 20,
        "mse": math.inf,
        "sqnr_db": -math.inf,
    }


def test_zeros_have_no_error_and_no_scale_and_a_nan_shows():
    expected = {"format": "nvfp4", "underflows%": 0, "overflows%": 0, "mse": 0, "sqnr_db": math.inf}
    assert values_of(torch.zeros(2, 8), "nvfp4") == expected
    found = values_of(torch.tensor([[math.nan, 14.0]]), "int4")
    assert math.isnan(found["mse"])
    assert found["scale_inv_max"] == 2
    assert values_of(torch.tensor([[math.inf, 14.0]]), "mxfp4")["overflows%"] == 50


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e30, torch.float32), (1e-30, torch.float32), (1e4, torch.float16)]
)
def test_errors_do_not_overflow(size, dtype):
    x = (torch.randn(4, 8) * size).to(dtype)
    expected = errors(x, reference(x, "int4"))["mse"]
    assert values_of(x, "int4")["mse"] == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("applied", [False, True])
def test_delayed_scaling_shows_what_a_growing_tensor_loses(applied):
    model, format = nn.Linear(4, 2), {"name": "int4", "scaling": "delayed"}
    entries = [{"use": "quant_stats", "default_format": format, "tensors": "activation"}]
    entries += [{"use": "fake_quant", "format": format}] * applied
    with optap.attach(model, {"version": 1, "features": entries}) as tap:
        model(torch.tensor([7.0, 1, 1, 1]))
        tap.step()
        state = tap.state_dict()
    with optap.attach(model, {"version": 1, "features": entries}) as tap:
        tap.load_state_dict(state)
        model(torch.tensor([9.0, 1, 1, 1]))
    found = tap.records[-1]["values"]
    assert (found["overflows%"], found["mse"], found["scale_inv_max"]) == (25, 1, 1)


def test_a_stochastic_format_is_measured_on_the_draws_that_were_applied():
    model, x = nn.Linear(32, 32, bias=False), torch.randn(4, 32)
    nn.init.eye_(model.weight)
    entries = [
        {"use": "fake_quant", "format": {"name": "mxfp4", "rounding": "stochastic"}, "tensors": "activation"},
        {"use": "quant_stats"},
    ]
    with optap.attach(model, {"version": 1, "features": entries}) as tap:
        rounded = model(x).detach()
    assert tap.records[0]["values"]["mse"] == pytest.approx(errors(x, rounded)["mse"])


def test_a_format_without_an_encoding_gives_what_it_can_and_says_so(register):
    register("dtypes", whole=type("Whole", (), {"round_trip": lambda _, tensor: tensor.round()}))
    with pytest.warns(optap.OptapWarning, match="leaves out overflows%: whole defines no encode"):
        found = values_of(torch.tensor([[0.25, 1.5]]), "whole", stats=["mse", "overflows%"])
    assert found == {"format": "whole", "mse": pytest.approx((0.25**2 + 0.5**2) / 2)}


def test_a_third_partys_encoding_gives_every_statistic_and_is_dumped(register, tmp_path):
    class Halves:
        element_range = optap.runtime.ElementRange(2, 1, 1)

        def encode(self, tensor):
            return optap.runtime.Encoded((2 * tensor).round().clamp(-2, 2).to(torch.int8), torch.tensor(0.5))

        def round_trip(self, tensor):
            return self.encode(tensor).decode()

    register("dtypes", halves=Halves)
    model = nn.Linear(4, 2)
    uses = [
        {"use": "fake_quant", "format": "halves"},
        {"use": "quant_stats"},
        {"use": "dump", "encoded": True},
    ]
    config = {"version": 1, "features": [use | {"tensors": "activation"} for use in uses]}
    with optap.attach(model, config, out=tmp_path / "run") as tap:
        model(torch.tensor([0.0, 0.125, 0.5, 3.0]))
    found = {record["feature"]: record["values"] for record in tap.records}
    assert load_file(tmp_path / "run" / found["dump"]["file"])["codes"].tolist() == [0, 0, 1, 2]
    expected = {"underflows%": 25, "overflows%": 25, "scale_inv_min": 0.5, "scale_inv_max": 0.5}
    assert found["quant_stats"].items() >= expected.items()


def test_visits_in_different_formats_name_both():
    layer = nn.Linear(8, 8)
    stats = {"use": "quant_stats", "default_format": "bf16", "tensors": "activation"}
    entry = {"use": "fake_quant", "format": "int4", "select": "0/linear/0@1"}
    (record,) = run(nn.Sequential(layer, layer), [torch.randn(4, 8)], stats, entry)
    assert record["values"]["format"] == "bf16+int4"


def test_without_a_format_anywhere_it_is_not_silent():
    with pytest.warns(optap.OptapWarning, match="quant_stats"):
        assert not run(nn.Linear(4, 2), [torch.ones(4)], {"use": "quant_stats"})


def test_mxint8_clips_below_minus_two_and_above_its_largest():
    x = torch.zeros(1, 32)
    x[0, :2] = torch.tensor([-1.995, 1.995])
    assert values_of(x, "mxint8")["overflows%"] == 100 / 32


@pytest.mark.parametrize("format", ["nvfp4", {"name": "int4", "margin": 1}, {"name": "int4", "affine": True}])
def test_the_dumped_codes_of_a_result_decode_to_what_the_model_got(device, format, tmp_path):
    model = nn.Linear(32, 32)
    entries = [{"use": "fake_quant", "format": format}, {"use": "dump", "encoded": True}]
    config = {"version": 1, "features": [{**entry, "tensors": "output"} for entry in entries]}
    with optap.attach(model, config, out=tmp_path) as tap:
        output = model(torch.randn(8, 32))
    values = tap.records[0]["values"]
    saved = {name: it.to(device) for name, it in load_file(tmp_path / values["file"]).items()}
    assert torch.equal(saved.pop("tensor"), output)
    assert torch.equal(optap.runtime.Encoded(**saved, block=values.get("block")).decode(), output)
