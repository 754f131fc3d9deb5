"""A device without float64 and float8, as Apple's MPS is, gives the results of the CPU."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import optap
from nan_cases import run
from optap.provisional import supports_dtype
from optap_plugins.analysis import tune

FORMATS = ["fp8_e4m3", "fp8_e5m2", "fp8_e4m3(scaling=delayed)", "mxfp8", "mxfp4", "mxint8", "nvfp4", "int4"]


@pytest.fixture
def like_mps(sim):
    float8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)
    sim.settings.missing_dtypes = (torch.float64, torch.complex128, *float8)
    return sim.DEVICE


def values_on(device, model, x, *entries, out=None):
    model = copy.deepcopy(model).to(device)
    with optap.attach(model, {"features": list(entries)}, out=out) as tap:
        model(x.to(device)).sum().backward()
    return [record["values"] for record in tap.records]


def test_the_dtypes_of_a_device_are_known(like_mps):
    dtypes = (torch.float64, torch.float8_e4m3fn, torch.bfloat16)
    assert [supports_dtype(like_mps, dtype) for dtype in dtypes] == [False, False, True]
    assert not supports_dtype(torch.device("mps"), torch.float8_e4m3fn)


@pytest.mark.parametrize("spoiled", [False, True])
@pytest.mark.parametrize(
    "entries",
    [
        [{"use": "stats", "stats": ["min", "std", "dynamic_range", "max_blockwise_dynamic_range"]}],
        [{"use": "quant_stats", "formats": FORMATS}],
        [{"use": "fake_quant", "format": "mxfp8"}, {"use": "quant_stats"}],
    ],
    ids=["stats", "tried", "in use"],
)
def test_the_records_are_those_of_the_cpu(like_mps, entries, spoiled):
    model, x = nn.Linear(64, 8), torch.randn(4, 64)
    x[0, 0] = 448 * (1 + 2**-23)  # beyond e4m3 by less than the rounding of an inexact scale
    x[1, 0] = torch.inf if spoiled else 0
    found, expected = (values_on(device, model, x, *entries) for device in (like_mps, "cpu"))
    assert [values.pop("format", None) for values in found] == [it.pop("format", None) for it in expected]
    assert expected and found == [pytest.approx(values, rel=1e-5, nan_ok=True) for values in expected]


def test_quant_stats_still_waits_only_once(sim, like_mps):
    model, x = nn.Linear(64, 8).to(like_mps), torch.randn(4, 64).to(like_mps)
    with sim.count() as counted:
        with optap.attach(model, {"features": [{"use": "quant_stats", "formats": FORMATS}]}):
            model(x)
    assert counted.syncs == 1


def test_a_dump_has_the_codes_and_scales_in_float32(like_mps, tmp_path):
    model, x = nn.Linear(64, 8), torch.randn(4, 64)
    entries = {"use": "fake_quant", "format": "mxfp8"}, {"use": "dump", "tensors": "weight", "encoded": True}
    found, expected = (
        load_file(tmp_path / name / values_on(device, model, x, *entries, out=tmp_path / name)[0]["file"])
        for name, device in (("device", like_mps), ("host", "cpu"))
    )
    assert expected["codes"].dtype is torch.float8_e4m3fn
    torch.testing.assert_close(found, {name: it.float() for name, it in expected.items()}, rtol=0, atol=0)


def test_an_overflow_is_computed_in_float64_on_the_host(like_mps):
    (record,) = run(lambda x: x * x, torch.tensor([2.0**100]).to(like_mps))
    assert record["values"]["wide_amax"] == 2.0**200


def test_tune_gives_the_plan_of_the_cpu(like_mps):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)), torch.randn(8, 32)
    x[:, 0] *= 100
    found, expected = (
        tune(copy.deepcopy(model).to(device), [x.to(device)], format="int4", max_error=0.05, progress=False)
        for device in (like_mps, "cpu")
    )
    assert found.keep == expected.keep and expected.keep
