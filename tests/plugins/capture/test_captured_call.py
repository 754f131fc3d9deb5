"""`CapturedCall`: a replay gives what the model's own call gave, and changes nothing."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optap
from optap_plugins.capture import CapturedCall

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.tensor([[1.0, -2, 3], [4, 5, -6]])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def last_call(function):
    """The last operator call of ``function(X)``, and copies of its tensors from before it ran."""
    seen = []

    def keep(call):
        captured, tensors = CapturedCall.capture(call)
        seen.append((captured, [it.clone() for it in tensors]))

    model = Apply(function)
    with optap.attach(model) as tap:
        tap.before("*", keep)
        model(X.clone())
    return seen[-1]


def through_json(captured):
    return CapturedCall.decode(json.loads(json.dumps(captured.encode(), allow_nan=False)))


def assign(x):
    x[..., 1:] = -math.inf
    return x


def in_bfloat16(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x / 7, x)


CALLS = {
    "keywords": lambda x: F.layer_norm(x, x.shape[1:], eps=0.5),
    "a list": lambda x: torch.cat([x, x * 2], dim=1),
    "a dtype and a device": lambda x: x.to(torch.device("cpu"), torch.float16),
    "a complex number": lambda x: x * (1 + 2j),
    "a slice up to a tensor": lambda x: x[None, :, : torch.tensor(2)],
    "in place": lambda x: x.mul_(2),
    "inplace=True": lambda x: F.relu(x, inplace=True),
    "an assignment": assign,
    "out first": lambda x: torch.add(x, out=torch.zeros(2, 3), other=x * 3),
    "running statistics": lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3), training=True),
    "max_norm": lambda x: F.embedding(torch.tensor([1]), x, max_norm=1.0),
    "no tensor": lambda x: torch.arange(3, device="cpu"),
    "autocast": in_bfloat16,
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_gives_the_result_and_leaves_its_tensors(name, stored):
    captured, tensors = last_call(CALLS[name])
    before = [it.clone() for it in tensors]
    got = (through_json(captured) if stored else captured).replay(tensors)
    torch.testing.assert_close(got, CALLS[name](X.clone()), rtol=0, atol=0)
    assert all(map(torch.equal, tensors, before))


def test_a_replay_takes_another_dtype_and_device_and_ignores_the_callers_autocast(device):
    captured, tensors = last_call(in_bfloat16)
    assert torch.equal(captured.replay(tensors, dtype=torch.float64), (X / 7).double() @ X.double().T)
    captured, tensors = last_call(lambda x: x @ x.T)
    with torch.autocast(device.type, torch.bfloat16):
        assert captured.replay(tensors).dtype == torch.float32
    assert captured.replay(tensors, device="meta").is_meta
    assert last_call(CALLS["no tensor"])[0].replay([], device="meta").is_meta


@pytest.mark.parametrize("generator", [None, torch.Generator()])
@pytest.mark.cpu_only("its generator belongs to the CPU")
def test_a_replay_can_be_seeded_and_advances_no_generator(generator):
    captured, _ = last_call(lambda x: torch.rand(4, generator=generator))
    state = (generator or torch.default_generator).get_state()
    expected = torch.rand(4, generator=torch.Generator().manual_seed(5))
    assert torch.equal(captured.replay([], seed=5), expected)
    assert torch.equal(through_json(captured).replay([], seed=5), expected)
    captured.replay([])
    assert torch.equal((generator or torch.default_generator).get_state(), state)


def test_options_are_named_and_can_be_changed():
    captured, tensors = last_call(lambda x: x.sum((0, 1), keepdim=True))
    assert (captured.address, captured.options) == ("/sum/0", {"1.0": 0, "1.1": 1, "keepdim": True})
    changed = captured.map_options(lambda name, value: False if name == "keepdim" else value)
    assert changed.replay(tensors).tolist() == 5
    assert captured.replay(tensors).tolist() == [[5]]


def test_a_list_that_the_model_changes_later_is_kept_as_it_was():
    def reshape(x):
        shape = [3, 2]
        x.reshape(shape)
        shape.reverse()

    captured, tensors = last_call(reshape)
    assert captured.replay(tensors).shape == (3, 2)


def test_too_few_tensors_are_an_error():
    with pytest.raises(optap.OptapError, match=r"/cat/0 was given 1 tensors.*argument 0\.1"):
        last_call(CALLS["a list"])[0].replay([X])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"function": "torch.save"}, "not one of torch's own operators"),
        ({"version": 2}, "Upgrade"),
        ({"args": [{"unsaved": "Cache"}]}, "could not be saved.*Cache"),
        ({"args": [{"torch": "save"}]}, "cannot be decoded"),
        ({"args": [{"tensor": -1}]}, "cannot be decoded"),
        ({"args": "abc"}, "cannot be decoded"),
        ({"kwargs": None}, "cannot be decoded"),
    ],
)
def test_data_that_is_no_call_is_refused(change, message):
    with pytest.raises(optap.OptapError, match=message):
        CapturedCall.decode(last_call(torch.sin)[0].encode() | change)


def test_the_reader_supplies_an_operator_that_is_not_torchs():
    data = last_call(torch.sin)[0].encode() | {"function": "mylib.twice"}
    assert torch.equal(CapturedCall.decode(data, lambda x: x * 2).replay([X]), X * 2)
