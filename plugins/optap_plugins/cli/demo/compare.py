"""The demo's stage on `compare`: a fault that hides in the rounding of bfloat16."""

import copy

import click
import torch

from optap_plugins.analysis import compare
from optap_plugins.cli.demo.stage import Demo


def run(demo: Demo) -> None:
    """Why do two models disagree?"""
    port = copy.deepcopy(demo.model).to(torch.bfloat16)
    sound = compare(demo.model, port, demo.example)
    name, norm = [it for it in port.named_modules() if isinstance(it[1], torch.nn.LayerNorm)][2]
    assert isinstance(norm, torch.nn.LayerNorm)
    norm.eps = 0.1
    spoiled = compare(demo.model, port, demo.example, out=demo.folder / "compare")

    errors = [max(it.rel_l2 for it in result.outputs.values() if it) for result in (sound, spoiled)]
    demo.say(
        f"Planted: a wrong eps in {name}. Two bfloat16 copies, without and with it, are off by "
        f"{errors[0]:.1e} and {errors[1]:.1e}, which says little. The culprit of the first copy: "
        f"{sound.culprit or 'none'}. Of the second: {spoiled.culprit or 'none'}."
    )
    for row in spoiled.suspects[:1]:
        demo.say(str(row.detail))
    click.echo()
    demo.hint("optap compare model.py:factory --candidate-dtype bf16")
