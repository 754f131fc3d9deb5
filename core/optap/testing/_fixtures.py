"""pytest fixtures."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

from optap import plugins
from optap.features._attach import attach
from optap.features.run_folder._run_folder import read_records
from optap.hookspecs import Register, hookimpl
from optap.plugins._catalog import find_kind
from optap.testing._models import Sample, example, train


def plugin_of(kind: str, **factories: Callable[..., Any]) -> object:
    """A plugin that registers `factories` under their keyword names."""

    def hook(self: object, register: Register) -> None:
        for name, factory in factories.items():
            register(name, factory)

    return type("Plugin", (), {find_kind(kind).hook: hookimpl(hook)})()


@pytest.fixture
def optap_register() -> Iterator[Callable[..., str]]:
    """``optap_register("feature", my_name=MyFeature)`` registers factories for the length of a test."""
    names: list[str] = []

    def register(kind: str, /, **factories: Callable[..., Any]) -> str:
        names.append(plugins.register(plugin_of(kind, **factories), f"test{len(names)}"))
        return names[-1]

    yield register
    for name in names:
        plugins.unregister(name)


@pytest.fixture
def optap_model() -> tuple[nn.Module, torch.Tensor]:
    """A small model and an input for it, the same every time."""
    return Sample(), example()


@pytest.fixture
def optap_records(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., list[dict[str, Any]]]:
    """``optap_records(model, x, use="my_feature", ...)``: the stored records of one training step."""

    def run(model: nn.Module, /, *args: Any, **entry: Any) -> list[dict[str, Any]]:
        folder: Path = tmp_path_factory.mktemp("run")
        with attach(model, {"features": [entry]}, out=folder):
            train(model, *args)
        return list(read_records(folder))

    return run
