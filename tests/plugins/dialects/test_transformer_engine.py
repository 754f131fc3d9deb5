import re

import pytest
import torch
import yaml
from torch import nn

import optap
from optap.features import load_config

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")

EVERYTHING = {"layer_types": ["all"]}
MEAN = {"tensors": ["activation"], "stats": ["mean"]}


def section(layers=EVERYTHING, **features):
    enabled = {name: {"enabled": True, **options} for name, options in features.items()}
    return {"enabled": True, "layers": layers, "transformer_engine": enabled}


def translate(**features):
    config = load_config({"any name": section(**features)})
    for entry in config.entries:
        entry.create()
    assert load_config(config.to_dict()) == config
    return [{k: v for k, v in entry.items() if k != "layers_only"} for entry in config.to_dict()["features"]]


NAMES = [
    "dec.1.fc1",
    "dec.1.fc2",
    "dec.2.fc1",
    "dec.12.fc2",
    "dec.3.qkv",
    "dec.3.qkv.lora",
    "fc1",
    "dec.2.expert.1",
]


@pytest.mark.parametrize(
    ("layers", "chosen"),
    [
        ({"exact_layer_names": ["dec.3.qkv", "fc1"]}, ["dec.3.qkv", "fc1"]),
        ({"layer_name_regex_pattern": r"\d\.(fc2|qkv$)"}, ["dec.1.fc2", "dec.12.fc2", "dec.3.qkv"]),
        ({"layer_types": ["fc2", "lora"]}, ["dec.1.fc2", "dec.12.fc2", "dec.3.qkv.lora"]),
        ({"layer_types": "c.3"}, ["dec.3.qkv", "dec.3.qkv.lora"]),
        ({"layer_numbers": [1]}, ["dec.1.fc1", "dec.1.fc2"]),
        ({"layer_numbers": 2}, ["dec.2.fc1", "dec.2.expert.1"]),
        ({"layer_numbers": ["2-3", 12], "layer_types": ["fc"]}, ["dec.2.fc1", "dec.12.fc2"]),
        ({"layer_numbers": "all", "layer_types": ["fc1"]}, ["dec.1.fc1", "dec.2.fc1", "fc1"]),
        ({"layer_numbers": ["all"], "layer_types": "all"}, NAMES),
    ],
)
def test_layers_select_the_modules_that_transformer_engine_would(layers, chosen):
    [entry] = load_config({"s": section(layers, LogTensorStats=MEAN)}).entries
    assert [name for name in NAMES if entry.selector.matches(f"{name}/linear/0")] == chosen


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({"freq": 4, "start_step": 1, "end_step": 8}, [4, 8]),
        ({"freq": 5, "end_step": -1, "start_step": None}, [0, 5, 10]),
        ({"freq": 2, "start_step": None, "start_end_list": [[0, 2], [7, 8]]}, [0, 2, 8]),
    ],
)
def test_schedules_are_due_on_the_same_steps(keys, due):
    [entry] = load_config({"s": section(LogTensorStats=MEAN | keys)}).entries
    assert list(filter(entry.schedule.due, range(12))) == due


def test_inner_keys_win_and_statistics_with_options_get_their_own_entry():
    blockwise = {"max_blockwise_dynamic_range": {"block_size": 4, "dims": 2}}
    items = [
        {"tensor": "weight"},
        {"tensor": "dgrad"},
        {"tensor": "gradient", "freq": 3, "stats": [blockwise]},
    ]
    assert translate(LogTensorStats={"stats": ["cur_amax"], "freq": 2, "tensors_struct": items}) == [
        {"use": "stats", "tensors": ["weight", "dgrad"], "stats": ["amax"], "every": 2},
        {
            "use": "stats",
            "tensors": ["gradient"],
            "stats": [*blockwise],
            "block_size": 4,
            "dims": 2,
            "every": 3,
        },
    ]


def test_each_gemm_takes_only_the_tensors_that_it_has():
    keys = {"gemms": ["fprop", "dgrad"], "tensors": ["activation", "gradient"], "quant_format": "MXFP8E5M2"}
    common = {"use": "fake_quant", "format": {"name": "mxfp8_e5m2", "scaling": "rceil"}}
    assert translate(FakeQuant=keys) == [
        {**common, "tensors": ["activation"], "gemms": ["fprop"]},
        {**common, "tensors": ["gradient"], "gemms": ["dgrad"]},
    ]


def test_per_tensor_scaling_is_e4m3_but_e5m2_for_gradients():
    items = [{"tensor": "activation", "margin": 1}, {"tensor": "gradient"}]
    found = translate(PerTensorScaling={"gemms_struct": [{"gemm": "wgrad", "tensors_struct": items}]})
    assert [entry["format"] for entry in found] == [{"name": "fp8_e4m3", "margin": 1}, "fp8_e5m2"]


