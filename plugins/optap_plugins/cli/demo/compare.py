"""The demo's stage on `compare`: a fault that hides in the rounding of bfloat16."""

import copy

import click
import torch

from optap_plugins.analysis import compare
from optap_plugins.analysis.comparison.display import COLUMNS, cells, repair_sentence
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
        f"In bfloat16, the logits are off by {errors[0]:.1e}. With a wrong eps planted in {name}, they "
        f"are off by {errors[1]:.1e}, which says little. compare runs each operator again in float64, on "
        f"the inputs that it really got. The culprit of the first copy: {sound.culprit or 'none'}. "
        f"Of the second: {spoiled.culprit or 'none'}."
    )
    for row in spoiled.suspects[:1]:
        at = spoiled.rows.index(row)
        demo.table(COLUMNS, map(cells, spoiled.rows[max(at - 2, 0) : at + 3]), left=3)
        click.echo(f"{row.source}\n{row.detail}")
    if spoiled.repair is not None:
        click.echo(repair_sentence(spoiled.repair, spoiled.confirmed))
    demo.hint("optap compare model.py:factory --candidate-dtype bf16")
