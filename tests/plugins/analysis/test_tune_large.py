"""tune on models and data that outgrow one process: references on disk, several ranks, and FSDP2."""

import copy
import json
import os
import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import optap
from optap_plugins.analysis import tune
from optap_plugins.analysis.tuning import references
from outlier_models import Gated
from ranks import free_port, on_ranks, run
from tune_oracle import Planted, inputs


def largest_error(output, reference, batch):
    return (output - reference).abs().max()


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("goal", [{"max_error": 0.02}, {"metric": largest_error, "max_metric": 0.1}])
def test_references_beyond_the_budget_wait_on_disk_and_give_the_same_plan(goal, tmp_path, monkeypatch):
    model, batches, held = Planted(), inputs(3), inputs(1)
    expected = tune(model, batches, format="int8", holdout=held, **goal)
    monkeypatch.setattr(references, "MEMORY_MB", 0.003)  # between one batch's logits and two
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = set()
    model.register_forward_hook(lambda *_: files.update(tmp_path.rglob("*.safetensors")))
    assert tune(model, batches, format="int8", holdout=held, **goal) == expected
    assert len(files) >= 2 and not any(tmp_path.rglob("*.safetensors"))


class Routed(Planted):
    """Only a batch of 3 samples reaches the layer ``rare``."""

    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(16, 16)

    def forward(self, x):
        return super().forward(self.rare(x) if len(x) == 3 else x)


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*getattr(model, "blocks", model.children()), model):
        fully_shard(module, mesh=mesh, **options)
    return model


CASES = {
    "plain": (Routed, None, {"format": ["int4", "int8"], "max_error": 0.03}),
    "function": (Planted, None, {"format": "int8", "metric": largest_error, "max_metric": 0.1}),
    "ddp": (Planted, nn.parallel.DistributedDataParallel, {"format": "int8", "max_kl": 2e-4}),
    "fsdp": (Planted, sharded, {"format": "int8", "max_kl": 2e-4}),
    "fsdp_smooth": (Gated, sharded, {"format": "int8", "max_kl": 2e-4, "smooth": True}),
}


@on_ranks(2, over=list(CASES))
def shared(rank, case):
    make, wrap, options = CASES[case]
    model, held = make(), inputs(1)
    batches = [torch.randn(size, 12, 16) for size in (4, 3, 5)]
    alone = tune(copy.deepcopy(model), batches, holdout=held, group=False, **options)
    model, sizes = wrap(model) if wrap else model, set()
    model.register_forward_pre_hook(lambda _, args: sizes.add(len(args[0])))
    return alone.to_dict(), tune(model, batches, holdout=held, out=rank.folder, **options).to_dict(), sizes


def nearly(value):
    """`value`, with floats that allow for sums in another order."""
    if isinstance(value, dict):
        return {key: nearly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


@pytest.mark.slow
def test_ranks_share_the_batches_and_make_the_plan_of_one_process(shared):
    (alone, first, sizes), (_, second, other_sizes) = shared.results
    assert first == second and first["met"] and first["value"] < first["untuned"]
    assert first == nearly(alone)
    assert (sizes, other_sizes) == ({4, 5}, {3, 4})  # the first batch fills the gap
    assert shared.warnings == [[], []]
    assert sum(record["values"]["kind"] == "verdict" for record in shared.records) == 1


@on_ranks(2)
def trained_afterwards(rank):
    model, batches = Planted(), inputs(2)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    tuned, untouched = (sharded(copy.deepcopy(model), mp_policy=policy) for _ in range(2))
    tune(tuned, batches, format="int8")
    kinds = {type(parameter).__name__ for parameter in tuned.parameters()}
    for one in (tuned, untouched):
        one(batches[rank.rank]).float().square().sum().backward()
    return kinds, *([p.grad.to_local() for p in one.parameters()] for one in (tuned, untouched))


@pytest.mark.slow
def test_an_fsdp_model_trains_afterwards_as_if_it_had_not_been_tuned(trained_afterwards):
    for kinds, gradients, expected in trained_afterwards.results:
        assert kinds == {"DTensor"}
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def outcome(*args, **options):
    try:
        return tune(*args, **{"format": "int8", **options}).value
    except optap.OptapError as error:
        return str(error)


@on_ranks(2)
def out_of_step(rank):
    model, batches, found = Planted(), inputs(2), {}
    own = batches[rank.rank]
    found["expected"] = outcome(model, own, group=False)
    os.environ["OPTAP_RANK_TIMEOUT"] = "0.2"
    found["one rank"] = outcome(model, own) if rank.rank == 0 else None
    torch.distributed.barrier()
    os.environ["OPTAP_RANK_TIMEOUT"] = "180"
    found["own batches"] = outcome(model, own)
    found["demanded"] = outcome(model, batches, seed=rank.rank, group=True)
    found["fsdp"] = outcome(sharded(copy.deepcopy(model)), own)
    found["target"] = outcome(sharded(copy.deepcopy(model)), batches, target="onnxruntime", format=None)
    found["nan"] = outcome(model, [batches[0], batches[1] * torch.nan])
    split = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    found["whole"] = outcome(split, batches, select="2", group=False)
    parallelize_module(
        split, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(output_layouts=Replicate())}
    )
    found["tensor parallel"] = outcome(split, batches, select="2")
    return found


@pytest.mark.slow
def test_ranks_that_cannot_share_tune_alone_or_say_why(out_of_step):
    first, second = out_of_step.results
    assert first["one rank"] == first["expected"]
    assert "Not all ranks have called tune" in out_of_step.warnings[0][0]
    for found, warnings in zip((first, second), out_of_step.warnings, strict=True):
        assert found["own batches"] == found["expected"] and "different batches" in warnings[-1]
        assert "different arguments" in found["demanded"] and "different batches" in found["fsdp"]
        assert "A target needs the whole weights" in found["target"]
        assert "On batch 1, the output has a NaN" in found["nan"]
        assert found["tensor parallel"] == pytest.approx(found["whole"], rel=1e-3)
    assert first["nan"].startswith("On rank 1: ")


FACTORY = """
import torch
from tune_oracle import Planted, inputs

def make():
    torch.manual_seed(0)
    return Planted(), inputs(1)[0], inputs(4)
"""


@pytest.mark.long
def test_under_torchrun_the_command_prints_and_saves_one_plan(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    command = ["-m", "optap", "tune", "net.py:make", "--format", "int8", "--max-kl", "2e-4", "--json", "-o"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    plans, env = [], {"PYTHONPATH": os.pathsep.join(sys.path)}
    for launcher, folder in (([], "one"), ([*torchrun, f"--master-port={free_port()}"], "two")):
        status, output = run(
            [sys.executable, *launcher, *command, folder], timeout=200, cwd=tmp_path, env=env
        )
        assert status == 0 and output.count('"verdict"') == 1, output
        plans.append(json.JSONDecoder().raw_decode(output, output.index("{\n"))[0])
        assert plans[-1].pop("config_file") == str(tmp_path / folder / "optap.yaml")
    assert plans[1] == nearly(plans[0])
