import collections
from typing import get_args

import pytest
import torch
from torch import nn

import optap
from optap_plugins.features.stats.summary import Stat
from stats_oracle import assert_stats

pytestmark = pytest.mark.usefixtures("on_device")

ALL = list(get_args(Stat))


def attach(model, **entry):
    return optap.attach(model, {"features": [{"use": "stats", **entry}]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_record_covers_all_visits_and_micro_batches_and_a_weight_counts_once(dtype):
    layer = nn.Linear(40, 40, dtype=dtype)
    model, seen = nn.Sequential(layer, nn.ReLU(), layer), collections.defaultdict(list)
    batches = [torch.randn(rows, 40, dtype=dtype) for rows in (3, 0, 5)]
    for x in batches:
        hidden = (first := layer(x)).relu()
        last = layer(hidden)
        seen["activation"] += [x, hidden]
        seen["output"] += [first, last]
        seen["gradient"] += torch.autograd.grad(last.square().sum(), [first, last])
    seen["weight"] = [layer.weight]

    with attach(model, select="*/linear", tensors=list(seen), stats=ALL) as tap:
        for x in batches:
            model(x).square().sum().backward()

    assert sorted(record["tensor"] for record in tap.records) == sorted(seen)
    for record in tap.records:
        assert list(record["values"]) == ALL
        assert_stats(record["values"], seen[record["tensor"]])


def test_values_survive_the_run_folder(tmp_path):
    x = torch.tensor([1e-40, 0.3, float("inf"), float("nan")])
    config = {"features": [{"use": "stats", "tensors": "activation", "stats": ALL}]}
    with optap.attach(model := nn.Tanh(), config, out=tmp_path):
        model(x)
    (record,) = optap.read_records(tmp_path)
    assert_stats(record["values"], [x])


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_change_the_statistics(context):
    x = torch.randn(5, 9)
    with attach(model := nn.Tanh(), tensors="activation", stats=ALL) as tap, context():
        model(x)
    assert_stats(tap.records[0]["values"], [x])


def test_vmap_gives_the_statistics_of_the_whole_batch():
    x = torch.randn(5, 9)
    with attach(model := nn.Tanh(), tensors="activation", stats=ALL) as tap:
        torch.vmap(model)(x)
    assert_stats(tap.records[0]["values"], [x])


def test_block_options_are_used_and_a_name_is_read_in_any_case():
    x = torch.randn(9, 9)
    options = {"stats": "Max_Blockwise_Dynamic_Range", "block_size": 2, "dims": 2}
    with attach(model := nn.Tanh(), tensors="activation", **options) as tap:
        model(x)
    assert list(tap.records[0]["values"]) == ["max_blockwise_dynamic_range"]
    assert_stats(tap.records[0]["values"], [x], block_size=2, dims=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": ["maen"]}, "Did you mean 'mean'"),
        ({"stats": []}, "empty"),
        ({"block_size": 0}, "block_size"),
        ({"dims": 3}, "dims"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_runs(options, message):
    with pytest.raises(optap.ConfigError, match=message):
        attach(nn.Tanh(), **options)
