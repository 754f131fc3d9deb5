"""DDP, FSDP2 and tensor parallelism give the addresses and the figures of one process."""

import attrs
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import optap
from optap.features import RunFolder, local_part
from optap_plugins.features.nonfinite.findings import births_first
from parallel_models import STATS, batch, by_site, loss_of, mesh_of, net, spread, stats_of, tensors_of
from ranks import on_ranks

pytestmark = pytest.mark.slow

TENSORS = ["activation", "weight", "output", "gradient", "dgrad", "wgrad"]
CONFIG = {
    "features": [
        {"use": "stats", "stats": STATS, "tensors": TENSORS},
        {"use": "counting", "tensors": TENSORS},
    ]
}


@attrs.frozen
class Count:
    elements: int
    positive: torch.Tensor

    def merge(self, other):
        return Count(self.elements + other.elements, self.positive + other.positive)

    def result(self):
        return attrs.asdict(self)


class Counting:
    """A third party's feature, which has never heard of ranks."""

    def inspect_tensor(self, site, tensor):
        assert type(tensor) is torch.Tensor
        site.accumulate(Count(tensor.numel(), (tensor > 0).sum()))


class Plugin:
    @optap.hookimpl
    def optap_register_features(self, register):
        register("counting", Counting)


def train(me, case):
    how, when = case.split(":")
    plugin = optap.plugins.register(Plugin(), "counting")
    model, plain = net(), net()
    tap = optap.attach(model, CONFIG, out=me.folder) if when == "before" else None
    model, share, shares = spread(model, how)
    addresses = []
    with tap or optap.attach(model, CONFIG, out=me.folder) as tap:
        tap.after("*", lambda call, output: addresses.append((call.step, call.address)))
        for step in range(2):
            for micro_batch in batch(step).chunk(shares)[share].chunk(2):
                loss_of(model(micro_batch)).backward()
            tap.step()
    optap.plugins.unregister(plugin)
    plain = spread(plain, how)[0]
    for step in range(2):
        for micro_batch in batch(step).chunk(shares)[share].chunk(2):
            loss_of(plain(micro_batch)).backward()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    same = all(torch.equal(local_part(a.grad)[0], local_part(b.grad)[0]) for a, b in pairs)
    return {"how": how, "shares": shares, "addresses": addresses, "same": same, "records": tap.records}


@on_ranks(
    2,
    over=[
        f"{how}:{when}" for how in ("ddp", "fsdp", "fsdp+checkpoint", "tp") for when in ("before", "after")
    ],
)
def two(me, case):
    return train(me, case)


@on_ranks(4, over=["ddp:after", "hsdp:after", "tp:before", "fsdp+tp:before", "fsdp+tp:after"])
def four(me, case):
    return train(me, case)


def check(job):
    how, shares = job.results[0]["how"], job.results[0]["shares"]
    terms = {
        (f"blocks.{n}.{site}/linear/0", name)
        for n in "01"
        for site, name in [("down", "output"), ("up", "dgrad")]
    }
    for step in range(2):
        expected = tensors_of(net(), batch(step).chunk(2 * shares))
        stats, counts = by_site(job.records, "stats", step), by_site(job.records, "counting", step)
        partial = {site for site in expected if stats[site].get("partial")}
        assert partial == (terms if "tp" in how else set())
        for site in expected.keys() - partial:
            values = expected[site]
            assert stats[site]["values"] == pytest.approx(stats_of(values), rel=1e-9, abs=1e-9), site
            assert counts[site]["values"] == {"elements": values.numel(), "positive": (values > 0).sum()}, (
                site
            )
        for site in partial:  # the terms' mean is that of the sum, divided among them
            terms_each = job.size // shares
            assert counts[site]["values"]["elements"] == expected[site].numel() * terms_each
            assert stats[site]["values"]["mean"] * terms_each == pytest.approx(expected[site].mean().item())
    assert all(len(said) == ("tp" in how) and all("Partial" in w for w in said) for said in job.warnings)

    block = ["blocks.{}.norm/layer_norm/0", "blocks.{}.up/linear/0", "blocks.{}.act/gelu/0"]
    block += ["blocks.{}.down/linear/0", "blocks.{}/add/0"]
    forward = [*(name.format(n) for n in range(2) for name in block), "head/linear/0", "/mul/0"]
    assert [row["address"] for row in RunFolder(job.folder).operators()] == forward
    for result in job.results:
        assert result["addresses"] == [(step, address) for step in range(2) for address in forward * 2]
        assert result["same"], "watching changed a gradient"
        assert result["records"] == job.records


