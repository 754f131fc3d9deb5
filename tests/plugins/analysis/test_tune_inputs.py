"""What tune makes of batches and outputs, and that it leaves model and batches as they were."""

import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import tune
from tapping import Lambda, addresses, assert_nothing_left, assert_same
from tune_oracle import Planted, bits_of, figure, inputs, path_of, relative_error

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning")
SPOILED = ["blocks.1.down/linear/0", "blocks.3.down/linear/0"]


class Padded(Planted):
    def forward(self, x, attention_mask=None, decoder_input_ids=None, lengths=None):
        return {"loss": torch.tensor(1.0), "extra": x, "logits": super().forward(x)}


@pytest.mark.parametrize("how", ["keyword", "positional", "function", "encoder's"])
def test_padding_counts_in_no_figure_and_no_score(how):
    model, x = Padded(), inputs(1, (16, 12, 16))[0]
    lengths = torch.randint(1, 13, (16, 1))
    real = torch.arange(12) < lengths
    x[~real] *= 0.01
    batch, options = {
        "keyword": ({"x": x, "attention_mask": real.long()}, {}),
        "positional": ((x, real.long()), {}),
        "function": ({"x": x, "lengths": lengths}, {"mask": lambda b: torch.arange(12) < b["lengths"]}),
        "encoder's": ({"x": x, "attention_mask": real, "decoder_input_ids": lengths}, {}),
    }[how]
    counted = torch.ones_like(real) if how == "encoder's" else real

    def run(model, x):
        return model(x)["logits"][counted]

    plan = tune(model, [batch], format="int8", draws=32, **options)
    everything = {path_of(address): 8 for address, _ in plan.ranking}
    assert (plan.metric, plan.output) == ("kl", "logits")
    assert plan.value == pytest.approx(figure(model, [x], everything, run=run), rel=1e-3)
    expected = {address: figure(model, [x], {path_of(address): 8}, run=run) for address, _ in plan.ranking}
    assert dict(plan.ranking) == pytest.approx(expected, rel=0.2)


def test_nans_at_padded_positions_are_ignored():
    def forward(m, x, attention_mask):
        return m.inner(x).masked_fill(~attention_mask[..., None], torch.nan)

    batch = {"x": inputs(1)[0], "attention_mask": (torch.arange(12) > 3).expand(4, 12)}
    assert tune(Lambda(forward, inner=Planted()), batch, format="int8", max_kl=2e-4).met


def test_a_mask_that_does_not_fit_the_output_is_told():
    batch = {"x": inputs(1)[0], "attention_mask": torch.eye(4, 30)}
    with pytest.warns(optap.OptapWarning, match="padded positions count too"):
        tune(Padded(), batch, format="int8")


def test_max_kl_on_a_hidden_state_bounds_its_relative_error_with_a_notice():
    model, batches = Lambda(lambda m, x: {"last_hidden_state": m.inner(x)}, inner=Planted()), inputs(1)
    with pytest.warns(optap.OptapWarning, match="holds no logits"):
        plan = tune(model, batches, format="int8", max_kl=0.05)
    expected = figure(model, batches, bits_of(plan), relative_error, lambda m, x: m(x)["last_hidden_state"])
    assert plan.metric == "relative_error" and plan.value == pytest.approx(expected, rel=0.01)