def test_format_statistics_split_by_recipe_and_direction():
    stats = ["underflows%", "mse", "fp8_delayed_scaling_overflows%", "fp8_block_scaling_mse_columnwise"]
    found = translate(
        LogFp8TensorStats={"tensors": "weight", "stats": stats},
        LogNvfp4TensorStats={"tensors": "weight", "stats": "mse"},
    )
    assert [(e["stats"], e.get("formats", e.get("default_format")), e.get("gemms")) for e in found] == [
        (["underflows%", "mse"], "fp8_e4m3", None),
        (["overflows%"], [{"name": "fp8_e4m3", "scaling": "delayed"}], None),
        (["mse"], [{"name": "fp8_e4m3", "block_size": [128, 128]}], ["dgrad"]),
        (["mse"], [{"name": "nvfp4", "block_size": [16, 16]}], None),
    ]


@pytest.mark.parametrize(
    ("name", "keys", "entry"),
    [
        (
            "DisableFP8GEMM",
            {"gemms": ["dgrad", "wgrad"]},
            {"use": "keep_precision", "gemms": ["dgrad", "wgrad"]},
        ),
        ("DisableFp8Gemm", {"gemms": "fprop"}, {"use": "keep_precision", "gemms": ["fprop"]}),
        ("DisableQuantizationGEMM", {"gemms": "fprop"}, {"use": "keep_precision", "gemms": ["fprop"]}),
        ("DisableFP8Layer", {}, {"use": "keep_precision"}),
        ("DisableQuantizationLayer", {}, {"use": "keep_precision"}),
        (
            "DumpTensors",
            {"tensors": "wgrad", "quantized_tensor": True},
            {"use": "dump", "tensors": ["wgrad"], "high_precision": False, "encoded": True},
        ),
        (
            "TestDummyFeature",
            {"tensors": "output", "inspect_only_once": True},
            {"use": "probe", "tensors": ["output"], "inspect_only_once": True},
        ),
    ],
)
def test_the_other_features_have_their_equivalents(name, keys, entry):
    assert translate(**{name: keys}) == [entry]


def test_nothing_is_required_of_what_is_disabled():
    on = {"enabled": True, "layers": EVERYTHING, "LogTensorStats": {"enabled": True, **MEAN}}
    on["transformer_engine"] = {"FakeQuant": {"enabled": False}, "Custom": {"enabled": False, "x": 1}}
    assert [entry.use for entry in load_config({"off": {"enabled": False}, "on": on}).entries] == ["stats"]
    with pytest.warns(optap.OptapWarning, match="nothing is enabled"):
        load_config({"off": {"enabled": False}})


def test_a_sections_own_quantization_beats_its_disabling():
    with pytest.warns(optap.OptapWarning, match="both quantizes fprop and disables"):
        found = translate(
            DisableFP8Layer={}, FakeQuant={"gemms": "fprop", "tensors": "weight", "quant_format": "FP8E4M3"}
        )
    assert found[0] == {"use": "keep_precision", "gemms": ["dgrad", "wgrad"]}


FILE = """\
watch:
  enabled: True
  layers:
    layer_types: [fc1]
  transformer_engine:
    LogTensorStats:
      enabled: True
      stats: [mean]
      tensors: [activation, weight]
"""


def load(tmp_path, old, new):
    (tmp_path / "te.yaml").write_text(FILE.replace(old, new, 1))
    return load_config(tmp_path / "te.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[mean]", "[mean]\n      frq: 2", "9: 'frq' is no key of LogTensorStats .* Did you mean 'freq'"),
        ("[mean]", "[mean, median]", "8: 'median' is no statistic"),
        ("weight]", "gradients]", "9: 'gradients' is no tensor .* Did you mean 'gradient'"),
        ("[fc1]", "[fc1]\n    layer_number: 1", "5: 'layer_number' is no key of 'layers'"),
        (
            "[fc1]",
            "[fc1]\n    exact_layer_names: a",
            "4: 'layer_types' is ignored beside 'exact_layer_names'",
        ),
        ("[fc1]", "[fc1]\n    layer_numbers:", "5: 'layer_numbers' has no value"),
        ("engine:", "engine:\n    MyFeature: {enabled: True}", "6: 'MyFeature' is no feature"),
        ("  layers:", "  comment: hello\n  layers:", "3: 'comment' is no feature"),
    ],
)
def test_what_has_no_meaning_here_is_named_once_with_its_line(tmp_path, old, new, message):
    with pytest.warns(optap.OptapWarning, match=f"te.yaml:{message}") as caught:
        config = load(tmp_path, old, new)
    assert (len(caught), [entry.use for entry in config.entries]) == (1, ["stats"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  enabled: True\n", "", "1: 'watch' needs 'enabled"),
        ("True", "'False'", "2: 'enabled' takes True or False"),
        ("  layers:\n    layer_types: [fc1]\n", "", "1: 'watch' needs 'layers'"),
        ("layer_types: [fc1]", "layer_numbers: [3-1]", "4: 'layer_numbers' takes"),
        ("layer_types: [fc1]", "layer_name_regex_pattern: (", "4: .* no regular expression"),
        ("[mean]", "[mean]\n      freq: 0", "9: 'freq' takes a whole number from 1"),
        ("      stats: [mean]\n", "", "6: this feature needs 'stats'"),
        (
            "engine:",
            "engine:\n    FakeQuant: {enabled: True, gemms: fprop, tensors: weight, quant_format: FP8E4M4}",
            "6: there is no quant_format 'FP8E4M4'. Did you mean 'FP8E4M3'",
        ),
    ],
)
def test_a_mistake_is_an_error_at_its_line(tmp_path, old, new, message):
    with pytest.raises(optap.ConfigError, match=f"te.yaml:{message}"):
        load(tmp_path, old, new)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.fc1(self.norm(x))
        return self.fc2(x @ x.T @ x)


