"""``optap compare --compile``: put the candidate under ``torch.compile``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

import optap
from optap_plugins.cli.factories import find_factory


def compile_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command ``compiles``, ``mode`` and ``dynamic``."""
    for option in (
        click.option("--dynamic", is_flag=True, help="With --compile: compile for any sizes."),
        click.option("--mode", metavar="MODE", help="With --compile: its mode, such as max-autotune."),
        click.option(
            "--compile",
            "compiles",
            is_flag=True,
            help="Put the candidate under torch.compile. --backend and --option are then the compiler's.",
        ),
    ):
        command = option(command)
    return command


def compiled(
    model: nn.Module | Path, backend: str | None, options: dict[str, Any], mode: str | None, dynamic: bool
) -> nn.Module:
    if isinstance(model, Path):
        raise click.UsageError(f"{model} is no MODEL, so it cannot be compiled.")
    if mode and options:
        raise click.UsageError("torch.compile takes --mode or --option, and not both.")
    given: dict[str, Any] = {"mode": mode, "options": options or None, "dynamic": dynamic or None}
    result: Any = torch.compile(model, backend=_backend(backend or "inductor"), **given)
    if result is model:
        raise click.UsageError("torch.compile is turned off, as by TORCHDYNAMO_DISABLE=1.")
    return result  # type: ignore[no-any-return]


def _backend(name: str) -> Any:
    """One of torch's by its name, or a function as ``file.py:name`` or ``module:name``."""
    place, _, function = name.rpartition(":")
    if not place:
        if name not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise click.UsageError(f"torch.compile has no backend {name!r}.{optap.suggest(name, known)}")
        return name
    return find_factory(place, function)
