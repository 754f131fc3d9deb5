"""``optap ops``: a model's operators, as a tree."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import torch

import optap
from optap.tracing import Graph, Node
from optap_plugins.cli.models import ModelSource, model_options
from optap_plugins.examples import split_example
from optap_plugins.terminal import printable


@click.command()
@model_options(meta=True)
@click.argument("selectors", nargs=-1, metavar="[SELECTOR]...")
@click.option("--rules", multiple=True, metavar="NAME", help="Apply a third party's operator rules.")
@click.option("--fold", is_flag=True, help="One line for each address, however often it runs.")
@click.option("--json", "form", flag_value="json", help="Print the graph as JSON.")
@click.option("--dot", "form", flag_value="dot", help="Print the graph for Graphviz.")
@click.option("--mermaid", "form", flag_value="mermaid", help="Print the graph for Mermaid.")
def ops(
    model: ModelSource, selectors: tuple[str, ...], rules: tuple[str, ...], fold: bool, form: str | None
) -> None:
    """List the operators of MODEL, with addresses, shapes and source lines."""
    selector = optap.tracing.Selector(selectors or "*")
    loaded = model.load()
    args, kwargs = split_example(loaded.example)
    # As in a config, `composite.op` in a selector opens the composite.
    opened = [found[1] for text in selectors if (found := re.match(r"(?!re:)[^/]*/([^/.@]+)\.", text))]
    graph = Graph(loaded.model, rules=rules, open=opened)
    try:
        with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
            graph.trace(*args, **kwargs)
    except optap.OptapError:
        raise
    except Exception as error:
        hint = " With --meta, a model cannot branch on the values of tensors." if model.meta else ""
        raise optap.ConfigError(
            f"{model.spec} failed on its example: {type(error).__name__}: {error}{hint}"
        ) from error
    total = len(graph)
    if selectors:
        graph = graph.select(selector)
    if fold:
        graph = graph.folded()
    if form:
        click.echo(getattr(graph, f"to_{form}")())
    else:
        classes = {path: type(module).__name__ for path, module in loaded.model.named_modules()}
        click.echo("\n".join(_tree(graph, classes)))
        click.echo(f"{sum(node.calls for node in graph)} of {total} operator calls", err=True)


def _tree(graph: Graph, classes: dict[str, str]) -> Iterator[str]:
    """The lines of the tree, in call order. A module is named again if it is entered again."""
    yield click.style(printable(graph.name), bold=True)
    width = max((len(printable(node.id)) + 2 * len(_parts(node)) for node in graph), default=0)
    opened: list[str] = []
    for node in graph:
        parts = _parts(node)
        for depth, part in enumerate(parts):
            if opened[: depth + 1] != parts[: depth + 1]:
                kind = classes.get(".".join(parts[: depth + 1]))
                label = click.style(printable(part), bold=True) + (f" ({printable(kind)})" if kind else "")
                yield f"{'  ' * (depth + 1)}{label}"
        opened = parts
        address = f"{'  ' * len(parts)}{printable(node.id)}".ljust(width)
        shapes = f"{', '.join(map(repr, node.inputs))} -> {', '.join(map(repr, node.outputs))}".strip()
        calls = f"  x{node.calls}" if node.calls > 1 else ""
        source = click.style(printable(Path(node.source or "").name), dim=True)
        yield f"  {click.style(address, fg='cyan')}  {shapes}{calls}  {source}"


def _parts(node: Node) -> list[str]:
    return node.module.split(".") if node.module else []
