"""Random programs, run by an interpreter that knows each address without optap."""

import contextlib
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import optap
from tapping import assert_nothing_left, assert_same, keeper, results, watch

pytestmark = pytest.mark.filterwarnings("error::optap.OptapWarning", "ignore:None of the inputs")
SEEDS = range(120)
X = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


class Source:
    """The interpreter's own bookkeeping, and the edit that it makes in the source."""

    def __init__(self, model, edited=None):
        self.paths = {module: path for path, module in model.named_modules()}
        self.edited, self.calls, self.visits = edited, [], Counter()


def edit(out):
    return out.sin() * 1.5


class Program(nn.Module):
    source = None

    def __init__(self, rng, depth, pool):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4) / 2)
        self.parts = nn.ModuleList()
        self.steps = [("linear",), *self._steps(rng, depth, pool)]
        pool.append(self)

    def _steps(self, rng, depth, pool):
        kinds = ["linear", "tanh", "relu_", "slice", "square", "dropout"]
        kinds += ["child", "child", "shared", "loop", "residual", "checkpoint", "raise"] * (depth > 0)
        steps = []
        for kind in rng.choices(kinds, k=rng.randint(1, 3)):
            if kind in ("child", "shared"):
                self.parts.append(
                    rng.choice(pool) if kind == "shared" and pool else Program(rng, depth - 1, pool)
                )
                steps.append(("child", len(self.parts) - 1))
            elif kind in ("loop", "residual", "checkpoint", "raise"):
                steps.append((kind, self._steps(rng, depth - 1, pool), rng.random() < 0.5))
            else:
                steps.append((kind,))
        return steps

    def forward(self, x):
        source, counts = Program.source, Counter()
        if source is None:
            return self._run(self.steps, x, lambda name, out: out)
        visit = source.visits[self]
        source.visits[self] += 1

        def op(name, out):
            call = (f"{source.paths[self]}/{name}/{counts[name]}", visit)
            counts[name] += 1
            source.calls.append(call)
            return edit(out) if call == source.edited else out

        return self._run(self.steps, x, op)

    def _run(self, steps, x, op):
        by_hand = Program.source is not None  # then without checkpoints and writes
        for kind, *rest in steps:
            if kind == "linear":
                x = op("linear", nn.functional.linear(x, self.weight))
            elif kind == "tanh":
                x = op("tanh", x.tanh())
            elif kind == "square":
                x = op("tanh", op("mul", x * x).tanh())
            elif kind == "dropout":
                x = op("dropout", nn.functional.dropout(x, 0.2))
            elif kind == "relu_":
                x = op("add", x + 0.1)
                x = op("relu_", x.relu()) if by_hand else (x.relu_(), x)[1]
            elif kind == "slice":
                x = op("mul", x * 0.9)
                part = x[..., 1:3]
                if by_hand:
                    op("getitem", part)
                    x = x.slice_scatter(op("sigmoid_", part.sigmoid()), -1, 1, 3)
                else:
                    part.sigmoid_()
            elif kind == "child":
                x = self.parts[rest[0]](x)
            elif kind == "loop":
                x = self._run(rest[0], self._run(rest[0], x, op), op)
            elif kind == "residual":
                x = op("add", x + self._run(rest[0], x, op))
            elif kind == "checkpoint":
                block = lambda y, inner=rest[0]: self._run(inner, y, op)  # noqa: E731
                x = block(x) if by_hand else checkpoint(block, x, use_reentrant=rest[1])
            elif kind == "raise":
                with contextlib.suppress(ZeroDivisionError):
                    self._run([*rest[0], ("fail",)], x, op)
            else:
                raise ZeroDivisionError
        return x


def build(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    return Program(rng, 3, []).double(), rng


def by_hand(model, edited=None):
    Program.source = source = Source(model, edited)
    try:
        return results(model, X.double()), source.calls
    finally:
        Program.source = None


@pytest.mark.parametrize("seed", SEEDS)
def test_observing_changes_nothing(seed, register):
    model, _ = build(seed)
    model.float()
    expected = results(model, X)
    with optap.attach(model, keeper(register)[0]) as tap:
        watch(tap)
        assert_same(results(model, X), expected)
    assert_nothing_left()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hook_equals_the_same_edit_in_the_source(seed):
    model, rng = build(seed)
    address, visit = rng.choice([call for call in by_hand(model)[1] if "getitem" not in call[0]])
    expected = by_hand(model, (address, visit))[0]
    with optap.attach(model) as tap:
        tap.after(f"{address}@{visit}", lambda call, out: edit(out))
        torch.testing.assert_close(results(model, X.double()), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_addresses_do_not_depend_on_what_is_selected(seed):
    model, rng = build(seed)
    calls = by_hand(model)[1]
    for chosen in ({address for address, _ in calls}, {address for address, _ in rng.choices(calls, k=2)}):
        with optap.attach(model) as tap:
            seen = watch(tap, sorted(chosen), visits=True)
            results(model, X.double())
        assert seen == [call for call in calls if call[0] in chosen]
