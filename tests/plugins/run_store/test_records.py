import json
import math
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import optap
from optap.features import RunFolder, load_config
from optap_plugins.run_store.recorder import Recorder


def record(step, address="fc/linear/0", feature="stats", **values):
    return {"step": step, "feature": feature, "address": address, "values": values}


def recorder(out, resume=False, **config):
    return Recorder(load_config(config), out, resume)


def write(folder, steps):
    with RunFolder.create(folder) as run:
        for step, records in enumerate(steps):
            run.write(step, records)


def steps_in(folder, **filters):
    return [found["step"] for found in optap.read_records(folder, **filters)]


def append(folder, text):
    with (folder / "records.jsonl").open("a") as file:
        file.write(text)


TEXT = (
    st.sampled_from(["NaN", "nan", "inf", "$float", "$$float", '{"$float":"nan"}', "\u2028\n\ud800"])
    | st.text()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([math.nan, -math.inf]) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(VALUES)
def test_any_value_is_strict_json_and_comes_back_exactly(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("run")
    written = record(0, value=value, lookalike={"$float": "nan"}) if value else record(0, value=value)
    write(folder, [[written]])
    json.loads((folder / "records.jsonl").read_text(), parse_constant=pytest.fail)
    assert repr(list(optap.read_records(folder))) == repr([written])


def test_the_manifest_holds_version_config_rules_and_versions(tmp_path, register):
    register("operator_rules", mine=list)
    recorder(tmp_path, features=[{"use": "stats", "every": 2}], rules="mine").close()
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["rules"]) == (1, ["mine"])
    assert manifest["config"]["features"] == [{"use": "stats", "every": 2}]
    assert manifest["versions"].items() >= {"torch": torch.__version__, "optap": optap.__version__}.items()


def test_a_plugin_writes_its_own_details_and_records(tmp_path):
    with RunFolder.create(tmp_path / "a" / "b", details={"limit": math.inf}) as run:
        run.write(0, [{"feature": "mine", "values": {"row": torch.tensor([1.0, math.inf])}}])
    run = RunFolder(tmp_path / "a" / "b")
    assert (run.manifest["details"], run.steps) == ({"limit": math.inf}, 1)
    assert list(optap.read_records(run.path)) == [
        {"step": 0, "feature": "mine", "values": {"row": [1, math.inf]}}
    ]
    with pytest.raises(optap.OptapError, match="not open for writing"):
        run.write(1, [])


def test_a_folder_that_holds_a_run_is_refused_and_untouched(tmp_path):
    write(tmp_path, [[record(0)]])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(optap.OptapError, match="holds a run already.*resume=True"):
        recorder(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_resume_continues_after_steps_that_wrote_no_record(tmp_path):
    write(tmp_path, [[record(0)], [], []])
    resumed = recorder(tmp_path, resume=True, features="stats")
    assert resumed.first_step == 3
    resumed.write(3, [record(3)])
    resumed.close()
    assert steps_in(tmp_path) == [0, 3]
    [later] = RunFolder(tmp_path).manifest["resumed"]
    assert (later["step"], later["config"]["features"]) == (3, [{"use": "stats"}])


def test_resume_in_a_new_folder_starts_a_run(tmp_path):
    with RunFolder.create(tmp_path / "new", resume=True) as run:
        assert run.steps == 0


def test_wherever_a_write_is_cut_the_resumed_run_has_each_record_once(tmp_path):
    lines = "".join(json.dumps(record(2, address)) + "\n" for address in "ab")
    # A cut at the end of the first line leaves no sign, and counts as a finished step.
    for cut in (1, 20, len(lines) // 2 + 1, len(lines) - 2, len(lines) - 1, len(lines)):
        folder = tmp_path / str(cut)
        write(folder, [[record(0)], []])
        append(folder, lines[:cut])
        assert steps_in(folder)[0] == 0
        with RunFolder.create(folder, resume=True) as run:
            for step in range(run.steps, 4):
                run.write(step, [record(step, address) for address in "ab"])
        assert steps_in(folder) == [0, 2, 2, 3, 3]


def test_a_copy_without_the_step_count_resumes_after_its_last_record(tmp_path):
    write(tmp_path, [[record(0)], [record(1)]])
    (tmp_path / "progress.json").unlink()
    append(tmp_path, '{"step": 2, "fea')
    with RunFolder.create(tmp_path, resume=True) as run:
        assert run.steps == 2
    assert steps_in(tmp_path) == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and file locks")
def test_a_live_run_reads_and_is_locked_and_after_kill_9_reads_and_resumes(tmp_path):
    script = (
        "import sys; from optap.features import RunFolder\n"
        "run = RunFolder.create(sys.argv[1])\n"
        "for step in range(5): run.write(step, [{'values': {}}] * (step < 3))\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        process.stdout.readline()
        assert steps_in(tmp_path) == [0, 1, 2]
        with pytest.raises(optap.OptapError, match="Another process is writing"):
            recorder(tmp_path, resume=True)
        process.send_signal(signal.SIGKILL)
    with RunFolder.create(tmp_path, resume=True) as run:
        assert (run.steps, steps_in(tmp_path)) == (5, [0, 1, 2])


def test_a_full_disk_is_reported_once_and_later_steps_are_whole(tmp_path):
    resource = pytest.importorskip("resource")
    run = recorder(tmp_path, sinks="csv")
    run.write(0, [record(0, x=0)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(optap.OptapWarning) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            for step in (1, 2):
                run.write(step, [record(step, x=1)] * 100)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        run.write(3, [record(3, x=3)])
        run.close()
    assert ["failed at step 1" in str(warning.message) for warning in caught] == [True, True, False, False]
    assert "lacks 200 of this run's records" in str(caught[-1].message)
    assert steps_in(tmp_path) == [0, 3]
    assert [line[0] for line in (tmp_path / "records.csv").read_text().splitlines()] == ["s", "0", "3"]


@pytest.mark.parametrize("method", ["open", "write", "close"])
def test_a_failing_sink_stops_nothing_even_where_warnings_are_errors(tmp_path, register, caplog, method):
    def fail(*args, **kwargs):
        raise ConnectionError("gone")

    register("sinks", flaky=type("Flaky", (), {"write": lambda *args: None, method: fail}))
    with warnings.catch_warnings(action="error"):
        run = recorder(tmp_path, sinks=["flaky", {"use": "jsonl", "path": "copy.jsonl"}])
        run.write(0, [record(0)])
        run.close()
    assert "'flaky'" in caplog.text
    assert "ConnectionError: gone" in caplog.text
    assert steps_in(tmp_path) == steps_in(tmp_path / "copy.jsonl") == [0]


def test_a_sink_that_refuses_its_options_leaves_no_run_folder(tmp_path):
    with pytest.raises(optap.ConfigError, match=r"sinks\[0\]: .* is a folder"):
        recorder(tmp_path / "run", sinks=[{"use": "csv", "path": tmp_path}])
    assert not list(tmp_path.iterdir())


def test_recent_records_are_bounded():
    class Counting:
        def inspect_tensor(self, site, tensor):
            for number in range(30_000):
                site.record(number=number)

    model = torch.nn.Linear(1, 1)
    with optap.attach(model, {"features": [{"use": Counting(), "tensors": "output"}]}) as tap:
        model(torch.ones(1))
    assert (len(tap.records), tap.records[-1]["values"]["number"]) == (10_000, 29_999)


def test_without_a_run_store_a_tap_works_and_a_run_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "essential-run-store")
    model = torch.nn.Linear(1, 1)
    with optap.attach(
        model, {"features": [{"use": "stats", "stats": "max", "tensors": "activation"}]}
    ) as tap:
        model(torch.tensor([3.0]))
    assert [found["values"] for found in tap.records] == [{"max": 3.0}]
    with pytest.raises(optap.PluginError, match="need a run_store plugin"):
        optap.attach(model, out=tmp_path / "run")
    monkeypatch.delenv("OPTAP_BLOCK")
    with pytest.raises(optap.PluginError, match="need a run_store plugin"):
        optap.attach(model, {"block": ["essential-run-store"]}, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run(tmp_path):
    steps = [
        [record(0, "a.mlp/mul/0", x=1.5)],
        [record(1, "b/add/0", "probe")],
        [{"step": 2, "feature": "nan"}],
    ]
    write(tmp_path, [*steps, [{**record(3, "a.mlp/mul/0"), "visit": 1}]])
    return tmp_path


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        ({"select": "a"}, [0, 3]),
        ({"select": ["*/add", "*/mul@0"]}, [0, 1]),
        ({"select": "*@1"}, [3]),
        ({"feature": "Probe"}, [1]),
        ({"feature": ["probe", "nan"]}, [1, 2]),
        ({"step": 0}, [0]),
        ({"step": range(2, 10**12)}, [2, 3]),
        ({"step": [1, 3], "feature": "stats", "select": "*/mul"}, [3]),
    ],
)
def test_records_are_filtered_by_selector_feature_and_step(run, filters, steps):
    assert steps_in(run, **filters) == steps


@pytest.mark.parametrize(
    ("filters", "message"), [({"select": "c"}, "selects no"), ({"feature": "stat"}, "'stats'")]
)
def test_a_misspelled_filter_is_not_silent(run, filters, message):
    with pytest.warns(optap.OptapWarning, match=message):
        assert steps_in(run, **filters) == []


def test_records_load_into_pandas_in_one_line(run):
    table = pytest.importorskip("pandas").json_normalize(optap.read_records(run))
    assert (list(table["step"]), table["values.x"][0]) == ([0, 1, 2, 3], 1.5)


def test_reading_is_lazy(run):
    records = optap.read_records(run)
    append(run, json.dumps(record(4)) + "\n")
    assert [found["step"] for found in records] == [0, 1, 2, 3, 4]


def test_a_damaged_line_is_named_and_the_rest_is_read(run):
    append(run, '{"step": 4, "va\n\n17\n' + json.dumps(record(5)) + "\n")
    with pytest.warns(optap.OptapWarning, match=r"records.jsonl:5: .* Skipped 2"):
        assert steps_in(run) == [0, 1, 2, 3, 5]


def test_a_newer_format_is_refused_at_once(run):
    (run / "manifest.json").write_text('{"format_version": 2}')
    for opener in (optap.read_records, RunFolder, lambda folder: recorder(folder, resume=True)):
        with pytest.raises(optap.OptapError, match="format version 2.*Upgrade optap"):
            opener(run)


def test_a_wrong_folder_is_refused_at_once_and_points_to_the_runs_below(tmp_path):
    write(tmp_path / "a", [])
    with pytest.raises(optap.OptapError, match=r"no run folder.*Runs below it: .*a\."):
        optap.read_records(tmp_path)
    with pytest.raises(optap.OptapError, match="There is no run folder"):
        optap.read_records(tmp_path / "b")


def test_a_folder_can_be_checked_before_the_work_without_being_made(tmp_path):
    RunFolder.check_free(tmp_path / "new" / "run")
    assert list(tmp_path.iterdir()) == []
    RunFolder.create(tmp_path / "run").close()
    with pytest.raises(optap.OptapError, match="holds a run already"):
        RunFolder.check_free(tmp_path / "run")
    for path in (tmp_path / "run" / "manifest.json", tmp_path / "run" / "manifest.json" / "below"):
        with pytest.raises(optap.OptapError, match="cannot be written"):
            RunFolder.check_free(path)
