import json

import pytest
import safetensors.torch
import torch
from torch import nn

import optap

pytestmark = pytest.mark.usefixtures("on_device")


def attach(model, out, *more, resume=False, **entry):
    return optap.attach(model, {"features": [{"use": "dump", **entry}, *more]}, out=out, resume=resume)


def dumps(folder):
    records = optap.read_records(folder)
    device = torch.empty(0).device  # the test's
    found = [(record, safetensors.torch.load_file(folder / record["values"]["file"])) for record in records]
    return [(record, {name: it.to(device) for name, it in file.items()}) for record, file in found]


def size_of(folder):
    return sum(file.stat().st_size for file in (folder / "dumps").rglob("*.*"))


def test_each_call_has_a_file_and_a_weight_has_one_a_step(tmp_path):
    model, xs = nn.Linear(3, 2, dtype=torch.bfloat16), torch.randn(2, 3, 4).bfloat16().mT
    with attach(model, tmp_path, tensors=["activation", "weight", "gradient"]):
        for x in xs:
            (model(x) * 3).sum().backward()
    gradient = torch.full((4, 2), 3).bfloat16()
    expected = [xs[0], model.weight, gradient, xs[1], gradient]
    found = dumps(tmp_path)
    assert [r["tensor"] for r, _ in found] == ["activation", "weight", "gradient", "activation", "gradient"]
    for (record, stored), tensor in zip(found, expected, strict=True):
        assert torch.equal(stored["tensor"], tensor) and stored["tensor"].dtype == torch.bfloat16
        assert (record["values"]["shape"], record["values"]["dtype"]) == (list(tensor.shape), "bfloat16")


def test_the_file_holds_the_input_from_before_an_in_place_operator(tmp_path):
    with attach(model := nn.ReLU(inplace=True), tmp_path, tensors="activation"):
        model(torch.tensor([-1.0, 1.0]))
    assert dumps(tmp_path)[0][1]["tensor"].tolist() == [-1, 1]


def test_any_module_name_gives_a_safe_file_of_its_own(tmp_path):
    names = ["/etc/x", "a\\b:c*?", "Same", "same", "ü" * 400, "x" * 400, "\n"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Tanh())
    with attach(model, tmp_path, tensors="output"):
        model(torch.ones(1))
    files = list((tmp_path / "dumps" / "step0").iterdir())
    assert len({file.name.casefold() for file in files}) == len(names)
    assert all(len(f.name) < 200 and f.name.replace("-", "").replace(".", "").isalnum() for f in files)
    for record, _ in dumps(tmp_path):
        with safetensors.safe_open(tmp_path / record["values"]["file"], "pt") as file:
            assert file.metadata()["address"] == record["address"]


def test_the_budget_holds_for_all_models_and_after_a_resume(tmp_path):
    config = {"features": [{"use": "dump", "tensors": "output", "max_mb": 0.13}]}
    x = torch.ones(10_000)  # 40 kB
    with pytest.warns(optap.OptapWarning, match="max_mb"), optap.Tap(config, out=tmp_path) as tap:
        tap.add(first := nn.Tanh(), "first")
        tap.add(second := nn.Tanh(), "second")
        for _ in range(4):
            second(first(x))
            tap.step()
    with pytest.warns(optap.OptapWarning) as caught, optap.attach(first, config, out=tmp_path, resume=True):
        first(x)
    assert "max_mb" in str(caught[0].message)
    assert len(dumps(tmp_path)) == 3 and 120_000 < size_of(tmp_path) <= 130_000


def test_a_folder_that_cannot_be_written_does_not_stop_the_model(tmp_path):
    with pytest.warns(optap.OptapWarning) as caught, attach(model := nn.ReLU(), tmp_path):
        (tmp_path / "dumps").write_text("a file is in the way")
        assert model(torch.tensor(2.0)) == 2
    assert "cannot be written" in str(caught[0].message)
    assert dumps(tmp_path) == []


@pytest.mark.parametrize("high_precision", [True, False])
def test_the_encoded_form_is_that_of_the_format_in_use(tmp_path, high_precision):
    x = torch.tensor([[-254.0, 2.9, 100.0]])
    int8 = {"use": "fake_quant", "format": "int8"}
    options = {"tensors": "activation", "encoded": True, "high_precision": high_precision}
    with attach(model := nn.Linear(3, 2), tmp_path, int8, **options):
        model(x)
    ((record, stored),) = dumps(tmp_path)
    assert record["values"]["format"] == "int8"
    assert stored["codes"].tolist() == [[-127, 1, 50]] and stored["scales"].item() == 2
    assert torch.equal(stored["tensor"], x) if high_precision else "tensor" not in stored


@pytest.mark.cpu_only("it decodes a file")
def test_a_block_format_can_be_decoded_from_the_file_alone(tmp_path):
    mxfp4 = {"use": "fake_quant", "format": "mxfp4"}
    with attach(model := nn.Linear(64, 2), tmp_path, mxfp4, tensors="weight", encoded=True):
        model(torch.ones(64))
    ((record, stored),) = dumps(tmp_path)
    with safetensors.safe_open(tmp_path / record["values"]["file"], "pt") as file:
        block = json.loads(file.metadata()["block"])
    scales = stored["scales"].float().repeat_interleave(block[-1], -1)
    decoded = stored["codebook"][stored["codes"].long()] * scales
    assert torch.equal(decoded, optap.fake_quantize(model.weight, "mxfp4"))


def test_an_encoded_form_with_no_format_is_not_silent(tmp_path):
    with pytest.warns(optap.OptapWarning, match="no encoded form"):
        with attach(model := nn.Linear(2, 2), tmp_path, encoded=True):
            model(torch.ones(2))


def test_a_dump_that_can_save_nothing_is_refused_before_the_model_runs(tmp_path):
    with pytest.raises(optap.ConfigError, match="run folder"):
        attach(nn.Tanh(), None)
    with pytest.raises(optap.ConfigError, match="nothing to save"):
        attach(nn.Tanh(), tmp_path, high_precision=False)
