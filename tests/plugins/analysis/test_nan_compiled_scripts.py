"""``optap nan --compiled`` gives the addresses and the steps of an eager run, in any process of a script."""

import gc
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import miscompiling
from optap._cli import main
from ranks import run

long = pytest.mark.long

# Compiled, `torch.sin` is NaN above 50. The input is 30 in step 2, and else 0.
HEAD = """
    import sys, torch
    from torch import nn
    from miscompiling import replacing

    def wrong_sin(x):
        return torch.sin(x) + 0 * (50 - x).sqrt()

    def compiled(it):
        return torch.compile(it, backend=replacing(torch.sin, wrong_sin))

    def shift(by):
        return nn.Parameter(torch.full((4,), float(by)))

    def train(call, model):
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for step in range(4):
            for micro_batch in range(2):
                call(torch.full((4,), 30.0 * (step == 2))).sum().backward()
            optimizer.step()

    class Layer(nn.Module):
        def __init__(self, by):
            super().__init__()
            self.shift = shift(by)

        def forward(self, x):
            return x + 0 * torch.sin(x + self.shift)
"""

BREAK = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = shift(30)

        def forward(self, x):
            first = torch.sin(x)
            torch._dynamo.graph_break()
            second = torch.sin(x * 0.5)
            return first + second + torch.sin(x + self.shift)

    model = nn.Sequential(nn.Identity(), Net())
    train(compiled(model), model)
"""

HELPER = """
    @compiled
    def activation(x):
        return torch.sin(x) * 2

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = shift(30)

        def forward(self, x):
            print("forward")
            if self.training and self.shift.isfinite().all():
                x = x + 0 * torch.sin(x)
            return activation(x) + activation(x + self.shift)

    model = Net()
    train(model, model)
    model.eval()
"""

SHARED = """
    model = nn.Sequential(*(compiled(Layer(by)) for by in (0, 0, 30, 0)))
    train(model, model)
"""

IN_PLACE = """
    model = nn.Sequential(Layer(0), nn.Sequential(Layer(0), Layer(30)))
    model[1].compile(backend=replacing(torch.sin, wrong_sin))
    train(model, model)
"""

FUNCTION = """
    model = nn.ModuleDict({"a/b": nn.Sequential(Layer(0), Layer(30))})
    train(compiled(lambda x: model["a/b"](x) * 2), model)
"""

FUNCTION_WITH_BREAK = BREAK.replace("compiled(model)", "compiled(lambda x: model(x) * 2)")

CHECKPOINT = """
    from torch.utils.checkpoint import checkpoint

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = shift(30)

        def forward(self, x):
            body = lambda x: torch.sin(x) + torch.sin(x + self.shift)
            return x.sin() + checkpoint(body, x, use_reentrant=False)

    model = Net()
    train(compiled(model), model)
"""

TWICE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer(0)

        def forward(self, x):
            return self.layer(x) + self.layer(x + 30)

    model = Net()
    train(compiled(model), model)
"""

NO_OPTIMIZER = """
    model = nn.Sequential(Layer(0), Layer(30))
    call = compiled(lambda x: model(x) * 2)
    with torch.no_grad():
        for step in range(4):
            call(torch.full((4,), 30.0 * (step == 2)))
"""

LOSS = """
    model = Layer(0)
    train(compiled(lambda x: torch.sin(model(x) + 30)), model)
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    gc.freeze()  # the optimizers of other tests would count as the script's
    yield
    gc.unfreeze()
    torch.compiler.reset()


def nan(script, *words):
    Path("train.py").write_text(textwrap.dedent(HEAD + script))
    return CliRunner().invoke(main, ["nan", *words, "train.py"], catch_exceptions=False)


def finding_of(script):
    result = nan(script, "--compiled", "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert result.exit_code == 1
    return finding


@pytest.mark.parametrize(
    ("script", "model", "address", "visit"),
    [
        pytest.param(BREAK, "Sequential", "1/sin/2", 0, id="after a graph break"),
        pytest.param(HELPER, "Net", "/sin/2", 0, id="a compiled function in an eager module"),
        pytest.param(SHARED, "Sequential", "2/sin/0", 0, id="layers that share a graph"),
        pytest.param(FUNCTION, "ModuleDict", "a%2Fb.1/sin/0", 0, id="a model in a compiled function"),
        pytest.param(IN_PLACE, "Sequential", "1.1/sin/0", 0, id="module.compile", marks=long),
        pytest.param(FUNCTION_WITH_BREAK, "Sequential", "1/sin/2", 0, id="both", marks=long),
        pytest.param(CHECKPOINT, "Net", "/sin/2", 0, id="checkpoint", marks=long),
        pytest.param(TWICE, "Net", "layer/sin/0", 1, id="a second visit", marks=long),
        pytest.param(NO_OPTIMIZER, "Sequential", "1/sin/0", 0, id="no optimizer", marks=long),
    ],
)
def test_the_address_and_the_step_are_those_of_an_eager_run(script, model, address, visit):
    finding = finding_of(script)
    assert (finding["model"], finding["address"], finding.get("visit", 0)) == (model, address, visit)
    assert finding["step"] == 2


def test_the_run_for_the_addresses_adds_nothing_to_the_scripts_output():
    assert nan(HELPER, "--compiled").stdout.count("forward\n") == 8


def test_an_operator_outside_the_models_has_a_line_and_no_address():
    finding = finding_of(LOSS)
    line = textwrap.dedent(HEAD + LOSS).splitlines().index(LOSS.splitlines()[-1].strip()) + 1
    assert (finding["address"], finding["step"], finding["values"]["op"]) == (None, 2, "sin")
    assert finding["values"]["source"].endswith(f"train.py:{line}")


@long
def test_a_module_that_cannot_run_again_gets_no_guessed_address():
    once = "        def forward(self, x):\n            assert not hasattr(sys, 'is_over')\n"
    script = HELPER.replace("        def forward(self, x):\n", once) + "    sys.is_over = True\n"
    try:
        assert finding_of(script)["address"] is None
    finally:
        del sys.is_over


OPTIMIZER = """
    model = Layer(0)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    update = torch.compile(optimizer.step, backend=replacing("sqrt", lambda x: ({}).sqrt()))
    for step in range(3):
        (model(torch.ones(4)) + model.shift).sum().backward()
        update()
