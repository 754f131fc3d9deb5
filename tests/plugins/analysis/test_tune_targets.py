"""What ``tune`` does with a target, and what it says of a plan's cost. The target here is plain PyTorch."""

import itertools
import json
import pickle
import shutil
import types
import warnings
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import optap
from optap._cli import main
from optap_plugins import testing
from optap_plugins.analysis import TunePlan, tune
from toy_target import Toy, ToyQuantizer, branches, relative_error, rounded, tied, with_bits

SAVED = Path(__file__).parents[2] / "data" / "target_plan_v1"


@pytest.fixture(autouse=True)
def toy(optap_register, monkeypatch, tmp_path):
    optap_register("target", toy=Toy)
    monkeypatch.setattr("optap_plugins.analysis.tuning.targeted._MOST_TIMINGS", 5)
    monkeypatch.chdir(tmp_path)


def error_of(small, model, batches):
    return relative_error(map(small, batches), map(model, batches))


def command(*arguments):
    return CliRunner().invoke(main, ["tune", "toy_target:branches", *map(str, arguments)])


@pytest.mark.parametrize("budget", [0.003, 0.007, 0.02, 0.075, 0.2])
def test_the_plan_is_the_smallest_of_all_that_meet_the_budget(budget):
    model, _, batches = branches()
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    every = [dict(zip(sizes, bits, strict=True)) for bits in itertools.product((4, 8, 32), repeat=3)]
    within = [bits for bits in every if error_of(with_bits(model, bits), model, batches) <= budget]
    plan = tune(model, batches, target="toy", max_error=budget)
    assert plan.met and plan.bytes_before == 4 * sum(sizes.values())
    assert plan.bytes_after == min(sum(sizes[name] * bits[name] // 8 for name in sizes) for bits in within)
    kept = sum(size for name, size in sizes.items() if name not in plan.weights)
    assert plan.kept_share == pytest.approx(kept / sum(sizes.values()))


def test_the_search_goes_on_where_the_real_model_is_worse_than_its_simulation():
    model, _, batches = branches()
    honest, worse = (
        tune(model, batches[:3], target=f"toy(lost_bits={lost})", max_error=0.012, holdout=batches[3:])
        for lost in (0, 2)
    )
    real = {name: int(format[3:]) - 2 for name, format in honest.weights.items()}
    assert error_of(with_bits(model, real), model, batches[:3]) > 0.012
    assert worse.met and worse.bytes_after > honest.bytes_after
    small = worse.apply(model)
    assert worse.value == pytest.approx(error_of(small, model, batches[:3]), rel=1e-4)
    assert worse.holdout == pytest.approx(error_of(small, model, batches[3:]), rel=1e-4)


def test_the_verdict_has_the_sizes_and_says_if_the_model_is_slower():
    model, _, batches = branches()
    plan = tune(model, batches, target="toy(delay=0.01)", format="int8", max_error=0.1)
    assert "from 35.8 kB to 8.96 kB, with 0% of the weights kept" in plan.verdict
    assert (
        plan.latency_before < 0.01 < plan.latency_after and "the quantized model is slower." in plan.verdict
    )
    assert attrs.evolve(plan, latency_steady=False).verdict.endswith("vary widely, as on a busy machine.")
    plan = attrs.evolve(plan, latency_steady=True)
    assert attrs.evolve(plan, latency_before=2.0, latency_after=1.0).verdict.endswith("2.00 times as fast.")
    assert attrs.evolve(plan, latency_before=1.0, latency_after=1.01).verdict.endswith("about as fast.")


@pytest.mark.parametrize(("seconds", "steady"), [([3, 1, 1.1, 9, 1.05], True), ([3, 1, 1.1, 9, 2], False)])
def test_the_latency_is_the_shortest_time_and_is_steady_if_others_come_near(seconds, steady, monkeypatch):
    # The clock is read once, then twice for each model in each turn, and once after the last turn.
    clock = iter([0, *(reading for taken in seconds for reading in (0, 2, 0, taken)), 9])
    fake = types.SimpleNamespace(perf_counter=lambda: next(clock))
    monkeypatch.setattr("optap_plugins.analysis.tuning.targeted.time", fake)
    model, _, batches = branches()
    plan = tune(model, batches, target="toy")
    assert (plan.latency_before, plan.latency_after, plan.latency_steady) == (2, 1, steady)


def test_a_tied_weight_has_one_format_and_counts_once():
    model, batches = tied()
    plan = tune(model, batches, target="toy", max_kl=1e-3)
    readers = [one for one in plan.operators if one.weight == "table.weight"]
    assert {one.address for one in readers} == {"table/embedding/0", "head/linear/0"}
    assert len({one.format for one in readers}) == 1
    with pytest.warns(optap.OptapWarning, match="keeps table.weight: also read by head/linear/0"):
        plan = tune(model, batches, target="toy", format="int8", exclude="head")
    assert set(plan.weights) == {"query.weight", "key.weight", "matrix"} and plan.left_out == []
    assert plan.kept_share == pytest.approx(512 / (512 + 3 * 64))


def test_weights_without_a_format_are_named():
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.Linear(8, 24), nn.GRU(24, 2))
    plan = tune(model, [torch.randn(2, 8, 10)], target="toy", max_error=0.5)
    assert plan.left_out == ["0.weight", "2.weight_ih_l0", "2.weight_hh_l0"]
    assert "3 weights had no format to choose from: 0.weight, 2.weight_ih_l0 and" in plan.verdict
    with pytest.raises(optap.ConfigError, match="no format for any weight.*float32, on cpu.*conv1d"):
        tune(model[0], [torch.randn(2, 8, 10)], target="toy")


class Recurrent(nn.Module):
    """It has a weight that tune does not take, and a table that it slices and never looks up."""

    def __init__(self):
        super().__init__()
        self.positions, self.gru, self.head = nn.Embedding(9, 8), nn.GRU(8, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.gru(x + self.positions.weight[: len(x)])[0])


def test_the_warning_of_skipped_weights_gives_advice_that_works_with_a_target():
    model, batches = Recurrent(), [torch.randn(5, 8)]
    with pytest.warns(optap.OptapWarning, match="does not take gru.weight_ih_l0.*exclude them") as caught:
        tune(model, batches, target="toy")
    assert len(caught) == 1 and "by name" not in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        assert "positions.weight" in tune(model, batches, target="toy", exclude="gru").left_out


def test_max_keep_counts_weights():
    model, _, batches = branches()
    assert len(tune(model, batches, target="toy", max_error=0.003).keep) == 2
    plan = tune(model, batches, target="toy", max_error=0.003, max_keep=1)
    assert plan.met is False and len(plan.keep) <= 1
    with pytest.warns(optap.OptapWarning, match="does not meet the budget"):
        plan.export("closest.safetensors")


def test_export_writes_the_model_that_was_measured_and_apply_the_one_that_it_is_given():
    model, _, batches = branches()
    before = model.small.weight.detach().clone()
    plan = tune(model, batches, target="toy", format="int8")
    assert torch.equal(model.small.weight, before) and model.small.weight.requires_grad
    model.small.weight.data *= 2
    stored = safetensors.torch.load_file(plan.export("new/folder/model.safetensors"))
    assert torch.equal(stored["small.weight"], rounded(before, 8))
    assert torch.equal(plan.apply(model).small.weight, rounded(2 * before, 8))
    assert torch.equal(model.small.weight, 2 * before)


def test_the_config_of_a_plan_simulates_it():
    model, _, batches = branches()
    plan, expected = tune(model, batches, target="toy", max_error=0.02), list(map(model, batches))
    with optap.attach(model, plan.config):
        assert relative_error(map(model, batches), expected) == pytest.approx(plan.value, rel=1e-3)


def test_a_plan_that_was_saved_or_pickled_is_applied_later():
    model, example, batches = branches()
    plan = tune(model, batches, target="toy(lost_bits=1)", max_error=0.03, out="plan")
    for later in (TunePlan.load("plan"), pickle.loads(pickle.dumps(plan))):
        assert later == plan and torch.equal(later.apply(model)(example), plan.apply(model)(example))
        with pytest.raises(optap.ConfigError, match="needs the model"):
            later.export("model.safetensors")
    model.large = nn.Linear(32, 128)
    with pytest.raises(optap.ConfigError, match="another model.*large.weight with 8,192"):
        plan.apply(model)


def test_the_first_stored_plan_opens_and_a_damaged_one_is_refused():
    plan = TunePlan.load(SAVED)
    assert plan.weights == {"small.weight": "int8", "head.weight": "int8", "large.weight": "int4"}
    model, _, batches = branches()
    assert error_of(plan.apply(model), model, batches[:3]) == pytest.approx(plan.value, rel=1e-3)
    records = Path(shutil.copytree(SAVED, "cut"), "records.jsonl")
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:3]))
    with pytest.warns(optap.OptapWarning), pytest.raises(optap.OptapError, match="2 of 3 operators"):
        TunePlan.load("cut")


