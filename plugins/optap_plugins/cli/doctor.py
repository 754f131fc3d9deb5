"""``optap doctor``."""

import contextlib
import os
import sys
from typing import Any

import attrs
import click

import optap
from optap.features import to_json
from optap_plugins.cli.run import SCRIPT_SETTINGS, Job, output_to_stderr, processes_in_words, script_options
from optap_plugins.doctor.verdict import Verdict
from optap_plugins.findings import finding_lines
from optap_plugins.terminal import printable
from optap_plugins.wording import count, listed


@click.command(context_settings=SCRIPT_SETTINGS, short_help="Say what is wrong with a training run.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="KIND|SELECTOR",
    help="Leave out a check, or the findings at some operators and parameters.",
)
@click.option(
    "--check", "more", multiple=True, metavar="NAME", help="Also run this check of another plugin's."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and send the script's output to stderr.")
@script_options
def doctor(job: Job, ignore: tuple[str, ...], more: tuple[str, ...], as_json: bool) -> None:
    """Run an unedited training SCRIPT, and name what is wrong with it: the place, the line and the fix.

    It needs no reference and no config. All that follows SCRIPT is the script's own. The exit status is 1
    for a finding, else the script's if that failed, and 2 if too little could be checked for an all-clear.
    """
    if job.skip_eval:
        raise click.UsageError("optap doctor checks evaluation too, so it has no --skip-eval.")
    entry = {"use": "doctor", "ignore": list(ignore), "also": list(more), "action": "print"}
    # tap.records keeps only the latest, so the findings of a run with curves are read from its folder.
    config = {"features": [entry | {"curves": job.out is not None}]}
    process, stdout = os.getpid(), sys.stdout
    with output_to_stderr() if as_json else contextlib.nullcontext(), job.tapped(config):
        job.script.run()
    sys.stdout, status = stdout, job.script.status or 0
    if (
        os.getpid() != process or job.tap.rank
    ):  # a child that the script forked, or a rank that does not report
        sys.exit(status)
    doubts = [*job.unchecked, *[f"The script ended with status {status}."] * bool(status)]
    verdict = Verdict.of(_findings(job), doubts)
    if as_json:
        click.echo(to_json(_as_data(verdict, job), indent=2))
    else:
        _show(verdict, job, ignore)
    sys.exit(1 if verdict.findings else status or 2 * bool(verdict.doubts))


next(option for option in doctor.params if option.name == "skip_eval").hidden = True  # type: ignore[attr-defined]


def _findings(job: Job) -> list[optap.Finding]:
    records = job.records
    if job.tap.folder is not None and not job.resume:
        with contextlib.suppress(OSError, optap.OptapError):  # what is in memory still makes a verdict
            records[:0] = (one for one in optap.read_records(job.tap.folder) if "kind" in one["values"])
    return [finding for finding in map(optap.Finding.from_record, records) if finding is not None]


def _as_data(verdict: Verdict, job: Job) -> dict[str, Any]:
    facts = attrs.asdict(verdict, recurse=False) | {"findings": [one.to_record() for one in verdict.findings]}
    facts["unchecked"] = facts.pop("doubts")
    folder = job.tap.folder and str(job.tap.folder)
    run = {"models": job.models, "script_status": job.script.status or 0, "folder": folder}
    return {"outcome": verdict.outcome, **facts, **run}


def _show(verdict: Verdict, job: Job, ignore: tuple[str, ...]) -> None:
    where = f"{listed(job.models, 6) or 'the script'}{processes_in_words(job, ',')}"
    for finding in verdict.findings:
        first, *rest = finding_lines(finding)
        level, _, sentence = first.partition(": ")
        click.secho(f"\n{finding.kind} ({level})", bold=True)
        click.echo("\n".join(f"  {line}" for line in (sentence, *rest)))
    heads = {
        "findings": f"\n{count(len(verdict.findings), 'finding')} in {where}.",
        "unknown": f"Unknown. Nothing was found in {where}, but that is no all-clear.",
        "ok": f"No finding in {where}.",
    }
    click.echo(heads[verdict.outcome][0] + printable(heads[verdict.outcome][1:]))
    ignored = [f"Ignored: {', '.join(ignore)}."] * bool(ignore)
    for sentence in (*verdict.doubts, *verdict.coverage(), *ignored):
        click.echo(printable(sentence))
    if job.tap.folder is not None:
        click.echo(f"optap: the run folder is {printable(str(job.tap.folder))}", err=True)
