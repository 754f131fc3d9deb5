"""A plugin can declare a new kind of plugin."""

import types

import pytest
from click.testing import CliRunner

import optap
from optap import plugins
from optap._cli import main
from optap.plugins import _catalog


@pytest.fixture(autouse=True)
def _own_catalog(monkeypatch):
    monkeypatch.setattr(_catalog, "_registered", [])


def declaring(kind="exporter", hook="optap_register_exporters"):
    add = optap.hookimpl(lambda register: register(kind, hook, "Writes a model."))
    return types.SimpleNamespace(optap_add_kinds=add)


def implementing(**options):
    hook = optap.hookimpl(**options)(lambda register: register("zip", dict))
    sinks = optap.hookimpl(lambda register: register("beside", list))
    return types.SimpleNamespace(optap_register_exporters=hook, optap_register_sinks=sinks)


def test_one_plugin_declares_a_kind_and_another_registers_under_it():
    plugins.register(declaring(), "host")
    plugins.register(implementing(), "guest")
    assert plugins.create("exporter", "zip", level=3) == {"level": 3}
    kind = plugins.kinds()["exporter"]
    assert (kind.hook, kind.description) == ("optap_register_exporters", "Writes a model.")
    listed = CliRunner().invoke(main, ["plugins", "--kind", "exporter"]).stdout
    assert ["exporter", "zip", "guest", "ok"] in [line.split() for line in listed.splitlines()]


def test_a_plugin_can_register_under_its_own_kind():
    plugins.register(types.SimpleNamespace(**vars(declaring()), **vars(implementing())), "both")
    assert plugins.names("exporter") == ["zip"]


def test_the_hook_of_a_kind_that_nobody_declares_is_refused():
    with pytest.raises(optap.PluginError, match="no hook 'optap_register_exporters'"):
        plugins.register(implementing(), "guest")


def test_an_optional_hook_waits_for_its_kind():
    plugins.register(implementing(optionalhook=True), "guest")
    assert plugins.get("sink", "beside") is list
    plugins.register(declaring(), "host")
    assert plugins.names("exporter") == ["zip"]


def test_a_kind_goes_with_the_plugin_that_declared_it():
    plugins.register(declaring(), "host")
    plugins.register(implementing(), "guest")
    plugins.unregister("host")
    with pytest.raises(optap.PluginError, match="no plugin kind 'exporter'"):
        plugins.names("exporter")
    assert [row.status for row in plugins.status() if row.distribution == "guest"] == ["failed"]


@pytest.mark.parametrize(
    ("kind", "hook", "message"),
    [
        ("feature", "optap_register_exporters", "declared otherwise"),
        ("exporter", "optap_register_features", "declared otherwise"),
        ("my kind", "optap_register_exporters", "no name for a kind"),
        ("exporter", "exporters", "must be named optap_register_"),
    ],
)
def test_a_kind_that_clashes_or_is_misnamed_is_refused(kind, hook, message):
    before = plugins.kinds()
    with pytest.raises(optap.PluginError, match=message):
        plugins.register(declaring(kind, hook), "host")
    assert plugins.kinds() == before


def test_a_config_can_name_a_file_that_declares_a_kind_and_one_that_uses_it(tmp_path):
    head = "import optap\n@optap.hookimpl\n"
    host, guest = tmp_path / "kind_host.py", tmp_path / "kind_guest.py"
    host.write_text(f"{head}def optap_add_kinds(register): register('exporter', 'optap_register_exporters')")
    guest.write_text(f"{head}def optap_register_exporters(register): register('zip', dict)")
    with optap.features.load_config({"plugins": [host, guest]}).plugin_scope():
        assert plugins.names("exporter") == ["zip"]
    assert "exporter" not in plugins.kinds()


def test_the_released_tuple_of_kinds_keeps_its_value():
    words = "feature dtype backend batch_strategy sink operator_rules config_dialect model_loader command"
    assert tuple(words.split()) == plugins.KINDS


@pytest.mark.parametrize("pattern", ["optap", "*"])
def test_only_its_own_name_blocks_an_essential_plugin(monkeypatch, pattern):
    monkeypatch.setenv("OPTAP_BLOCK", pattern)
    assert "statistic" in plugins.kinds()
    monkeypatch.setenv("OPTAP_BLOCK", "essential-kinds")
    assert "statistic" not in plugins.kinds()
