"""Token ids and masks are not the model's own numbers, whether or not a run's records have a context."""

import math

import pytest
import torch
from torch import nn

import optap
from optap_plugins.features.stats.measure import summarize
from optap_plugins.report import report
from report_runs import points, stat, write_run

LOWEST = torch.finfo(torch.float32).min
STATS = ["min", "max", "amax", "mean", "histogram"]
GROWING, STEADY = [0.1, 3.0, 200_000.0], [0.125, 0.375, 0.25]


def forget_context(folder):
    """Make the run as releases before the context wrote it."""
    records = list(optap.read_records(folder))
    for record in records:
        record.pop("context", None)
    return write_run(folder.with_name("old"), records, optap.features.RunFolder(folder).operators())


@pytest.fixture(params=["new", "old"])
def conclude(request, tmp_path):
    """Runs a model, one input a step, and returns the report's findings by kind."""

    def run(model, inputs, stats=STATS, select="*"):
        entry = {
            "use": "stats",
            "select": select,
            "stats": stats,
            "tensors": ["activation", "other", "output"],
        }
        with optap.attach(model, {"features": [entry]}, out=tmp_path / "new") as tap:
            for one in inputs:
                model(one)
                tap.step()
        run.page = report(forget_context(tmp_path / "new") if run.is_old else tmp_path / "new")
        return {finding.kind: finding for finding in run.page.conclusions}

    run.is_old = request.param == "old"
    return run


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.full((70_001, 2), 0.5))

    def forward(self, ids):
        labels = nn.functional.pad(ids, (0, 1), value=-100)[..., 1:].contiguous()
        return self.table(ids.view(-1)), labels.to("cpu")


class Attention(nn.Module):
    def __init__(self, filling):
        super().__init__()
        self.filling = filling

    def forward(self, scores):
        mask = torch.full((3, 3), self.filling, dtype=scores.dtype).triu(1)
        return (scores + mask).softmax(-1)


def scores(sizes, dtype=torch.float32):
    pattern = torch.tensor([[1.0, 0.3, 0.3], [-0.5, 0.25, 0.3], [0.125, -0.25, 0.5]])
    return [(pattern * size).to(dtype) for size in sizes]


@pytest.mark.parametrize("stats", [STATS, ["amax"], ["min", "max", "mean", "std"]])
@pytest.mark.parametrize("tops", [[496, 69_999, 51], [256, 65_536, 1024]], ids=["any", "fit bfloat16"])
def test_token_ids_are_no_activations(conclude, stats, tops):
    found = conclude(Tokens(), [torch.tensor([[7, top, 3]]) for top in tops], stats)
    assert [finding.message for finding in found.values()] == [
        "The largest magnitude, integers aside, is 0.5, in the output of table/embedding/0 at step 0."
    ]


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, [496.5, 70_000.0]), (torch.bfloat16, [496.0, 69_632.0])]
)
def test_floats_of_the_same_sizes_are(conclude, dtype, sizes):
    found = conclude(nn.Flatten(0), [torch.tensor([[3.0, size]], dtype=dtype) for size in sizes])
    assert "beyond fp16" in found["largest_value"].message
    assert f"rises {sizes[1] / sizes[0]:.0f}-fold" in found["steepest_rise"].message


def test_a_new_run_knows_floats_that_are_all_whole(tmp_path):
    with optap.attach(model := nn.Flatten(0), {"features": [{"use": "stats"}]}, out=tmp_path):
        model(torch.tensor([[3.0, 70_001.0]]))
    assert "beyond fp16" in report(tmp_path).findings[0]


def test_a_new_run_takes_no_positive_amax_for_a_mask(tmp_path):
    config = {"features": [{"use": "stats", "stats": "amax"}]}
    with optap.attach(model := nn.Flatten(0), config, out=tmp_path):
        model(torch.tensor([[3.0, 10_000.5]]))
    assert report(tmp_path).findings[0].startswith("The largest magnitude is 10,000")


FILLINGS = [-math.inf, LOWEST, LOWEST / 2, -1e30, -1e9]


@pytest.mark.parametrize("filling", [*FILLINGS, -1e4])
@pytest.mark.parametrize("stats", [STATS, ["min", "max", "mean", "std"]])
def test_logits_that_grow_under_a_mask_are_the_finding(conclude, filling, stats):
    found = conclude(Attention(filling), scores(GROWING), stats, select="*/softmax")
    assert found.keys() - {"masks"} == {"largest_value", "steepest_rise"}
    largest, rise = found["largest_value"], found["steepest_rise"]
    assert (largest.level, largest.address, largest.step) == ("warning", "/softmax/0", 2)
    assert "200,000, in the activation" in largest.message
    assert "2,000,000-fold, from 0.1 at step 0 to 200,000 at step 2" in rise.message
    curve = points(conclude.page.html)["activation", rise.statistic]
    assert [point[3] for point in curve] == pytest.approx(GROWING, rel=1e-5)


@pytest.mark.parametrize(
    ("filling", "dtype"),
    [(filling, torch.float32) for filling in (*FILLINGS, -1e4, -65504.0)]
    + [(filling, torch.bfloat16) for filling in (-1e9, -1e4, torch.finfo(torch.bfloat16).min)]
    + [(filling, torch.float16) for filling in (-math.inf, -65504.0, -1e4)],
)
def test_steady_logits_under_a_mask_raise_no_alarm(conclude, filling, dtype):
    found = conclude(Attention(filling), scores(STEADY, dtype))
    assert {finding.level for finding in found.values()} == {"note"}
    assert "masks and infinities aside, is 1, in the output of /softmax/0" in found["largest_value"].message
    assert ("masks" in found) == (filling == -math.inf)


