"""The plans of tune: their figures, their configs and their records."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import optap
from optap.features import RunFolder
from optap_plugins.analysis import tune
from tapping import Lambda
from tune_oracle import Planted, bits_of, figure, inputs, kl, path_of

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")
SPOILED = ["blocks.1.down/linear/0", "blocks.3.down/linear/0"]


@torch.no_grad()
def under(config, model, batches, metric=kl):
    reference = torch.cat([model(batch) for batch in batches])
    with optap.attach(model, config):
        return metric(torch.cat([model(batch) for batch in batches]), reference)


def test_it_keeps_the_planted_operators_and_reports_true_figures():
    model, batches, held = Planted(), inputs(2), inputs(2)
    plan = tune(model, batches, format="int8", max_kl=2e-4, holdout=held)
    assert sorted(plan.keep) == SPOILED and plan.met and plan.holdout_met
    everything = {path_of(address): 8 for address, _ in plan.ranking}
    assert plan.untuned == pytest.approx(figure(model, batches, everything), rel=0.01)
    assert plan.value == pytest.approx(figure(model, batches, bits_of(plan)), rel=0.01)
    assert plan.holdout == pytest.approx(figure(model, held, bits_of(plan)), rel=0.01)
    assert plan.bits == pytest.approx((2 * 512 * 32 + (6 * 512 + 160) * 8) / (8 * 512 + 160))


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int8"},
        {"format": "mxfp4", "exclude": "head", "tensors": ["weight", "output"]},
        {"format": "int4(scaling=row,affine=true)", "select": ["blocks.1", "blocks.2"]},
        {"format": {"name": "int8", "rounding": "stochastic"}},
        {"format": {"name": "fp8_e4m3", "scaling": "delayed"}},
        {"format": ["int8", "int4(block_size=4x4)", "bf16"], "exclude": "blocks.0"},
    ],
    ids=str,
)
def test_the_config_reproduces_every_figure_from_a_dict_and_from_its_file(options, tmp_path):
    model, batches, held = Planted(), inputs(2), inputs(1)
    budget = tune(model, batches, max_kl=1e9, **options).untuned / 3
    plan = tune(model, batches, max_kl=budget, holdout=held, out=tmp_path / "run", **options)
    assert plan.met and 0 < plan.value <= budget
    for config in (plan.config, tmp_path / "run" / "optap.yaml"):
        assert under(config, model, batches) == pytest.approx(plan.value, rel=1e-6)
        assert under(config, model, held) == pytest.approx(plan.holdout, rel=1e-6)


def test_formats_for_one_visit_leave_the_other_visits_alone():
    model, batches = Lambda(lambda m, x: m.inner(x) + m.inner(-x), inner=Planted()), inputs(2)
    plan = tune(model, batches, format=["int4", "int8"], select="*@1", max_kl=5e-4)
    assert {"int4", "int8"} <= {operator.format for operator in plan.operators}

    def second_visit_rounded(batch):
        with optap.attach(model.inner, {"features": entries}):
            second = model.inner(-batch)
        return model.inner(batch) + second

    entries = [
        {"use": "fake_quant", "format": op.format, "select": op.address.removeprefix("inner.")}
        for op in plan.operators
        if op.format
    ]
    with torch.no_grad():
        expected = kl(torch.cat([second_visit_rounded(b) for b in batches]), model(torch.cat(batches)))
    assert plan.value == pytest.approx(expected, rel=1e-3)


def test_several_formats_come_close_to_the_fewest_bits_of_all_choices():
    model, batches = Planted(blocks=2, spoiled=[1]), inputs(1, (8, 12, 16))
    sizes = {path: m.weight.numel() for path, m in model.named_modules() if isinstance(m, nn.Linear)}
    table = {
        choice: figure(model, batches, {p: bits for p, bits in zip(sizes, choice, strict=True) if bits < 32})
        for choice in itertools.product((4, 8, 32), repeat=len(sizes))
    }
    for budget in (1e-4, 1e-3, 4e-3, 2e-2):
        plan = tune(model, batches, format=["int8", "int4"], max_kl=budget)
        fewest = min(np.average(c, weights=list(sizes.values())) for c in table if table[c] <= budget)
        assert plan.met and plan.formats == ["int4", "int8"]
        assert plan.value == pytest.approx(figure(model, batches, bits_of(plan)), rel=0.02)
        assert fewest <= plan.bits + 1e-9 <= 1.1 * fewest


def test_a_budget_that_holds_anyway_keeps_nothing():
    plan = tune(Planted(), inputs(1), format="int8", max_kl=1)
    assert plan.met and plan.keep == [] and "nothing needs to be kept" in plan.verdict
    several = tune(nn.Linear(4, 4), [torch.randn(2, 4)], format=["int8", "fp16"], max_error=1)
    assert several.verdict.endswith("nothing needs to be kept.")


def test_without_a_budget_it_only_ranks():
    plan = tune(Planted(), inputs(1), format="int8")
    assert plan.met is None and plan.keep == [] and plan.value == plan.untuned > 0


def test_it_says_when_only_keeping_everything_would_do():
    plan = tune(Planted(), inputs(1), format="int4", max_kl=1e-12)
    assert plan.met is False and "cannot be met" in plan.verdict
    assert len(plan.keep) == 9 and plan.config["features"] == []


def test_it_says_when_more_than_max_keep_would_be_needed():
    model, batches = Planted(), inputs(1)
    plan = tune(model, batches, format="int8", max_kl=2e-4, max_keep=1)
    assert plan.met is False and "cannot be met with at most 1 kept" in plan.verdict
    assert plan.keep == [plan.ranking[0][0]]
    assert plan.value == pytest.approx(figure(model, batches, bits_of(plan)), rel=0.01)
    assert tune(model, batches, format="int8", max_kl=2e-4, max_keep=2).met


def test_max_keep_of_zero_chooses_among_the_formats_alone():
    plan = tune(Planted(), inputs(1), format=["int8", "fp16"], max_kl=2e-4, max_keep=0)
    assert plan.met and sorted(op.address for op in plan.operators if op.format != "int8") == SPOILED


def test_held_out_batches_change_no_choice_and_a_miss_there_is_told():
    model, batches = Planted(), inputs(2)
    plan = tune(model, batches, format="int8", max_kl=2e-4, holdout=[100 * batches[0]])
    assert plan.config == tune(model, batches, format="int8", max_kl=2e-4).config
    assert plan.met and plan.holdout_met is False and "over the budget" in plan.verdict


def test_the_users_metric_decides_and_gets_the_users_batch():
    model, batches = Planted(), inputs(3)
    labels = {id(batch): model(batch).argmax(-1) for batch in batches}

    def minus_accuracy(output, reference, batch):
        assert torch.equal(reference.argmax(-1), labels[id(batch)])
        return -(output.argmax(-1) == labels[id(batch)]).float().mean()

    plan = tune(model, batches, format="int8", metric=minus_accuracy, max_metric=-0.95)
    assert plan.met and (plan.metric, plan.score_metric) == ("minus_accuracy", "relative_error")
    accuracy = figure(
        model, batches, bits_of(plan), lambda a, b: (a.argmax(-1) == b.argmax(-1)).float().mean()
    )
    assert plan.value == pytest.approx(-float(accuracy)) and plan.untuned > -0.95
    beyond = tune(model, batches, format="int8", metric=minus_accuracy, max_metric=-1.5)
    assert beyond.met is False and beyond.value == -1


def test_an_output_of_integers_is_ranked_by_the_users_metric():
    model = Lambda(lambda m, x: m.inner(x).argmax(-1), inner=Planted())
    batches = inputs(2)
    with pytest.raises(optap.ConfigError, match="no floating-point tensor"):
        tune(model, batches, format="int8")
    plan = tune(model, batches, format="int8", metric=lambda new, old, _: 7 + (new != old).float().mean())
    expected = figure(model, batches, {path_of(plan.ranking[0][0]): 8}, lambda a, b: (a != b).float().mean())
    assert plan.ranking[0][0].removeprefix("inner.") in SPOILED
    assert plan.ranking[0][1] == pytest.approx(float(expected), abs=1e-5)


def test_a_plugins_format_needs_only_a_round_trip(register):
    class Halves:
        def round_trip(self, tensor):
            return (tensor * 2).round() / 2

    register("dtypes", halves=Halves)
    plan = tune(Planted(), inputs(1), format="halves", max_kl=0.05)
    assert plan.met and plan.bits is None
    with pytest.raises(optap.ConfigError, match="halves has no attribute `bits`"):
        tune(Planted(), inputs(1), format=["halves", "int8"])


def test_a_run_folder_holds_the_verdict_the_ranking_and_the_curve(tmp_path):
    plan = tune(Planted(), inputs(1), format="int8", max_kl=2e-4, out=tmp_path / "run")
    records = list(optap.read_records(tmp_path / "run", feature="tune"))
    kinds = {
        kind: [r for r in records if r["values"]["kind"] == kind] for kind in ("verdict", "operator", "curve")
    }
    assert sum(map(len, kinds.values())) == len(records)
    assert [(r["values"]["keep"], r["values"]["value"]) for r in kinds["verdict"]] == [
        (plan.keep, plan.value)
    ]
    assert [(r["address"], r["values"]["score"]) for r in kinds["operator"]] == plan.ranking
    curve = [record["values"] for record in kinds["curve"]]
    assert [point["kept"] for point in curve] == sorted(point["kept"] for point in curve)
    assert (curve[0]["measured"], curve[-1]["estimate"], curve[-1]["bits"]) == (plan.untuned, 0, 32)
    assert [(point["kept"], point["measured"]) for point in curve if point["chosen"]] == [(2, plan.value)]
    assert len(RunFolder(tmp_path / "run").operators()) == 9
    with pytest.raises(optap.OptapError, match="already"):
        tune(Lambda(lambda m, x: pytest.fail("it ran")), inputs(1), format="int8", out=tmp_path / "run")


def test_names_stay_text_in_selectors_and_in_a_notebook():
    name = "<img src=x onerror=a>*[@/"
    model = Lambda(lambda m, x: {"<b>": getattr(m, name)(x)}, **{name: Planted()})
    plan = tune(model, inputs(1), format="int8", max_error=0.05)
    assert plan.met and len(plan.keep) == 2
    page = plan._repr_html_()
    assert "<img" not in page and "<b>" not in page and "&lt;img src=x" in page and "<table>" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int9"}, "Did you mean"),
        ({"format": []}, "needs a format"),
        ({"format": "int8(row)"}, "scaling=row"),
        ({"max_kl": 1, "max_error": 1}, "one budget"),
        ({"max_kl": -1}, "negative"),
        ({"max_kl": float("nan")}, "finite number"),
        ({"max_metric": 1}, "Give that too"),
        ({"metric": lambda a, b, c: 0, "max_kl": 1}, "is max_metric"),
        ({"metric": lambda a, b: 0}, r"\(output, reference, batch\)"),
        ({"metric": lambda a, b, c: a - b}, "one number"),
        ({"select": "blokcs"}, "^'blokcs' selects nothing"),
        ({"select": "*/conv2d"}, "selects nothing to round"),
        ({"tensors": ["gradient"]}, "forward pass"),
        ({"method": "measured"}, "Did you mean 'measure'"),
        ({"draws": 0}, "at least 1"),
        ({"max_keep": 1.5}, "whole number"),
        ({"output": "logit"}, "no floating-point tensor 'logit'"),
        ({"output": lambda out: out.softmax(-1), "max_kl": 1}, "probabilities"),
        ({"output": lambda out: out / 0}, "NaN or inf before anything is rounded"),
        ({"mask": lambda batch: torch.ones(3)}, "first axes"),
        ({"mask": lambda batch: torch.zeros(4, 12)}, "all padding"),
        ({"holdout": []}, "holdout is empty"),
        ({"holdout": [torch.ones(3)]}, "fails on held-out batch 0"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(options, message, tmp_path):
    with pytest.raises(optap.OptapError, match=message):
        tune(Planted(), inputs(1), **{"format": "int8", "out": tmp_path / "run", **options})
    assert not (tmp_path / "run").exists()


def test_a_model_without_values_is_refused():
    for model, advice in ((nn.LazyLinear(2), "Run it once"), (Planted().to("meta"), "Load its weights")):
        with pytest.raises(optap.OptapError, match=advice):
            tune(model, inputs(1), format="int8")


def test_every_field_of_a_record_is_in_the_manual(tmp_path):
    tune(Planted(), inputs(1), format="int8", out=tmp_path)
    manual = (Path(__file__).parents[3] / "docs/reference/stored-formats.md").read_text(encoding="utf-8")
    section = manual.partition("## Records of `tune`")[2].partition("\n## ")[0]
    fields = {name for record in optap.read_records(tmp_path) for name in record["values"]} - {"kind"}
    assert {name for name in fields if f"`{name}`" not in section} == set()


def test_it_finds_the_same_on_an_accelerator(accelerator):
    model, batches = Planted().to(accelerator), [batch.to(accelerator) for batch in inputs(2)]
    state = torch.get_device_module(accelerator).get_rng_state()
    assert sorted(tune(model, batches, format="int8", max_kl=2e-4).keep) == SPOILED
    assert torch.equal(torch.get_device_module(accelerator).get_rng_state(), state)


class WithEinsum(nn.Module):
    """The einsum does 16 x 16 multiply-adds for each row, and the head 16 x 4."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Parameter(torch.randn(16, 16)), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(torch.einsum("bti,ij->btj", x, self.mix))


def test_it_says_what_it_covers_and_names_the_switch_for_an_einsum():
    model, batches = WithEinsum(), inputs(2)
    with pytest.warns(
        optap.OptapWarning, match="tune does not take mix in /einsum/0.*--rules einsum"
    ) as caught:
        plan = tune(model, batches, format="int8", holdout=batches)
    assert len(caught) == 1 and plan.matrix_work == 0.2 and "20% of the model's matrix work" in plan.verdict
    assert tune(model, batches, format="int8", exclude="*/einsum").matrix_work == 0.2
    plan = tune(model, batches, format="int8", max_kl=1, rules="einsum")
    assert plan.matrix_work == 1 and {address for address, _ in plan.ranking} == {
        "/einsum/0",
        "head/linear/0",
    }
    assert under(plan.config, model, batches) == pytest.approx(plan.value)
