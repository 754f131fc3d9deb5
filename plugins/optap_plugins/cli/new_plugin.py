"""``optap new-plugin``: start a plugin package."""

import shlex
from pathlib import Path

import click

from optap_plugins.scaffold import KINDS, write_package


class _Kind(click.Choice[str]):
    """The type of ``--kind``. It also takes spellings such as ``batch-strategy`` and ``features``."""

    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        word = str(choice).lower().replace("-", "_").replace(" ", "_")
        return next((kind for kind in KINDS if kind.rstrip("s") == word.rstrip("s")), word)


@click.command("new-plugin")
@click.argument("name")
@click.option("--kind", type=_Kind(list(KINDS)), default="feature", show_default=True, help="What it adds.")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder in which to make the package's own.",
)
def new_plugin(name: str, kind: str, out: Path) -> None:
    """Write an installable package with a working plugin and its tests."""
    folder = write_package(name, kind, out)
    click.echo(folder)
    click.echo(f'Next: cd {shlex.quote(str(folder))} && pip install -e ".[test]" && pytest', err=True)
