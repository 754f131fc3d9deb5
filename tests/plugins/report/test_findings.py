import copy
import html
import math
import re

import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import compare, find_nan, tune
from optap_plugins.report import report
from report_runs import facts, points, stat, write_run

A, B, C = (f"{name}/linear/0" for name in "abc")


def findings(folder, records, **options):
    return report(write_run(folder, records, [A, B, C], **options)).findings


class Root(nn.Module):
    def forward(self, x):
        return (x - 2).sqrt()


def test_the_birthplace_of_a_nan_comes_first_with_its_line_of_code(tmp_path):
    write_run(tmp_path / "a", [stat(A, 0, amax=1.0)])
    find_nan(nn.Sequential(Root(), nn.Linear(2, 2)), torch.ones(2), out=tmp_path / "b")
    page = report(tmp_path)
    assert page.findings[0].startswith("The first NaN is born in 0/sqrt/0, in the forward pass of step 0")
    assert "<code>return (x - 2).sqrt()</code>" in page.html


def test_a_bad_input_is_not_called_a_birth(tmp_path):
    find_nan(nn.Linear(2, 2), torch.full((2,), math.nan), out=tmp_path)
    assert report(tmp_path).findings[0].startswith("The first non-finite value arrives at /linear/0")


def test_a_clean_check_is_a_finding_too(tmp_path):
    find_nan(nn.Linear(2, 2), torch.ones(2), out=tmp_path)
    assert report(tmp_path).findings == ["In 1 step, nonfinite found no NaN and no overflow where it looked."]


def test_the_rank_that_made_a_nan_comes_before_one_that_was_handed_it(tmp_path):
    [handed] = find_nan(nn.Linear(2, 2), torch.full((2,), math.nan)).findings
    [born] = find_nan(Root(), torch.ones(2)).findings
    [text] = findings(tmp_path, [{**handed, "rank": 0}, {**born, "rank": 1}])
    assert text.startswith("The first NaN is born in /sqrt/0 (rank 1)")


def test_the_culprit_is_named_and_rounding_alone_has_none(tmp_path):
    model, example = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.randn(4, 8)
    port = copy.deepcopy(model).bfloat16()
    compare(model, port, example, out=tmp_path / "sound")
    port[1].eps = 0.1
    compare(model, port, example, gradients=True, out=tmp_path / "spoiled")
    blamed, sound = report(tmp_path / "sound", tmp_path / "spoiled").findings
    assert blamed.startswith("The candidate departs from the reference at 1/layer_norm/0.")
    assert "eps" in blamed
    assert sound.startswith("No culprit")


def test_a_comparison_that_was_cut_short_does_not_pass_for_a_clean_one(tmp_path):
    compare(model := nn.Linear(2, 2), copy.deepcopy(model), torch.ones(2), out=tmp_path)
    path = tmp_path / "records.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert report(tmp_path).findings[-1] == "This comparison has 1 row and no verdict: it was cut short."


def test_a_long_comparison_keeps_its_worst_rows(tmp_path):
    def row(n):
        error = {"rel_l2": 0.5 if n == 4321 else 1e-3}
        values = {"kind": "row", "phase": "forward", "own": error, "error": error, "explained": 1.0}
        status = "suspect" if n == 6001 else "ok"
        return {"feature": "compare", "address": A, "visit": n, "values": {**values, "status": status}}

    [section] = facts(report(write_run(tmp_path, map(row, range(7000)))).html)["sections"]
    places = set(section["charts"][0]["x"])
    assert {4321, 6001} <= places
    assert len(places) < 6000


@pytest.mark.parametrize(
    ("budget", "start"),
    [
        ({"max_error": 0.05}, "Keep 1/linear/0 in high precision."),
        ({"max_error": 1e-9, "max_keep": 1}, "int8 does the most harm at 1/linear/0"),
        ({}, "int8 does the most harm at 1/linear/0"),
    ],
)
def test_operators_are_recommended_only_where_they_meet_the_budget(tmp_path, budget, start):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    with torch.no_grad():
        model[1].weight[0] *= 1000
        model[2].weight[:, 0] = 0
    tune(model, [torch.randn(32, 16)], format="int8", tensors="weight", out=tmp_path, **budget)
    assert report(tmp_path).findings[0].startswith(start)


