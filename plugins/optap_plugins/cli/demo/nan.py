"""The demo's stage on NaNs: overflow one layer in float16, and find it."""

import copy

import torch

from optap_plugins.analysis import find_nan
from optap_plugins.cli.demo.stage import Demo


def run(demo: Demo) -> None:
    """Where is the NaN born?"""
    model, name = copy.deepcopy(demo.model).half(), "blocks.0.mlp.up.weight"
    with torch.no_grad():
        weight = model.get_parameter(name)
        weight.copy_(weight.float() * (3e4 / weight.abs().max().item()))
        spoiled = model(demo.example).isnan().float().mean().item()
    demo.say(f"Planted: in float16, one weight grows to 30,000. Now {spoiled:.0%} of the logits are NaN.")
    demo.findings(find_nan(model, demo.example, out=demo.folder / "nan").conclusions)
    demo.hint("optap nan train.py")
