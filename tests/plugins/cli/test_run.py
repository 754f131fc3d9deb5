"""The command in a process of its own, beside plain python."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import safetensors.torch
from click.testing import CliRunner

import optap
from optap._cli import main
from optap_plugins.cli.demo import demo
from optap_plugins.cli.run import run
from stats_oracle import assert_stats

OPTAP = [str(Path(sysconfig.get_path("scripts"), "optap"))]
MODULE = [sys.executable, "-m", "optap"]
RUN = ["run", "-c", "stats.yaml", "-o", "out"]

WHO_AM_I = """
import json, sys, __main__
spec = __spec__ and __spec__.name
print(json.dumps([sys.argv, sys.path, __name__, __file__, __package__, spec, sorted(vars(__main__))]))
sys.exit(7)
"""
FORWARD = """
import os, signal, sys, threading, time, torch
model = torch.nn.Linear(2, 2)
model(torch.ones(2))
model(torch.ones(2))
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("stats.yaml", "features: [{use: stats, tensors: [output]}]")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def recorded_steps(folder="out"):
    return [record["step"] for record in optap.read_records(folder)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "target"),
    [(OPTAP, ["pkg/__main__.py"]), (MODULE, ["pkg/__main__.py"]), (OPTAP, ["-m", "pkg"]), (OPTAP, ["pkg"])],
)
def test_the_script_sees_what_it_sees_under_python(command, target):
    write("pkg/__main__.py", WHO_AM_I)
    arguments = ["-c", "mine", "--", "-o", "--help", "-m", "", "*"]
    plain, tapped = call(sys.executable, *target, *arguments), call(*command, *RUN, *target, *arguments)
    assert json.loads(tapped.stdout) == json.loads(plain.stdout)
    assert tapped.returncode == 7
    assert "called no torch.nn.Module" in tapped.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["def fail(): raise ValueError('mine')\nfail()", "sys.exit('a message')"])
def test_a_failure_reads_as_under_python_and_keeps_the_records(ending):
    write("script.py", FORWARD + ending)
    plain, tapped = call(sys.executable, "script.py"), call(*OPTAP, *RUN, "script.py")
    assert tapped.returncode == plain.returncode == 1
    assert tapped.stderr.startswith(plain.stderr)
    assert recorded_steps() == [0, 1]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_keeps_the_records_and_resume_goes_on_from_them():
    write("script.py", FORWARD + "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)")
    result = call(*OPTAP, *RUN, "script.py")
    assert result.returncode == -signal.SIGINT and result.stderr.count("KeyboardInterrupt") == 1
    write("script.py", FORWARD)
    result = call(*OPTAP, *RUN, "--resume", "script.py")
    assert result.returncode == 0 and "4 records" in result.stderr
    assert recorded_steps() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_workers_late_threads_and_a_change_of_folder_do_no_harm():
    ending = """
import concurrent.futures
os.chdir("pkg")
transform = torch.nn.Tanh()
loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork",
                                     collate_fn=lambda _: transform(torch.ones(2)))
assert len(list(loader)) == 3
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(print).result()
threading.Thread(target=lambda: (threading.main_thread().join(), model(torch.ones(2)))).start()
"""
    write("pkg/script.py", FORWARD + ending)
    result = call(*OPTAP, "run", "-c", "stats.yaml", "pkg/script.py")
    assert result.returncode == 0, result.stderr
    (folder,) = Path("optap-runs").iterdir()
    assert recorded_steps(folder) == [0, 1, 2]
    assert "tapped Linear. 3 steps" in result.stderr


