"""`named_tensors`: the paths of the tensors in nested values."""

import collections
import dataclasses
import types

import attrs
import torch
from torch import nn

from optap.tracing import named_tensors

A, B, C = torch.zeros(1), torch.zeros(2), torch.zeros(3)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    logits: object
    rest: object = None


@attrs.define
class Slotted:
    keys: object


def paths(*args, **kwargs):
    return [(path, len(tensor)) for path, tensor in named_tensors(*args, **kwargs)]


def test_a_lone_tensor_is_named_by_the_prefix():
    assert paths(A) == [("", 1)]
    assert paths(A, "x") == [("x", 1)]


def test_keys_positions_and_fields_are_joined_with_dots():
    value = {"a": [None, A], 7: Output(B, Pair("text", C))}
    assert paths(value) == [("a.1", 1), ("7.logits", 2), ("7.rest.right", 3)]
    assert paths([A], "x") == [("x.0", 1)]


def test_subscripts_give_python_expressions():
    x = {"a": [None, A], 7: Output(B, Pair("text", C))}
    found = dict(named_tensors(x, "x", subscripts=True))
    assert list(found) == ["x['a'][1]", "x[7].logits", "x[7].rest[1]"]
    assert all(eval(path, {"x": x}) is tensor for path, tensor in found.items())


def test_other_objects_are_searched_only_on_request():
    value = [types.SimpleNamespace(layers=[Slotted(A)]), B, nn.Linear(3, 3), Output, torch]
    assert paths(value) == [("1", 2)]
    assert paths(value, objects=True) == [("0.layers.0.keys", 1), ("1", 2)]


def test_a_value_that_contains_itself_ends_and_a_shared_one_is_named_twice():
    shared = [A]
    value = {"a": shared, "b": shared}
    value["self"] = value
    assert paths(value) == [("a.0", 1), ("b.0", 1)]


def test_containers_are_searched_to_any_depth():
    value = A
    for _ in range(20):
        value = [value]
    assert paths(value, objects=True) == [(".".join("0" * 20), 1)]
