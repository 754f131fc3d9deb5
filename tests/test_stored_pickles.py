"""Objects that the first release pickled still load and work. Never regenerate tests/data/v1/pickles."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import optap
from optap.features import RunFolder, load_config

V1 = Path(__file__).parent / "data" / "v1"
X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def load(name):
    """The sample, after it has also been pickled and loaded by this release."""
    return pickle.loads(pickle.dumps(pickle.loads((V1 / "pickles" / f"{name}.pkl").read_bytes())))


def test_a_config_is_that_of_its_file_and_knows_its_lines():
    config = load("config")
    assert config.to_dict() == load_config(V1 / "optap.yaml").to_dict()
    assert [entry.where() for entry in config.entries[:2]] == ["optap.yaml:3", "optap.yaml:11"]
    features = [type(entry.create()).__name__ for entry in config.entries]
    assert features == ["Stats", "Stats", "Dump", "FakeQuant", "KeepPrecision", "LayersOnly"]


def test_a_config_can_be_attached():
    model = torch.nn.ReLU()
    with optap.attach(model, load("config_of_dict")) as tap:
        model(X)
    assert {(record["feature"], record["address"]) for record in tap.records} == {("probe", "/relu/0")}


def test_a_config_loads_in_a_process_that_has_not_imported_optap():
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb')).entries))"
    assert (
        subprocess.check_output([sys.executable, "-c", code, V1 / "pickles" / "config.pkl"]).strip() == b"6"
    )


def test_a_descriptor_has_its_layout_and_values():
    descriptor = load("descriptor")
    assert (descriptor.shape, descriptor.strides) == ((2, 2), (1, 2))
    assert torch.equal(descriptor.to_tensor(), X.T)


def test_a_run_folder_reads_its_run():
    # A sample would hold an absolute path, so this makes the object as pickle would from the old fields.
    folder = pickle.loads(b"coptap.features._run_folder\nRunFolder\n)\x81.")
    vars(folder).update(path=V1 / "run", manifest={}, _journal=None, _steps=0)
    assert (type(folder), folder.steps) == (RunFolder, 3)


def test_a_function_and_a_protocol_are_found_under_their_first_names():
    assert pickle.loads(b"coptap.features._records\nread_records\n.") is optap.read_records
    assert pickle.loads(b"coptap.features._recorder\nSink\n.") is optap.features.Sink


def test_the_results_of_analyses_can_be_read_and_printed():
    comparison, nan_report, plan = load("comparison"), load("nan_report"), load("plan")
    assert (comparison.ok, comparison.culprit) == (False, "/linear/0")
    assert "weight differs in 1 of 4 elements" in str(comparison)
    assert [finding["address"] for finding in nan_report.findings] == ["/log/0"]
    assert "log makes a NaN from finite inputs." in str(nan_report)
    assert "The budget of 1e-06 cannot be met." in str(plan)


def test_a_report_gets_the_defaults_of_newer_fields():
    report = load("report")
    assert (report.findings, report.html, report.conclusions) == (["A finding."], "<p>A page.</p>", [])


def test_a_class_that_never_existed_is_still_an_error():
    with pytest.raises(AttributeError, match="Nothing"):
        pickle.loads(b"coptap.features._config\nNothing\n.")
