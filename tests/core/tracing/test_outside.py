import collections
import sys
import threading

import pytest
import torch
from torch import nn
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

import optap
from optap.features import RunFolder

pytestmark = pytest.mark.usefixtures("on_device")

X = torch.ones(2)


@pytest.fixture
def spy(register):
    """A config, and the list in which its feature notes what it sees."""
    seen = []

    class Spy:
        def attach(self, tap):
            tap.shared.setdefault("models", []).append((tap.name, tap.is_outside))
            Spy.shared = tap.shared
            tap.before("*", lambda call: seen.append((call.step, tap.name, call.address)))
            tap.before_forward(lambda module, args, kwargs: Spy.forwards.append((module, args[0] + 1)))
            tap.after_forward(lambda module, output: Spy.forwards.append((module, output + 1)))

    Spy.forwards, Spy.seen = [], seen
    Spy.config = lambda **keys: {"features": [{"use": "spy", **keys}]}
    register("features", spy=Spy)
    return Spy


def test_operators_outside_are_a_model_of_their_own_and_count_by_step(spy):
    model = nn.Sequential(nn.Linear(2, 2))
    with optap.attach(model, spy.config()) as tap, tap.outside():
        for _ in range(2):
            model(X * 2) * 3
            tap.step()
    step = [("script", "/mul/0"), (None, "0/linear/0"), ("script", "/mul/1")]
    assert spy.seen == [(number, *call) for number in (0, 1) for call in step]
    assert spy.shared == {"models": [(None, False), ("script", True)]}


def test_blocks_count_on_and_nothing_is_seen_between_them_or_twice(spy):
    with optap.Tap(spy.config()) as tap:
        with tap.outside("loss"), tap.outside("loss"):
            X.exp()
            with optap.untraced():
                X.exp()
            thread = threading.Thread(target=X.exp)
            thread.start()
            thread.join()
        X.exp()
        with tap.outside("loss"):
            X.exp()
    assert spy.seen == [(0, "loss", "/exp/0"), (0, "loss", "/exp/1")]


def test_a_hook_that_is_added_inside_a_block_holds_at_once():
    with optap.Tap() as tap, tap.outside():
        with tap.after("/exp", lambda call, out: out * 0):
            assert X.exp().tolist() == [0, 0]
        assert X.exp().min() > 2


def test_two_taps_see_the_same_code():
    seen = []
    with optap.Tap() as first, optap.Tap() as second, first.outside(), second.outside():
        for tap in (first, second):
            tap.before("*", lambda call: seen.append(call.address))
        X.exp()
    assert seen == ["/exp/0", "/exp/0"]


def test_nothing_is_left_behind_after_ctrl_c():
    with optap.Tap() as tap:
        with pytest.raises(KeyboardInterrupt), tap.outside():
            raise KeyboardInterrupt
        assert not has_torch_function((X,)) and not optap.is_tracing()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_model_and_its_loss_recomputes_the_hooks_of_both(reentrant):
    model, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    expected = torch.autograd.grad(((model(x) * 3).sin() * 2).square().sum(), x)[0]
    with optap.attach(model) as tap, tap.outside():
        tap.after("/linear", lambda call, out: out * 3)
        tap.after("/sin", lambda call, out: out * 2)
        checkpoint(lambda x: model(x).sin().square(), x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_feature_is_told_of_outermost_calls_on_its_due_steps(spy):
    model = nn.Sequential(nn.ReLU(), nn.ReLU())
    with optap.attach(model, spy.config(every=2)) as tap:
        model(-X), model[1](X)
        tap.step()
        model(X)
    told = [(module, tensor[0].item()) for module, tensor in spy.forwards]
    assert told == [(model, 0), (model, 1), (model[1], 2), (model[1], 2)]
    assert {address for _, _, address in spy.seen} == {"0/relu/0", "1/relu/0"}


def test_memory_is_flat_while_no_step_ends():
    x, seen = torch.ones(1), collections.deque(maxlen=1)
    with optap.Tap() as tap, tap.outside():
        tap.before("*", lambda call: seen.append(call.address))
        blocks = []
        for _ in range(3):
            for _ in range(2000):
                x.neg()
            blocks.append(sys.getallocatedblocks())
    assert seen[0] == "/neg/5999" and blocks[2] - blocks[1] < 200


@pytest.mark.parametrize(("last", "steps"), [(1.0, 2), (-1.0, 3)])
def test_code_after_the_last_step_is_a_step_only_if_it_leaves_a_record(tmp_path, last, steps):
    model, config = nn.Linear(2, 2), {"features": [{"use": "nonfinite", "action": "record"}]}
    with optap.attach(model, config, out=tmp_path) as tap, tap.outside():
        for _ in range(2):
            model(X)
            tap.step()
        (X * last).sqrt()
    assert RunFolder(tmp_path).steps == steps
    assert [record["step"] for record in optap.read_records(tmp_path)] == [2] * (last < 0)
