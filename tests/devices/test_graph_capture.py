"""A tapped model under graph capture, as with ``torch.cuda.graph``."""

import json

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import optap
from format_oracle import reference
from optap_plugins.autotap import ScriptObserver
from optap_plugins.cli.doctor import doctor
from optap_plugins.cli.nan import nan
from optap_plugins.cli.script import Script
from optap_plugins.doctor.verdict import Verdict
from tapping import Lambda

pytestmark = pytest.mark.usefixtures("on_device")
OBSERVERS = [
    {"use": "stats", "tensors": ["activation", "weight", "output", "gradient", "wgrad"]},
    {"use": "quant_stats", "formats": ["mxfp4"]},
    {"use": "nonfinite", "action": "raise"},
    {"use": "dump"},
]


def warns_once():
    return pytest.warns(optap.OptapWarning, match="tapped while a CUDA graph")


@pytest.mark.parametrize("entry", OBSERVERS, ids=lambda entry: entry["use"])
def test_an_observer_adds_nothing_to_a_graph_and_records_nothing_of_it(sim, tmp_path, entry):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)

    def capture_step():
        model.zero_grad()
        with sim.count() as counted, sim.capture() as graph:
            y = model(x)
            y.square().sum().backward()
        return graph, y, counted.kernels

    kernels = capture_step()[2]
    with warns_once() as caught, optap.attach(model, {"features": [entry]}, out=tmp_path) as tap:
        with tap.outside() if entry["use"] == "nonfinite" else torch.enable_grad():
            graph, y, tapped_kernels = capture_step()
        tap.step()
    assert (len(caught), tap.records, tapped_kernels) == (1, [], kernels)
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize(
    "entry", [*OBSERVERS, {"use": "doctor"}, {"use": "record"}], ids=lambda it: it["use"]
)
def test_a_graph_that_was_captured_under_an_observer_gives_the_plain_gradients(capture, tmp_path, entry):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    with pytest.warns(optap.OptapWarning), optap.attach(model, {"features": [entry]}, out=tmp_path):
        with capture() as graph:
            model(x).sum().backward()
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(8, 8))


def test_a_step_inside_a_capture_leaves_the_results_of_the_warm_up_for_the_next(capture):
    model, x = Lambda(lambda _, x: x * 2), torch.tensor([1.0, 3])
    config = {"features": [{"use": "stats", "stats": ["max"], "tensors": ["output"]}]}
    with warns_once(), optap.attach(model, config) as tap:
        model(x)
        with capture():
            model(x * 10)
            tap.step()
        assert tap.current_step == 0
        tap.step()
    assert [(record["step"], record["values"]) for record in tap.records] == [(0, {"max": 6})]


def test_a_module_may_capture_inside_its_own_forward(capture):
    def forward(module, x):
        with capture() as graph:
            y = x.exp()
        graph.replay()
        return y + 1

    model = Lambda(forward)
    config = {"features": [{"use": "stats", "stats": ["max"], "tensors": ["output"]}, OBSERVERS[2]]}
    with warns_once(), optap.attach(model, config) as tap:
        model(torch.zeros(2))
    assert [(record["address"], record["values"]) for record in tap.records] == [("/add/0", {"max": 2})]


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_graph_rounds_the_weights_of_each_replay(capture, format):
    model, x = nn.Linear(32, 8, bias=False), torch.randn(4, 32)
    config = {"features": [{"use": "fake_quant", "format": format}]}
    with warns_once(), optap.attach(model, config) as tap, torch.no_grad():
        model(x)  # the warm-up, whose rounded weight must not get into the graph
        with capture() as graph:
            y = model(x)
        tap.step()
        model.weight.normal_()
    graph.replay()
    rounded = (reference(tensor.detach().cpu(), format) for tensor in (x, model.weight))
    torch.testing.assert_close(y.cpu(), F.linear(*rounded))


@pytest.mark.parametrize(
    ("format", "reason"),
    [("int8(rounding=stochastic)", "same random numbers"), ("fp8_e4m3(scaling=delayed)", "history")],
)
def test_a_format_that_a_graph_would_freeze_is_refused(capture, format, reason):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    config = {"features": [{"use": "fake_quant", "format": format}]}
    with warns_once(), pytest.raises(optap.OptapError, match=f"inside a CUDA graph.*{reason}"):
        with optap.attach(model, config), capture():
            model(x)


def test_a_script_that_captures_its_whole_step_is_tapped_up_to_there(capture):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    config = {"features": [{"use": "stats", "tensors": ["output"]}]}
    with warns_once(), optap.Tap(config) as tap, ScriptObserver(tap):
        step()
        with capture() as graph:
            step()
        before = model.bias.detach().clone()
        graph.replay()
    assert [record["step"] for record in tap.records] == [0]
    torch.testing.assert_close(model.bias.detach(), before - 0.4)


def train(capture, *, with_graph, bad_step=None):
    """Three steps of warm-up, and five more that may be a graph's replays."""
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for number in range(8):
        if number == 3 and with_graph:
            with capture() as graph:
                step()
        x.normal_().mul_(torch.nan if number == bad_step else 1)
        graph.replay() if number >= 3 and with_graph else step()


def verdict_of(command, monkeypatch, capture, **options):
    monkeypatch.setattr(Script, "run", lambda _: train(capture, **options))
    result = CliRunner().invoke(command, ["--json", __file__])
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize("command", [nan, doctor], ids=["nan", "doctor"])
@pytest.mark.parametrize(("with_graph", "status"), [(True, 2), (False, 0)])
def test_a_script_that_replays_a_graph_gets_no_all_clear(capture, monkeypatch, command, with_graph, status):
    found, verdict = verdict_of(command, monkeypatch, capture, with_graph=with_graph)
    assert (found, verdict["findings"]) == (status, [])
    assert ["CUDA graph" in sentence for sentence in verdict["unchecked"]] == [True] * with_graph


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_the_last_step_before_a_graph_is_not_blamed_for_a_nan_of_a_replay(capture, monkeypatch):
    status, verdict = verdict_of(doctor, monkeypatch, capture, with_graph=True, bad_step=6)
    (finding,) = verdict["findings"]
    assert status == 1 and "replay" in finding["values"]["message"] and "source" not in finding["values"]


@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize(("with_graph", "outcome"), [(True, "unknown"), (False, "ok")])
def test_the_records_of_doctor_say_that_a_graph_was_captured(capture, with_graph, outcome):
    with optap.Tap({"features": ["doctor"]}) as tap, ScriptObserver(tap):
        train(capture, with_graph=with_graph)
    assert Verdict.of(filter(None, map(optap.Finding.from_record, tap.records))).outcome == outcome