def test_only_gemms_with_a_weight_are_layers():
    model, x = Block(), torch.randn(4, 8)
    with optap.attach(model, yaml.safe_load(FILE.replace("fc1", "all"))) as tap:
        model(x)
    found = {(record["address"], record["tensor"]): record["values"]["mean"] for record in tap.records}
    assert set(found) == {(f"fc{n}/linear/0", tensor) for n in (1, 2) for tensor in ("activation", "weight")}
    assert found["fc2/linear/0", "weight"] == pytest.approx(model.fc2.weight.double().mean().item())


def test_dumps_keep_to_layers_too(tmp_path):
    model, dump = Block(), {"tensors": "weight", "high_precision_tensor": True}
    with optap.attach(model, {"s": section(DumpTensors=dump)}, out=tmp_path) as tap:
        model(torch.randn(4, 8))
    assert [record["address"] for record in tap.records] == ["fc1/linear/0", "fc2/linear/0"]


def e5m2(tensor):
    scale = tensor.abs().max() / 57344
    return (tensor / scale).to(torch.float8_e5m2).float() * scale


@pytest.mark.parametrize("keeps", [{"DisableFP8Layer": {}}, {"DisableFP8GEMM": {"gemms": "wgrad"}}])
def test_a_config_quantizes_the_backward_gemm_that_it_names_except_where_disabled(keeps):
    quantize = {"gemms": "wgrad", "tensors": ["activation", "gradient"], "quant_format": "FP8E5M2"}
    config = {"a": section(FakeQuant=quantize), "b": section({"layer_types": "fc2"}, **keeps)}
    model, x, gradient = Block(), torch.randn(4, 8), torch.randn(4, 8)
    with optap.attach(model, config):
        for layer in (model.fc1, model.fc2):
            layer(x).backward(gradient)
    torch.testing.assert_close(model.fc1.weight.grad, e5m2(gradient).T @ e5m2(x))
    torch.testing.assert_close(model.fc2.weight.grad, gradient.T @ x)


def test_a_mistyped_optap_config_is_not_taken_for_one():
    with pytest.raises(optap.ConfigError, match=re.escape("Did you mean 'sinks'?")):
        load_config({"features": ["stats"], "sink": {"use": "csv", "enabled": True}})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stats": []}, "an empty 'stats' logs nothing"),
        ({"end_step": 9, "start_end_list": [[0, 2]]}, "'end_step' is ignored beside 'start_end_list'"),
        (
            {"stats": [{"max_blockwise_dynamic_range": {"tensors": "dgrad"}}]},
            "'tensors' is no option of max_",
        ),
    ],
)
def test_a_key_that_is_passed_over_is_named_and_changes_nothing(keys, message):
    with pytest.warns(optap.OptapWarning, match=message):
        entries = translate(LogTensorStats=MEAN | keys, TestDummyFeature={"tensors": "weight"})
    assert all("stop" not in entry and "dgrad" not in entry["tensors"] for entry in entries)


def test_a_section_without_features_is_named():
    with pytest.warns(optap.OptapWarning, match="'empty' is enabled, and has no feature"):
        load_config({"empty": section(), "full": section(LogTensorStats=MEAN)})


def test_an_inner_null_lifts_an_outer_limit():
    items = [{"tensor": "weight", "end_step": None}, {"tensor": "output"}]
    entries = translate(LogTensorStats={"stats": ["mean"], "end_step": 3, "tensors_struct": items})
    assert [(entry["tensors"], entry.get("stop")) for entry in entries] == [
        (["weight"], None),
        (["output"], 3),
    ]


def test_a_file_that_only_disables_says_why_it_changed_nothing():
    model = nn.Linear(2, 2)
    with pytest.warns(optap.OptapWarning, match="keep_precision never fired: it only bears on other entries"):
        with optap.attach(model, {"s": section(DisableFP8Layer={})}):
            model(torch.ones(2))


@pytest.mark.parametrize("name", ["features", "sinks", "rules", "plugins", "block", "version", "per_rank"])
def test_a_section_may_have_the_name_of_one_of_optaps_keys(name):
    config = load_config({name: section(LogTensorStats=MEAN)})
    assert config == load_config({"other": section(LogTensorStats=MEAN)})
    assert [entry.use for entry in config.entries] == ["stats"]


def test_a_single_entry_under_features_stays_an_optap_config():
    assert load_config({"features": {"use": "stats"}}).dialect is None
    with pytest.raises(optap.ConfigError, match="needs 'use:'"):
        load_config({"features": {"stats": ["mean"]}})
