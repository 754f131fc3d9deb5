"""``optap record``."""

import os
import shlex
import warnings
from typing import Any, get_args

import click

import optap
from optap.features import PARAMETER_TENSORS
from optap_plugins.cli.run import SCRIPT_SETTINGS, Job, script_options, summarize
from optap_plugins.features.record.draws import Draws


def _windows(_context: object, _option: object, texts: tuple[str, ...]) -> list[tuple[int, int | None]]:
    windows = []
    for text in texts:
        first, colon, last = text.partition(":")
        if not first.isdecimal() or (last and not (last.isdecimal() and int(last) >= int(first))):
            raise click.BadParameter(f"{text!r} is no step and no range of steps, such as 5, 100:110 or 100:")
        windows.append((int(first), int(last) if last else None if colon else int(first)))
    return windows


@click.command(context_settings=SCRIPT_SETTINGS, short_help="Record a training run for optap diff.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="End the script after N steps.")
@click.option(
    "--full",
    multiple=True,
    metavar="FIRST:LAST",
    callback=_windows,
    help="Record these steps in full. Default: the first 16, and then each power of two.",
)
@click.option(
    "--every", type=click.IntRange(min=1), metavar="N", help="Record each N-th step in full, and no other."
)
@click.option(
    "--draws",
    type=click.Choice(get_args(Draws)),
    default="own",
    help="Dropout masks: the script's own, the same in each run with these shapes, or none.",
)
@click.option("--no-operators", is_flag=True, help="Record no operators, and leave torch.compile on.")
@click.option(
    "--keep",
    multiple=True,
    metavar="SELECTOR",
    help="Also save the whole tensors of these operators or parameters, in the last of --steps.",
)
@script_options
def record(
    job: Job,
    steps: int | None,
    full: list[tuple[int, int | None]],
    every: int | None,
    draws: Draws,
    no_operators: bool,
    keep: tuple[str, ...],
) -> None:
    """Run an unedited training SCRIPT, and keep sketches of its data, operators and parameters.

    optap diff compares two such runs. All that follows SCRIPT is the script's own. On several ranks, use
    torchrun --nproc-per-node 4 -m optap record. The exit status is the script's.
    """
    if keep and (steps is None or job.resume):
        raise click.UsageError(
            "--keep saves the tensors of the last step, so it needs --steps, and no --resume."
        )
    if full and every:
        raise click.UsageError("Give --full or --every, not both.")
    if no_operators and draws != "own":
        raise click.UsageError("--draws changes operators, so it cannot go with --no-operators.")
    if job.out is None and not job.resume:
        job.choose_folder()
    entry: dict[str, Any] = {"use": "record", "draws": draws, "operators": not no_operators, "steps": steps}
    entry |= {"full": [(0, None)], "every": every} if every else {"full": full or None}
    entries = [entry | {"command": _command(job, draws, no_operators)}]
    for selector in keep:
        tensors = (
            ("activation", "other", "output", "gradient", "dgrad") if "/" in selector else PARAMETER_TENSORS
        )
        last = (steps or 1) - 1
        entries.append(
            {"use": "dump", "select": selector, "tensors": list(tensors), "start": last, "stop": last}
        )
    if not keep:  # the sketches of a sum's terms add up to that of the sum
        warnings.filterwarnings("ignore", ".* is a Partial DTensor", optap.OptapWarning)
    process, tap = os.getpid(), None
    try:
        with job.tapped({"features": entries}, outside=not no_operators, eager=not no_operators) as tap:
            status = job.script.run()
    finally:
        if tap is not None and os.getpid() == process:
            job.observer.eval_calls = 0  # no evaluation is recorded, so there is nothing to say of it
            summarize(job)
    raise SystemExit(status) from job.script.error


def _command(job: Job, draws: Draws, no_operators: bool) -> dict[str, str]:
    """What `optap diff` needs to print a command that runs the script again."""
    script, launcher = job.script, "optap"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        nodes = os.environ.get("GROUP_WORLD_SIZE", "1")
        ranks = int(os.environ.get("WORLD_SIZE", "1")) // int(nodes)
        launcher = f"torchrun{f' --nnodes {nodes}' * (nodes != '1')} --nproc-per-node {ranks} -m optap"
    options = [f"--draws {draws}"] * (draws != "own") + ["--no-operators"] * no_operators
    options += [f"--step-on {job.step_on}"] * (job.step_on != "auto")
    words = [*["-m"] * script.is_module, script.target, *script.arguments]
    return {"launcher": launcher, "options": " ".join(options), "script": shlex.join(words)}
