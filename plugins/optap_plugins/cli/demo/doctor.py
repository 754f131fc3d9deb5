"""The demo's stage on training: fine-tune with two common mistakes, and have doctor name them."""

import copy

import torch
from torch import nn
from torch.nn import functional

import optap
from optap_plugins.cli.demo.model import batches
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.doctor.verdict import Verdict

_STEPS, _BAD_STEP = 24, 20


def run(demo: Demo) -> None:
    """What is wrong with this training run?"""
    model = copy.deepcopy(demo.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model.head = copy.deepcopy(model.head)  # the optimizer still holds the old one
    folder = demo.folder / "doctor"
    with optap.attach(model, {"features": [{"use": "doctor", "action": "record"}]}, out=folder) as tap:
        for step, (ids, targets) in enumerate(batches(_STEPS, seed=2, rows=8)):
            if step == _BAD_STEP:
                targets[2:5] = targets[2:5].flip(1)
            _step(model, optimizer, ids, targets)
            tap.step()
    demo.say(
        "Planted: the head is replaced after the optimizer is made, "
        f"and step {_BAD_STEP} has wrong labels in rows 2 to 4."
    )
    verdict = Verdict.of(filter(None, map(optap.Finding.from_record, optap.read_records(folder))))
    demo.findings(verdict.findings)
    demo.hint("optap doctor train.py")


def _step(
    model: nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor, targets: torch.Tensor
) -> None:
    loss = functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
    model.zero_grad()
    loss.backward()
    optimizer.step()