@pytest.mark.parametrize(
    "entries",
    [
        [{"use": "quant_stats", "formats": ["fp16"]}],
        [{"use": "quant_stats", "default_format": "fp16"}],
        [{"use": "fake_quant", "format": "fp16"}, {"use": "quant_stats"}],
    ],
)
def test_the_worst_underflow_names_its_format_operator_and_step(tmp_path, entries):
    model = nn.Linear(4, 4)
    with optap.attach(model, {"features": entries}, out=tmp_path) as tap:
        for values in ([1, 1, 1, 1e-9], [1, 1e-9, 1e-9, 1e-9], [1.0, 1, 1, 1]):
            model(torch.tensor([values]))
            tap.step()
    assert report(tmp_path).findings == [
        "In fp16, 75% of the activation of /linear/0 rounds to zero at step 1."
    ]


def test_nearly_all_is_not_rounded_to_all(tmp_path):
    record = stat(A, 0, feature="quant_stats", **{"int8.underflows%": 99.9991, "int4.underflows%": 3.0})
    [text] = findings(tmp_path, [record])
    assert text.startswith("In int8, 99.99% of")
    assert text.endswith("the worst is 3% in int4.")


@pytest.mark.parametrize(
    ("spoiled", "place"),
    [
        ([(C, "output"), (B, "output"), (C, "activation"), (A, "gradient")], f"output of {B}"),
        ([(A, "gradient"), (B, "wgrad"), (B, "gradient")], f"gradient of {B}"),
    ],
)
@pytest.mark.parametrize("values", [{"amax": math.nan}, {"nan_count": 2}])
def test_the_first_nan_follows_the_order_of_forward_and_backward(tmp_path, spoiled, place, values):
    records = [stat(address, 5, tensor, **values) for address, tensor in spoiled]
    records += [stat(A, 4, amax=math.inf, nan_count=0), stat(A, 6, **values)]
    assert findings(tmp_path, records)[0] == f"NaN first shows at step 5, in the {place}."


def test_a_mask_and_the_std_of_one_element_raise_no_alarm(tmp_path):
    lowest = torch.finfo(torch.float32).min
    records = [stat(A, 0, min=-3.0, amax=3.0, std=math.nan), stat(A, 1, min=lowest, amax=-lowest)]
    assert findings(tmp_path, records) == [
        f"The largest magnitude, masks and infinities aside, is 3, in the activation of {A} at step 0."
    ]


def test_an_infinity_is_not_called_a_nan(tmp_path):
    [text] = findings(tmp_path, [stat(A, 2, rank=3, min=-math.inf, mean=math.nan)])
    assert text == f"A value that is not finite first shows at step 2, in the activation of {A} (rank 3)."


def test_a_rise_is_measured_within_one_rank_and_fp16s_end_is_told(tmp_path):
    sizes = {0: [2.0, 4.0, 300.0, 3.0], 1: [1e5, 1e5, 1e5, 1e5]}
    records = [stat(B, step, rank=rank, amax=sizes[rank][step]) for step in range(4) for rank in sizes]
    assert findings(tmp_path, records) == [
        f"The largest magnitude is 100,000, in the activation of {B} (rank 1) at step 0. "
        "That is beyond fp16, which ends at 65,504.",
        f"The amax of the activation of {B} (rank 0) rises 150-fold, from 2 at step 0 to 300 at step 2.",
    ]


@pytest.mark.parametrize("feature", ["compare", "tune", "nonfinite"])
def test_a_namesake_of_an_analysis_shows_like_any_other_feature(tmp_path, feature):
    page = report(write_run(tmp_path, [stat(A, 0, feature=feature, kind="row", score=2.0)]))
    assert page.findings == []
    assert f"Not judged: 1 record of {feature}" in page.html
    assert points(page.html) == {("activation", "score"): [(A, "", 0, 2.0)]}


def test_one_extreme_gives_a_bound_and_no_rise(tmp_path):
    assert findings(tmp_path, [stat(A, 0, max=0.001), stat(A, 1, max=2.5)]) == [
        f"The largest magnitude is at least 2.5, in the activation of {A} at step 1."
    ]


