"""Scripts that start other processes, under the commands."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

import optap
from optap.features import RunFolder
from optap_plugins.cli.script import Script
from ranks import free_port, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")]
long = pytest.mark.long

STATS = "features: [training, {use: stats, select: '*/linear', tensors: activation, stats: [min, max]}]"

CHILD = """
    import os, subprocess, sys, torch
    loss = torch.nn.Linear(4, 4)(torch.ones(4)).square().sum()
    if sys.argv[1] == "child":
        print("loss", (-loss).sqrt().item(), "path", os.environ.get("MARK"))
    else:
        subprocess.run([sys.executable, *sys.argv[2:], __file__, "child"], check=True)
"""

# The inputs of rank r in step s are all 10 * r + s. With "nan", rank 1 takes the root of a negative number.
RANKS = """
    import os, sys, torch, torch.distributed as dist

    def main(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for step in range(3):
            loss = model(torch.full((2, 4), 10.0 * rank + step)).square().mean()
            if (rank, step) == (1, 1) and "nan" in sys.argv:
                (-loss.detach()).sqrt()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        dist.barrier()  # gloo can deadlock if the group is freed while a thread of it is busy
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(main, (os.path.abspath("store"),), 2, start_method=sys.argv[1])
"""

LIGHTNING = """
    import sys, lightning, torch

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(4, 1)

        def training_step(self, batch, step):
            loss = self.fc(torch.full((2, 4), 10.0 * self.global_rank + step)).square().mean()
            if (self.global_rank, step) == (1, 1) and "nan" in sys.argv:
                (-loss.detach()).sqrt()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    if __name__ == "__main__":
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(max_steps=3, accelerator="cpu", devices=2, strategy=sys.argv[1], **quiet)
        trainer.fit(Net(), torch.utils.data.DataLoader(range(6)))
"""

TRAINER = """
    import os, sys, torch
    from transformers import Trainer, TrainingArguments

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.step = torch.nn.Linear(4, 1), 0

        def forward(self, x):
            rank = int(os.environ["RANK"])
            loss = self.fc(torch.full((2, 4), 10.0 * rank + self.step)).square().mean()
            if (rank, self.step) == (1, 1) and "nan" in sys.argv:
                (-loss.detach()).sqrt()
            self.step += 1
            return {"loss": loss}

    arguments = TrainingArguments("to", max_steps=3, save_strategy="no", use_cpu=True, ddp_backend="gloo")
    Trainer(Net(), arguments, train_dataset=[{"x": 0}] * 64).train()
"""

# Put before one of those, it has rank 1 change its bias in each forward pass.
DRIFT = """
    import torch

    @torch.nn.modules.module.register_module_forward_pre_hook
    def drift(module, args):
        if isinstance(module, torch.nn.Linear):
            module.bias.data += torch.distributed.get_rank()
"""

# Without a GPU, `accelerate launch` starts several ranks only in its mode for FSDP or GPUs.
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]

LAUNCHES = [
    pytest.param(RANKS, ["train.py", "fork"], None, id="fork", marks=long),
    pytest.param(RANKS, ["train.py", "spawn"], None, id="spawn", marks=long),
    pytest.param(LIGHTNING, ["train.py", "ddp"], "lightning", id="lightning", marks=long),
    pytest.param(LIGHTNING, ["train.py", "ddp_spawn"], "lightning", id="lightning-spawn", marks=long),
    pytest.param(TRAINER, [*ACCELERATE, "PORT", "train.py"], "accelerate", id="accelerate", marks=long),
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    Path("stats.yaml").write_text(STATS)
    yield
    assert not list((tmp_path / "temporary").glob("optap-*"))


def command(script, *arguments, env=()):
    Path("train.py").write_text(textwrap.dedent(script))
    arguments = [f"--main_process_port={free_port()}" if one == "PORT" else one for one in arguments]
    env = {"TMPDIR": str(Path("temporary").resolve()), **dict(env)}
    return run([sys.executable, "-m", "optap", *arguments], timeout=400, env=env)


@pytest.mark.parametrize(("script", "arguments", "needs"), LAUNCHES)
def test_run_merges_the_ranks_that_the_script_starts(script, arguments, needs):
    needs and pytest.importorskip(needs)
    status, output = command(script, "run", "-c", "stats.yaml", "-o", "out", *arguments)
    assert status == 0, output
    assert "in 2 processes. 3 steps finished" in output and "Warning: features" not in output
    records = list(optap.read_records("out"))
    ranges = [record["values"] for record in records if record["feature"] == "stats"]
    assert ranges == [{"min": step, "max": 10 + step} for step in range(3)]
    assert [record["step"] for record in records if "grad_norm" in record["values"]] == [0, 1, 2]
    assert not RunFolder("out").coverage().gaps and not Path("out/processes").exists()


@pytest.mark.parametrize(("script", "arguments", "needs"), LAUNCHES)
def test_nan_names_the_rank_that_the_script_starts(script, arguments, needs):
    needs and pytest.importorskip(needs)
    status, output = command(script, "nan", "-o", "out", *arguments, "nan")
    assert status == 1, output
    assert output.count("\nnan at /sqrt/0 in ") == 1 and "(forward, step 1, rank 1)\n  what" in output
    assert [(record["step"], record["rank"]) for record in optap.read_records("out")] == [(1, 1)]
    assert RunFolder("out").steps == 3 and not RunFolder("out").coverage().gaps


def test_a_nan_in_a_new_python_is_found_and_its_own_sitecustomize_still_runs():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os, sys; os.environ['MARK'] = sys.orig_argv[-1]")
    status, output = command(CHILD, "nan", "--json", "train.py", "parent", env={"PYTHONPATH": "site"})
    [finding] = json.loads(output[output.index("{\n") :])["findings"]
    assert (status, finding["address"], finding["values"]["source"][-10:]) == (1, "/sqrt/0", "train.py:5")
    assert "loss nan path child" in output


@long
@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs /proc")
def test_a_process_that_cannot_be_followed_makes_the_verdict_unknown():
    status, output = command(CHILD, "nan", "train.py", "parent", "-E")
    assert status == 2 and "loss nan" in output
    assert "Unknown." in output and "could not follow 1 process that loaded torch" in output


@long
def test_a_process_that_is_killed_keeps_its_finished_steps_and_is_named():
    script = """
        import os, signal, torch
        if os.fork():
            os.wait()
        else:
            model = torch.nn.Linear(2, 2)
            for _ in range(3):
                model(torch.ones(2))
            os.kill(os.getpid(), signal.SIGKILL)
    """
    _, output = command(script, "run", "-c", "stats.yaml", "-o", "out", "train.py")
    assert "was killed or left without cleaning up" in output
    assert [record["step"] for record in optap.read_records("out")] == [0, 1]


@long
def test_processes_without_a_group_get_a_run_each_and_workers_get_none():
    script = """
        import sys, torch

        def transform(batch):
            return torch.nn.Linear(2, 2)(torch.ones(2)).detach()

        def main(number):
            torch.nn.Linear(2, 2)(torch.full((2,), float(number)))

        if __name__ == "__main__":
            data = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=transform,
                                               multiprocessing_context="spawn")
            list(data)
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    status, output = command(script, "run", "-c", "stats.yaml", "-o", "out", "train.py")
    assert status == 0, output
    runs = Path("out/processes").iterdir()
    assert sorted(record["values"]["max"] for one in runs for record in optap.read_records(one)) == [0, 1]


