"""``optap tune``."""

import contextlib
import math
import os
import shlex
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import click
import torch
import yaml
from click.core import ParameterSource

import optap
from optap.features import to_json
from optap.provisional import launched_rank
from optap_plugins.analysis import tuning
from optap_plugins.analysis.tuning.arguments import Goal, goal_of
from optap_plugins.analysis.tuning.building import NamedTarget, check_export_path
from optap_plugins.analysis.tuning.display import footnote, table
from optap_plugins.analysis.tuning.formats import candidates
from optap_plugins.analysis.tuning.plan import check_folder
from optap_plugins.analysis.tuning.plan_data import verdict_parts
from optap_plugins.analysis.tuning.study import Settings
from optap_plugins.analysis.tuning.targeted import remeasured
from optap_plugins.cli.factories import find_factory
from optap_plugins.cli.models import ModelSource, model_options
from optap_plugins.cli.run import default_folder
from optap_plugins.examples import Example
from optap_plugins.terminal import print_table, printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OF_THE_SEARCH = (
    *("format", "target", "max_keep", "select", "exclude", "tensors", "rules"),
    *("smooth", "measure", "draws", "prune_runs"),
)


@click.command(short_help="Find the operators that must stay in high precision.")
@model_options()
@click.option(
    "-f",
    "--format",
    multiple=True,
    metavar="FORMAT",
    help="Such as int8 or 'int8(scaling=row)'. Repeat it to pick one for each operator. With --target, it is "
    "one of the target's own, and optional.",
)
@click.option("--target", metavar="NAME", help="Plan for a real runtime, such as onnxruntime or torchao.")
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the target's quantized model, unless it misses the budget.",
)
@click.option(
    "--plan",
    "saved",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Take the target and the formats from this saved plan, and measure them without a search.",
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
    export: Path | None,
    saved: Path | None,
    **options: Any,
) -> None:
    """Rank the operators of MODEL by the harm that a format does, and find few to keep out of it.

    It writes a config that `optap run` and `optap.attach` take as it is. With --target it plans for
    the fewest bytes, and measures the really quantized model. Without a budget it only ranks. The
    exit status is 1 if the budget is missed, on the batches or on the held-out ones.
    """
    if holdout is not None and holdout_text is not None:
        raise click.UsageError("Give --holdout or --holdout-text, not both.")
    _check_flags(export, saved, options)
    launched = launched_rank()
    model = model if launched is None else _on_own_device(model)
    try:
        # What the user's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            found = None if metric is None else _find_metric(metric)
            # The options are checked first, since the model may take minutes to load.
            goal = goal_of(options["max_kl"], options["max_error"], found, options["max_metric"])
            earlier = None if saved is None else tuning.TunePlan.load(saved)
            if earlier is not None:
                settings = _settings_for(earlier, goal, options)
            elif options["target"] is not None:
                NamedTarget(options["target"]).format_names(options["format"])
            else:
                candidates(options["format"])
            if export is not None:
                check_export_path(export)
            check_folder(out or default_folder("tune"))
            held = None if holdout_text is None else attrs.evolve(model, text=holdout_text).load().batches
            loaded = model.load()
            batches, held = (loaded.batches, held) if held else _split(loaded.batches, holdout)
            if earlier is not None:
                plan = remeasured(earlier, loaded.model, batches, held or None, settings)
            else:
                plan = tuning.tune(
                    loaded.model,
                    batches,
                    holdout=held or None,
                    metric=found,
                    select=select or "*",
                    tensors=tensors or None,
                    method="measure" if measure else "estimate",
                    group=launched is not None,
                    **options,
                )
    except (optap.OptapError, click.ClickException):
        raise
    except Exception as error:  # the exit status 1 of a crash would claim a finding
        raise optap.OptapError(f"tune did not finish:\n{traceback.format_exc().rstrip()}") from error
    if launched is not None and launched[0]:
        return  # the first rank reports. At another status, torchrun would stop it before it has saved.
    path = failure = None
    try:
        path = plan.save(out or default_folder("tune"))
    except optap.OptapError as error:
        failure = error
    exported = None
    try:
        exported = plan.export(export) if export is not None and plan.met is not False else None
    except optap.OptapError as error:
        failure = error
    if as_json:
        files = {"config_file": path and str(path), "exported": exported and str(exported)}
        click.echo(to_json({**plan.to_dict(), **files}, indent=2))
    else:
        _show(plan, top, path, exported)
    if export is not None and plan.met is False:
        click.echo(f"optap: {printable(str(export))} is not written, since the budget is missed.", err=True)
    if failure is not None:
        raise failure
    sys.exit(1 if False in (plan.met, plan.holdout_met) else 0)


