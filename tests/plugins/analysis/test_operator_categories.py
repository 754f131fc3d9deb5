"""`OperatorRule.category` tells the analyses what a custom operator is. Each test also runs without it."""

import itertools
import math
import typing
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

from optap.tracing import OperatorRule
from optap.tracing._rules import Category
from optap_plugins.analysis import compare, find_nan, save_run

INF = math.inf
RULES = {"rules": ["mine"]}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def custom(register):
    """Makes one operator, ``custom``, of a function, and the rule set ``mine`` that gives its category."""

    def make(function, category):
        def custom(*args):
            if has_torch_function(args):
                return handle_torch_function(custom, args, *args)
            return function(*args)

        register("operator_rules", mine=lambda: [OperatorRule(custom, category=category)])
        return custom

    return make


def test_compare_does_not_judge_the_memory_of_an_allocator(custom):
    garbage = itertools.count(1)
    allocate = custom(lambda x: torch.full_like(x, next(garbage)), "empty")
    model, x = Apply(lambda x: allocate(x).copy_(x).sin()), torch.randn(4)
    assert {row.error.max_abs for row in compare(model, RULES, x).rows} == {0}
    assert compare(model, {}, x).rows[0].error.max_abs > 0


@pytest.mark.parametrize("category", ["view", "move"])
@pytest.mark.parametrize("saved", [False, True])
def test_compare_blames_arithmetic_before_an_operator_that_only_moves(custom, category, saved, tmp_path):
    move = custom(lambda x: x[:], category)
    reference, candidate = Apply(lambda x: x.sin()), Apply(lambda x: move(x).exp().sin())
    for config, culprit in ((RULES, "/exp/0"), ({}, "/custom/0")):
        x = torch.randn(4)
        if saved:
            result = compare(reference, save_run(candidate, x, tmp_path / culprit[1], config=config), x)
        else:
            result = compare(reference, candidate, x, config=config)
        assert result.culprit == culprit


def test_compare_takes_a_cast_for_rounding(custom):
    narrow = custom(lambda x: x.bfloat16(), "cast")
    reference, candidate = Apply(lambda x: x.sin()), Apply(lambda x: narrow(x).exp().sin())
    x = torch.randn(4)
    assert compare(reference, candidate, x, config=RULES).culprit == "/exp/0"
    assert compare(reference, candidate, x).culprit == "/custom/0"
    stray = Apply(lambda x: narrow(x).sin())
    assert compare(reference, stray, x, config=RULES).suspects[0].reason == "precision"
    assert compare(stray, stray, x, config=RULES).ok


def findings(function, x):
    """What `find_nan` says without the rule, and with it."""
    reports = (find_nan(Apply(function), torch.tensor(x), rules=rules) for rules in ((), "mine"))
    return [[(it["address"], it["values"]["kind"]) for it in report.findings] for report in reports]


def at_custom(kind):
    return [("/custom/0", kind)]


def hidden(x):
    return x.clamp(-5, 5)


# For each category: the custom operator, a model that uses it, the input, and both sets of findings.
NONFINITE = {
    "view": (lambda x: x[:], lambda op, x: op(x)[:1], [1.0, INF], at_custom("input"), []),
    "move": (lambda x: x.flip(0), lambda op, x: op(x)[1:], [1.0, INF], at_custom("input"), []),
    "cast": (lambda x: x.half(), lambda op, x: op(x)[:1], [1.0, INF], at_custom("input"), []),
    "empty": (lambda x: x * math.nan, lambda op, x: op(x).copy_(x), [1.0], at_custom("nan"), []),
    "fill": (
        lambda x, value: x.masked_fill(x < 0, value),
        lambda op, x: op(x, -INF).softmax(0),
        [1.0, -1],
        at_custom("overflow"),
        [],
    ),
    # The second element overflows beside the mask. Without the rule, it is taken for a part of the mask.
    "elementwise": (
        lambda x: x * 1e30,
        lambda op, x: hidden(op(x.masked_fill(x == 0, -INF))),
        [0, 1e30],
        [],
        at_custom("overflow"),
    ),
    "division": (lambda x: 1 / x, lambda op, x: hidden(op(x)), [0.0], at_custom("overflow"), []),
    "logarithm": (lambda x: x.log(), lambda op, x: hidden(op(x)), [0.0], at_custom("overflow"), []),
    "softmax": (
        lambda x: x.softmax(0),
        lambda op, x: op(x),
        [-INF, -INF],
        at_custom("input"),
        at_custom("nan"),
    ),
    "loss": (lambda x: x.sum(), lambda op, x: hidden(op(x.log())), [0.0], [], [("/log/0", "inf")]),
}


@pytest.mark.parametrize("category", typing.get_args(Category))
def test_find_nan_follows_the_category(custom, category):
    function, model, x, without, with_rule = NONFINITE[category]
    assert findings(partial(model, custom(function, category)), x) == [without, with_rule]


@pytest.mark.parametrize(
    ("category", "function", "x", "kind", "advice"),
    [
        ("cast", lambda x: x.half(), 1e5, "overflow", "before the cast"),
        ("division", lambda x: 1 / x, 1e-44, "overflow", "this large"),
        ("division", lambda x: x / x, 0.0, "nan", "divisor"),
        ("logarithm", lambda x: x.log(), -1.0, "nan", "defined for"),
    ],
)
def test_a_category_hides_no_fault(custom, category, function, x, kind, advice):
    [record] = find_nan(Apply(custom(function, category)), torch.tensor([x]), rules="mine").findings
    assert (record["values"]["op"], record["values"]["kind"]) == ("custom", kind)
    assert advice in record["values"]["advice"]
