"""Asking for a plugin of contrib/ that is not installed gives the command that installs it."""

from pathlib import Path

import pytest
import torch

import optap
from optap.plugins import _catalog
from optap_plugins.cli.factories import find_factory

ASKS = [
    ("backend", "openvino", "optap-openvino"),
    ("sink", "tensorboard", "optap-tensorboard"),
    ("target", "torchao", "optap-torchao"),
    ("model_loader", "hf", "optap-huggingface"),
]


@pytest.fixture(autouse=True)
def without_contrib(monkeypatch):
    own = [plugin for plugin in _catalog._installed() if plugin.distribution == "optap"]
    monkeypatch.setattr(_catalog, "_installed", lambda: own)


@pytest.mark.parametrize(("kind", "name", "package"), ASKS)
def test_a_missing_package_is_named_and_not_listed(kind, name, package):
    assert (Path(__file__).parents[2] / "contrib" / package / "pyproject.toml").is_file()
    with pytest.raises(optap.PluginError, match=f"pip install ./contrib/{package}"):
        optap.plugins.get(kind, name.upper())
    assert name not in optap.plugins.names(kind)
    assert name not in [row.name for row in optap.plugins.status()]


@pytest.mark.parametrize(("kind", "name", "package"), ASKS)
def test_the_hint_does_not_conflict_with_the_real_plugin(optap_register, kind, name, package):
    optap_register(kind, **{name: dict})
    assert optap.plugins.get(kind, name) is dict
    assert name in optap.plugins.names(kind)


def test_the_hint_reaches_the_user():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(optap.OptapError, match=r"pip install \./contrib/optap-openvino"):
        optap.offload(model, torch.ones(1, 2), backend="openvino")
    with pytest.raises(optap.OptapError, match=r"pip install \./contrib/optap-tensorboard"):
        optap.attach(model, {"features": [{"use": "stats"}], "sinks": ["tensorboard"]})
    with pytest.raises(optap.OptapError, match=r"pip install \./contrib/optap-huggingface"):
        find_factory("hf", "name")
