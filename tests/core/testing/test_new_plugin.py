import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from optap._cli import main

KINDS = (
    "feature",
    "dtype",
    "backend",
    "batch-strategy",
    "sink",
    "operator-rule",
    "statistic",
    "report-section",
    "metric",
    "kernel",
    "check",
)


def new_plugin(*args):
    return CliRunner().invoke(main, ["new-plugin", *map(str, args)])


@pytest.mark.slow
@pytest.mark.long
def test_a_package_of_each_kind_installs_and_passes_its_own_tests(tmp_path):
    for kind in KINDS:
        assert new_plugin(f"my-{kind}", "--kind", kind, "-o", tmp_path / "packages").exit_code == 0
    packages = sorted((tmp_path / "packages").iterdir())
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", *install, "--target", tmp_path / "site", *packages], check=True)

    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, "-m", *args], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    tests = run("pytest", "-q", "-c", packages[0] / "pyproject.toml", *packages)
    assert tests.returncode == 0, tests.stdout
    assert "The magnitude above which an element counts" in run("optap", "plugins", "my_feature").stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../up", "no plugin name"),
        ("1st", "no plugin name"),
        ("stats", "already"),
        ("plugins", "cannot be used"),
    ],
)
def test_a_name_that_cannot_work_is_refused(tmp_path, name, message):
    result = new_plugin(name, "-o", tmp_path)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


def test_an_existing_folder_stays_as_it_is(tmp_path):
    (tmp_path / "optap-mine").mkdir()
    assert "exists already" in new_plugin("mine", "-o", tmp_path).stderr
    assert list((tmp_path / "optap-mine").iterdir()) == []
