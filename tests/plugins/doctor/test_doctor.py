"""``doctor`` under `attach`, its plugins and its verdict. The scoreboard has the checks themselves."""

import copy
import gc
import json
import sys
import textwrap

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as module_hooks

import optap
from forking import forked, needs_fork
from optap._cli import main
from optap_plugins.autotap import ScriptObserver
from optap_plugins.cli.demo import demo
from optap_plugins.doctor.verdict import Verdict
from optap_plugins.report import report


@pytest.fixture(autouse=True)
def _alone():
    # Hide the optimizers and loss scalers that other tests have left behind.
    gc.freeze()
    yield
    gc.unfreeze()


def net():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 2))


def config(*more, **options):
    return {"features": [{"use": "doctor", "action": "record", **options}, *more]}


def train(model, tap=None, *, steps=6, optimizer=None, spoil=lambda step, x: x, clears=True):
    torch.manual_seed(1)
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters()), []
    device = next(model.parameters()).device
    for step in range(steps):
        x = torch.randn(16, 8).to(device)
        if clears:
            optimizer.zero_grad()
        losses.append(functional.mse_loss(model(x), spoil(step, x[:, :2].clone())))
        losses[-1].backward()
        optimizer.step()
        if tap is not None:
            tap.step()
    return torch.stack(losses).detach()


def verdict(tap):
    return Verdict.of(filter(None, map(optap.Finding.from_record, tap.records)))


def outlier(step, y):
    y[5] *= 1000 if step == 14 else 1
    return y


def test_looking_into_a_spike_changes_nothing_and_no_other_entry_sees_it(device):
    plain = net().to(device)
    model = copy.deepcopy(plain)
    expected = train(plain, steps=17, spoil=outlier)
    with optap.attach(model, config({"use": "probe", "select": "4", "tensors": "output"})) as tap:
        losses = train(model, tap, steps=17, spoil=outlier)
    [spike] = verdict(tap).findings
    assert (spike.kind, spike.step, spike.details["rows"]) == ("spike", 14, [5])
    torch.testing.assert_close((losses, model.state_dict()), (expected, plain.state_dict()), rtol=0, atol=0)
    assert {record["values"]["called"] for record in tap.records if record["feature"] == "probe"} == {1}


@pytest.mark.parametrize("clips", [False, True])
def test_a_step_that_is_not_inspected_taps_no_operator_and_syncs_once(accelerator, count_syncs, clips):
    model = net().to(accelerator)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(4, 8).to(accelerator)
    with optap.attach(model, config(curves=False)) as tap:
        train(model, tap, steps=10, optimizer=optimizer)
        assert "forward" not in vars(model)
        with count_syncs() as counted:
            optimizer.zero_grad()
            model(x).sum().backward()
            if clips:
                nn.utils.clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()
            tap.step()
    assert counted.syncs == 1


@pytest.mark.parametrize(("floor", "kinds"), [(0.0, ["inf"]), (0.5, [])])
def test_gradients_of_a_skipped_update_are_judged_when_the_step_ends(device, floor, kinds):
    model = nn.Linear(8, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with optap.attach(model, config()) as tap:
        for step in range(8):
            optimizer.zero_grad()
            y = model(torch.randn(16, 8).to(device))
            (y - y.detach() + (floor if step == 4 else 1.0)).sqrt().mean().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            tap.step()
    assert [finding.kind for finding in verdict(tap).findings] == kinds


def test_the_inspected_steps_thin_out(register):
    steps = set()

    class Noting:
        def on_operator(self, context, call, output):
            steps.add(context.step)

    register("checks", noting=Noting)
    model = nn.Linear(8, 2)
    with optap.attach(model, config(checks=["noting"])) as tap:
        train(model, tap, steps=85)
    assert sorted(steps) == [0, 1, 2, 3, 5, 8, 12, 18, 27, 41, 61, 81]


def test_memory_is_flat_in_a_long_evaluation():
    model, x, blocks = net(), torch.randn(4, 8), []
    with optap.attach(model, config()) as tap:
        train(model, tap, steps=2)
        model.eval()
        for gradients in (False, False, False, True, True, True, True):
            with torch.set_grad_enabled(gradients):
                for _ in range(400):
                    model(x).softmax(-1).log().sum()
            blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 200 and blocks[-1] - blocks[-2] < 200


def test_nothing_is_left_behind():
    model = net()
    optimizer = torch.optim.SGD(model.parameters())
    with optap.attach(model, config()) as tap:
        train(model, tap, optimizer=optimizer)
        model(torch.randn(4, 8)).sum()
    assert not (module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks)
    assert not (optimizer._optimizer_step_post_hooks or torch._C._len_torch_function_stack())
    assert not any(one._post_accumulate_grad_hooks for one in model.parameters())


@pytest.mark.parametrize(
    ("ignore", "parameters"),
    [([], ["4.weight", "4.bias"]), (["*.weight"], ["4.bias"]), (["4"], None), (["not_optimized"], None)],
)
def test_a_finding_can_be_ignored_by_kind_or_selector(ignore, parameters):
    model = net()
    with optap.attach(model, config(ignore=ignore)) as tap:
        train(model, tap, optimizer=torch.optim.SGD(model[:4].parameters()))
    assert [one.details["parameters"] for one in verdict(tap).findings] == [parameters] * bool(parameters)


def test_a_check_of_another_plugin_runs_only_where_it_is_named(register):
    class LargeRate:
        def before_optimizer(self, context, step):
            if step.lr > 1e-4 and not context.has_reported("large_rate"):
                context.report(f"The rate is {step.lr}.", source=step.source)

    register("checks", large_rate=LargeRate)
    for options, expected in (({}, []), ({"also": ["large_rate"]}, [("large_rate", "The rate is 0.001.")])):
        model = net()
        with optap.attach(model, config(**options)) as tap:
            train(model, tap)
        assert [(one.kind, one.message) for one in verdict(tap).findings] == expected


def test_a_check_that_raises_leaves_the_run_alone_and_gives_no_all_clear(register):
    class Broken:
        def before_optimizer(self, context, step):
            raise ZeroDivisionError("oh")

    register("checks", broken=Broken)
    model = net()
    with (
        pytest.warns(optap.OptapWarning, match="broken failed"),
        optap.attach(model, config(also="broken")) as tap,
    ):
        train(model, tap)
    assert (verdict(tap).outcome, verdict(tap).doubts) == (
        "unknown",
        ["The check broken failed: ZeroDivisionError: oh"],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"checks": ["spiek"]}, "spike"), ({"checks": ["dead"], "ignore": ["dead"]}, "no check left")],
)
def test_a_config_that_would_check_nothing_is_refused(options, message):
    with pytest.raises(optap.ConfigError, match=message):
        optap.attach(net(), config(**options))


