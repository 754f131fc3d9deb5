"""DDP, FSDP2 and tensor parallelism give the addresses and the figures of one process."""

import attrs
import pytest
import torch

import optap
from optap.features import RunFolder, local_part
from parallel_models import STATS, batch, by_site, loss_of, net, spread, stats_of, tensors_of
from ranks import on_ranks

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
