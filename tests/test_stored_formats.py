"""What users stored in format version 1 still opens. Never regenerate tests/data/v1."""

import math
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import optap
from optap.features import RunFolder, load_config
from optap_plugins.report import report

V1 = Path(__file__).parent / "data" / "v1"
MODEL = runpy.run_path(str(V1 / "model.py"))


def train(config, steps, **options):
    model = MODEL["Model"]()
    with optap.attach(model, config, **options) as tap:
        for _ in range(steps):
            model(MODEL["X"]).sum().backward()
            tap.step()
    return tap


def values(**query):
    return [record["values"] for record in optap.read_records(V1 / "run", **query)]


def test_the_run_folder_opens_whole():
    run = RunFolder(V1 / "run")
    assert (run.manifest["format_version"], run.steps) == (1, 3)
    assert len(values()) == len((V1 / "run" / "records.jsonl").read_text().splitlines())
    activation = {"min": -2, "max": 4, "mean": 0.75, "histogram": {"0": 1, "1": 1, "2": 1}}
    assert activation in values(feature="stats", step=2)
    [logarithm] = values(select="/log")
    assert (math.isnan(logarithm["min"]), logarithm["nan_count"]) == (True, 1)
    assert {"address": "fc/linear/0", "source": "model.py:16"} in run.operators()


def test_its_dump_opens():
    [dump] = values(feature="dump")
    stored = load_file(V1 / "run" / dump["file"])
    assert torch.equal(stored["tensor"], MODEL["X"])
    assert stored["codes"].tolist() == [[64, -127], [0, 127]]


@pytest.mark.parametrize("source", ["file", "manifest"])
def test_the_config_still_gives_the_stored_records(source, tmp_path):
    config = V1 / "optap.yaml" if source == "file" else load_config(RunFolder(V1 / "run").manifest["config"])
    again = train(config, 3, out=tmp_path).records
    stored = list(optap.read_records(V1 / "run"))
    assert [{**record, "values": None} for record in again] == [
        {**record, "values": None} for record in stored
    ]
    for new, old in zip(again, stored, strict=True):
        numbers = {name: value for name, value in old["values"].items() if isinstance(value, int | float)}
        assert {name: new["values"][name] for name in numbers} == pytest.approx(
            numbers, rel=1e-5, nan_ok=True
        )


def test_the_run_can_be_resumed_and_reported(tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    train({"features": ["stats"]}, 1, out=tmp_path / "run", resume=True)
    assert {record["step"] for record in optap.read_records(tmp_path / "run")} == {0, 1, 2, 3}
    report(tmp_path / "run", out=tmp_path / "page.html")
    assert "fc/linear/0" in (tmp_path / "page.html").read_text("utf-8")
