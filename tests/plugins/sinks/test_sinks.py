import csv
import json
import logging
import math

import pytest
import structlog

import optap
from optap.features import load_config
from optap_plugins.run_store.recorder import Recorder


def record(step=0, address="fc/linear/0", **values):
    return {
        "step": step,
        "feature": "stats",
        "entry": 0,
        "address": address,
        "tensor": "weight",
        "values": values,
    }


def send(sink, *records, out=None, resume=False):
    recorder = Recorder(load_config({"sinks": [sink]}), out, resume)
    recorder.write(records[0]["step"], list(records))
    recorder.close()


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_jsonl_beside_a_run_folder_writes_nothing_twice(tmp_path):
    send("jsonl", record(x=1), out="run")
    assert list(optap.read_records("run")) == [record(x=1)]


def test_jsonl_without_a_run_folder_writes_a_file_that_reads_back():
    send({"use": "jsonl", "path": "logs/a.jsonl"}, record(x=-math.inf))
    assert list(optap.read_records("logs/a.jsonl")) == [record(x=-math.inf)]


def test_csv_has_a_row_for_each_value_at_full_precision(tmp_path):
    send("csv", record(mean=-0.1 - 0.2, histogram={"-3": 7}, shape=[2, 3], amax=math.nan), out="run")
    found = rows(tmp_path / "run" / "records.csv")
    assert {(row["step"], row["address"], row["tensor"]) for row in found} == {("0", "fc/linear/0", "weight")}
    expected = {"mean": "-0.30000000000000004", "histogram.-3": "7", "shape": "[2,3]", "amax": "nan"}
    assert {row["name"]: row["value"] for row in found} == expected


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", "\t=1", "\r=1", "  =1"])
def test_csv_cells_that_a_spreadsheet_would_run_stay_text(tmp_path, text):
    send("csv", record(address=text, **{text: text}))
    [row] = rows(tmp_path / "records.csv")
    assert row["address"] == row["name"] == row["value"] == f"'{text}"


def test_csv_continues_on_resume_with_one_header_even_after_half_a_line(tmp_path):
    send("csv", record(0, x=1), out="run")
    with (tmp_path / "run" / "records.csv").open("a") as file:
        file.write("1,sta")
    send("csv", record(1, x=2), out="run", resume=True)
    assert [row["value"] for row in rows(tmp_path / "run" / "records.csv")] == ["1", "2"]


def test_a_file_that_exists_is_replaced_only_on_request(tmp_path):
    (tmp_path / "records.csv").write_text("precious")
    with pytest.raises(optap.ConfigError, match="exists.*overwrite"):
        send("csv", record(x=1))
    assert (tmp_path / "records.csv").read_text() == "precious"
    send({"use": "csv", "overwrite": True}, record(x=1))
    assert [row["value"] for row in rows(tmp_path / "records.csv")] == ["1"]


def test_no_sink_writes_into_the_run_folders_own_files():
    with pytest.raises(optap.ConfigError, match="run folder's own file"):
        send({"use": "csv", "path": "records.jsonl"}, record(), out="run")


def test_console_prints_whole_addresses_as_text_and_leaves_stdout_alone(capsys):
    address = "[bold]:smile:\x1b[2J" + "long." * 30 + "fc/linear/0"
    send("console", record(7, address, mean=0.123456, amax=math.inf))
    out, err = capsys.readouterr()
    title, head, _, row = err.strip().splitlines()
    assert (out, title, head.split()) == ("", "step 7: stats", ["address", "tensor", "mean", "amax"])
    assert row.split() == [address.replace("\x1b", "\\x1b"), "weight", "0.1235", "inf"]


def test_console_says_how_many_rows_it_left_out(capsys):
    send({"use": "console", "max_rows": 2, "stream": "stdout"}, *(record(x=n) for n in range(5)))
    out = capsys.readouterr().out
    assert (out.count("fc/linear/0"), "and 3 more" in out) == (2, True)


def test_structlog_goes_through_the_hosts_structlog_setup():
    try:
        with structlog.testing.capture_logs() as events:
            send({"use": "structlog", "level": "warning"}, record(x=1.5))
    finally:
        structlog.reset_defaults()
    assert events == [{"event": "record", "log_level": "warning", **record(x=1.5)}]


def test_structlog_falls_back_to_stdlib_logging_and_configures_nothing(caplog):
    with caplog.at_level(logging.INFO):
        handlers = list(logging.root.handlers)
        send("structlog", record(x=1.5))
        assert (logging.root.handlers, structlog.is_configured()) == (handlers, False)
    assert [json.loads(message) for message in caplog.messages] == [{"event": "record", **record(x=1.5)}]


def test_structlog_with_no_logging_setup_prints_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("alone"), "propagate", False)
    send({"use": "structlog", "logger": "alone"}, record(x=1.5))
    assert json.loads(capsys.readouterr().err)["values"] == {"x": 1.5}


def test_figures_of_some_ranks_or_of_partial_sums_are_labelled_as_such(tmp_path, capsys):
    qualified = record(x=1) | {"ranks": 3, "partial": True}
    send("csv", qualified)
    [row] = rows(tmp_path / "records.csv")
    assert (row["ranks"], row["partial"], row["name"]) == ("3", "True", "x")
    send("console", qualified)
    _, head, _, row = capsys.readouterr().err.strip().splitlines()
    assert (head.split()[2:], row.split()[2:]) == (["ranks", "partial", "x"], ["3", "True", "1"])
