import pytest
import torch
from torch import nn

import optap

pytestmark = pytest.mark.usefixtures("on_device")


def counts(**options):
    model = nn.Linear(2, 2)
    with optap.attach(model, {"features": [{"use": "probe", **options}]}) as tap:
        for _ in range(3):
            model(model(torch.ones(2)))
            tap.step()
    return [(record["step"], record["tensor"], record["values"]) for record in tap.records]


def test_a_bare_true_is_asked_once_a_step_and_called_every_time():
    tensors = ("activation", "weight", "output")
    assert counts() == [(step, tensor, {"asked": 1, "called": 2}) for step in range(3) for tensor in tensors]


def test_inspect_only_once_is_asked_once_and_never_called():
    assert counts(inspect_only_once=True, tensors="weight") == [(0, "weight", {"asked": 1, "called": 0})]
