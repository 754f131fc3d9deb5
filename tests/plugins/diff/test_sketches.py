"""A sketch does not depend on how its tensor is split, and the distance of two is that of their tensors."""

import functools
import statistics

import pytest
import torch

from optap_plugins.analysis.diffing.data import is_padded, is_same_data, repeats_of
from optap_plugins.analysis.diffing.gaps import activation_gap, gap_of
from optap_plugins.features.record.sketch import Sketch
from optap_plugins.features.record.sketching import Part, part_of, sketch_activation, sketch_parameter


def total(sketches):
    added = functools.reduce(lambda a, b: a.plus(b), (sketch.on_host(0) for sketch in sketches))
    return Sketch.from_dict(added.to_dict())


def activation(*parts, is_data=False):
    return total(sketch_activation(part_of(part), is_data=is_data) for part in parts)


def parameter(tensor):
    return total([sketch_parameter(part_of(tensor))])


def shards(tensor, axis, sizes):
    offset = [0] * tensor.dim()
    for piece in tensor.split(sizes, axis):
        yield Part(piece, tuple(tensor.shape), tuple(offset))
        offset[axis] += piece.shape[axis]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(8,), (8, 5), (8, 7, 40), (8, 3, 7, 20)])
def test_the_split_and_the_order_of_a_batch_change_nothing(device, shape, dtype):
    x = (9 * torch.randn(shape)).to(dtype).to(device)
    whole, split = activation(x), activation(*x.flip(0).split([3, 5]))
    assert activation_gap(whole, split).is_exact
    assert whole.norm == pytest.approx(x.cpu().double().norm().item(), rel=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((37,), 0), ((37, 9), 0), ((9, 37), 1), ((4, 37, 3, 3), 1)])
def test_the_shards_of_a_parameter_add_up_to_the_whole(shape, axis):
    x = torch.randn(shape)
    pieces = total(map(sketch_parameter, shards(x, axis, [19, 1, 17])))
    assert gap_of(parameter(x), pieces, 2).is_exact


@pytest.mark.parametrize("axis", [1, 2])
def test_the_shards_of_an_activation_add_up_to_the_whole(axis):
    x = torch.randn(2, 37, 37)
    assert activation_gap(activation(x), total(map(sketch_activation, shards(x, axis, [19, 18])))).is_exact


def test_a_tensor_of_many_chunks_has_the_sketch_of_its_rows():
    x = torch.randn(700, 1000)
    assert activation_gap(activation(x), activation(*x.split(100))).is_exact


@pytest.mark.parametrize("sketch", [parameter, activation])
def test_the_distance_is_about_that_of_the_tensors(sketch):
    ratios = []
    for _ in range(40):
        x, noise = torch.randn(4, 30, 48), 1e-3 * torch.randn(4, 30, 48)
        ratios.append(gap_of(sketch(x), sketch(x + noise), 2).error / noise.norm().item())
    assert statistics.median(ratios) == pytest.approx(1, abs=0.15) and min(ratios) > 0.4 and max(ratios) < 1.8


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_last_bits_that_would_cancel_in_a_sum_change_the_checksum(dtype):
    x = torch.rand(4, 64, dtype=dtype) + 1
    y = x.clone()
    y[1, 2], y[1, 3] = x[1, 2].nextafter(x.new_tensor(9)), x[1, 3].nextafter(x.new_tensor(0))
    assert activation(x).checksum != activation(y).checksum != activation(x.clone()).checksum + 1
    assert parameter(x).checksum != parameter(y).checksum


def test_other_signs_and_other_places_within_a_row_of_the_batch_are_seen():
    x = torch.randn(4, 10, 32)
    for other in (-x, x.roll(1, 1), x.roll(1, 2)):
        assert activation_gap(activation(x), activation(other)).distance > 0.3


def test_data_is_the_same_when_padded_or_repeated_and_not_with_another_token():
    ids = torch.randint(1, 50_000, (4, 9))
    padded, changed = torch.nn.functional.pad(ids, (0, 3), value=-100), ids.clone()
    changed[2, 2] += 1
    same = activation(ids, is_data=True)
    assert is_padded(same, activation(padded[:2], ids[2:], is_data=True))
    assert repeats_of(same, activation(ids, ids, ids, is_data=True)) == 3
    for other in ([changed], [ids.roll(1, 1)], [torch.nn.functional.pad(changed, (0, 3))], [ids[:3]]):
        assert not is_same_data(same, activation(*other, is_data=True))


def test_autocast_and_matmul_precision_do_not_reach_the_sketch():
    x = torch.randn(64, 64, 64)
    expected = activation(x).numbers
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert activation(x).numbers == pytest.approx(expected, rel=1e-5, abs=1e-5 * x.norm().item())
    finally:
        torch.set_float32_matmul_precision("highest")