@pytest.mark.filterwarnings("ignore:.*lacks records")
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("records.jsonl", "head/linear/0", "head", "has no address"),
        ("records.jsonl", '"smoothed":false', '"smoothed":true', "its scales are gone"),
        ("manifest.json", '"features"', '"entries"', "cannot be read"),
    ],
)
def test_a_plan_that_would_give_another_model_is_refused(file, old, new, message):
    model, _, batches = branches()
    path = tune(model, batches, target="toy").save("plan").with_name(file)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(optap.OptapError, match=message):
        TunePlan.load("plan")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tyo"}, "toy"),
        ({"target": "toy", "format": "fp8"}, "no format 'fp8'. It has: int4, int8"),
        ({"target": "toy", "tensors": "weight"}, "Leave tensors out"),
        ({"target": "toy", "select": "nothing"}, "selects no weight"),
        ({}, "needs a format.*or a target"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model, _, batches = branches()
    with pytest.raises(optap.OptapError, match=message):
        tune(model, batches, **options)


def test_a_simulated_plan_says_that_it_needs_a_target():
    model, _, batches = branches()
    with pytest.raises(optap.ConfigError, match="simulation.*tune with a target"):
        tune(model, batches, format="int8").apply(model)


def test_a_target_that_is_wrong_with_nothing_quantized_is_told_from_a_tight_budget(monkeypatch):
    (model, _, batches), build = branches(), ToyQuantizer.build
    monkeypatch.setattr(ToyQuantizer, "build", lambda self, it: build(self, {**it, "head.weight": "int4"}))
    with pytest.warns(optap.OptapWarning, match="With nothing quantized, toy's model has a relative error"):
        assert tune(model, batches, target="toy", max_error=0.01).met is False


def test_the_command_exports_and_measures_a_saved_plan_anew():
    first = command("--target", "toy", "--max-error", 0.02, "--export", "a.st", "-o", "plan", "--json")
    assert first.exit_code == 0, first.output
    made = json.loads(first.stdout)
    assert made["exported"] == str(Path("a.st").absolute()) and made["target_config"]["large.weight"] == 4
    again = command("--plan", "plan", "--export", "b.st", "--json")
    assert again.exit_code == 0 and json.loads(again.stdout)["value"] == made["value"]
    assert Path("a.st").read_bytes() == Path("b.st").read_bytes()
    tighter = command("--plan", "plan", "--max-error", 0.001, "--export", "c.st")
    assert tighter.exit_code == 1 and "c.st is not written" in tighter.stderr and not Path("c.st").exists()
    assert CliRunner().invoke(main, ["report", "plan", "-o", "page.html"]).exit_code == 0
    assert "--plan plan --export FILE" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a --format"),
        (["--format", "int8", "--export", "a"], "--export needs a --target"),
        (["--target", "toy", "--export", "."], "is a folder"),
        (["--target", "toy", "--export", SAVED / "optap.yaml" / "a"], "cannot be written"),
        (["--plan", SAVED, "--format", "int8"], "takes no --format"),
        (["--plan", SAVED, "--max-kl", "1"], "metric is relative_error, not kl"),
        (["--plan", "."], "run folder"),
    ],
)
def test_the_command_refuses_before_the_work(arguments, message):
    result = command(*arguments)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
    assert not Path("optap-runs").exists()