@pytest.mark.parametrize("stats", [["amax"], ["mean"], ["l2_norm"], ["inf_count"], ["histogram"]])
def test_no_statistic_makes_a_fault_of_a_causal_mask(conclude, stats):
    found = conclude(Attention(-math.inf), scores(STEADY), stats)
    assert {finding.level for finding in found.values()} <= {"note"}


def test_logits_that_grow_downwards_are_exact_in_a_new_run_and_a_bound_in_an_old_one(conclude):
    inputs = [-one.abs() for one in scores(GROWING)]
    found = conclude(Attention(-math.inf), inputs, select="*/softmax")
    assert f"is {'at least 131,072' if conclude.is_old else '200,000'}," in found["largest_value"].message
    assert ("rises about" in found["steepest_rise"].message) == conclude.is_old


def test_an_old_run_with_amax_alone_says_that_a_mask_hides_the_logits(conclude):
    largest = conclude(Attention(LOWEST), scores(GROWING), ["amax"], select="*/softmax")["largest_value"]
    if conclude.is_old:
        assert largest.advice.startswith("In 1 tensor, a mask hides all else.")
    else:
        assert ("is 200,000," in largest.message, largest.advice) == (True, None)


def test_it_says_so_too_if_masks_hide_everything(tmp_path):
    [text] = report(write_run(tmp_path, [stat("attn/softmax/0", 0, amax=-LOWEST)])).findings
    assert text.startswith("In 1 tensor, a mask hides all else.")


@pytest.mark.parametrize("stats", [STATS, ["mean"]])
def test_an_infinity_beside_a_mask_is_found_at_its_own_step(conclude, stats):
    inputs = scores(STEADY)
    inputs[1][0, 0] = math.inf
    first = conclude(Attention(-math.inf), inputs, stats, select="*/add")["not_finite"]
    assert (first.step, first.address, first.tensor) == (1, "/add/0", "activation")


class Residual(nn.Module):
    def forward(self, x):
        return x + x


@pytest.mark.parametrize("stats", [STATS, ["amax"]])
def test_an_overflow_to_minus_infinity_is_no_mask(conclude, stats):
    inputs = [torch.tensor([0.5, low], dtype=torch.float16) for low in (-3.5, -40_000)]
    found = conclude(Residual(), inputs, stats)
    assert (found["not_finite"].step, found["not_finite"].tensor) == (1, "output")
    assert "masks" not in found


def test_a_mask_for_padding_may_come_and_go(conclude):
    class Padded(nn.Module):
        def forward(self, x):
            return (x.masked_fill(x == 0, -math.inf) * 0.5).softmax(-1)

    found = conclude(Padded(), [torch.tensor([0.5, 0.25]), torch.tensor([0.5, 0.0])])
    assert {finding.level for finding in found.values()} == {"note"}


def test_values_that_diverge_past_the_masks_are_not_taken_for_one(conclude):
    found = conclude(Residual(), [torch.tensor([-0.5e12, -4e8, 3.1e11])])
    assert "is 1e+12, in the output of /add/0" in found["largest_value"].message


@pytest.mark.parametrize(("address", "tensor"), [("fc/linear/0", "output"), ("attn/add/0", "gradient")])
def test_minus_infinity_where_no_mask_goes_is_a_finding(tmp_path, address, tensor):
    page = report(write_run(tmp_path, [stat(address, 0, tensor, min=-math.inf, max=2.5)]))
    assert [(one.kind, one.statistic) for one in page.conclusions] == [
        ("not_finite", "min"),
        ("largest_value", "max"),
    ]


def test_a_late_spike_under_a_mask_survives_thinning(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.report.tables.MOST_POINTS", 200)
    monkeypatch.setattr("optap_plugins.report.tables._POINTS_IN_MEMORY", 300)
    records = [
        stat("attn/softmax/0", step, amax=math.inf)
        | {
            "context": {
                "dtype": "float32",
                "min": -math.inf,
                "max": 1.5,
                "unmasked_min": -0.5 - 9e4 * is_spike,
            }
        }
        for step in range(3000)
        for is_spike in [step == 1777]
    ]
    assert "at step 1777" in report(write_run(tmp_path, records)).findings[0]


@pytest.mark.parametrize("on_host", [True, False])
def test_the_context_merges_like_one_pass_and_leaves_the_values_as_they_were(on_host):
    masked, plain = torch.tensor([LOWEST, -2.0, 5.0, -math.inf]), torch.tensor([-7.0, 1.0]).half()
    parts = [summarize(x, ("amax",), on_host=on_host, may_hold_mask=True) for x in (masked, plain)]
    assert parts[1].record_context() == {}
    both = parts[0].merge(parts[1])
    assert both.result() == {"amax": math.inf}
    assert both.record_context() == {
        "dtype": "float16, float32",
        "min": -math.inf,
        "max": 5,
        "unmasked_min": -7,
    }


def test_looking_under_a_mask_reads_nothing_back_from_a_device():
    part = summarize(torch.empty(5000, 5000, device="meta"), ("amax",), may_hold_mask=True)
    assert part.merge(part).unmasked_low.is_meta
