"""Plugins registered from code and from local files."""

import importlib
import sys
import types

import pytest

import optap
from optap import plugins


def hooks(**functions):
    return types.SimpleNamespace(**functions)


def offering(name, factory=dict):
    return hooks(optap_register_features=optap.hookimpl(lambda register: register(name, factory)))


@pytest.fixture
def add():
    """Registers plugins and blocks for the length of a test."""
    names, blocks = set(), set()
    yield types.SimpleNamespace(
        plugin=lambda plugin, name=None: names.add(plugins.register(plugin, name)),
        block=lambda name: (plugins.block(name), blocks.add(name)),
    )
    for name in blocks:
        plugins.unblock(name)
    for name in names:
        plugins.unregister(name)


def test_a_registered_object_serves_until_it_is_unregistered():
    plugin = offering("mine", list)
    plugins.register(plugin, "notebook")
    assert plugins.get("feature", "MINE") is plugins.get("feature", "notebook:mine") is list
    plugins.unregister(plugin)
    assert "mine" not in plugins.names("feature")
    with pytest.raises(optap.PluginError, match="was not registered"):
        plugins.unregister(plugin)


def test_a_notebook_cell_can_run_twice(add):
    add.plugin(offering("mine", list), "cell")
    add.plugin(offering("mine", set), "cell")
    assert plugins.get("feature", "mine") is set


def test_two_claims_to_a_name_are_an_error_that_names_both_and_the_full_name_chooses(add):
    add.plugin(offering("same", list), "first")
    add.plugin(offering("Same", set), "second")
    with pytest.raises(optap.PluginError, match="'first:same'.* and 'second:Same'"):
        plugins.get("feature", "same")
    assert plugins.get("feature", "second:same") is set
    assert plugins.names("feature")[-2:] == ["first:same", "second:Same"]
    assert [row.status for row in plugins.status() if row.name.lower() == "same"] == ["conflict"] * 2
    add.block("first")
    assert plugins.get("feature", "same") is set


@pytest.mark.parametrize("word", ["mine", "MINE", "my_dist", "my-dist:mine", "mi*"])
def test_a_name_or_a_distribution_can_be_blocked(add, word):
    add.plugin(offering("mine"), "my-dist")
    add.block(word)
    with pytest.raises(optap.PluginError, match="blocked"):
        plugins.get("feature", "mine")
    assert "blocked" in {row.status for row in plugins.status() if row.distribution == "my-dist"}
    plugins.unblock(word)
    assert plugins.get("feature", "mine") is dict


def test_the_environment_blocks_too(monkeypatch):
    monkeypatch.setenv("OPTAP_BLOCK", "csv, console")
    assert {"csv", "console", "jsonl"} & set(plugins.names("sink")) == {"jsonl"}


def half_done(register):
    register("half", dict)
    raise RuntimeError("no driver")


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (hooks(optap_register_feature=optap.hookimpl(lambda register: 0)), "mean 'optap_register_features'"),
        (hooks(optap_register_features=lambda register: 0), "lacks the decorator"),
        (hooks(optap_register_features=optap.hookimpl(lambda registry: 0)), "registry"),
        (hooks(optap_register_features=optap.hookimpl(half_done)), "RuntimeError: no driver"),
        (hooks(), "implements no hook"),
        (offering("a:b"), "no name for a feature"),
        (offering("half", 3), "needs a class"),
    ],
)
def test_a_faulty_plugin_is_refused_with_the_cause_and_leaves_nothing(plugin, message):
    before = plugins.names("feature")
    with pytest.raises(optap.PluginError, match=message):
        plugins.register(plugin, "faulty")
    assert plugins.names("feature") == before


def test_a_factory_named_by_a_string_is_imported_at_first_use(add, tmp_path, monkeypatch):
    (tmp_path / "heavy_factory.py").write_text("class Heavy: pass")
    monkeypatch.syspath_prepend(tmp_path)
    add.plugin(offering("heavy", "heavy_factory:Heavy"), "lazy")
    assert "heavy" in plugins.names("feature")
    assert "heavy_factory" not in sys.modules
    assert plugins.get("feature", "heavy") is sys.modules.pop("heavy_factory").Heavy


SOURCE = """
import optap
made = []
@optap.hookimpl
def optap_register_features(register):
    register("local", lambda: made.append(1))
"""


@pytest.mark.parametrize("import_first", [True, False])
def test_a_local_file_is_the_module_that_import_gives(add, tmp_path, monkeypatch, import_first):
    name = f"local_plugin_{import_first}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    if import_first:
        importlib.import_module(name)
    add.plugin(tmp_path / f"{name}.py")
    plugins.create("feature", "local")
    assert importlib.import_module(name).made == [1]


def test_a_local_file_does_not_replace_a_module_of_the_same_name(add, tmp_path):
    (tmp_path / "wave.py").write_text(SOURCE)
    add.plugin(tmp_path / "wave.py")
    assert "local" in plugins.names("feature")
    assert not hasattr(importlib.import_module("wave"), "made")


def test_a_local_file_that_failed_can_be_mended_and_loaded(add, tmp_path):
    file = tmp_path / "mended_plugin.py"
    file.write_text("def broken(:")
    with pytest.raises(optap.PluginError, match="SyntaxError"):
        plugins.register(file)
    file.write_text(SOURCE.replace("@optap.hookimpl\n", ""))
    with pytest.raises(optap.PluginError, match="lacks the decorator"):
        plugins.register(file)
    file.write_text(SOURCE)
    add.plugin(file)
    assert "local" in plugins.names("feature")


def test_a_registered_file_that_a_config_names_too_is_one_plugin(add, tmp_path):
    (tmp_path / "twice_named.py").write_text(SOURCE)
    add.plugin(tmp_path / "twice_named.py", "other-name")
    config = optap.features.load_config({"plugins": tmp_path / "twice_named.py", "features": "local"})
    assert config.entries[0].use == "local"
