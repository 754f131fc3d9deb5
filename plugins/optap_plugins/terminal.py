"""Tables for a terminal, in which users' text stays text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(text: str) -> str:
    """`text` with control characters, and so escape sequences, spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, left: int | None = None, stderr: bool = False
) -> None:
    """Print a table whose columns after the first `left` are aligned to the right. No cell is cut short."""
    left = len(columns) if left is None else left
    heads = (
        Column(Text(printable(name)), justify="left" if index < left else "right", overflow="fold")
        for index, name in enumerate(columns)
    )
    table = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = 10_000  # in a log file, a row is one line for grep
    console.print(table)
