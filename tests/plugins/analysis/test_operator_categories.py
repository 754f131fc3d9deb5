"""`OperatorRule.category` tells the analyses what a custom operator is. Each test also runs without it."""

import itertools

import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

from optap.tracing import OperatorRule
from optap_plugins.analysis import compare, save_run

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
    assert compare(reference, Apply(lambda x: narrow(x).sin()), x, config=RULES).ok
