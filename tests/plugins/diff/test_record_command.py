"""``optap record`` on whole scripts."""

import gc
import shlex

import pytest
import torch

import optap
from forking import needs_fork
from optap.features import RunFolder
from optap_plugins.analysis import diff
from optap_plugins.capture import load_tensors
from recorded_runs import record, run_plainly

pytestmark = [needs_fork, pytest.mark.slow]

LOOP = """
import sys, torch
from torch import nn

torch.manual_seed(0)
norm = nn.LayerNorm(16, eps=float(sys.argv[1]))
model = nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
call = torch.compile(model, backend="aot_eager") if "compiled" in sys.argv else model
for step in range(6):
    loss = call(torch.randn(4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item().hex())
"""

TRAINER = """
import sys, tempfile, torch, transformers

words = dict(word.split("=") for word in sys.argv[1:])
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=64, attn_implementation=words.get("attention", "sdpa"), **sizes)
model = transformers.LlamaForCausalLM(config)
rows = [torch.randint(1, 64, (4 + number * 5 % 17,)) for number in range(64)]

def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

def mean_of_each(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:]) / parts

parts = int(words.get("parts", 1))
arguments = transformers.TrainingArguments(
    tempfile.mkdtemp(dir="."), per_device_train_batch_size=8 // parts, gradient_accumulation_steps=parts,
    max_steps=4, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
    remove_unused_columns=False,
    eval_strategy=words.get("evaluate", "no"), eval_steps=2, weight_decay=float(words.get("decay", 0)),
)
loss = mean_of_each if "mean" in words else None
transformers.Trainer(model, arguments, collate, rows, rows[:16], compute_loss_func=loss).train()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(LOOP)
    return "train.py"


def test_steps_ends_the_script_whose_losses_are_those_of_a_plain_run(script, tmp_path):
    plain = run_plainly(tmp_path / "plain", script, "1e-5").splitlines()
    assert record("a", script, "1e-5", options=["--steps", "3"]).splitlines() == plain[:2]
    assert RunFolder("a").steps == 3 and not RunFolder("a").coverage().gaps
    assert [one["values"]["loss"].hex() for one in optap.read_records("a")] == [
        line[2:] for line in plain[:3]
    ]


def test_the_printed_command_keeps_the_culprits_tensors(script):
    record("a", script, "1e-5", options=["--steps", "2"])
    record("b", script, "0.5", options=["--steps", "2"])
    found = diff("a", "b")
    assert found.commands[1] == "optap record -o b-step0 --steps 1 --keep 1/layer_norm/0 train.py 0.5"
    _, _, _, folder, *options, _, eps = shlex.split(found.commands[1])
    record(folder, script, eps, options=options)
    files = {one["tensor"]: one["values"]["file"] for one in optap.read_records(folder, feature="dump")}
    [x], [y] = (load_tensors(f"{folder}/{files[name]}")[0].values() for name in ("activation", "output"))
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, [16], eps=0.5))


def test_for_other_data_the_printed_command_keeps_the_first_call_that_reads_it(script, tmp_path):
    (tmp_path / "other.py").write_text(LOOP.replace("randn(4, 8)", "randn(4, 8) + (step == 3)"))
    for name, file in (("a", script), ("b", "other.py")):
        record(name, file, "1e-5", options=["--full", "0:1"])
    found = diff("a", "b")
    assert (found.step, found.phase) == (3, "data")
    assert found.commands[1] == "optap record -o b-step3 --steps 4 --keep 0/linear/0 other.py 1e-5"


@pytest.mark.long
def test_a_compiled_script_gets_an_all_clear_only_if_it_ran_compiled(script):
    for name in "ab":
        record(name, script, "1e-5", "compiled")
    found = diff("a", "b")
    assert found.outcome == "unknown" and "--no-operators" in found.commands[0]
    for name in "cd":
        record(name, script, "1e-5", "compiled", options=["--no-operators"])
    assert diff("c", "d").outcome == "equal"


@pytest.mark.long
def test_trainer(script, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    assert transformers.Trainer and transformers.LlamaForCausalLM  # imported once, before the forks
    gc.collect()
    (tmp_path / script).write_text(TRAINER)

    def run(*words):
        record(folder := "-".join(("run", *words)), script, *words)
        return folder

    reference = run()
    harmless = diff(reference, run("parts=2", "evaluate=steps", "attention=eager"))
    assert harmless.ok and harmless.unjudged_from is None, harmless
    found = diff(reference, run("parts=2", "decay=0.1"))
    assert (found.step, found.phase) == (0, "update") and "weight_decay is 0.1" in found.cause
    found = diff(run("mean=1"), run("mean=1", "parts=2"))
    assert found.step == 0 and found.culprit.startswith("/cross_entropy/") and "unequally" in found.cause