def test_the_operator_that_made_the_largest_value_is_named_before_the_one_that_took_it(tmp_path):
    [text] = findings(tmp_path, [stat(B, 0, amax=2.5), stat(A, 0, "output", amax=2.5)])
    assert f"the output of {A}" in text


def test_findings_name_their_run_if_there_are_several(tmp_path):
    for name, size in (("sound", 2.5), ("spoiled", 1e5)):
        write_run(tmp_path / name, [stat(A, 0, amax=size)])
    page = report(tmp_path)
    assert [text.rpartition(". ")[2] for text in page.findings] == ["Run: spoiled.", "Run: sound."]
    assert [one.message for one in page.conclusions] == page.findings
    assert "Run:" not in report(tmp_path / "sound").findings[0]


@pytest.mark.parametrize("holds_out", [False, True])
def test_a_plan_tells_its_cost_and_is_green_only_if_held_out_batches_confirm_it(tmp_path, holds_out):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    with torch.no_grad():
        model[1].weight[0] *= 1000
        model[2].weight[:, 0] = 0
    options = {"format": "int8", "tensors": "weight", "max_error": 0.05, "out": tmp_path}
    plan = tune(model, [torch.randn(32, 16)], holdout=[torch.randn(32, 16)] if holds_out else None, **options)
    [finding] = report(tmp_path).conclusions
    assert (finding.level, finding.message) == (plan.conclusions[0].level, plan.conclusions[0].message)
    assert finding.level == ("fine" if holds_out else "warning")
    assert ("No batch was held out" in finding.message) != holds_out
    assert "16.00 bits" in finding.message  # (8 + 32 + 8) / 3


def section_of(page):
    """The comparison card's words, and its chart."""
    card = re.search(r'data-section="compare".*?</section>', page.html, re.DOTALL)[0]
    [section] = facts(page.html)["sections"]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", card)).split()), section["charts"][0]


@pytest.mark.parametrize(("eps", "is_under_the_line"), [(1e-3, True), (10.0, False)])
def test_a_culprit_under_the_line_is_explained_and_the_shares_show(tmp_path, eps, is_under_the_line):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    port = copy.deepcopy(model).bfloat16()
    port[1].eps = eps
    result = compare(model, port, 3 * torch.randn(4, 8), out=tmp_path)
    row = result.suspects[0]
    assert (row.own.rel_l2 < row.explained) == is_under_the_line
    words, chart = section_of(page := report(tmp_path))
    assert ("blamed on other grounds than the size of that error: eps is" in words) == is_under_the_line
    assert any(mark["label"].startswith("eps is") for mark in chart["marks"]) == is_under_the_line
    address, share = result.shares[0]
    assert re.search(rf"share of the error operator >?{min(share, 0.99):.0%} {address}", words)
    marked = [mark["x"] for mark in chart["marks"] if mark["label"].endswith("of the error")]
    assert result.rows[marked[0]].address == address
    assert ("repaired, the error falls from" in page.findings[0]) == result.confirmed


def test_the_culprits_mark_is_at_its_own_call_in_a_long_comparison_of_an_earlier_release(tmp_path):
    def values(n):
        error = {"rel_l2": 1e-3, "max_abs": 0.5}
        row = {"phase": "forward", "own": error, "error": error, "explained": 4e-3, "reason": "kernel"}
        return {
            **row,
            "status": "suspect" if n in (4320, 4322) else "ok",
            "detail": "It is off.",
            "advice": None,
        }

    rows = [{"address": A, "visit": n, "values": {"kind": "row", **values(n)}} for n in range(7000)]
    verdict = {"kind": "verdict", "finding": {"address": A, "visit": 4322, **values(4322)}, "outputs": {}}
    verdict |= {"reference": "a", "candidate": "b", "only_reference": [], "only_candidate": [], "notes": []}
    records = [{"feature": "compare", **record} for record in (*rows, {"values": verdict})]
    words, chart = section_of(report(write_run(tmp_path, records)))
    assert {mark["x"] for mark in chart["marks"]} == {4322} <= set(chart["x"])
    assert "Single elements are off by up to 0.5." in words
    assert "share" not in words
