"""Each test reads the events back with TensorBoard's own reader."""

import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import optap


def events(folder):
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def write(folder, *records):
    sink = optap.plugins.create("sink", "tensorboard", path=folder)
    sink.open(folder=None, resume=False)
    sink.write(3, records)
    # Read before closing: each step must be on disk.
    found = events(folder)
    sink.close()
    return found


def test_a_tapped_and_resumed_run_gives_one_curve_and_a_histogram(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    stats = {"use": "stats", "tensors": "activation", "stats": ["amax", "histogram"]}
    for scale in (1, 2):
        with optap.attach(
            model, {"features": stats, "sinks": "tensorboard"}, out=tmp_path, resume=True
        ) as tap:
            model(scale * torch.tensor([0.125, -0.2, 0.5, 0.0]))
            tap.step()
    found = events(tmp_path / "tensorboard")
    curve = found.Scalars("0/linear/0/activation/stats.0/amax")
    assert [(point.step, point.value) for point in curve] == [(0, 0.5), (1, 1.0)]
    histogram = found.Histograms("0/linear/0/activation/stats.0/histogram")[0].histogram_value
    assert (histogram.min, histogram.bucket_limit, histogram.bucket) == (-3, [-2, -1, 0], [2, 0, 1])


def test_records_that_differ_in_any_label_get_different_tags(tmp_path):
    base = {"feature": "f", "entry": 0, "address": "/add/0", "tensor": "output", "values": {"x": 1}}
    labels = {"entry": 1, "model": "m", "gemm": "fprop", "visit": 0, "rank": 0, "output": 1, "partial": True}
    tags = write(tmp_path, base, *({**base, key: value} for key, value in labels.items())).Tags()["scalars"]
    assert len(set(tags)) == 8
    assert "(root)/add/0/output/f.0/x" in tags


def test_every_kind_of_value_is_written(tmp_path):
    values = {
        "nan": math.nan,
        "huge": 1e300,
        "ok": True,
        "in": {"a": 2},
        "note": "# <b>",
        "none": None,
        "histogram": {},
    }
    found = write(tmp_path, {"feature": "f", "values": values})
    scalars = {tag.removeprefix("(run)/f/"): found.Scalars(tag)[0].value for tag in found.Tags()["scalars"]}
    assert scalars == pytest.approx({"nan": math.nan, "huge": math.inf, "ok": 1, "in/a": 2}, nan_ok=True)
    assert found.Tensors("(run)/f/note")[0].tensor_proto.string_val == [b"    # <b>"]


def test_a_path_that_is_a_file_is_refused_before_the_run(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.raises(optap.ConfigError, match="is a file"):
        optap.attach(torch.nn.ReLU(), {"sinks": "tensorboard"}, out=tmp_path)


def test_findings_of_one_kind_are_one_text(tmp_path):
    findings = [optap.Finding("dead", "# <b>", level="fault", address=f"{n}/relu/0") for n in range(2)]
    found = write(tmp_path, *(finding.to_record() for finding in findings))
    assert found.Tags()["tensors"] == ["findings/fault/dead"]
    [text] = found.Tensors("findings/fault/dead")[0].tensor_proto.string_val
    assert text.splitlines() == [b"    fault: 0/relu/0: # <b>", b"    fault: 1/relu/0: # <b>"]


def test_a_resumed_run_gets_the_steps_that_the_event_files_lack(tmp_path):
    model = torch.nn.Linear(1, 1)
    config = {"features": {"use": "stats", "tensors": "activation", "stats": "max"}, "sinks": "tensorboard"}
    for attempt in range(2):
        with optap.attach(model, config, out=tmp_path, resume=True) as tap:
            for _ in range(3):
                model(torch.tensor([float(tap.current_step)]))
                tap.step()
        if not attempt:  # as if it were killed in the middle of its last event
            [file] = (tmp_path / "tensorboard").iterdir()
            file.write_bytes(file.read_bytes()[:-10])
    curve = events(tmp_path / "tensorboard").Scalars("(root)/linear/0/activation/stats.0/max")
    assert [(point.step, point.value) for point in curve] == [(step, step) for step in range(6)]


def test_the_loss_the_rate_and_the_gradient_norm_are_curves(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 2.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    with optap.attach(model, {"features": "training", "sinks": "tensorboard"}, out=tmp_path):
        model(torch.tensor([3.0])).sum().backward()
        optimizer.step()
    found = events(tmp_path / "tensorboard")
    values = [found.Scalars(f"(run)/training.0/{name}")[0].value for name in ("loss", "lr", "grad_norm")]
    assert values == [6, 0.25, 3]
