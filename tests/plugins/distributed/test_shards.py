"""A shard gives what it would give within the whole tensor, or the feature says why it cannot."""

import itertools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import optap
from optap.features import local_part
from parallel_models import batch, by_site, loss_of, mesh_of, net, spread
from ranks import on_ranks
from stats_oracle import expected_stats

pytestmark = pytest.mark.slow


class Twice(nn.Module):
    def forward(self, x):
        return x * 2


def values(shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(shape, generator=generator) * torch.rand(shape, generator=generator).mul(8).exp2()


def rounded(tensor, format, **options):
    entry = {"use": "fake_quant", "format": format, "select": "/mul", "tensors": "activation", **options}
    model = Twice()
    with optap.attach(model, {"features": [entry]}, group=False):
        return model(tensor) / 2


def place(shape, placements):
    mesh = mesh_of(dp=2, tp=2) if len(placements) == 2 else mesh_of(tp=torch.distributed.get_world_size())
    return distribute_tensor(values(shape), mesh, placements, src_data_rank=None)


FORMATS = {
    "bf16": "bf16",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "fp8": "fp8_e4m3",
    "delayed": {"name": "fp8_e4m3", "scaling": "delayed"},
    "rows": {"name": "int8", "scaling": "row"},
    "affine rows": {"name": "int4", "scaling": "row", "affine": True},
    "tiles": {"name": "fp8_e4m3", "block_size": [16, 16]},
}
WIDE, ROWS = {"nvfp4", "fp8", "delayed"}, {"rows", "affine rows"}
BLOCKS = {"mxfp4", "nvfp4", "tiles"}
# The shape, the placements, the formats whose scales span the shards, and those that no scale can help.
LAYOUTS = {
    "replicated": ((5, 40), [Replicate()], set(), set()),
    "by rows": ((64, 40), [Shard(0)], WIDE, set()),
    "by uneven rows, one rank empty": ((3, 40), [Shard(0)], WIDE, {"tiles"}),
    "by columns": ((5, 128), [Shard(1)], WIDE | ROWS, set()),
    "by columns, the last block short": ((5, 126), [Shard(1)], WIDE | ROWS, set()),
    "by columns, within blocks": ((5, 40), [Shard(1)], WIDE | ROWS, BLOCKS),
    "both ways": ((32, 64), [Shard(0), Shard(1)], WIDE | ROWS, set()),
    "twice by columns": ((5, 64), [Shard(1), Shard(1)], WIDE | ROWS, {"mxfp4"}),
    "copies of columns": ((5, 64), [Replicate(), Shard(1)], WIDE | ROWS, set()),
}


@on_ranks(4)
def layouts(me):
    found = {}
    for layout, name, reduces in itertools.product(LAYOUTS, FORMATS, [False, True]):
        shape, placements, *_ = LAYOUTS[layout]
        try:
            result = rounded(place(shape, placements), FORMATS[name], reduce_scales=reduces)
            found[layout, name, reduces] = result.full_tensor()
            assert list(result.placements) == placements
        except optap.ConfigError as error:
            found[layout, name, reduces] = str(error)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fake_quant_gives_the_whole_tensors_result_or_says_why_not(layouts, layout):
    shape, _, spanning, hopeless = LAYOUTS[layout]
    for name, reduces, found in itertools.product(FORMATS, [False, True], layouts.results):
        result = found[layout, name, reduces]
        if name in hopeless:
            assert "do not end on the edges of the blocks" in result
            assert "reduce_scales" not in result
        elif name in spanning and not reduces:
            assert "lies on several ranks. Set `reduce_scales: true`" in result
        else:
            options = {"name": FORMATS[name]} if isinstance(FORMATS[name], str) else dict(FORMATS[name])
            whole = optap.fake_quantize(values(shape), options.pop("name"), **options)
            assert torch.equal(result, whole), (name, reduces)


class Opaque:
    def round_trip(self, tensor):
        return tensor.round()


class ByNorm:
    """Its one scale does not follow from the extremes."""

    def encode(self, tensor):
        scale = tensor.square().mean().sqrt()
        return optap.runtime.Encoded((tensor / scale).round(), scale)

    def round_trip(self, tensor):
        return self.encode(tensor).decode()


class Plugin:
    @optap.hookimpl
    def optap_register_dtypes(self, register):
        register("opaque", Opaque)
        register("by_norm", ByNorm)


@on_ranks(2)
def refusals(me):
    def error_of(function, *args, **kwargs):
        with pytest.raises(optap.OptapError) as caught:
            function(*args, **kwargs)
        return str(caught.value)

    plugin = optap.plugins.register(Plugin(), "formats")
    sharded, terms = (
        place((4, 64), [Shard(0)]),
        DTensor.from_local(values((4, 64)), mesh_of(tp=2), [Partial()]),
    )
    errors = [
        error_of(rounded, terms, "bf16"),
        error_of(rounded, sharded, "opaque"),
        error_of(rounded, sharded, "by_norm", reduce_scales=True),
        error_of(optap.fake_quantize, sharded, "int8"),
    ]
    optap.plugins.unregister(plugin)
    ones = distribute_tensor(torch.full((2, 4096), 1 + 2.0**-8), mesh_of(tp=2), [Shard(0)])
    return errors, rounded(ones, {"name": "bf16", "rounding": "stochastic"}).full_tensor()


def test_what_cannot_be_known_to_be_right_is_refused(refusals):
    reasons = [
        "Partial DTensor",
        "opaque defines no encode()",
        "one scale for the whole",
        "Use the fake_quant",
    ]
    for error, reason in zip(refusals.results[0][0], reasons, strict=True):
        assert reason in error
        assert "reduce_scales" not in error


def test_shards_round_at_random_independently_and_say_so(refusals):
    first, second = refusals.results[0][1]
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.05)
    assert "shard by shard" in refusals.warnings[0][0]


