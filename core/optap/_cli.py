"""The ``optap`` command. Every subcommand is a plugin."""

import sys
from typing import Any

import click

from optap import plugins
from optap._errors import OptapError, PluginError
from optap._version import __version__


class _Commands(click.Group):
    """The click group behind ``optap``. It looks each subcommand up among the plugins."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(plugins.names("command"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        try:
            command = plugins.get("command", cmd_name)
            if not isinstance(command, click.Command):
                raise PluginError(
                    f"The command {cmd_name!r} is registered with {command!r}, no click.Command."
                )
        except PluginError as error:
            return _unusable(cmd_name, error)
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """A command that exits ``from`` a KeyboardInterrupt dies of it, so that a shell's loop stops too."""
        try:
            return super().main(*args, **kwargs)
        except SystemExit as exit:
            if not isinstance(exit.__cause__, KeyboardInterrupt):
                raise
        # Python kills itself with the signal once it has cleaned up. The traceback has been shown.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OptapError as error:
            click.echo(f"optap: {error}", err=True)
            sys.exit(2)


def _unusable(name: str, error: PluginError) -> click.Command:
    """A stand-in, so that ``--help`` still lists the other commands."""

    def fail() -> None:
        raise error

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(
        name, anything, fail, help="(does not load: see optap plugins)", add_help_option=False
    )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="optap", message="%(prog)s %(version)s")
@click.option("--plugin", "files", multiple=True, metavar="FILE.py", help="Load a local plugin file.")
def main(files: tuple[str, ...]) -> None:
    """Find the operator that broke your PyTorch model."""
    for file in files:
        plugins.register(file)
