"""The demo's stage on NaNs: overflow one layer in float16, and find it."""

import copy

import click
import torch

from optap_plugins.analysis import find_nan
from optap_plugins.cli.demo.stage import Demo


def run(demo: Demo) -> None:
    """Where is the NaN born?"""
    model, name = copy.deepcopy(demo.model).half(), "blocks.0.mlp.up.weight"
    demo.say(f"The model in float16: {find_nan(model, demo.example)}")
    with torch.no_grad():
        weight = model.get_parameter(name)
        weight.copy_(weight.float() * (3e4 / weight.abs().max().item()))
        spoiled = model(demo.example).isnan().float().mean().item()
    demo.say(f"With {name} grown to 30,000, which float16 still holds, {spoiled:.0%} of the logits are NaN:")
    report = find_nan(model, demo.example, out=demo.folder / "nan")
    click.echo(f"\n{report}\n")
    demo.hint("optap nan train.py")
