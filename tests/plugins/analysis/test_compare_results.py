"""Options, stored runs, memory and display."""

import gc
import json
import re
import tempfile

import pytest
import safetensors.torch
import torch
from torch import nn

import optap
from compare_models import Apply, blamed, cast, transformer
from optap.features import RunFolder
from optap_plugins.analysis import compare, save_run

INT8 = {"features": [{"use": "fake_quant", "format": "int8", "select": ["0.down", "1.up"]}]}


def spoiled(dtype=torch.bfloat16):
    model, x = transformer()
    candidate = cast(model, dtype)
    candidate[1].norm.eps = 0.5
    return model, candidate, x


def test_a_config_is_a_candidate(tmp_path):
    model, x = transformer()
    (tmp_path / "int8.yaml").write_text(json.dumps(INT8))
    for config in (INT8, tmp_path / "int8.yaml"):
        result = compare(model, config, x)
        assert blamed(result) == [("0.down/linear/0", "config"), ("1.up/linear/0", "config")]
    with torch.no_grad():
        expected = model(x)
        with optap.attach(model, INT8):
            assert result.outputs["output"].max_abs == pytest.approx(float((model(x) - expected).abs().max()))
    assert compare(model, cast(model, torch.float16), x, config=INT8).culprit == "0.down/linear/0"


def test_selectors_and_tolerance_pass_over_known_differences():
    model, x = transformer()
    assert compare(model, INT8, x, exclude="0.down/linear/0").culprit == "1.up/linear/0"
    selected = compare(model, INT8, x, select="*.norm")
    assert ([row.address for row in selected.rows], selected.ok) == (
        ["0.norm/layer_norm/0", "1.norm/layer_norm/0"],
        True,
    )
    low, high = sorted(compare(model, INT8, x).suspects, key=lambda row: row.own.rel_l2)
    between = (low.own.rel_l2 + high.own.rel_l2) / 2
    assert blamed(compare(model, INT8, x, tolerance=between)) == [(high.address, "config")]


def test_a_run_folder_holds_the_rows_and_the_verdict(tmp_path):
    model, candidate, x = spoiled()
    result = compare(model, candidate, x, out=tmp_path)
    *rows, verdict = optap.read_records(tmp_path, feature="compare")
    assert [(it["address"], it["values"]["own"]["rel_l2"]) for it in rows] == [
        (row.address, row.own.rel_l2) for row in result.rows
    ]
    assert (verdict["values"]["kind"], verdict["values"]["culprit"]) == ("verdict", "1.norm/layer_norm/0")
    assert RunFolder(tmp_path).manifest["details"]["command"] == "compare"
    with pytest.raises(optap.OptapError, match="holds a run already"):
        compare(model, candidate, x, out=tmp_path)


@pytest.mark.parametrize("memory_mb", [0.01, 100])
def test_a_saved_run_gives_the_rows_of_a_live_one(tmp_path, memory_mb):
    model, candidate, x = spoiled()
    candidate[0].attn.fused = False
    folder = save_run(candidate, x.bfloat16(), tmp_path / "run", gradients=True, memory_mb=memory_mb)
    live, stored = (compare(model, it, x, gradients=True) for it in (candidate, str(folder)))
    assert stored.culprit == "1.norm/layer_norm/0"
    assert (stored.rows, stored.only_candidate) == (live.rows, live.only_candidate)
    assert {path.suffix for path in folder.rglob("*") if path.is_file()} <= {
        ".json",
        ".jsonl",
        ".safetensors",
    }


def test_a_saved_run_is_as_the_docs_describe(tmp_path):
    x = torch.randn(3)
    save_run(Apply(lambda x: x.clamp(max=float("inf")).sin()), x, tmp_path)
    tape = json.loads((tmp_path / "tape.json").read_text(), parse_constant=pytest.fail)
    tensors = safetensors.torch.load_file(tmp_path / "tensors" / tape["files"][0])
    assert [step["address"] for step in tape["steps"]] == ["/clamp/0", "/sin/0"]
    assert torch.equal(tensors[str(tape["steps"][1]["outputs"][0])], x.sin())


def test_a_run_saved_on_a_device_that_is_not_here(tmp_path):
    model, candidate, x = spoiled()
    tape = save_run(candidate, x.bfloat16(), tmp_path) / "tape.json"
    tape.write_text(tape.read_text().replace('"cpu"', '"cuda:63"'))
    assert blamed(compare(model, tmp_path, x)) == [("1.norm/layer_norm/0", "option")]


