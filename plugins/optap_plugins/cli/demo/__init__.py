"""``optap demo``. To add a stage, write a module here with ``run(demo: Demo)`` and list it in `STAGES`."""

import importlib
import inspect
from pathlib import Path

import click
import torch

from optap_plugins.cli.demo.stage import Demo
from optap_plugins.cli.run import default_folder

STAGES = [
    "training",
    "doctor",
    "diff",
    "nan",
    "compare",
    "offload",
    "tune",
    "report",
]


@click.command(short_help="Show optap on a small built-in model.")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The run folder. Default: a new one under ./optap-runs.",
)
@click.option("--steps", type=click.IntRange(min=2), default=200, show_default=True, help="Training steps.")
def demo(out: Path | None, steps: int) -> None:
    """Train a small transformer for a few seconds, offline, and show what optap finds in it."""
    torch.manual_seed(0)
    state = Demo(out or default_folder("demo"), steps)
    # The model is too small to gain from threads, and on a busy machine they wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for number, name in enumerate(STAGES, start=1):
            stage = importlib.import_module(f"{__name__}.{name}").run
            click.secho(f"{number}. {(inspect.getdoc(stage) or name).splitlines()[0]}\n", bold=True)
            stage(state)
            click.echo()
    finally:
        torch.set_num_threads(threads)
    click.echo(f"The records are in {click.format_filename(state.folder)}")