def test_the_suite_fails_a_target_that_misstates_its_error_or_its_size(tmp_path):
    suite = type("Suite", (testing.TargetSuite,), {"name": "toy", "options": {"lost_bits": 2}})()
    suite.test_builds_leave_the_model_and_each_other_alone()
    with pytest.raises(AssertionError, match="the real model's error"):
        suite.test_each_offer_is_like_its_simulation()
    with pytest.raises(AssertionError, match=r"save\(\) writes"):
        suite.test_the_sizes_are_those_of_the_files(tmp_path)


def with_a_large_sample():
    """One row of the input is far larger than the others, which a scale for each row does not mind."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 96), nn.LayerNorm(96), nn.Linear(96, 16)), torch.randn(64, 32)
    x[0] *= 1000
    return model, x


def test_without_a_target_the_verdict_has_the_share_kept_and_what_finer_scales_save():
    model, x = with_a_large_sample()
    plan = tune(model, [x], format="int8", max_error=0.03)
    assert plan.keep == ["0/linear/0"] and plan.kept_share == pytest.approx(32 / (32 + 16))
    expected = model(x)
    with optap.attach(model, {"features": [{"use": "fake_quant", "format": "int8(scaling=row)"}]}):
        by_rows = relative_error([model(x)], [expected])
    assert plan.remedy["value"] == pytest.approx(by_rows, rel=1e-4)
    assert "hold 67% of the weights. Finer scales meet the budget too: in int8(scaling=row) with none" in (
        plan.verdict
    )


def test_finer_scales_are_tried_only_where_they_could_help_and_may_not():
    model, x = with_a_large_sample()
    assert tune(model, [x], format="int8(scaling=row)", max_error=0.03).remedy is None
    assert tune(model, [x], format="mxfp4", max_error=0.1).remedy is None
    plan = tune(model, [x], format="int8", max_error=1e-4)
    assert not plan.remedy["met"] and "Finer scales are not enough" in plan.verdict
