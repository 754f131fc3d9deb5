"""Two ways to call one model: each side runs on its own tensors, and they must agree on one row."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from compare_models import Apply
from optap_plugins.analysis import compare
from repro_scripts import run, script  # noqa: F401

# ruff: noqa: F811


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48), nn.Linear(16, 32)

    def forward(self, tokens, mask=None, cache=None, fault=None):
        q, k, v = self.qkv(x := self.embed(tokens)).chunk(3, -1)
        if cache:
            k = torch.cat([k, cache[0]] if fault == "order" else [cache[0], k], 1)
            v = torch.cat([cache[1], v], 1)
        if cache is not None:
            cache[:] = k, v
        is_causal = mask is None and (q.shape[1] > 1 or fault == "causal")
        return self.head(x + functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal))


def ways(model, example, plain, other, **options):
    return compare(model, model, example, run_reference=plain, run_candidate=other, **options)


def stepwise(model, tokens, fault):
    cache = []
    return torch.cat([model(part, cache=cache, fault=fault) for part in tokens.split([4, 1, 1], 1)], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decode_step_with_a_causal_mask(script, dtype):
    torch.manual_seed(0)
    result = ways(Decoder().to(dtype), torch.randint(32, (3, 6)), None, partial(stepwise, fault="causal"))
    assert run(result.save_repro(script))[0] == 1
    expected, got = script.read_text().split("def got")
    script.write_text(expected + "def got" + got.replace("is_causal=True", "is_causal=False"))
    assert run(script)[0] == 0


def test_a_cache_in_the_wrong_order_is_followed_to_the_row_that_shows_it(script):
    torch.manual_seed(0)
    result = ways(Decoder(), torch.randint(32, (3, 6)), None, partial(stepwise, fault="order"))
    assert result.culprit == "/cat/0" and run(result.save_repro(script))[0] == 1
    got = script.read_text().partition("def got")[2]
    assert "torch.cat(" in got and "scaled_dot_product_attention(" in got


def one_by_one(model, x):
    return torch.cat([model(row[None]) for row in x])


def test_batch_statistics(script):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Tanh())
    assert run(ways(model, torch.randn(5, 4, 9), one_by_one, None).save_repro(script))[0] == 1
    assert run(script, ("training=True", "training=False"))[0] == 0


def test_a_mean_over_the_batch_has_no_rows_of_its_own(script):
    model = nn.Sequential(
        nn.Linear(16, 32), Apply(lambda x: x - x.mean(0, keepdim=True) / 2), nn.Linear(32, 8)
    )
    result = ways(model, torch.randn(8, 16), one_by_one, None)
    assert result.culprit == "1/mean/0" and run(result.save_repro(script))[0] == 1
    assert run(script, ("mean(0, ", "mean(1, "))[0] == 0


def test_parts_of_a_batch_that_count_for_too_much(script):
    def trained(model, x, parts):
        losses = [model(part).square().mean() / 1 for part in x.chunk(parts)]
        for loss in losses:
            loss.backward()
        return sum(it.item() for it in losses) / parts

    result = ways(
        nn.Linear(16, 32),
        torch.randn(8, 16),
        partial(trained, parts=1),
        partial(trained, parts=2),
        gradients=True,
    )
    assert result.suspects[0].reason == "weighting" and run(result.save_repro(script))[0] == 1
    expected, got = script.read_text().split("def got")
    script.write_text(expected + "def got" + got.replace("div(1)", "div(2)"))
    assert run(script)[0] == 0


def test_a_kernel_that_depends_on_the_batch_size(script):
    model = nn.Sequential(nn.ReLU(), Apply(lambda x: x * (1 + 2**-23 * (len(x) == 1))))
    result = ways(model, torch.randn(5, 16), None, one_by_one, strict=True)
    assert run(result.save_repro(script))[0] == 1
    assert run(script, (str(1 + 2**-23), "1.0"))[0] == 0
