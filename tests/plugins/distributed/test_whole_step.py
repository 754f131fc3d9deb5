"""Gradients, updates, optimizer state and the loss of a parallel model, against one process."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import optap
from ranks import on_ranks

pytestmark = pytest.mark.slow

STATS = {"use": "stats", "tensors": ["value", "grad", "update", "state"], "stats": ["l1_norm", "mean", "max"]}


def train(prepare=lambda model: model, share=lambda batch: batch, **options):
    torch.manual_seed(0)
    model = prepare(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=False)
    with optap.attach(model, {"features": [STATS, "training"]}, **options) as tap:
        for batch in torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(1)):
            optimizer.zero_grad()
            model(share(batch)).square().mean().backward()
            optimizer.step()
            tap.step()
    return tap.records


@on_ranks(2, over=["ddp", "fsdp", "tensor_parallel"])
def trained(rank, how):
    mesh = init_device_mesh("cpu", (rank.size,))
    if how == "tensor_parallel":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        train(lambda model: parallelize_module(model, mesh, plan), out=rank.folder)
    else:
        wrap = nn.parallel.DistributedDataParallel if how == "ddp" else lambda m: fully_shard(m, mesh=mesh)
        train(wrap, rank.share, out=rank.folder)


def test_the_merged_records_are_those_of_one_process(trained):
    def by_site(records):
        return {(r["step"], r.get("address"), r.get("tensor")): r["values"] for r in records}

    expected = by_site(train())
    assert len(expected) == 2 * (4 * 5 + 1)
    assert by_site(trained.records) == {
        site: pytest.approx(values, rel=1e-4, abs=1e-7) for site, values in expected.items()
    }


@on_ranks(2)
def accumulated(rank):
    model = fully_shard(nn.Linear(4, 1), mesh=init_device_mesh("cpu", (rank.size,)))
    optimizer = torch.optim.SGD(model.parameters())
    with optap.attach(model, {"features": ["training"]}, out=rank.folder) as tap:
        for _ in range(2):
            for loss in (1.0, 10.0, 100.0):
                model.set_requires_gradient_sync(loss == 100)
                (0 * model(torch.ones(2, 4)).sum() + loss).backward()
            optimizer.step()
            tap.step()


def test_the_loss_includes_the_micro_batches_that_fsdp_does_not_sync(accumulated):
    assert [record["values"]["loss"] for record in accumulated.records] == [111, 111]
