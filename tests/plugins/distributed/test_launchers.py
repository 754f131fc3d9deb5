"""Whole jobs, from the command line."""

import concurrent.futures
import json
import sys

import pytest
import torch

import optap
from optap.features import RunFolder
from parallel_models import STATS, stats_of
from ranks import free_port, run

pytestmark = pytest.mark.slow

# It starts the group after optap has begun, and destroys it before optap has ended.
SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + x.sqrt()

dist.init_process_group("gloo")
rank, mode = dist.get_rank(), sys.argv[1]
model = Net()
model = fully_shard(model) if mode == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for step in range(3):
    x = torch.arange(8.0).view(2, 4) + 10 * rank + 100 * step
    loss = model(-x if (mode, rank, step) == ("nan", 1, 1) else x).sum()
    if (mode, rank, step) == ("raise", 0, 1):
        raise ZeroDivisionError
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if (mode, rank) == ("ddp", 1):
    with torch.no_grad():
        model.module(x + 100)
dist.destroy_process_group()
"""
CONFIG = {"features": [{"use": "stats", "select": "fc", "stats": STATS, "tensors": ["activation"]}]}
OPTAP_RUN = ["-m", "optap", "run", "-c", "optap.yaml"]
FOR_EVER = {"OPTAP_RANK_TIMEOUT": "3600"}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "optap.yaml").write_text(json.dumps(CONFIG))


def torchrun(*arguments):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run(
        [sys.executable, "-m", "torch.distributed.run", *options, *arguments], timeout=200, env=FOR_EVER
    )


def by_environment(*arguments):
    """As a cluster's own launcher does it: rank 0 hosts the store, and nobody stops a rank that hangs."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **FOR_EVER}

    def start(rank):
        return run([sys.executable, *arguments], timeout=200, env={**job, "RANK": rank})

    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(start, "01"))


def expected(step, ranks=(0, 1)):
    rows = [torch.arange(8.0) + 10 * rank + 100 * step for rank in ranks]
    return pytest.approx(stats_of(torch.cat(rows)))


def found(folder):
    records = list(optap.read_records(folder))
    assert {(record["model"], record["address"]) for record in records} == {("Net", "fc/linear/0")}
    return [(record["step"], record["values"]) for record in records]


@pytest.mark.long
def test_torchrun_makes_one_folder_with_every_step_and_another_job_resumes_it(tmp_path):
    status, output = torchrun(*OPTAP_RUN, "train.py", "ddp")
    assert (status, output.count("optap: tapped"), "OptapWarning" in output) == (0, 1, False), output
    [folder] = (tmp_path / "optap-runs").iterdir()
    first = [*((step, expected(step)) for step in range(3)), (3, expected(3, [1]))]
    assert found(folder) == first

    for status, output in by_environment(*OPTAP_RUN, "-o", folder, "--resume", "train.py", "fsdp"):
        assert (status, "OptapWarning" in output) == (0, False), output
    assert found(folder) == [*first, *((4 + step, expected(step)) for step in range(3))]
    assert RunFolder(folder).steps == 7


@pytest.mark.long
def test_a_script_that_raises_on_one_rank_ends_the_job():
    (first, said), (second, _) = by_environment(*OPTAP_RUN, "-o", "run", "train.py", "raise")
    assert (first, second, "ZeroDivisionError" in said) == (1, 1, True), said
    assert found("run") == [(0, expected(0)), (1, expected(1, [0])), (1, expected(1, [1]))]
    assert [record.get("unfinished") for record in optap.read_records("run")] == [None, True, True]


def test_optap_nan_names_the_rank():
    (status, output), (_, other) = by_environment("-m", "optap", "nan", "train.py", "nan")
    assert status == 1
    place = "/sqrt/0"
    assert all(place in said and "step 1, rank 1)" in said for said in (output, other)), output + other


@pytest.mark.long
def test_a_tap_that_is_never_detached_loses_no_finished_step(tmp_path):
    (tmp_path / "short.py").write_text(
        "import os, optap, torch\n"
        "model = torch.nn.Sequential(); model.fc = torch.nn.Linear(4, 4)\n"
        "tap = optap.Tap('optap.yaml', out='run'); tap.add(model, 'Net')\n"
        "for step in range(1 + 2 * tap.rank):\n"
        "    model(torch.arange(8.0).view(2, 4) + 10 * tap.rank + 100 * step); tap.step()\n"
    )
    assert by_environment("short.py") == [(0, ""), (0, "")]
    assert found("run") == [(0, expected(0)), (1, expected(1, [1])), (2, expected(2, [1]))]
