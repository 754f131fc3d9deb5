"""``optap report``."""

import json
from pathlib import Path

import click

from optap_plugins.findings import print_findings
from optap_plugins.report import report as make_report
from optap_plugins.terminal import printable

FILE = "report.html"


@click.command(short_help="Show runs as one self-contained HTML page.")
@click.argument("folders", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="DIR...")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help=f"The page to write. Default: {FILE} in the first DIR.",
)
@click.option("--select", multiple=True, metavar="SELECTOR", help="Show these operators' statistics only.")
@click.option("--start", type=click.IntRange(min=0), metavar="STEP", help="The first step of the statistics.")
@click.option("--stop", type=click.IntRange(min=0), metavar="STEP", help="The last step of the statistics.")
@click.option("--title", help="The page's heading. Default: the folders' names.")
@click.option("--json", "as_json", is_flag=True, help="Print the path and the findings as JSON.")
def report(
    folders: tuple[Path, ...],
    out: Path | None,
    select: tuple[str, ...],
    start: int | None,
    stop: int | None,
    title: str | None,
    as_json: bool,
) -> None:
    """Write one HTML page for the runs in each DIR and directly below it, and print its findings.

    The page makes no network request. A run may still be going, or have been killed.
    """
    path = (out or folders[0] / FILE).expanduser().absolute()
    made = make_report(*folders, out=path, select=select or None, start=start, stop=stop, title=title)
    if as_json:
        result: dict[str, object] = {"path": str(path), "findings": made.findings}
        if any(one.gaps for one in made.coverage.values()):
            result["coverage"] = {name: one.to_dict() for name, one in made.coverage.items()}
        click.echo(json.dumps(result, indent=2))
        return
    print_findings(made.conclusions)
    click.echo(f"The report is {printable(str(path))}")
