import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import optap
from tapping import Block, Lambda, assert_nothing_left, assert_same, keeper, results, watch

X = torch.linspace(-1, 1, 8).reshape(2, 4)
ATEN = torch.ops.aten
KINDS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [ATEN.addmm.default, ATEN.mm.default]),
    ),
}
SHAPES = {
    "closure": lambda self, run, x: run(lambda y: self.block(y * 2).sin() * 3, x * 1) * 4,
    "child": lambda self, run, x: run(self.block, x * 2) * 3 * 4,
    "loop": lambda self, run, x: run(self.block, run(lambda y: self.block(y * 2) * 3, self.block(x))),
    "nested": lambda self, run, x: run(lambda y: run(lambda z: self.block(z * 2) * 3, y).exp() * 4, x),
}
kinds = pytest.mark.parametrize("run", KINDS.values(), ids=KINDS)
pytestmark = [
    pytest.mark.filterwarnings("error::optap.OptapWarning", "ignore:None of the inputs"),
    pytest.mark.usefixtures("on_device"),
]


def directly(function, *args):
    return function(*args)


def pair(run, shape="closure", block=None):
    block = block or Block()
    return [Lambda(lambda self, x, r=r: SHAPES[shape](self, r, x), block=block) for r in (directly, run)]


def tapped(model, add_hooks):
    with optap.attach(model) as tap:
        seen = watch(tap, visits=True)
        add_hooks(tap)
        return results(model, X), seen


@kinds
@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_equal_those_without_checkpointing_and_observers_count_once(run, shape):
    def add_hooks(tap):
        tap.after("/mul/1", lambda call, out: out.tanh())
        tap.after("block.fc", lambda call, out: out * (2 + call.visit))
        tap.before("block.act", lambda call: setattr(call, "args", (call.args[0].square(),)))
        tap.before("block.fc", lambda call: (call.args[0] @ call.args[0].T).exp().sum().item())

    (expected, calls), (got, seen) = (tapped(model, add_hooks) for model in pair(run, shape))
    torch.testing.assert_close(got, expected)
    assert seen == calls
    assert_nothing_left()


@kinds
@pytest.mark.parametrize("selector", ["/mul/1", "block.fc", "block/add"])
def test_one_hook_alone_survives_recomputation(run, selector):
    found = []
    for model in pair(run):
        with optap.attach(model) as tap:
            tap.after(selector, lambda call, out: out.sin())
            found.append(results(model, X))
    assert_same(*found)


@kinds
def test_a_checkpoint_around_the_whole_model_works(run):
    block, found = Block(), []
    for runner in (directly, run):
        with optap.attach(block) as tap:
            seen = watch(tap)
            tap.after("fc", lambda call, out: out * (2 + call.forward))
            outer = Lambda(lambda self, x, r=runner: r(lambda y: self.block(self.block(y)), x), block=block)
            found.append(results(outer, X))
        assert len(seen) == 8
    assert_same(*found)


@pytest.mark.parametrize("write", [lambda out: out.mul_(2), lambda out: out.data.mul_(2)])
@pytest.mark.parametrize("run", list(KINDS.values())[:2])
def test_a_hook_that_writes_in_place_is_recomputed(run, write):
    def add_hooks(tap):
        tap.after("block.fc", lambda call, out: (write(out), None)[1])

    assert_same(*(tapped(model, add_hooks)[0] for model in pair(run)))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("source", ["global", "generator", "python", "numpy", "seed"])
def test_a_hook_draws_the_same_numbers_both_times(reentrant, preserve, source):
    def add_hooks(tap):
        generator = torch.Generator().manual_seed(1)
        random.seed(1), np.random.seed(1)
        draw = {
            "global": lambda call: torch.rand(4),
            "generator": lambda call: torch.rand(4, generator=generator),
            "python": lambda call: random.random(),
            "numpy": lambda call: np.random.rand(),
            "seed": lambda call: torch.rand(4, generator=torch.Generator().manual_seed(call.seed)),
        }[source]
        tap.after("block.fc", lambda call, out: out * draw(call))

    run = partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=preserve)
    torch.testing.assert_close(*(tapped(model, add_hooks)[0] for model in pair(run, "loop")))


