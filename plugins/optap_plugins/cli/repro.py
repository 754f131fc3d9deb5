"""The option ``--repro``, which ``optap compare`` and ``optap nan`` share."""

from collections.abc import Callable
from pathlib import Path

import click

import optap
from optap_plugins.repro import check_target
from optap_plugins.terminal import printable


def _checked(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Before the long work, and before a script can change the working folder."""
    if path is None:
        return None
    check_target(path := path.expanduser().absolute())
    return path


repro_option = click.option(
    "--repro",
    type=click.Path(path_type=Path),
    callback=_checked,
    metavar="FILE",
    help="Write a script that shows the culprit's fault, for a bug report.",
)


def write_repro(save: Callable[[Path], Path], path: Path | None) -> None:
    """Say on stderr what became of the script. The exit status stays that of the verdict."""
    if path is None:
        return
    try:
        save(path)
    except optap.OptapError as error:
        said = str(error)
    else:
        said = f"{path} reproduces the fault, with {path.with_suffix('.safetensors').name} beside it."
    click.echo(f"optap: {printable(said)}", err=True)
