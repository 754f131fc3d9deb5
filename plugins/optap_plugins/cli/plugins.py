"""``optap plugins``."""

import json
import textwrap
from typing import Any

import attrs
import click

import optap
from optap.features import config_schema, to_json
from optap.plugins import Status
from optap_plugins.terminal import print_table, printable


def _details(row: Status) -> dict[str, Any]:
    """A row, and what its factory says of itself."""
    details = {**attrs.asdict(row), "description": "", "options": [], "open_ended": False}
    if row.status not in ("ok", "conflict"):
        return details
    try:
        factory = optap.plugins.get(row.kind, f"{row.distribution}:{row.name}")
    except optap.PluginError:  # two plugins of one distribution claim it, as the row says
        return details
    if isinstance(factory, click.Command):
        return details | {"description": f"{factory.get_short_help_str(200)} See: optap {row.name} --help"}
    description = optap.plugins.describe(factory)
    options = [
        {
            "name": o.name,
            "type": o.accepts,
            "required": o.required,
            "default": o.default,
            "meaning": o.meaning,
        }
        for o in description.options
    ]
    return details | {
        "description": description.text,
        "options": options,
        "open_ended": description.open_ended,
    }


def _echo(text: str, indent: int = 0) -> None:
    margin = " " * indent
    click.echo(textwrap.fill(printable(text), 100, initial_indent=margin, subsequent_indent=margin))


def _show(details: dict[str, Any]) -> None:
    _echo("{name}: {kind} from {distribution} ({status})".format_map(details))
    for paragraph in filter(None, [details["detail"], *details["description"].split("\n\n")]):
        click.echo()
        _echo(" ".join(paragraph.split()), 2)
    if details["options"]:
        click.echo("\n  Options:")
    for option in details["options"]:
        default = json.dumps(json.loads(to_json(option["default"])))
        _echo(f"{option['name']} ({'required' if option['required'] else f'default {default}'})", 4)
        for line in filter(None, [option["meaning"], f"Takes {option['type']}."]):
            _echo(line, 8)
    if details["open_ended"]:
        click.echo("\n  It takes further options by name.")


def _named(name: str, rows: list[Status]) -> list[Status]:
    def spellings(row: Status) -> tuple[str, ...]:
        return row.name.casefold(), f"{row.distribution}:{row.name}".casefold()

    found = [row for row in rows if name.casefold() in spellings(row)]
    found = found or [row for row in rows if name.casefold() == row.distribution.casefold()]
    if not found:
        words = [word for row in rows for word in (row.name, row.distribution)]
        raise optap.PluginError(f"There is no plugin {name!r}.{optap.suggest(name, words)}")
    return found


@click.command("plugins")
@click.argument("name", required=False)
@click.option("--kind", metavar="KIND", help="Show this kind only, such as feature or sink.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of the config, for editors.")
def plugins(name: str | None, kind: str | None, as_json: bool, schema: bool) -> None:
    """List every plugin, or show the options of NAME.

    NAME is a registered name, distribution:name, or a distribution.
    """
    if schema:
        if name or kind:
            raise click.UsageError("--schema covers the whole config: leave out NAME and --kind.")
        click.echo(json.dumps(config_schema(), indent=2))
        return
    kinds = optap.plugins.kinds()
    if kind is not None and kind not in kinds:
        raise click.BadParameter(
            f"there is no kind {kind!r}.{optap.suggest(kind, kinds)}", param_hint="--kind"
        )
    # A plugin that did not load has no kind, and may be the one that the user misses.
    rows = [row for row in optap.plugins.status() if kind is None or row.kind in (kind, "plugin")]
    order = [*kinds, "plugin"]
    rows.sort(key=lambda row: order.index(row.kind))
    shown = [attrs.asdict(row) for row in rows] if name is None else list(map(_details, _named(name, rows)))
    if as_json:
        click.echo(to_json(shown, indent=2))
    elif name is None:
        columns = ("kind", "name", "distribution", "status")
        print_table(columns, ([row[column] for column in columns] for row in shown))
        for row in rows:
            if row.detail:
                click.echo("\n" + printable(f"{row.distribution}:{row.name}: {row.detail}"))
    else:
        for index, details in enumerate(shown):
            click.echo("\n" if index else "", nl=False)
            _show(details)
