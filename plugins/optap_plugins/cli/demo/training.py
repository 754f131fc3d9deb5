"""The first stage of the demo: train the model with statistics on its linears."""

import sys
from typing import Any

import click

import optap
from optap_plugins.cli.demo.model import train
from optap_plugins.cli.demo.stage import Demo


def run(demo: Demo) -> None:
    """What do my tensors look like during training?"""
    every = max(1, demo.steps // 20)
    entry = {
        "use": "stats",
        "select": "*/linear",
        "tensors": ["activation", "weight", "gradient"],
        "stats": ["min", "max", "mean", "std", "amax", "dynamic_range", "histogram"],
        "every": every,
    }
    losses = []
    with (
        optap.attach(demo.model, {"features": [entry]}, out=demo.folder) as tap,
        click.progressbar(
            train(demo.model, demo.steps),
            demo.steps,
            "Training",
            file=sys.stderr,
            hidden=not sys.stderr.isatty(),
        ) as steps,
    ):
        for loss in steps:
            losses.append(loss)
            tap.step()
    demo.model.eval().zero_grad()
    size = sum(parameter.numel() for parameter in demo.model.parameters())
    demo.say(
        f"A transformer of {size:,} weights trained for {demo.steps} steps, and its loss went from "
        f"{losses[0]:.2f} to {losses[-1]:.2f}. It is the model of every part below."
    )

    first: dict[tuple[str, str], Any] = {}
    last: dict[tuple[str, str], Any] = {}
    for record in optap.read_records(demo.folder):
        site = record["address"], record["tensor"]
        first.setdefault(site, record["values"])
        last[site] = record["values"]
    inputs = {address: values for (address, tensor), values in last.items() if tensor == "activation"}
    ranked = sorted(
        inputs, key=lambda address: inputs[address]["amax"] / inputs[address]["std"], reverse=True
    )
    demo.table(
        ["operator", "largest input: first", "last", "last / std"],
        (
            [
                address,
                f"{first[address, 'activation']['amax']:.2f}",
                f"{inputs[address]['amax']:.2f}",
                f"{inputs[address]['amax'] / inputs[address]['std']:.1f}",
            ]
            for address in ranked[:2]
        ),
    )
    demo.say(f"Of {len(inputs)} linears, {ranked[0]} has the strongest outliers.")
    demo.hint("optap run -c stats.yaml train.py")
