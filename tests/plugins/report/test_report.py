import gc
import json
import math
import os
import random
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import optap
from optap._cli import main
from optap_plugins.report import report
from report_runs import blob, facts, points, stat, write_run

A, B, C = (f"{name}/linear/0" for name in "abc")


@pytest.fixture
def run(tmp_path):
    records = [stat(address, step, amax=step + 1.0) for step in range(4) for address in (A, B)]
    return write_run(tmp_path / "run", records, [A, B])


def command(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def test_the_page_holds_what_plain_pytorch_computes_while_the_run_goes_on(tmp_path):
    model, expected = nn.Linear(4, 4), []
    config = {"features": [{"use": "stats", "tensors": "output", "stats": ["mean"]}]}
    with optap.attach(model, config, out=tmp_path) as tap:
        for step in range(3):
            mean = model(torch.randn(2, 4)).double().mean().item()
            expected.append(("/linear/0", "", step, pytest.approx(mean, rel=1e-6)))
            tap.step()
            assert points(report(tmp_path).html) == {("output", "mean"): expected}
    assert len(list(optap.read_records(tmp_path))) == 3


def test_values_keep_six_digits_over_the_whole_range_of_float64(tmp_path):
    values = [0.0, -0.1, 1e-300, -1e300, sys.float_info.max, 1_234_567, math.inf, -math.inf, math.nan]
    records = [stat(A, 2**40 * step, x=value) for step, value in enumerate(values)]
    found = points(report(write_run(tmp_path, records)).html)["activation", "x"]
    assert [point[2] for point in found] == [2**40 * step for step in range(len(values))]
    assert [point[3] for point in found] == pytest.approx(values, rel=1e-6, abs=0, nan_ok=True)


def test_a_killed_run_shows_its_whole_lines(run):
    path = run / "records.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    (run / "progress.json").unlink()
    with (run / "operators.jsonl").open("a") as file:
        file.write('\n{"address": "c/lin')
    assert len(points(report(run).html)["activation", "amax"]) == 7


def test_a_large_run_is_thinned_to_its_size_and_keeps_spikes_dips_and_nans(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.report.tables.MOST_POINTS", 8000)
    monkeypatch.setattr("optap_plugins.report.tables._POINTS_IN_MEMORY", 12_000)
    monkeypatch.setattr("optap_plugins.report.page._FEWEST_POINTS", 100)
    draw, planted = random.Random(0).uniform, {(A, 1234): 512.0, (B, 77): 2.0**-20, (C, 9001): math.inf}
    records = [
        stat(address, step, std=planted.get((address, step), draw(1, 2)))
        for step in range(10_000)
        for address in (A, B, C)
    ]
    loose = report(write_run(tmp_path, records)).html
    encoded = sum(len(line) for line in loose.splitlines() if 'id="data-' in line)
    monkeypatch.setattr("optap_plugins.report.page._MOST_BYTES", encoded - 15_000)
    tight = report(tmp_path).html
    assert len(tight) < len(loose) - 14_000
    for html in (loose, tight):
        found = {(address, step): value for address, _, step, value in points(html)["activation", "std"]}
        assert len(found) < 15_000
        assert planted.items() <= found.items()


def test_the_histograms_of_the_first_the_highest_and_the_last_step_stay(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.report.histograms._MOST_BETWEEN", 4)
    records = [
        stat(A, step, histogram={"-2": step + 1, "9" if step == 37 else "0": 5}) for step in range(100)
    ]
    [kept] = facts(report(write_run(tmp_path, records)).html)["histograms"].values()
    assert [row[0] for row in kept] == [0, 32, 37, 64, 96, 99]
    assert kept[-1][3:] == [-2, [100, 0, 5]]


def test_a_third_partys_values_may_have_any_shape(tmp_path):
    shapes = [
        {"x": 1, "deep": {"er": {"y": 2.5}}, "flag": True, "histogram": {"low": 1}},
        {"x": "text", "deep": [1, {"a": None}], "flag": None, "huge": 10**400},
        {"x": {"z": 3}, "histogram": [1, 2]},
        [1, 2],
        7,
        {},
    ]
    records = [{"step": step, "feature": "mine", "values": values} for step, values in enumerate(shapes)]
    html = report(write_run(tmp_path, records)).html
    numbers = {name: [point[2:] for point in found] for (_, name), found in points(html).items()}
    assert numbers == {
        "x": [(0, 1)],
        "x.z": [(2, 3)],
        "deep.er.y": [(0, 2.5)],
        "flag": [(0, 1)],
        "histogram.low": [(0, 1)],
        "value": [(4, 7)],
    }
    texts = {row[0]: row[3] for row in json.loads(blob(html, "tables"))[0]["texts"]["0"]}
    assert texts.keys() == {"x", "deep", "huge", "histogram", "value"}
    assert texts["deep"] == '[1, {"a": null}]'


def test_the_page_says_what_it_leaves_out(tmp_path):
    write_run(tmp_path, [stat(A, 0, feature="tokens", counts={str(n): n for n in range(500)})])
    with (tmp_path / "records.jsonl").open("a") as file:
        file.write('{"step": "one", "values": {}}\n{"step": 1, "address": ["a"], "values": {}}\n')
    html = report(tmp_path).html
    assert "Left out: 2 lines without the form of a record." in html
    assert "tokens has more names of values than a page can hold." in html


def test_runs_share_operators_in_call_order_and_models_stay_apart(tmp_path):
    def listed(model, *addresses):
        return [{"model": model, "address": address} for address in addresses]

    write_run(tmp_path / "1", [{**stat(B, 0, x=1), "model": "Net"}], listed("Net", A, B))
    write_run(tmp_path / "2", [], [A, "/relu/0", C])
    write_run(tmp_path / "3", [], listed("Teacher", A) + listed("Student", A))
    operators = [tuple(row[:2]) for row in facts(report(tmp_path).html)["operators"]]
    assert operators == [("", A), ("", B), ("", "/relu/0"), ("", C), ("Teacher", A), ("Student", A)]


def test_a_line_is_quoted_only_from_a_python_file_that_is_as_the_run_saw_it(tmp_path):
    names = ["old.py", "edited.py", "notes.txt"]
    for name in names:
        (tmp_path / name).write_text(f"first\n    line of {name}\n")
    rows = [{"address": f"{name}/add/0", "source": f"{tmp_path / name}:2"} for name in [*names, "gone.py"]]
    write_run(tmp_path / "run", [stat(A, 0, x=1)], rows)
    later = (tmp_path / "old.py").stat().st_mtime + 3600
    os.utime(tmp_path / "edited.py", (later, later))
    sources = facts(report(tmp_path / "run").html)["sources"]
    assert sources[:4] == [
        [row["source"], code] for row, code in zip(rows, ["line of old.py", "", "", ""], strict=True)
    ]


def test_the_runs_own_format_comes_first_and_a_third_partys_is_offered(tmp_path, register):
    class Ternary:
        element_range = optap.runtime.ElementRange(1.0, 1.0, 1.0)

        def round_trip(self, tensor):
            return tensor.round().clamp(-1, 1)

    register("dtypes", ternary=Ternary)
    entry = {"use": "fake_quant", "format": {"name": "int8", "rounding": "stochastic"}}
    write_run(tmp_path, [stat(A, 0, x=1)], config={"features": [entry]})
    before = torch.get_rng_state()
    formats = {one.pop("name"): tuple(one.values()) for one in facts(report(tmp_path).html)["formats"]}
    assert torch.equal(torch.get_rng_state(), before)
    assert next(iter(formats)) == "int8(rounding=stochastic)"
    assert formats["fp16"] == (65504, 2**-14, 2**-24, "none")
    assert formats["fp8_e4m3"] == (448, 2**-6, 2**-9, "tensor")
    assert formats["mxfp4"] == (6, 1, 0.5, "block")
    assert formats["ternary"] == (1, 1, 1, "none")


def test_the_command_writes_into_the_folder_and_prints_the_findings(run):
    finding = f"The largest magnitude is 4, in the activation of {A} at step 3."
    result = command(run)
    assert (result.exit_code, result.stdout) == (0, f"- {finding}\nThe report is {run / 'report.html'}\n")
    assert json.loads(command(run, "--json").stdout) == {
        "path": str(run / "report.html"),
        "findings": [finding],
    }
    assert (run / "report.html").read_text(encoding="utf-8") == report(run).html


def test_select_start_and_stop_narrow_the_statistics_and_the_page_says_so(run, tmp_path):
    command(run, "--select", "b", "--start", 1, "--stop", 2, "-o", tmp_path / "new" / "part.html")
    html = (tmp_path / "new" / "part.html").read_text(encoding="utf-8")
    assert points(html)["activation", "amax"] == [(B, "", 1, 2), (B, "", 2, 3)]
    assert "shown for b from step 1 up to step 2 only, which leaves out 6 records" in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "There is no run folder"),
        (["empty"], "is no run folder"),
        (["run/records.jsonl"], "is no run folder"),
        (["run", "--select", "d"], "leave none of the 8 records"),
        (["run", "--start", "4"], "has 4 steps"),
        (["run", "-o", "run/records.jsonl"], "is no optap report"),
        (["run", "-o", "empty"], "is no file"),
        (["run", "-o", "run/records.jsonl/page.html"], "cannot be written"),
    ],
)
def test_bad_input_is_a_usage_error_and_changes_nothing(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, result = files(), command(*arguments)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())
    assert files() == before
    assert gc.isenabled()


