"""Installed plugins, as a new process finds them."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow

HOOK = "import optap\n@optap.hookimpl\ndef optap_register_features(register):\n    register({!r}, {})\n"
MODULES = {
    "good-one": "loads = []\nloads.append(1)\n" + HOOK.format("good", "lambda: loads"),
    "crashing": "import a_missing_dependency\n",
    "exiting": "raise SystemExit(3)\n",
    "misspelled": HOOK.format("typo", "dict").replace("features", "featurs"),
    "rival": HOOK.format("stats", "dict"),
    "lazy": HOOK.format("heavy", "'wave:open'"),
    "curious": "import optap\noptap.plugins.names('dtype')\n" + HOOK.format("curious", "dict"),
    "unwanted": "raise AssertionError('a blocked plugin was imported')\n",
}
PROBE = """
import json, sys
import attrs, optap

def error(name):
    try:
        optap.plugins.get("feature", name)
    except optap.PluginError as error:
        return str(error)

seen = {"at_import": [name for name in sys.modules if name.startswith(("plugin_", "optap_plugins"))]}
seen["names"] = optap.plugins.names("feature")
heavy = {"wave", "onnx", "onnxruntime", "transformers", "tensorboard"}
seen["at_discovery"] = sorted(heavy & set(sys.modules))
import plugin_good_one
seen["shared"] = optap.plugins.create("feature", "good") is plugin_good_one.loads
seen["errors"] = {name: error(name) for name in ("typo", "stats", "optap:stats", "rival:stats")}
optap.plugins.block("optap")
seen["status"] = [attrs.asdict(row) for row in optap.plugins.status()]
print(json.dumps(seen))
"""


def python(code, site, **environment):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=site, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for distribution, source in MODULES.items():
        name = distribution.replace("-", "_")
        (site / f"plugin_{name}.py").write_text(source)
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[optap]\nmain = plugin_{name}\n")
    seen, stderr = python(PROBE, site, OPTAP_BLOCK="unwanted")
    return {**seen, "stderr": stderr, "rows": {row["distribution"]: row for row in seen["status"]}}


def test_plugins_are_imported_at_the_first_look_up_and_their_factories_at_first_use(seen):
    assert (seen["at_import"], seen["at_discovery"]) == ([], [])
    assert {"good", "heavy", "probe"} <= set(seen["names"])


def test_a_plugin_can_look_up_others_while_it_is_imported(seen):
    assert [row["status"] for row in seen["status"] if row["distribution"] == "curious"] == ["ok"]


def test_optap_and_a_test_share_one_plugin_module(seen):
    assert seen["shared"]


@pytest.mark.parametrize(
    ("distribution", "cause"),
    [
        ("crashing", "a_missing_dependency"),
        ("exiting", "SystemExit"),
        ("misspelled", "'optap_register_features'?"),
    ],
)
def test_a_broken_plugin_is_reported_with_its_distribution_and_stops_no_other(seen, distribution, cause):
    row = seen["rows"][distribution]
    assert (row["status"], cause in row["detail"]) == ("failed", True)
    assert seen["stderr"].count(f"distribution={distribution}") == 1
    assert f"of {distribution} failed to load" in seen["errors"]["typo"]
    assert seen["rows"]["good-one"]["status"] == "ok"


def test_no_plugin_replaces_a_built_in_in_silence(seen):
    assert "'optap:stats'" in seen["errors"]["stats"]
    assert "'rival:stats'" in seen["errors"]["stats"]
    assert seen["errors"]["optap:stats"] is seen["errors"]["rival:stats"] is None


def test_a_blocked_plugin_is_never_imported(seen):
    assert (seen["rows"]["unwanted"]["status"], "unwanted" in seen["stderr"]) == ("blocked", False)


PERCENT = {
    "pyproject.toml": """
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"

        [project]
        name = "optap-percent"
        version = "2.5"

        [project.entry-points.optap]
        percent = "optap_percent"
    """,
    "optap_percent/__init__.py": """
        import attrs
        import optap

        @attrs.define
        class PercentAbove:
            threshold: float

            def inspect_tensor_enabled(self, site, step):
                return True, None

            def inspect_tensor(self, site, tensor):
                site.record(percent=(tensor.abs() > self.threshold).float().mean() * 100)

        @optap.hookimpl
        def optap_register_features(register):
            register("percent_above", PercentAbove)
    """,
}
USE_PERCENT = """
import json, optap, torch
model = torch.nn.Linear(4, 2)
with optap.attach(model, "optap.yaml", out="run") as tap:
    model(torch.tensor([[0.1, -0.6, 0.7, 2.0]]))
    tap.step()
print(json.dumps(list(optap.read_records("run"))))
"""


def test_a_pip_installed_feature_works_from_a_config(tmp_path):
    pytest.importorskip("hatchling")
    source, site = tmp_path / "source", tmp_path / "site"
    for name, text in PERCENT.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(textwrap.dedent(text))
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (site / "optap.yaml").write_text("features: [{use: percent_above, threshold: 5e-1, tensors: activation}]")
    [record], _ = python(USE_PERCENT, site)
    assert (record["address"], record["values"]) == ("/linear/0", {"percent": 75.0})
    assert json.loads((site / "run" / "manifest.json").read_text())["versions"]["optap-percent"] == "2.5"