def _on_own_device(model: ModelSource) -> ModelSource:
    """Under torchrun, each rank of a node takes another of its accelerators."""
    device, local_rank = torch.device(model.device or "cpu"), os.environ.get("LOCAL_RANK", "")
    if device.type == "cpu" or not local_rank.isdecimal():
        return model
    index = int(local_rank) % max(1, torch.accelerator.device_count())
    return attrs.evolve(model, device=torch.device(device.type, index))


def _check_flags(export: Path | None, saved: Path | None, options: Mapping[str, Any]) -> None:
    if saved is not None:
        context = click.get_current_context()
        for parameter in context.command.params:
            is_given = context.get_parameter_source(parameter.name or "") is not ParameterSource.DEFAULT
            if parameter.name in _OF_THE_SEARCH and is_given:
                raise click.UsageError(f"--plan searches nothing, so it takes no {parameter.opts[-1]}.")
    elif options["target"] is None and export is not None:
        raise click.UsageError("--export needs a --target, such as onnxruntime, or a --plan.")
    elif options["target"] is None and not options["format"]:
        raise click.UsageError("Give a --format, such as int8, or a --target, such as onnxruntime.")


def _settings_for(plan: tuning.TunePlan, goal: Goal, options: Mapping[str, Any]) -> Settings:
    """A saved plan is judged as it was when it was made, but for what the command line says anew."""
    plan._target()
    if goal.own is None and goal.built_in is None:
        try:
            goal = goal_of(None, None, plan.metric, plan.budget)
        except optap.OptapError as error:
            raise optap.ConfigError(
                f"The plan's metric is {plan.metric}. Give it again: --metric."
            ) from error
    elif (name := goal.built_in or (goal.own and goal.own.name)) != plan.metric:
        raise optap.ConfigError(f"The plan's metric is {plan.metric}, not {name}. Tune again for that.")
    elif goal.budget is None:
        goal = attrs.evolve(goal, budget=plan.budget)
    return Settings(goal=goal, output=options["output"] or plan.output, seed=options["seed"])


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


def _show(plan: tuning.TunePlan, top: int, path: Path | None, exported: Path | None) -> None:
    columns, rows = table(plan, top)
    if rows:
        print_table(columns, rows)
        click.echo(f"{footnote(plan, len(rows))}\n")
    for part in verdict_parts(plan):
        click.echo(click.wrap_text(printable(part), width=100))
    if exported is not None:
        click.echo(f"\nThe quantized model is {_near(exported)}")
    if path is None:
        click.echo("\nThe config, which could not be saved:\n")
        click.echo(yaml.safe_dump(plan.config, sort_keys=False), nl=False)
    elif plan.met is False:
        click.echo(f"\nThe ranking and the closest config are in {printable(str(path.parent))}")
    elif plan.target is None:
        click.echo(f"\nTo apply it: optap run -c {_near(path)} script.py")
    elif exported is None:
        click.echo(
            f"\nTo write the model, give the same inputs and: --plan {_near(path.parent)} --export FILE"
        )
    else:
        click.echo(f"Its plan is in {_near(path.parent)}")


def _near(path: Path) -> str:
    """The path as one would type it here."""
    return printable(
        shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
    )