@pytest.mark.parametrize(("clears", "kind"), [(True, "healthy"), (False, "stale_gradients")])
def test_the_verdict_heads_the_report(tmp_path, clears, kind):
    model = net()
    with optap.attach(model, config(), out=tmp_path) as tap:
        train(model, tap, clears=clears)
    page = report(tmp_path)
    assert page.conclusions[0].kind == kind and "Gradient norm" in page.html
    assert ("Not checked: replicas_differ (needs several ranks)" in page.findings[0]) == clears
    assert (
        optap.features.RunFolder(tmp_path).steps == 6
        and not optap.features.RunFolder(tmp_path).coverage().gaps
    )


TRAINING = """
    import sys, torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        loss = model(torch.randn(8, 4)).square().mean()
        if "infer" not in sys.argv:
            loss.backward()
            optimizer.step()
        if "stale" not in sys.argv:
            optimizer.zero_grad()
    sys.exit(7 * ("fail" in sys.argv))
"""


@needs_fork
@pytest.mark.parametrize(
    ("argument", "status", "words"),
    [
        ("healthy", 0, "No finding in Linear.\nChecked in 4 steps, with the operators of 4: lost_updates,"),
        ("stale", 1, "stale_gradients (fault)\n  Linear, step 1: The gradients of weight and bias were not"),
        ("infer", 2, "no all-clear.\noptap saw no backward pass"),
        ("fail", 7, "no all-clear.\nThe script ended with status 7."),
    ],
)
def test_the_command_gives_a_verdict_and_its_status(tmp_path, argument, status, words):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(TRAINING))

    def command(tell):
        result = CliRunner().invoke(main, ["doctor", str(script), argument], catch_exceptions=False)
        tell(json.dumps([result.exit_code, result.stdout]))

    found, text = json.loads(forked(command)[1][0])
    assert found == status and words in text, text


@pytest.mark.long
def test_the_demo_finds_both_of_its_mistakes(tmp_path, monkeypatch):
    monkeypatch.setattr("optap_plugins.cli.demo.STAGES", ["training", "doctor"])
    text = " ".join(CliRunner().invoke(demo, ["-o", str(tmp_path)], catch_exceptions=False).stdout.split())
    assert "head.weight and head.bias get gradients and are in no optimizer" in text
    assert "at step 20. The cause is the batch: the loss comes from rows 2, 3 and 4 of 8" in text
    assert text.count("demo/doctor.py:") == 2


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.down(self.up(x).tanh())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
@pytest.mark.parametrize("how", ["model", "in place", "function", "fullgraph function"])
def test_a_compiled_step_stays_compiled_unless_it_is_inspected(how):
    torch.compiler.reset()
    model, compiled, graphs = TwoLayers(), [], []
    optimizer = torch.optim.SGD(model.parameters())

    def backend(graph, inputs):
        graphs.append(tap.current_step)
        is_whole = sum("linear" in str(node.target) for node in graph.graph.nodes) == 2
        return lambda *args: (is_whole and compiled.append(tap.current_step), graph(*args))[1]

    if how == "in place":
        model.compile(backend=backend)
    call = torch.compile(model, backend=backend) if how == "model" else model

    def loss(x):
        return call(x).square().mean()

    if "function" in how:
        loss = torch.compile(loss, backend=backend, fullgraph="fullgraph" in how)
    with optap.Tap(config()) as tap, ScriptObserver(tap):
        for _ in range(30):
            optimizer.zero_grad()
            loss(torch.randn(4, 8)).backward()
            optimizer.step()
    assert set(range(30)) - set(compiled) <= {0, 1, 2, 3, 4, 5, 6, 8, 9, 12, 13, 18, 19, 27, 28}
    assert len(compiled) >= 19 and max(graphs) < 10
    assert verdict(tap).outcome == "ok" and "growth" in verdict(tap).checked


def test_the_code_outside_the_model_stays_tapped_beside_doctor():
    model = net()
    entries = config({"use": "probe", "select": ["4", "*/mse_loss"], "tensors": "output"})
    with optap.attach(model, entries) as tap, tap.outside():
        train(model, tap, steps=17, spoil=outlier)
    losses = [one for one in tap.records if one["feature"] == "probe" and one.get("model") == "script"]
    assert [one["step"] for one in losses] == list(range(17))
    assert [one.details["rows"] for one in verdict(tap).findings] == [[5]]