@pytest.mark.slow
def test_a_selector_that_matched_nowhere_fails_after_the_script_has_finished():
    write("stats.yaml", "features:\n- {use: stats, tensors: output}\n- {use: stats, select: nowhere}")
    write("script.py", FORWARD + "print('finished')")
    result = call(*OPTAP, *RUN, "script.py")
    assert (result.returncode, result.stdout) == (2, "finished\n")
    assert "stats.yaml:3: 'nowhere' selects nothing in Linear" in result.stderr
    assert recorded_steps() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-c stats.yaml scirpt.py", "Did you mean 'script.py'"),
        ("-c stats.yaml python script.py", "without python"),
        ("-c stats.yaml -m no_such_module", "no module"),
        ("-c stats.yaml --resume script.py", "no run to resume"),
        ("-c wrong.yaml script.py", "wrong.yaml:1"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs_or_is_written(arguments, message):
    write("script.py", "open('ran', 'w')")
    write("wrong.yaml", "features: [{use: stats, evry: 2}]")
    error = CliRunner().invoke(run, arguments).exception
    assert isinstance(error, optap.OptapError) and message in str(error)
    assert sorted(path.name for path in Path().iterdir()) == ["script.py", "stats.yaml", "wrong.yaml"]


def test_the_demo_runs_on_one_thread_and_puts_the_count_back(monkeypatch):
    counts = []
    monkeypatch.setattr("optap_plugins.cli.demo.STAGES", ["training"])
    monkeypatch.setattr("optap_plugins.cli.demo.training.run", lambda _: counts.append(list(threads)))
    threads = [4]
    monkeypatch.setattr("torch.get_num_threads", lambda: threads[-1])
    monkeypatch.setattr("torch.set_num_threads", threads.append)
    CliRunner().invoke(demo, "-o out", catch_exceptions=False)
    assert counts == [[4, 1]] and threads == [4, 1, 4]


def test_the_demo_trains_and_reports_what_it_recorded(monkeypatch):
    monkeypatch.setattr("optap_plugins.cli.demo.STAGES", ["training"])
    result = CliRunner().invoke(demo, "-o out --steps 40", catch_exceptions=False)
    text = " ".join(result.stdout.split())
    first, last = text.split("loss went from ")[1].split(". It")[0].split(" to ")
    assert float(last) < float(first) / 2
    inputs = [r for r in optap.read_records("out") if (r["step"], r["tensor"]) == (38, "activation")]
    worst = max(inputs, key=lambda record: record["values"]["amax"] / record["values"]["std"])
    assert f"Of 11 linears, {worst['address']} has the strongest outliers" in text


FINETUNE = """
import sys, safetensors.torch, torch, transformers

torch.manual_seed(0)
name = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
seen = {}

def watch(layer, args, output):
    key = f"{step} {layer.path}"
    seen[f"{key} activation {part}"] = args[0].detach().clone()
    seen[f"{key} weight 0"] = layer.weight.detach().clone()
    output.register_hook(lambda gradient: seen.update({f"{key} gradient {part}": gradient.clone()}))

for path, layer in model.named_modules():
    if sys.argv[1:] and path.endswith("attn.c_proj"):
        layer.path = path
        layer.register_forward_hook(watch)

for step in range(2):
    for part, text in enumerate(["The tide came in before noon.", "Nobody had tied up the boat."]):
        ids = tokenizer(text, return_tensors="pt").input_ids
        loss = model(ids, labels=ids).loss
        loss.backward()
        print(loss.item().hex())
    optimizer.step()
    optimizer.zero_grad()
if sys.argv[1:]:
    safetensors.torch.save_file(seen, sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.long
def test_fine_tuning_distilgpt2_gives_float64s_statistics_and_the_same_losses():
    pytest.importorskip("transformers")
    write("finetune.py", FINETUNE)
    config = """
    features:
      - use: stats
        tensors: [activation, weight, gradient]
        stats: [min, max, mean, std, l1_norm, l2_norm, amax]
    """
    write("stats.yaml", config)
    plain, tapped = call(sys.executable, "finetune.py", "seen"), call(*OPTAP, *RUN, "finetune.py")
    assert plain.returncode == tapped.returncode == 0, plain.stderr + tapped.stderr
    assert tapped.stdout == plain.stdout and len(plain.stdout.split()) == 4

    seen = safetensors.torch.load_file("seen")
    records = [r for r in optap.read_records("out") if r["address"].endswith("attn.c_proj/addmm/0")]
    assert len(records) == 2 * 6 * 3
    for record in records:
        key = f"{record['step']} {record['address'].partition('/')[0]} {record['tensor']} "
        assert_stats(record["values"], [tensor for name, tensor in seen.items() if name.startswith(key)])


ACCUMULATING = """
import signal, sys, torch
stop = False
def on_sigterm(number, frame):
    global stop
    stop = HANDLER
signal.signal(signal.SIGTERM, on_sigterm)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0)
for step in range(int(sys.argv[1]), 4):
    for micro in range(3):
        model(torch.ones(1)).sum().backward()
        if (sys.argv[1], step, micro) == ("0", 2, 0):
            signal.raise_signal(signal.SIGTERM)
        if stop:
            sys.exit(0)
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("handler", ["sys.exit(143)", "True"])
@pytest.mark.long
def test_a_step_that_sigterm_cut_short_is_marked_and_does_not_shift_the_count(handler):
    write("stats.yaml", "features: [{use: stats, tensors: activation, stats: l1_norm}]")
    write("script.py", ACCUMULATING.replace("HANDLER", handler))
    assert "ended in the middle of step 2" in call(*OPTAP, *RUN, "script.py", "0").stderr
    assert "middle" not in call(*OPTAP, *RUN, "--resume", "script.py", "2").stderr
    found = [(r["step"], r["values"]["l1_norm"], "unfinished" in r) for r in optap.read_records("out")]
    assert found == [(0, 3, False), (1, 3, False), (2, 1, True), (2, 3, False), (3, 3, False)]


@pytest.mark.parametrize(
    "config",
    [
        "features: [{use: fake_quant, format: {name: int8, scaling: rows}}]",
        "features: [{use: dump, high_precision: false}]",
        "features: [{use: nonfinite, tensors: output}]",
        "features: [{use: stats, stats: [meen]}]",
        "{features: [stats], sinks: [{use: console, max_rows: 0}]}",
        "{features: [stats], sinks: [{use: csv, path: a}, {use: jsonl, path: ./a}]}",
    ],
)
def test_what_check_refuses_run_refuses_before_the_script_starts(config):
    write("stats.yaml", config)
    write("script.py", "open('started', 'w')")
    checked = CliRunner().invoke(main, ["check", "stats.yaml"])
    ran = CliRunner().invoke(main, [*RUN, "script.py"])
    assert (checked.exit_code, ran.exit_code, ran.stderr.count("\n")) == (2, 2, 1)
    assert ran.stderr == checked.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["script.py", "stats.yaml"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_the_summary_has_a_finding_that_did_not_fit_on_the_disk():
    write("stats.yaml", "features: [{use: nonfinite, action: record}]")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (256, 256))\n"
    write("script.py", f"{FORWARD}{limit}model(torch.full((2,), torch.nan))")
    said = call(*OPTAP, *RUN, "script.py").stderr
    assert "- fault: " in said and "The records of step 2 were never written" in said


@pytest.mark.slow
@pytest.mark.long
def test_outside_taps_the_loss():
    write("train.py", "import torch\ntorch.nn.Identity()(torch.tensor([3.0])).square()")
    write("stats.yaml", "features: [{use: stats, select: /square, tensors: output, stats: max}]")
    assert call(*OPTAP, *RUN, "--outside", "train.py").returncode == 0
    [record] = optap.read_records("out")
    assert (record["model"], record["address"], record["values"]) == ("script", "/square/0", {"max": 9})