def test_a_list_of_folders_gets_a_hint(run):
    with pytest.raises(optap.ConfigError, match=r"report\('runs/a', 'runs/b'\)"):
        report([run])


def test_a_run_without_records_is_not_silent(tmp_path):
    with pytest.warns(optap.OptapWarning, match="no records"):
        assert "There are no records." in report(write_run(tmp_path, [])).html


@pytest.mark.slow
def test_plotly_is_imported_only_when_a_page_is_made():
    code = "import sys, optap_plugins.cli.report; sys.exit('plotly' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def test_the_demo_ends_with_a_page_of_its_findings(tmp_path, monkeypatch):
    from optap_plugins.cli.demo import STAGES

    assert STAGES[-1] == "report"
    monkeypatch.setattr("optap_plugins.cli.demo.STAGES", ["training", "nan", "report"])
    result = CliRunner().invoke(main, ["demo", "-o", str(tmp_path), "--steps", "4"], catch_exceptions=False)
    assert str(tmp_path / "report.html") in result.stdout
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Birthplace of the overflow" in html
    assert "Worst underflow" in html


def test_the_histogram_of_each_peak_stays_though_all_lie_in_one_power_of_two(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.report.histograms._MOST_BETWEEN", 1)
    highs, lows = {37: 1.75, 71: math.inf, 72: math.inf}, {53: -1.5}
    records = [
        stat(A, step, max=highs.get(step, 1.125), min=lows.get(step, -1.0), histogram={"0": 5})
        for step in range(100)
    ]
    [kept] = facts(report(write_run(tmp_path, records)).html)["histograms"].values()
    assert [row[0] for row in kept] == [0, 37, 53, 64, 71, 99]