def test_two_ranks_give_what_one_process_gives(two):
    check(two)


def test_four_ranks_give_what_one_process_gives(four):
    check(four)


@on_ranks(2, over=["ddp", "fsdp", "tp"])
def collectives(me, how):
    def count(config):
        model, share, shares = spread(net(), how)
        with torch.profiler.profile() as profile, optap.attach(model, config) as tap:
            loss_of(model(batch().chunk(shares)[share])).backward()
            tap.step()
        return [event.name for event in profile.events() if event.name.startswith("c10d::")]

    return count(None), count({"features": [CONFIG["features"][0]]})


def test_statistics_add_no_collective_to_the_job(collectives):
    for plain, tapped in collectives.results:
        assert plain
        assert tapped == plain


@on_ranks(2, over=["ddp", "fsdp", "tp"])
def overflowing(me, how):
    model, share, shares = spread(net(), how)
    x = batch().detach().chunk(shares)[share]
    with optap.attach(model, {"features": [{"use": "nonfinite"}]}, out=me.folder) as tap:
        loss_of(model(x)).backward()
        tap.step()
        if me.rank == 1:  # large enough that the next product overflows
            tap.after("blocks.1.act/gelu/0", lambda call, output: output + 1.7e308)
        with torch.no_grad():
            model(x)


def test_nonfinite_names_the_rank(overflowing):
    first, *echoes = births_first(overflowing.records)
    place = first["step"], first["address"], first["rank"], first["values"]["kind"]
    assert place == (1, "blocks.1.down/linear/0", 1, "overflow")
    assert "step 1, rank 1)" in overflowing.warnings[1][0]
    for echo in echoes:  # an all-reduce brings it to the other rank, which must not take it for its own
        assert (echo["rank"], echo["values"]["kind"]) == (0, "input")
        assert "another rank" in echo["values"]["advice"]


@on_ranks(2)
def pipeline(me):
    """torch's own schedule, over stages that both call their module ``0``."""
    model = nn.Sequential(net().blocks[me.rank])
    stage = PipelineStage(model, me.rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=lambda output, _: loss_of(output))

    def step():
        return schedule.step(target=torch.zeros(8)) if me.rank else schedule.step(batch().detach())

    step()  # the first also runs the stages to learn their shapes
    with optap.attach(model, {"features": CONFIG["features"][:1]}, out=me.folder):
        step()


def test_pipeline_stages_under_one_address_add_up(pipeline):
    whole, found = tensors_of(nn.Sequential(*net().blocks), [batch()]), by_site(pipeline.records)
    for name in ("activation", "weight", "gradient"):
        both = torch.cat([whole[f"{stage}.up/linear/0", name] for stage in range(2)])
        assert found["0.up/linear/0", name]["values"] == pytest.approx(stats_of(both))


@on_ranks(2)
def sequence_parallel(me):
    model, mesh = net().blocks[0], mesh_of(tp=2)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    with optap.attach(
        parallelize_module(model, mesh, plan), {"features": CONFIG["features"][:1]}, out=me.folder
    ):
        loss_of(model(batch().chunk(2, 1)[me.rank])).backward()


def test_sequence_parallelism_gives_what_one_process_gives(sequence_parallel):
    found = by_site(sequence_parallel.records)
    whole = tensors_of(net().blocks[0], [batch()])
    terms = {site for site in whole if found[site].get("partial")}
    assert terms == {("norm/layer_norm/0", "wgrad"), ("up/linear/0", "dgrad"), ("down/linear/0", "output")}
    for site in whole.keys() - terms:
        assert found[site]["values"] == pytest.approx(stats_of(whole[site])), site


@on_ranks(2)
def mixed_precision(me):
    model = net().float()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh_of(dp=2), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    with optap.attach(model, {"features": CONFIG["features"][:1]}, out=me.folder):
        for micro_batch in me.share(batch().float()).chunk(2):
            loss_of(model(micro_batch)).backward()


def test_a_weight_that_fsdp_gathers_and_casts_again_and_again_counts_once(mixed_precision):
    found = by_site(mixed_precision.records)["blocks.0.up/linear/0", "weight"]
    assert found["values"] == pytest.approx(stats_of(net().blocks[0].up.weight.float().bfloat16()))