@long
def test_a_selector_that_matches_in_no_process_is_an_error():
    Path("stats.yaml").write_text("features: [{use: stats, select: encoder}]")
    status, output = command(RANKS, "run", "-c", "stats.yaml", "train.py", "fork")
    assert status == 2 and "'encoder' selects nothing in Linear" in output


def test_a_launcher_on_the_path_is_a_script_if_python_runs_it(tmp_path, monkeypatch):
    for name, first_line in (("launcher", "#!/usr/bin/env python3"), ("other", "#!/bin/sh")):
        (tmp_path / "temporary" / name).write_text(first_line)
        (tmp_path / "temporary" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "temporary"))
    assert Script("launcher").target == str(tmp_path / "temporary" / "launcher")
    with pytest.raises(optap.ConfigError, match="There is no script other"):
        Script("other")


@pytest.mark.parametrize(("script", "arguments", "needs"), LAUNCHES)
def test_doctor_names_the_rank_whose_weights_differ(script, arguments, needs):
    needs and pytest.importorskip(needs)
    status, output = command(DRIFT + script, "doctor", *arguments)
    assert status == 1, output
    assert "Ranks 0 and 1 have different values of " in output and ", in 2 processes.\n" in output
    assert "\n1 finding in " in output


@long
def test_the_processes_of_the_compiler_leave_the_verdict_alone():
    script = """
        import time, torch
        from torch._inductor import async_compile, cpu_vec_isa
        cpu_vec_isa.pick_vec_isa()
        async_compile.AsyncCompile.process_pool().submit(time.sleep, 1).result()
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters()).step()
    """
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve()), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    status, output = command(script, "doctor", "train.py", env=cache)
    assert status == 0 and "No finding in Linear." in output, output