def test_a_large_weight_is_not_saved_and_its_fault_is_still_found(tmp_path):
    model, x = nn.Linear(512, 512), torch.randn(2, 512)
    candidate = cast(model, torch.bfloat16)
    candidate.weight.data[0] *= 1.5
    save_run(candidate, x.bfloat16(), tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 20_000
    assert compare(model, tmp_path, x).culprit == "/linear/0"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tape.json").unlink(), "holds no saved run"),
        (lambda folder: (folder / "tape.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "tape.json").write_text('{"version": 1}'), "damaged"),
        (lambda folder: (folder / "tape.json").write_text('{"version": 2}'), "Upgrade"),
        (lambda folder: (folder / "tensors/00000.safetensors").write_bytes(b"short"), "damaged"),
        (lambda folder: (folder / "tensors/00000.safetensors").unlink(), "damaged"),
    ],
)
def test_a_damaged_saved_run_is_an_error(tmp_path, damage, message):
    model, x = nn.Linear(2, 2), torch.ones(2)
    damage(save_run(model, x, tmp_path))
    with pytest.raises(optap.OptapError, match=message):
        compare(model, tmp_path, x)


def test_a_saved_run_needs_its_own_example_and_gradients(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(2)
    save_run(model, x, tmp_path)
    with pytest.raises(optap.ConfigError, match="another example"):
        compare(model, tmp_path, x * 1.001)
    with pytest.raises(optap.ConfigError, match="without gradients"):
        compare(model, tmp_path, x, gradients=True)


def test_past_the_budget_tensors_go_to_disk_and_the_rows_stay_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shape, seen = (250, 1001), []

    def chain(x):
        for _ in range(12):
            x = x.sin()
        alive = [it for it in gc.get_objects() if type(it) is torch.Tensor and it.shape == shape]
        seen.append((len(alive), len(list(tmp_path.rglob("*.safetensors")))))
        return x.T * 2

    model, x = Apply(chain), torch.randn(shape)
    spilled = compare(model, cast(model, torch.bfloat16), x, memory_mb=4)
    assert max(alive for alive, _ in seen) <= 10  # of the 26 recorded
    assert seen[-1][1] >= 8
    assert not list(tmp_path.glob("optap-*"))
    assert spilled.rows == compare(model, cast(model, torch.bfloat16), x).rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": "runs/a"}, "reference is a torch.nn.Module"),
        ({"candidate": 3}, "not a int"),
        ({"candidate": "nowhere"}, "no config file and no saved run"),
        ({"candidate": INT8, "config": INT8}, "config already"),
        ({"select": "0.nrom"}, "Did you mean '0.norm'"),
        ({"exclude": "*/linaer"}, "matches no operator"),
        ({"exclude": "*"}, "selects no operator"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"memory_mb": -1}, "memory_mb"),
        ({"autocast": torch.int8}, "autocast takes"),
        ({"reference": nn.LazyLinear(2)}, "lazy"),
        ({"candidate": nn.Linear(2, 2, device="meta")}, "meta device"),
        ({"loss": lambda out: out.detach().sum()}, "no gradients"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    model, x = transformer()
    with pytest.raises(optap.OptapError, match=message):
        compare(**{"reference": model, "candidate": model, "example": x, **arguments})


def test_the_callers_modes_do_not_reach_the_reference():
    model, candidate, x = spoiled()
    with torch.inference_mode():
        assert compare(model, candidate, x.clone(), gradients=True).culprit == "1.norm/layer_norm/0"
    with torch.autocast("cpu"), pytest.raises(optap.ConfigError, match="autocast=dtype"):
        compare(model, candidate, x)


def test_the_text_gives_the_address_the_line_and_the_next_step():
    model, candidate, x = spoiled()
    first, where, what, _, advice = str(compare(model, candidate, x)).splitlines()[:5]
    assert first == "Culprit: 1.norm/layer_norm/0"
    assert re.fullmatch(r"  at .*compare_models\.py:\d+", where)
    assert "eps is 0.5" in what
    assert advice.startswith("  Next: ")


def test_names_stay_text_in_a_notebook_and_a_terminal():
    model = nn.Sequential()
    model.add_module('"><script>\x1b]', nn.Linear(2, 2))
    candidate = cast(model)
    candidate[0].bias.data += 1
    result = compare(model, candidate, torch.ones(2))
    assert "<script>" not in result._repr_html_()
    assert "Culprit: &quot;&gt;&lt;script&gt;" in result._repr_html_()
    assert "\x1b" not in str(result)
