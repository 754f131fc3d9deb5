"""A third party's finding in every output, and the findings that the analyses give."""

import copy
import html
import json
import re

import pytest
import structlog
import torch
from click.testing import CliRunner

import optap
from optap import Finding
from optap._cli import main
from optap_plugins.analysis import compare, find_nan, tune
from optap_plugins.findings import FindingLog
from optap_plugins.report import report
from report_runs import write_run

SENTENCE = "/relu/0, output, step 0: All are <b>zero</b>."
DEAD, ALIVE = [-1.0, -2.0], [1.0, 2.0]


class DeadUnits:
    default_tensors = ("output",)

    def inspect_tensor(self, site, tensor):
        if not tensor.any():
            Finding("dead_units", "All are <b>zero</b>.", level="fault", advice="Lower the rate.").record(
                site
            )


@pytest.fixture(autouse=True)
def _plugin(register, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register("features", dead=DeadUnits)


def run(values, *, steps=1, sinks=(), alongside=()):
    model = torch.nn.ReLU()
    with optap.attach(
        model, {"features": [*alongside, {"use": "dead"}], "sinks": list(sinks)}, out="run"
    ) as tap:
        for _ in range(steps):
            model(torch.tensor(values))
            tap.step()
    return "run"


def test_it_heads_the_report_before_a_lesser_one_of_ours():
    page = report(run(DEAD, alongside=[{"use": "stats", "stats": "amax"}]))
    assert [(one.kind, one.level) for one in page.conclusions] == [
        ("dead_units", "fault"),
        ("largest_value", "note"),
    ]
    head = re.search(r'<article class="finding (\w+)">(.*?)</article>', page.html, re.DOTALL)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", "", head[2])).split())
    assert (head[1], page.findings[0]) == ("fault", SENTENCE)
    assert words.startswith(f"Dead units {SENTENCE}")
    assert words.endswith("Lower the rate.")


def test_the_report_command_prints_it():
    lines = CliRunner().invoke(main, ["report", run(DEAD)]).stdout.splitlines()
    assert (lines[0], lines[-2]) == (f"- fault: {SENTENCE}", "  Next: Lower the rate.")
    assert json.loads(CliRunner().invoke(main, ["report", "run", "--json"]).stdout)["findings"] == [SENTENCE]


def test_the_console_prints_it_once_and_reminds_at_powers_of_ten(capsys):
    run(DEAD, steps=12, sinks=["console"])
    assert capsys.readouterr().err.splitlines() == [
        f"- fault: {SENTENCE}",
        "  Next: Lower the rate.",
        f"- fault: {SENTENCE} It was found on 10 steps, the last being 9.",
        "  Next: Lower the rate.",
    ]
    assert len(list(optap.read_records("run"))) == 12


def test_structlog_gets_a_fault_as_an_error():
    try:
        with structlog.testing.capture_logs() as events:
            run(DEAD, steps=2, sinks=["structlog"])
    finally:
        structlog.reset_defaults()
    [event] = events
    assert (event["event"], event["log_level"], event["address"]) == ("finding", "error", "/relu/0")
    assert str(Finding.from_record(event)) == SENTENCE


@pytest.mark.parametrize("values", [DEAD, ALIVE])
def test_the_run_command_ends_with_it_and_keeps_the_scripts_status(tmp_path, values):
    (tmp_path / "dead.yaml").write_text("features: [{use: dead}]")
    (tmp_path / "train.py").write_text(f"import torch\ntorch.nn.ReLU()(torch.tensor({values}))")
    result = CliRunner().invoke(main, ["run", "-c", "dead.yaml", "-o", "out", "train.py"])
    assert (result.exit_code, result.stdout) == (0, "")
    end = f"optap: 1 finding:\n- fault: ReLU, {SENTENCE}\n  Next: Lower the rate.\n"
    assert result.stderr.endswith(end) if values == DEAD else "finding:" not in result.stderr


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_a_healthy_run_shows_none(capsys):
    assert report(run(ALIVE, sinks=["console"])).conclusions == []
    assert capsys.readouterr().err == ""


def test_terminal_codes_in_a_finding_stay_text():
    finding = Finding("odd", "\x1b[2J[bold]", advice="\x1b[1m", source="\x1b[0m")
    write_run("run", [finding.to_record()])
    out = CliRunner().invoke(main, ["report", "run"], color=True).stdout
    assert (out.count("\\x1b"), "\x1b[2J" in out, "[bold]" in out) == (3, False, True)


def test_one_kind_at_many_places_is_one_finding_and_a_table():
    findings = [
        Finding("dead", "Dead.", address=f"{n}/relu/0", step=step) for step in (3, 4) for n in range(6)
    ]
    page = report(write_run("run", [one.to_record() for one in findings]))
    assert page.findings == [
        "0/relu/0, step 3: Dead. It was found on 2 steps, the last being 4. "
        "It was also found at 1/relu/0, 2/relu/0, 3/relu/0 and 2 more."
    ]
    assert "5/relu/0" in page.html.partition('data-section="findings"')[2]


def test_findings_fold_only_if_they_say_the_same_of_their_places():
    messages = {
        "a/relu/0": "a/relu/0 overflows fp16 by 1.5e+03.",
        "b/tanh/0": "b/tanh/0 overflows fp16 by 1,200.",
        "c/relu/0": "c/relu/0 overflows fp8 by 2.",
        "d/relu/0": "It underflows.",
    }
    records = [Finding("range", text, address=place, step=0).to_record() for place, text in messages.items()]
    assert report(write_run("run", records)).findings == [
        "step 0: a/relu/0 overflows fp16 by 1.5e+03. It was also found at b/tanh/0.",
        "step 0: c/relu/0 overflows fp8 by 2.",
        "d/relu/0, step 0: It underflows.",
    ]


def test_a_second_message_at_one_place_is_news():
    log = FindingLog()
    messages = ["It is NaN.", "It is NaN.", "It is infinite."]
    shown = [log.add(Finding("bad", text, address="/exp/0", step=step)) for step, text in enumerate(messages)]
    assert [one and one.message for one in shown] == ["It is NaN.", None, "It is infinite."]


def test_a_kind_of_many_wordings_says_so_and_pushes_out_no_other():
    log = FindingLog()
    for length in range(1, 100):
        log.add(Finding("token", f"It is {'x' * length}."))
    log.add(Finding("other", "Other."))
    *tokens, last, other = log.summary()
    assert [one.message for one in tokens] == ["It is x.", "It is xx.", "It is xxx.", "It is xxxx."]
    assert last.message.startswith("It is xxxxx. Others of its kind")
    assert other.kind == "other"


def test_no_number_of_notes_pushes_out_a_fault():
    log = FindingLog()
    for number in range(100):
        log.add(Finding(f"note_{number}", "A note.", level="note"))
    log.add(Finding("broken", "Broken.", level="fault"))
    kinds = [one.kind for one in log.summary()]
    assert (kinds[0], len(kinds), kinds[-1]) == ("broken", 32, "too_many_kinds")


def test_a_record_with_a_finding_and_numbers_shows_both(capsys):
    record = Finding("dead", "Dead.", address="/relu/0").to_record()
    record["values"]["share"] = 0.875
    optap.plugins.create("sink", "console").write(0, [record])
    err = capsys.readouterr().err
    assert "0.875" in err
    assert err.endswith("- warning: /relu/0: Dead.\n")


@pytest.mark.parametrize("is_healthy", [False, True])
def test_each_analysis_gives_the_findings_that_head_its_report(is_healthy):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 4))
    other, example = copy.deepcopy(model), torch.randn(8, 16)
    with torch.no_grad():
        other[1].weight *= 1 if is_healthy else 1e6
    results = {
        "compare": compare(model, other, example, out="compare"),
        "nan": find_nan(other.half(), example.half() * 10, out="nan"),
        "tune": tune(
            model,
            [example],
            format="int8",
            max_error=1 if is_healthy else 1e-9,
            holdout=[example],
            out="tune",
        ),
    }
    levels = {name: result.conclusions[0].level for name, result in results.items()}
    faulty = {"compare": "fault", "nan": "fault", "tune": "warning"}
    assert levels == (dict.fromkeys(results, "fine") if is_healthy else faulty)
    for name, result in results.items():
        given, shown = result.conclusions[0], report(name).conclusions[0]
        assert (given.kind, given.level, given.address) == (shown.kind, shown.level, shown.address)
    if not is_healthy:
        assert {results[name].conclusions[0].address for name in ("compare", "nan")} == {"1/linear/0"}