class Restless(Planted):
    """Changes all that a forward can: its input, its buffers and the random generators."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(12), nn.Dropout()
        self.calls_left = itertools.count(999, -1)  # an iterator, since tune rewinds a number
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        if not next(self.calls_left):
            raise KeyboardInterrupt
        self.count += 1
        self.replaced = self.replaced + 1
        noise = torch.randn_like(x) + random.random() + np.random.rand() + self.count + self.replaced
        return super().forward(self.drop(self.norm(x.mul_(0.5))) + 0.1 * noise)


@pytest.mark.parametrize("interrupted_at", [None, 1, 3, 6])
def test_everything_is_left_as_it_was(interrupted_at):
    model, batches = Restless(), inputs(2)
    model.head.eval()
    model.blocks[0].requires_grad_(False)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    model.calls_left = itertools.count((interrupted_at or 1000) - 1, -1)
    features = optap.plugins.names("feature")

    def state():
        flags = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
        places = (
            [id(t) for t in (*model.parameters(), *model.buffers())],
            [*map(list, map(vars, model.modules()))],
        )
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        tensors = model.state_dict(), [p.grad for p in model.parameters()], batches
        return (flags, places, generators, torch.is_grad_enabled()), copy.deepcopy(tensors)

    before = state()
    if interrupted_at:
        with pytest.raises(KeyboardInterrupt):
            tune(model, batches, format="int8", max_kl=2e-4)
    else:
        assert sorted(tune(model, batches, format="int8", max_kl=2e-4).keep) == SPOILED
    after = state()
    assert after[0] == before[0] and optap.plugins.names("feature") == features
    assert_same(after[1], before[1])
    assert_nothing_left()


def test_a_seed_fixes_the_plan():
    model, data = Restless(), torch.randn(12, 12, 16)
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
    first = tune(model, loader, format="int8", max_kl=2e-4)
    torch.manual_seed(5)
    assert tune(model, loader, format="int8", max_kl=2e-4) == first
    assert tune(model, loader, format="int8", max_kl=2e-4, seed=1).ranking != first.ranking


def test_state_that_tune_cannot_rewind_is_told():
    generator = torch.Generator().manual_seed(0)
    model = Lambda(lambda m, x: m.inner(x + torch.randn(x.shape, generator=generator)), inner=Planted())
    with pytest.warns(optap.OptapWarning, match="with nothing rounded differ"):
        tune(model, inputs(1), format="int8")


def test_an_object_in_a_batch_that_the_model_fills_is_new_for_each_run():
    def forward(m, x, cache):
        cache.seen.append(x)
        return m.inner(sum(cache.seen))

    cache = types.SimpleNamespace(seen=[])
    plan = tune(Lambda(forward, inner=Planted()), [(*inputs(1), cache)], format="int8", max_kl=2e-4)
    assert plan.met and len(plan.keep) == 2 and cache.seen == []


def test_one_tensor_in_several_arguments_stays_one_so_that_addresses_are_the_users():
    model, (x,) = nn.MultiheadAttention(16, 2), inputs(1)
    with pytest.warns(optap.OptapWarning, match="fused fast path"):
        plan = tune(model, [(x, x, x)], format="int8")
    assert sorted(dict(plan.ranking)) == sorted(addresses(model, x, x, x, selector="*/*linear"))


@pytest.mark.parametrize("name", ["labels", "decoder_input_ids"])
def test_a_decoders_padding_is_found_without_a_mask(name):
    model, (x,) = Lambda(lambda m, x, **_: m.inner(x), inner=Planted()), inputs(1)
    model.config = types.SimpleNamespace(is_encoder_decoder=True, pad_token_id=0)
    real = torch.arange(12) < torch.tensor([[12], [1], [4], [7]])
    ids = torch.where(real, 5, -100) if name == "labels" else (real & (torch.arange(12) > 0)).long()
    plan = tune(model, {"x": x, name: ids}, format="int8")
    expected = figure(model, [x], bits_of(plan), relative_error, lambda model, x: model(x)[real])
    assert plan.value == pytest.approx(expected, rel=1e-3)


def test_batches_come_in_every_form():
    model, x = Planted(), torch.randn(8, 12, 16)
    expected = tune(model, list(x.split(4)), format="int8")
    for batches in (x.split(4), iter(x.split(4)), [(b,) for b in x.split(4)], [{"x": b} for b in x.split(4)]):
        assert tune(model, batches, format="int8") == expected
    assert (
        tune(nn.Bilinear(16, 16, 2), (x, x), format="int8", select="/bilinear").ranking[0][0] == "/bilinear/0"
    )
    with pytest.raises(optap.ConfigError, match="one batch of 2 arguments or 2 batches"):
        tune(Padded(), (x, torch.ones(8, 12)), format="int8")
