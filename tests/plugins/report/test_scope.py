"""The report shows what a run lacks, and each all-clear says what it covers."""

import json
import math
import os
import shutil

import pytest
import torch
from click.testing import CliRunner

import optap
from forking import full_disk
from optap._cli import main
from optap_plugins.report import report
from report_runs import write_run

MODEL = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
ALL_CLEAR = "nonfinite found no NaN and no overflow where it looked."


def attach(folder, *others, **entry):
    features = [{"use": "nonfinite", "action": "record", **entry}, *others]
    return optap.attach(MODEL, {"features": features}, out=folder, resume=True)


def train(tap, steps, value=1.0):
    for _ in range(steps):
        MODEL(torch.tensor([value]))
        tap.step()


def by_kind(folder):
    return {finding.kind: finding for finding in report(folder, progress=False).conclusions}


@pytest.mark.parametrize("fault", ["full disk", "cut copy"])
def test_a_nan_in_what_is_lost_gives_no_all_clear(tmp_path, fault):
    with attach(tmp_path) as tap:
        train(tap, 3)
        if fault == "full disk":
            with pytest.warns(optap.OptapWarning), full_disk(256):
                train(tap, 2, math.nan)
                tap.detach()
        else:
            train(tap, 2, math.nan)
    os.truncate(tmp_path / "records.jsonl", 0)
    found = by_kind(tmp_path)
    assert [(kind, one.level) for kind, one in found.items()] == [
        ("lost_records", "warning"),
        ("no_nan", "note"),
    ]
    assert "steps 3 and 4" in found["lost_records"].message
    assert found["no_nan"].message == f"In 3 steps, {ALL_CLEAR} This does not cover steps 3 and 4."
    result = json.loads(CliRunner().invoke(main, ["report", str(tmp_path), "--json"]).stdout)
    assert result["coverage"][tmp_path.name]["lost"] == [[3, 4]]


@pytest.mark.parametrize(
    ("entry", "steps", "limits"),
    [
        ({}, 10, ""),
        ({"every": 4}, 3, " It covers steps 0, 4 and 8."),
        ({"start": 7}, 3, " It covers steps 7 to 9."),
        ({"windows": [[0, 4]], "select": "1"}, 5, " It covers steps 0 to 4. It looked at '1'."),
        ({"exclude": "1"}, 10, " It looked at all operators but '1'."),
        ({"backward": False}, 10, " It did not look at the gradients (backward: false)."),
        ({"ignore": "*/tanh"}, 10, " It ignored those of '*/tanh' that did no harm."),
    ],
)
def test_an_all_clear_names_the_steps_and_operators_of_its_feature(tmp_path, entry, steps, limits):
    with attach(tmp_path, **entry) as tap:
        train(tap, 10)
    found = by_kind(tmp_path)["no_nan"]
    assert (found.level, found.message) == ("fine", f"In {steps} steps, {ALL_CLEAR}{limits}")


@pytest.mark.parametrize(("further", "steps"), [(1, "step 3"), (3, "steps 3 to 5")])
def test_a_copy_of_a_live_run_keeps_and_names_the_steps_beyond_its_index(tmp_path, further, steps):
    run, copy = tmp_path / "run", tmp_path / "copy"
    with attach(run) as tap:
        train(tap, 3)
        shutil.copytree(run, copy)
        train(tap, further, math.nan)
    shutil.copy(run / "records.jsonl", copy)
    with pytest.warns(optap.OptapWarning, match=f"{steps} cannot be checked"), attach(copy) as tap:
        train(tap, 2)
    assert (copy / "records.jsonl").read_bytes() == (run / "records.jsonl").read_bytes()
    assert list(by_kind(copy)) == ["input", "lost_records"]


def test_an_entry_that_never_fired_gives_no_all_clear(tmp_path):
    def look_at_nothing():
        with pytest.warns(optap.OptapWarning, match="never fired"), attach(tmp_path, select="*/exp") as tap:
            train(tap, 2)

    look_at_nothing()
    with pytest.warns(optap.OptapWarning, match="no records to show"):
        assert not by_kind(tmp_path)
    with attach(tmp_path) as tap:
        train(tap, 3)
    look_at_nothing()
    assert by_kind(tmp_path)["no_nan"].message == f"In 3 steps, {ALL_CLEAR} It covers steps 2 to 4."


def test_it_does_not_speak_for_a_resumption_without_the_feature(tmp_path):
    with attach(tmp_path) as tap:
        train(tap, 3)
    with optap.attach(MODEL, {"features": ["probe"]}, out=tmp_path, resume=True) as tap:
        train(tap, 5, math.nan)
    assert by_kind(tmp_path)["no_nan"].message == f"In 3 steps, {ALL_CLEAR} It covers steps 0 to 2."


def test_a_plugins_all_clear_is_limited_too_and_a_run_without_its_records_is_not_left_out(tmp_path):
    write_run(tmp_path / "a", [optap.Finding("alive", "No unit is dead.", level="fine").to_record()])
    with optap.features.RunFolder.create(tmp_path / "a", resume=True) as run:
        run.write(1, [{"values": {}}])
    assert by_kind(tmp_path)["alive"].level == "fine"
    path = tmp_path / "a" / "records.jsonl"
    os.truncate(path, path.stat().st_size - 5)
    found = by_kind(tmp_path)["alive"]
    assert (found.level, found.message) == ("note", "No unit is dead. This does not cover step 1.")
    path.unlink()
    assert "steps 0 and 1 are gone" in by_kind(tmp_path)["lost_records"].message