def quantized_step(model, x, format, **options):
    entries = [{"use": "fake_quant", "format": format, "gemms": ["fprop", "dgrad", "wgrad"], **options}]
    with optap.attach(model, {"features": entries}):
        output = model(x)
        loss_of(output).backward()
    return output.detach()


@on_ranks(2, over=["ddp", "fsdp", "tp", "tp, reduced"])
def training(me, case):
    format, options = ("int8", {"reduce_scales": True}) if "reduced" in case else ("mxfp8", {})
    model, share, shares = spread(net(), case.removesuffix(", reduced"))
    output = quantized_step(model, batch().chunk(shares)[share], format, **options)
    gradients = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
    return format, share, shares, output, gradients


def test_a_quantized_training_step_is_that_of_one_process(training):
    whole = net()
    output = quantized_step(whole, batch(), training.results[0][0])
    assert not torch.allclose(output, net()(batch()), atol=1e-3)
    for _, share, shares, found, gradients in training.results:
        torch.testing.assert_close(found, output.chunk(shares)[share])
        torch.testing.assert_close(gradients, [p.grad / shares for p in whole.parameters()])


BLOCKWISE = ["max_blockwise_dynamic_range", "histogram", "amax"]
WATCHERS = [
    {"use": "stats", "stats": BLOCKWISE, "block_size": 16, "dims": 2},
    {"use": "stats", "stats": BLOCKWISE, "block_size": 48},
    {"use": "quant_stats", "formats": ["mxfp4", "int8"]},
    {"use": "fake_quant", "format": "mxfp8"},
    {"use": "dump", "encoded": True},
]


def watch(model, out):
    entries = [
        {**entry, "select": "blocks.0.down", "tensors": ["activation", "weight"]} for entry in WATCHERS
    ]
    with optap.attach(model, {"features": entries}, out=out) as tap:
        model(batch())
    return tap.records


@on_ranks(2)
def watched(me):
    watch(spread(net(), "tp")[0], me.folder)


