"""``optap check``: validate a config, and show where each of its entries acts on a model."""

import contextlib
import itertools
import sys
import warnings
from collections import Counter
from typing import Any

import click
import yaml

import optap
from optap.features import Config, load_config, to_json
from optap.provisional import check_features, warn
from optap_plugins.cli.dry_run import dry_run
from optap_plugins.cli.models import ModelSource, model_options
from optap_plugins.features.quantization.matrix_work import ProductCounter, percent
from optap_plugins.run_store.recorder import create_sinks
from optap_plugins.terminal import printable

_SHOWN = 12


def _count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _selections(config: Config, source: ModelSource) -> tuple[list[dict[str, list[str]]], float | None]:
    """Where each entry acts, and the share of the matrix work that ``fake_quant`` covers, if it is used."""
    loaded = source.load()
    rounds = [entry.use == "fake_quant" for entry in config.entries]
    counter = ProductCounter(loaded.model) if any(rounds) else None
    try:
        selections = dry_run(config, loaded.model, loaded.example, counter)
    except optap.OptapError:
        raise
    except Exception as error:  # a crash would exit with 1, which means a finding
        raise optap.ConfigError(f"{source.spec} failed on its example: {error!r}") from error
    if counter is None:
        return selections, None
    rounded = {address for found in itertools.compress(selections, rounds) for address in found}
    selectors = [entry.selector for entry in itertools.compress(config.entries, rounds)]
    if skipped := counter.found.skipped(rounded, lambda at: any(one.matches(at) for one in selectors)):
        warn(counter.found.warning(skipped, rounded))
    return selections, counter.found.share(rounded)


def _show(index: int, entry: dict[str, Any], show_all: bool, *, comment: bool) -> None:
    lines = [f"entry {index}, {entry['use']} ({entry['where']})"]
    if (found := entry.get("operators")) == {}:
        lines[0] += ": acts on NOTHING in this example"
    elif found:
        calls = [address for address in found if "/" in address]  # the others are parameters
        modules = {address.partition("/")[0] for address in calls}
        parts = [f"{_count(len(calls), 'operator')} in {_count(len(modules), 'module')}"] * bool(calls)
        parts += [_count(len(found) - len(calls), "parameter")] * (len(found) > len(calls))
        lines[0] += f": {' and '.join(parts)}"
        if ops := Counter(address.split("/")[1] for address in calls):
            lines.append("  " + ", ".join(f"{number} {op}" for op, number in ops.most_common()))
        shown = list(found)[: None if show_all else _SHOWN]
        width = max(map(len, shown))
        lines += [f"    {address:{width}}  {' '.join(found[address])}".rstrip() for address in shown]
        if len(found) > len(shown):
            lines.append(f"    ... and {len(found) - len(shown):,} more (--all lists them)")
    for line in lines:
        click.echo("# " * comment + printable(line))


@click.command("check")
@click.argument("file", metavar="CONFIG")
@model_options(text=False, required=False)
@click.option("--all", "show_all", is_flag=True, help="List every address.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(file: str, model: ModelSource | None, show_all: bool, as_json: bool) -> None:
    """Validate CONFIG, and show what each entry selects in MODEL.

    MODEL runs its example once, and nothing is recorded. The status is 1 if an entry acts on nothing.
    Another tool's config is printed as the equivalent optap config.
    """
    # What plugins and models print must not end up in the result.
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("always", optap.OptapWarning)
        try:
            config = load_config(file)
            check_features(config)
            create_sinks(config, None)
            selections, covered = (None, None) if model is None else _selections(config, model)
        finally:
            notices = list(dict.fromkeys(str(warning.message) for warning in caught))
            for notice in notices:
                click.echo(f"warning: {printable(notice)}", err=True)
    entries: list[dict[str, Any]] = [{"use": entry.use, "where": entry.where()} for entry in config.entries]
    for entry, found in zip(entries, selections or (), strict=False):
        entry["operators"] = found
    if as_json:
        result = {"config": config.to_dict(), "dialect": config.dialect, "entries": entries}
        click.echo(to_json({**result, "warnings": notices, "matrix_work": covered}, indent=2))
    else:
        # With a dialect, all but the config is a comment, so that the output can be saved as it is.
        comment = config.dialect is not None
        counts = f"{_count(len(entries), 'entry', 'entries')}, {_count(len(config.sinks), 'sink')}"
        click.echo("# " * comment + printable(f"{file} is valid: {counts}."))
        if comment:
            click.echo(f"# It is a {config.dialect} config. The equivalent optap config:")
            click.echo(yaml.dump(config.to_dict(), Dumper=_Dumper, sort_keys=False, width=110), nl=False)
        for index, entry in enumerate(entries):
            _show(index, entry, show_all, comment=comment)
        if covered is not None:
            click.echo("# " * comment + f"fake_quant covers {percent(covered)} of the model's matrix work.")
    if selections and not all(selections):
        sys.exit(1)


class _Dumper(yaml.SafeDumper):
    """Writes the config that ``optap check`` prints: entries as blocks, and other lists on one line."""

    def represent_list(self, data: Any) -> Any:
        is_short = not any(isinstance(item, dict) and "use" in item for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_short)


_Dumper.add_representer(list, _Dumper.represent_list)
