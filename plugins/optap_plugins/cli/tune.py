"""``optap tune``."""

import contextlib
import math
import shlex
import sys
import traceback
from pathlib import Path
from typing import Any

import attrs
import click
import yaml

import optap
from optap.features import to_json
from optap_plugins.analysis import tuning
from optap_plugins.analysis.tuning.arguments import goal_of
from optap_plugins.analysis.tuning.display import footnote, table
from optap_plugins.analysis.tuning.formats import candidates
from optap_plugins.analysis.tuning.plan import check_folder
from optap_plugins.cli.factories import find_factory
from optap_plugins.cli.models import ModelSource, model_options
from optap_plugins.cli.run import default_folder
from optap_plugins.examples import Example
from optap_plugins.terminal import print_table, printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(short_help="Find the operators that must stay in high precision.")
@model_options()
@click.option(
    "-f",
    "--format",
    multiple=True,
    required=True,
    metavar="FORMAT",
    help="Such as int8 or 'int8(scaling=row)'. Repeat it to pick one for each operator.",
)
@click.option("--max-kl", type=float, help="The budget for the mean KL of the logits.")
@click.option("--max-error", type=float, help="The budget for the relative error of the output.")
@click.option(
    "--metric",
    metavar="METRIC",
    help="A plugin's metric, or FILE.py:NAME of a function (output, reference, batch).",
)
@click.option("--max-metric", type=float, help="The budget for that metric. Lower is better.")
@click.option("--max-keep", type=click.IntRange(min=0), help="The most operators that may be kept.")
@click.option("--smooth", is_flag=True, help="Move the scale of outliers from activations into weights.")
@click.option(
    "--holdout",
    type=click.IntRange(min=0),
    metavar="N",
    help="Hold out the last N batches. Default: a quarter, if there are two or more.",
)
@click.option("--holdout-text", type=_FILE, help="Make the held-out batches from this file instead.")
@click.option("--select", multiple=True, metavar="SELECTOR", help="Default: the GEMMs that have a weight.")
@click.option("--exclude", multiple=True, metavar="SELECTOR", help="Leave these as they are.")
@click.option("--tensor", "tensors", multiple=True, metavar="NAME", help="Round only this, such as weight.")
@click.option("--rules", multiple=True, metavar="NAME", help="Operator rules of a plugin.")
@click.option("--output", metavar="KEY", help="The output to judge. Default: the logits, else the first.")
@click.option("--measure", is_flag=True, help="Score each operator by a run of its own. Slow.")
@click.option("--draws", type=click.IntRange(min=1), help="Backward passes for each batch. Default: 4 to 16.")
@click.option("--prune-runs", type=click.IntRange(min=0), default=24, help="The most runs for pruning: 24.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Fixes all random draws.")
@click.option("--top", type=click.IntRange(min=0), default=15, help="Rows of the ranking to show: 15.")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The run folder, with the config. Default: a new one under ./optap-runs.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole plan as JSON.")
def tune(
    model: ModelSource,
    metric: str | None,
    holdout: int | None,
    holdout_text: Path | None,
    select: tuple[str, ...],
    tensors: tuple[str, ...],
    measure: bool,
    top: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Rank the operators of MODEL by the harm that a format does, and find few to keep out of it.

    It writes a config that `optap run` and `optap.attach` take as it is. Without a budget it only
    ranks. The exit status is 1 if the budget is missed, on the batches or on the held-out ones.
    """
    if holdout is not None and holdout_text is not None:
        raise click.UsageError("Give --holdout or --holdout-text, not both.")
    try:
        # What the user's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            found = None if metric is None else _find_metric(metric)
            # The options are checked first, since the model may take minutes to load.
            goal_of(options["max_kl"], options["max_error"], found, options["max_metric"])
            candidates(options["format"])
            check_folder(out or default_folder("tune"))
            held = None if holdout_text is None else attrs.evolve(model, text=holdout_text).load().batches
            loaded = model.load()
            batches, held = (loaded.batches, held) if held else _split(loaded.batches, holdout)
            plan = tuning.tune(
                loaded.model,
                batches,
                holdout=held or None,
                metric=found,
                select=select or "*",
                tensors=tensors or None,
                method="measure" if measure else "estimate",
                **options,
            )
    except (optap.OptapError, click.ClickException):
        raise
    except Exception as error:  # the exit status 1 of a crash would claim a finding
        raise optap.OptapError(f"tune did not finish:\n{traceback.format_exc().rstrip()}") from error
    path = failure = None
    try:
        path = plan.save(out or default_folder("tune"))
    except optap.OptapError as error:
        failure = error
    if as_json:
        click.echo(to_json({**plan.to_dict(), "config_file": path and str(path)}, indent=2))
    else:
        _show(plan, top, path)
    if failure is not None:
        raise failure
    sys.exit(1 if False in (plan.met, plan.holdout_met) else 0)


def _find_metric(spec: str) -> Any:
    """`spec` itself if it names a registered metric, and else the function that it points to."""
    where, _, name = spec.rpartition(":")
    try:
        optap.plugins.get("metric", spec.partition("(")[0].strip())
    except optap.OptapError as error:
        if where and name:
            return find_factory(where, name)
        raise optap.ConfigError(
            f"--metric: {error} Your own function is file.py:function or package.module:function."
        ) from error
    return spec


def _split(batches: list[Example], count: int | None) -> tuple[list[Example], list[Example]]:
    if count is None:
        count = math.ceil(len(batches) / 4) if len(batches) > 1 else 0
        if not count:
            message = "optap: there is one batch only, so none is held out, and the plan may fit it alone."
            click.echo(f"{message} Give more with --text, or from the factory.", err=True)
    if count >= len(batches):
        raise optap.ConfigError(f"--holdout {count} leaves none of the {len(batches)} batches to tune on.")
    return batches[: len(batches) - count], batches[len(batches) - count :]


def _show(plan: tuning.TunePlan, top: int, path: Path | None) -> None:
    columns, rows = table(plan, top)
    if rows:
        print_table(columns, rows)
        click.echo(f"{footnote(plan, len(rows))}\n")
    click.echo(click.wrap_text(printable(plan.verdict), width=100))
    if path is None:
        click.echo("\nThe config, which could not be saved:\n")
        click.echo(yaml.safe_dump(plan.config, sort_keys=False), nl=False)
    elif plan.met is not False:
        near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        click.echo(f"\nTo apply it: optap run -c {printable(shlex.quote(str(near)))} script.py")
    else:
        click.echo(f"\nThe ranking and the closest config are in {printable(str(path.parent))}")