"""

BUFFER = """
    class Tracking(Layer):
        def forward(self, x):
            self.peak.copy_(torch.sin(x + {}))
            return x + self.shift

    model = Tracking(0)
    model.register_buffer("peak", torch.zeros(4))
    train(compiled(model), model)
"""


@pytest.mark.parametrize(
    ("script", "wrong", "right", "op", "step"),
    [(BUFFER, "30", "0", "sin", 2), pytest.param(OPTIMIZER, "-x", "x", "sqrt", 0, marks=long)],
    ids=["buffer", "optimizer"],
)
def test_a_nan_that_a_graph_only_writes_to_its_inputs(script, wrong, right, op, step):
    finding = finding_of(script.format(wrong))
    assert (finding["values"]["op"], finding["step"]) == (op, step)
    torch.compiler.reset()
    assert nan(script.format(right), "--compiled").exit_code == 0


@long
def test_a_compiled_function_that_calls_backward_does_not_compile_the_check():
    script = """
    model = nn.Linear(4, 4)
    torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(torch.ones(4))
"""
    assert "in 1 call of 1 compiled graph" in nan(script, "--compiled").stdout


def test_a_stance_of_the_scripts_own_leaves_no_all_clear():
    script = "    compiled(torch.sin)(torch.ones(2))\n    torch.compiler.set_stance('default')\n"
    result = nan(script, "--compiled")
    assert result.exit_code == 2 and "set_stance" in result.stdout


@pytest.mark.parametrize("what", ["lambda x: x + 1", "Layer(0)"])
def test_resetting_the_compiler_does_not_hide_that_it_was_used(what):
    script = f"    call = compiled({what})\n    torch.compiler.reset()\n    call(torch.ones(4))\n"
    result = nan(script)
    assert result.exit_code == 2 and "the script calls torch.compile" in result.stdout


def test_what_torch_compiles_by_itself_is_not_the_scripts():
    script = "    x = torch.ones(2)\n    torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))\n"
    assert nan(script).exit_code == 0


CHILDREN = """
    import multiprocessing

    def work(how):
        model = Layer(30 if how == "wrong" else 0)
        if how == "function":
            compiled(lambda x: x + 1)(torch.ones(4))
        else:
            train(model if how == "eager" else compiled(model), model)

    if __name__ == "__main__":
        context, how = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
        if how == "function":  # the pool kills its worker
            with context.Pool(1) as pool:
                pool.map(work, [how])
        else:
            child = context.Process(target=work, args=[how])
            child.start()
            child.join()
"""


RANKS = """
    import os, torch.distributed as dist

    def work(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        model = nn.Sequential(Layer(0), compiled(Layer(30 * rank)))
        train(model, model)
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, (os.path.abspath("store"),), 2, start_method="fork")
"""


def in_a_child(*words, script=CHILDREN):
    Path("train.py").write_text(textwrap.dedent(HEAD + script))
    env = {"PYTHONPATH": str(Path(miscompiling.__file__).parent)}
    return run([sys.executable, "-m", "optap", "nan", *words], timeout=400, env=env)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("train.py fork function", 2, "a process that the script started calls torch.compile"),
        pytest.param("train.py spawn wrong", 2, "a process that the script started calls", marks=long),
        pytest.param("train.py fork eager", 0, "No NaN and no overflow", marks=long),
        pytest.param("--compiled train.py fork wrong", 1, "at /sin/0 in Layer (forward, step 2)", marks=long),
        pytest.param(
            "--compiled train.py spawn wrong", 1, "at /sin/0 in Layer (forward, step 2)", marks=long
        ),
        pytest.param("--compiled --stop train.py spawn wrong", 1, "at /sin/0 in Layer", marks=long),
        pytest.param("--compiled train.py spawn right", 0, "in 8 calls of 1 compiled graph", marks=long),
    ],
)
def test_compiled_code_in_a_process_that_the_script_starts(words, status, said):
    found, output = in_a_child(*words.split())
    assert found == status and said in output, output


@long
@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_rank_that_is_still_in_its_group_gets_its_address_by_counting():
    status, output = in_a_child("--compiled", "train.py", script=RANKS)
    assert status == 1 and "at 1/sin/0 in Sequential (forward, step 2, rank 1)" in output, output
    assert "OptapWarning" not in output
