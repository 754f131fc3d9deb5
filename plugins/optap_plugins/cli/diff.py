"""``optap diff``."""

import sys
from pathlib import Path

import click

from optap.features import RunFolder, to_json
from optap_plugins import analysis
from optap_plugins.terminal import printable

_FOLDER = click.Path(path_type=Path)


@click.command(short_help="Find where two recorded training runs part.")
@click.argument("reference", type=_FOLDER)
@click.argument("candidate", type=_FOLDER)
@click.option("--exact", is_flag=True, help="Name the first tensor that is not bitwise equal.")
@click.option(
    "--noise",
    type=_FOLDER,
    metavar="DIR",
    help="A second run of the reference, whose distance from it is noise.",
)
@click.option(
    "--offset",
    type=int,
    metavar="STEP",
    help="The reference's step at which the candidate begins. Default: found from the weights.",
)
@click.option("-o", "--out", type=_FOLDER, metavar="DIR", help="Save the distances, for optap report.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff(
    reference: Path,
    candidate: Path,
    exact: bool,
    noise: Path | None,
    offset: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Name the first step, phase and operator or parameter at which two runs of optap record part.

    The exit status is 0 if they differ by no more than rounding, 1 if they part, and 2 if that is unknown.
    """
    if exact and noise is not None:
        raise click.UsageError("--exact allows no noise, so it cannot go with --noise.")
    if out is not None:
        RunFolder.check_free(out)
    found = analysis.diff(reference, candidate, exact=exact, noise=noise, offset=offset)
    click.echo(to_json(found.to_dict(), indent=2) if as_json else str(found))
    if out is not None:
        found.save(out)
        click.echo(f"optap: the run folder is {printable(str(out))}", err=True)
    sys.exit(0 if found.ok else 1 if found.outcome == "differs" else 2)