@kinds
def test_an_observer_that_draws_does_not_change_the_recomputed_dropout(run):
    def add_hooks(tap):
        tap.after("block.0", lambda call, out: (torch.rand(3), None)[1])

    models = pair(run, block=nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))
    assert_same(*(tapped(model, add_hooks)[0] for model in models))


@kinds
def test_a_hook_that_cannot_be_repeated_is_reported(run):
    factors = iter(range(2, 9))
    with pytest.warns(optap.OptapWarning, match="block.fc/linear/0 gave another result"):
        tapped(pair(run)[1], lambda tap: tap.after("block.fc", lambda call, out: out * next(factors)))


@kinds
@pytest.mark.parametrize("ending", ["step", "remove", "detach"])
def test_backward_after_the_hook_is_gone_still_matches_its_forward(run, ending):
    found = []
    for model in pair(run):
        x = X.clone().requires_grad_()
        tap = optap.attach(model)
        handle = tap.after("block.fc", lambda call, out: out * (3 + call.step))
        loss = model(x).sum()
        {"step": tap.step, "remove": handle.remove, "detach": tap.detach}[ending]()
        loss.backward()
        tap.detach()
        found.append(x.grad)
        assert "forward" not in vars(model.block)
    assert_same(*found)


@kinds
def test_an_untapped_forward_is_recomputed_untapped(run):
    plain, model = pair(run)
    expected = results(plain, X)[1]
    for hide in (False, True):
        x = X.clone().requires_grad_()
        with optap.attach(model) as tap:
            loss = None if hide else model(x).square().sum()
            with tap.after("block.fc", lambda call, out: out * 3):
                (loss or optap.untraced(model)(x).square().sum()).backward()
        assert_same(x.grad, expected)


@kinds
def test_features_see_each_tensor_once(run, register):
    config, kept = keeper(register)
    found = []
    for model in pair(run):
        with optap.attach(model, config):
            results(model, X)
        found.append(dict(kept))
        kept.clear()
    assert ("block.fc/linear/0", "wgrad") in found[0]
    assert_same(*found)


@pytest.mark.parametrize("wrap_first", [True, False])
def test_checkpoint_wrappers_add_nothing_to_a_path(wrap_first):
    model = nn.Sequential(Block(), Block())
    add_hooks = lambda tap: tap.after("0.fc/linear/0", lambda call, out: out * 2)  # noqa: E731
    expected, calls = tapped(model, add_hooks)

    def wrap(tap=None):
        model[0] = checkpoint_wrapper(model[0])
        return tap

    if wrap_first:
        wrap()
    got, seen = tapped(model, add_hooks if wrap_first else lambda tap: add_hooks(wrap(tap)))
    assert_same(got, expected)
    assert seen == calls


def test_the_composable_checkpoint_works():
    from torch.distributed._composable import checkpoint as composable

    model = nn.Sequential(Block(), Block())
    add_hooks = lambda tap: tap.after("*.fc", lambda call, out: out * 2)  # noqa: E731
    expected, calls = tapped(model, add_hooks)
    composable(model[0])
    got, seen = tapped(model, add_hooks)
    assert_same(got, expected)
    assert seen == calls


def test_an_unknown_kind_of_checkpoint_is_reported():
    class Homemade(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.again, ctx.x = function, x
            return function(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                x = ctx.x.detach().requires_grad_()
                return None, *torch.autograd.grad(ctx.again(x), x, gradient)

    with pytest.warns(optap.OptapWarning, match="runs during backward"):
        tapped(pair(Homemade.apply, "child")[1], lambda tap: None)
