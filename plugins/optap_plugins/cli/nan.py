"""``optap nan``."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

import optap
from optap.features import to_json
from optap_plugins.autotap.process import OUTSIDE
from optap_plugins.cli.nan_compiled import check_compiled_script, compiled_option, unchecked_compiling
from optap_plugins.cli.repro import repro_option, write_repro
from optap_plugins.cli.run import SCRIPT_SETTINGS, Job, output_to_stderr, processes_in_words, script_options
from optap_plugins.features.nonfinite.findings import NonFiniteError, births_first
from optap_plugins.features.nonfinite.repro import FirstFault
from optap_plugins.features.nonfinite.text import render
from optap_plugins.repro import Reproducer, save_repro
from optap_plugins.terminal import printable

_SHOWN = 5


@click.command(context_settings=SCRIPT_SETTINGS, short_help="Name where a script's NaN or overflow is born.")
@click.option("--stop", is_flag=True, help="End the script at the first finding, with a traceback.")
@click.option("--save", is_flag=True, help="Save the inputs of each call that is found, to replay it.")
@click.option(
    "--ignore", multiple=True, metavar="SELECTOR", help="Report these operators only if they do harm."
)
@click.option(
    "--loss-scaling/--no-loss-scaling",
    default=None,
    help="Whether gradients overflow on purpose. Default: while a GradScaler has a scale above 1.",
)
@compiled_option
@repro_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and send the script's output to stderr.")
@script_options
def nan(
    job: Job,
    stop: bool,
    save: bool,
    ignore: tuple[str, ...],
    loss_scaling: bool | None,
    compiled: bool,
    repro: Path | None,
    as_json: bool,
) -> None:
    """Run an unedited SCRIPT, and name the operator at which a NaN or an overflow is born.

    It checks every model, the code around them (the loss, the optimizer) and the backward. All that
    follows SCRIPT is the script's own. The exit status is 1 for a finding, and otherwise the script's;
    2 if a process that it started, its compiled code or a CUDA graph was not checked.
    """
    if job.skip_eval:
        raise click.UsageError("optap nan checks all of a script, so it has no --skip-eval.")
    if compiled:
        if save or ignore or job.resume or loss_scaling is not None:
            raise click.UsageError("--compiled takes none of --save, --ignore, --resume and --loss-scaling.")
        check_compiled_script(job, stop=stop, repro=repro, as_json=as_json)
    if save and job.out is None and not job.resume:
        job.choose_folder()
    # tap.records keeps only the latest: on many ranks, repeats would push the first finding out.
    entry = {"use": "nonfinite", "action": "raise" if stop else "print", "save": save, "repeats": 1}
    config = {"features": [entry | {"ignore": list(ignore), "loss_scaling": loss_scaling}]}
    process, stdout = os.getpid(), sys.stdout
    first = FirstFault()
    watching = first.watching() if repro else contextlib.nullcontext()
    with watching, output_to_stderr() if as_json else contextlib.nullcontext():
        # A compiled function would hide its models, or with fullgraph=True refuse to be tapped.
        # On an accelerator, the last calls are examined only as the tap ends.
        with contextlib.suppress(NonFiniteError), job.tapped(config, outside=True, eager=True):
            job.script.run()
    sys.stdout, status = stdout, job.script.status or 0
    if os.getpid() != process:  # a child that the script forked
        sys.exit(status)
    tap, findings, missed = job.tap, _distinct(job.records), job.unchecked
    missed += [] if findings else unchecked_compiling(job)
    if not tap.rank:
        if as_json:
            folder = tap.folder and str(tap.folder)
            facts = {"models": job.models, "script_status": status, "folder": folder, "unchecked": missed}
            click.echo(to_json({"findings": findings, **facts}, indent=2))
        else:
            _show(findings, missed, job, tap)
        write_repro(partial(_save_repro, first, findings), repro)
    # Rank 0 alone, since a launcher would end it in mid-report as soon as another rank failed.
    sys.exit(1 if findings and not tap.rank else status or 2 * bool(missed))


next(option for option in nan.params if option.name == "skip_eval").hidden = True  # type: ignore[attr-defined]


def _save_repro(first: FirstFault, findings: list[dict[str, Any]], path: Path) -> Path:
    culprit, reproducer = next(iter(findings), {}), first.reproducer
    if rank := culprit.get("rank"):
        reproducer = Reproducer(f"it was found on rank {rank}. Use --save, which keeps each rank's calls")
    elif "process" in culprit:
        reproducer = Reproducer("it was found in a process that the script started. Use --save")
    return save_repro(reproducer, path, culprit.get("address"), "nothing was found")


def _distinct(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first record of each finding."""
    first: dict[object, dict[str, Any]] = {}
    for record in births_first(records):
        values = record["values"]
        site = (values["source"], values["op"]) if record.get("model") == OUTSIDE else record["address"]
        first.setdefault((record.get("model"), site, values["phase"], values["kind"]), record)
    return list(first.values())


def _show(findings: list[dict[str, Any]], missed: list[str], job: Job, tap: optap.Tap) -> None:
    for finding in findings[:_SHOWN]:
        click.echo(f"\n{render(finding)}")
    if len(findings) > _SHOWN:
        click.echo(f"\n{len(findings) - _SHOWN:,} more: --json lists all. Mend the first one first.")
    if not findings:
        models = list(map(printable, job.models))
        listed = ", ".join(models[:6]) + f" and {len(models) - 6:,} more" * (len(models) > 6)
        where = f"{listed} or in the code around" if models else "the script"
        if missed:
            click.echo(f"Unknown. There was no NaN and no overflow in {where}, as far as optap could see.")
        else:
            click.echo(f"No NaN and no overflow in {where}{processes_in_words(job, ',')}.")
        if not models:
            click.echo("optap: it called no torch.nn.Module.", err=True)
    for sentence in missed:
        click.echo(printable(sentence))
    if job.script.status and not isinstance(job.script.error, NonFiniteError):
        click.echo(f"optap: the script ended with status {job.script.status}.", err=True)
    if tap.folder is not None:
        click.echo(f"optap: the run folder is {printable(str(tap.folder))}", err=True)