def test_blockwise_statistics_are_the_whole_tensors_or_left_out(watched):
    weight = net().blocks[0].down.weight
    aligned, across = (
        r["values"] for r in watched.records if (r["feature"], r["tensor"]) == ("stats", "weight")
    )
    expected = expected_stats([weight], BLOCKWISE, 16, 2)
    assert aligned == {**expected, BLOCKWISE[0]: pytest.approx(expected[BLOCKWISE[0]])}
    assert across == {name: expected[name] for name in BLOCKWISE[1:]}
    assert any("blocks of 48 lie across its shards" in said for said in watched.warnings[0])


def test_quant_stats_are_the_whole_tensors_or_left_out(watched, tmp_path):
    whole = by_site(watch(net(), tmp_path), "quant_stats")
    found = by_site(watched.records, "quant_stats")
    assert found.keys() == whole.keys()
    for site, record in whole.items():
        expected = {name: value for name, value in record["values"].items() if name.startswith("mxfp4")}
        assert found[site]["values"] == pytest.approx(expected)
    assert any("int8 has one scale for the whole tensor" in said for said in watched.warnings[0])


def test_dumps_of_shards_fit_together(watched):
    records = [r for r in watched.records if (r["feature"], r["tensor"]) == ("dump", "weight")]
    places = [(r["rank"], r["values"]["offset"], r["values"]["whole_shape"]) for r in records]
    assert places == [(0, [0, 0], [64, 128]), (1, [0, 64], [64, 128])]
    files = [safetensors.torch.load_file(watched.folder / record["values"]["file"]) for record in records]
    assert torch.equal(torch.cat([file["tensor"] for file in files], 1), net().blocks[0].down.weight)
    assert all("scales" in file for file in files)


@on_ranks(4)
def strips(me):
    """FSDP over tensor parallelism shards an axis that is sharded already, in torch's strided way."""
    shard = local_part(spread(net(), "fsdp+tp")[0].blocks[0].up.weight)[1]
    return shard.shape, shard.offset, shard.splits([0], 64), shard.splits([1], 16)


def test_a_strided_shard_claims_no_offset_and_no_whole_block_along_its_axis(strips):
    assert strips.results == [((128, 64), None, True, False)] * 4


GEOMETRIES = [
    (shape, placements)
    for shape in [(4, 8, 6), (1, 7, 4), (3, 2, 12)]
    for placements in itertools.product([Replicate(), Shard(0), Shard(1), Shard(2)], repeat=2)
]
RUNS = [(axes, size) for axes in ([2], [1], [0, 1], [1, 0], [0, 1, 2]) for size in (None, 1, 2, 3, 4, 8)]


@on_ranks(4)
def geometry(me):
    found = []
    for shape, placements in GEOMETRIES:
        whole = torch.arange(torch.Size(shape).numel()).view(shape)
        local, shard = local_part(
            distribute_tensor(whole, mesh_of(dp=2, tp=2), placements, src_data_rank=None)
        )
        found.append((local, shard and shard.offset, [bool(shard and shard.splits(*run)) for run in RUNS]))
    return found


def test_a_shard_knows_its_offset_and_which_blocks_it_cuts(geometry):
    for (shape, placements), parts in zip(GEOMETRIES, zip(*geometry.results, strict=True), strict=True):
        owner = torch.zeros(shape, dtype=torch.long)
        for rank, (local, offset, _) in enumerate(parts):
            owner.view(-1)[local.flatten()] = rank
            if local.numel() and offset:
                assert tuple(map(int, torch.unravel_index(local.flatten()[0], shape))) == offset
        for at, (axes, size) in enumerate(RUNS):
            lines = owner.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
            runs = lines.split(size or lines.shape[-1], -1)
            split = any((run.amax(-1) != run.amin(-1)).any() for run in runs)
            assert [part[2][at] for part in parts] == [split] * 4, (shape, placements, axes, size)
