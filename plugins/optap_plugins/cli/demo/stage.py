"""What the stages of the demo share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs
import click
import torch

import optap
from optap_plugins.cli.demo.model import TinyTransformer, batches
from optap_plugins.findings import print_findings
from optap_plugins.terminal import print_table


@attrs.define
class Demo:
    """The model, the run folder and the printing helpers that ``optap demo`` passes to each of its stages.

    A stage is a function ``run(demo)``. The first line of its docstring is its heading.
    """

    folder: Path
    """The run folder of the training. A stage with a run of its own puts it in a subfolder."""
    steps: int
    model: TinyTransformer = attrs.Factory(TinyTransformer)
    """After the first stage it is trained, in eval mode and untapped. Later stages change only copies."""

    def batches(self, count: int, *, seed: int = 1) -> list[torch.Tensor]:
        """Inputs for the model, each of 16 rows. Another seed gives others."""
        return [ids for ids, _ in batches(count, seed=seed)]

    @property
    def example(self) -> torch.Tensor:
        return self.batches(1)[0]

    def say(self, text: str) -> None:
        click.echo(click.wrap_text(text, width=100))

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
        click.echo()
        print_table(columns, rows, left=left)
        click.echo()

    def findings(self, findings: Iterable[optap.Finding]) -> None:
        """Print findings without their advice and the start of their paths. The report has both."""
        click.echo()
        for finding in findings:
            source = finding.source and "/".join(Path(finding.source).parts[-2:])
            print_findings([attrs.evolve(finding, source=source, advice=None)], width=100)
        click.echo()

    def hint(self, command: str) -> None:
        """The command that does the same for the user's own model."""
        click.echo(f"On your model: {click.style(command, fg='cyan')}")
